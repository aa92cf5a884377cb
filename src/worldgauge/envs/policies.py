"""Random and users' policies behind one interface."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from worldgauge.envs.spaces import Actions
from worldgauge.errors import WorldgaugeError

Actor = Callable[[Any], np.ndarray]
"""Plays one episode: from the environment's own observation to the action as it is stored."""

_ACTIONS_A_DRAW = 256


def actor_factory(policy: Any, actions: Actions) -> Callable[[np.random.Generator], Actor]:
    """A function that starts `policy` on a new episode, with that episode's generator. None is random."""
    if policy is None:
        return lambda rng: _random_actor(actions, rng)
    if hasattr(policy, "predict"):
        accepted = _parameters(policy.predict)
    elif callable(policy):
        accepted = _parameters(policy)
    else:
        raise WorldgaugeError(
            f"policy is {policy!r}. Give a function policy(obs) or policy(obs, rng), an object with a "
            "predict method, or None for random actions."
        )

    def start(rng: np.random.Generator) -> Actor:
        if hasattr(policy, "reset"):
            policy.reset()
        act = _predictor(policy, accepted) if hasattr(policy, "predict") else _caller(policy, accepted, rng)
        return lambda obs: actions.from_policy(act(obs))

    return start


def _random_actor(actions: Actions, rng: np.random.Generator) -> Actor:
    def stream() -> Iterator[np.ndarray]:
        while True:
            yield from actions.sample(rng, _ACTIONS_A_DRAW)

    drawn = stream()
    return lambda obs: next(drawn)


def _parameters(function: Callable) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # Compiled functions may have no signature.
        return {}


def _caller(policy: Callable, accepted: dict[str, inspect.Parameter], rng: np.random.Generator) -> Callable:
    positional = [p for p in accepted.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(positional) > 1 and positional[1].default is inspect.Parameter.empty:
        return lambda obs: policy(obs, rng)
    return (lambda obs: policy(obs, rng=rng)) if "rng" in accepted else policy


def _predictor(policy: Any, accepted: dict[str, inspect.Parameter]) -> Callable:
    """Calls `predict` as Stable-Baselines3's own evaluation does, carrying a recurrent policy's state."""
    offered: dict[str, Any] = {"state": None, "episode_start": np.ones(1, bool), "deterministic": True}
    # An agent that learned behind VecNormalize has never seen a raw observation, and predict does not scale it.
    normaliser = policy.get_vec_normalize_env() if hasattr(policy, "get_vec_normalize_env") else None

    def act(obs: Any) -> Any:
        obs = obs if normaliser is None else normaliser.normalize_obs(obs)
        action = policy.predict(obs, **{name: value for name, value in offered.items() if name in accepted})
        offered["episode_start"] = np.zeros(1, bool)
        if isinstance(action, tuple):
            action, offered["state"] = action
        return action

    return act
