"""The environment of a sheeprl run, as its world model knows it, except that actions keep their own units."""

import copy
import math
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import torch
from sheeprl.utils.env import make_env
from sheeprl.utils.utils import dotdict

from worldgauge.adapters.sheeprl_dreamer import ActionCoding
from worldgauge.envs.making import EnvLike, env_factory, env_name
from worldgauge.errors import DataError

KNOWN_MAKERS = (
    "gymnasium.make",
    "gymnasium.wrappers.AtariPreprocessing",
    "sheeprl.envs.crafter.CrafterWrapper",
    "sheeprl.envs.dmc.DMCWrapper",
    "sheeprl.utils.env.get_dummy_env",
)


def wrapped_env(config: Any, given: EnvLike | None) -> Callable[[], Any]:
    """A function that makes the run's environment, or the given one, inside the run's wrappers."""
    settings = config.as_dict()
    inner = env_factory(given) if callable(given) else _maker(settings["env"]["wrapper"], given)

    def make() -> Any:
        own, bare = dotdict(copy.deepcopy(settings)), inner()
        # The model scales actions itself. But those that the run observes must be observed as the agent gave them.
        observed = own.env.actions_as_observation.num_stack > 0
        own.algo.normalize_actions = observed and own.algo.normalize_actions
        # sheeprl has Hydra call the wrapper's target. Ours is made already, so Hydra sees none of the run's names.
        own.env.wrapper = dotdict(_target_=f"{__name__}._as_it_is", env=bare)
        env = make_env(own, seed=0, rank=0)()
        if own.algo.normalize_actions and isinstance(bare.action_space, gymnasium.spaces.Box):
            env = _in_own_units(env, bare.action_space)
        # The agent learns from these rewards, but they are clipped in its training loop and not by a wrapper.
        return gymnasium.wrappers.TransformReward(env, math.tanh) if own.env.clip_rewards else env

    make.__name__ = env_name(given) if given else str(config.env.id)
    return make


def plain_id(config: Any, given: EnvLike | None, made: Any) -> str | None:
    """The Gymnasium id, where the run's wrappers do no more than put a vector in a dict."""
    env, wrapper = config.env, config.env.wrapper
    name = given or wrapper.id
    changes = (
        wrapper._target_ != "gymnasium.make" or wrapper.keys() - {"_target_", "id", "render_mode"},
        env.action_repeat > 1 or env.mask_velocities or env.clip_rewards or (env.max_episode_steps or 0) > 0,
        config.algo.cnn_keys.encoder or len(made.observation_space) > 1,
    )
    if any(changes) or not isinstance(name, str):
        return None
    with env_factory(name)() as bare:
        is_vector = isinstance(bare.observation_space, gymnasium.spaces.Box)
    return name if is_vector else None


def hidden_changes(config: Any) -> list[str]:
    env = config.env
    changes = {
        f"repeats each action {env.action_repeat} times": env.action_repeat > 1,
        "sets velocities to 0": env.mask_velocities,
        "takes the tanh of each reward": env.clip_rewards,
    }
    return [change for change, applies in changes.items() if applies]


def _maker(described: dict[str, Any], given_id: Any) -> Callable[[], Any]:
    """What Hydra would make of this part of the config, where it names nothing but known environments."""
    arguments = dict(described)
    target = arguments.pop("_target_", None)
    remedy = "Give a function that makes the environment: --env file.py:function, or env= in from_sheeprl."
    if target not in KNOWN_MAKERS:
        raise DataError(
            f"Its environment is made by {target!r}, which a run is not trusted to import. {remedy}"
        )
    if target == "gymnasium.make":
        named = arguments.pop("id", None)
        if not given_id and (not isinstance(named, str) or ":" in named):
            raise DataError(f"Its environment is {named!r}, which would import a module. {remedy}")
        return partial(env_factory(given_id or named), **arguments)
    if target == "gymnasium.wrappers.AtariPreprocessing":
        game = _maker(arguments.pop("env"), given_id)
        return lambda: gymnasium.wrappers.AtariPreprocessing(game(), **arguments)
    if given_id:
        raise DataError(f"Its environment is made by {target}, which takes no Gymnasium id. {remedy}")
    return lambda: pkgutil.resolve_name(target)(**arguments)


def _in_own_units(env: Any, space: Any) -> Any:
    coding = ActionCoding(space, normalised=True)

    def scaled(action: Any) -> Any:
        return coding.encode(torch.tensor(action, dtype=torch.float32)[None])[0].numpy()

    return gymnasium.wrappers.TransformAction(env, scaled, space)


def _as_it_is(env: Any) -> Any:
    return env
