"""The one place that resets and steps an environment."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from worldgauge.data.episodes import Observations, fields_of
from worldgauge.envs.making import env_name
from worldgauge.envs.spaces import Actions, observation_reader
from worldgauge.envs.vector import OneAtATime
from worldgauge.errors import WorldgaugeError

DEFAULT_MAX_STEPS = 1000
"""Where an episode is cut off in an environment that has no time limit."""

_OLD_API = "Gym's old interface is not supported: wrap the environment with shimmy.GymV21CompatibilityV0"


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


class Simulator:
    """An environment that takes and gives the arrays that episodes hold."""

    def __init__(self, env: Any) -> None:
        self.name = env_name(env)
        self.env: Any = OneAtATime(env) if isinstance(env, gymnasium.vector.VectorEnv) else env
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(self.env, space, None), gymnasium.Space):
                raise WorldgaugeError(f"{self.name} has no {space}. Set it to one of gymnasium.spaces.")
        self.actions = Actions(self.env.action_space)
        self.read = observation_reader(self.env.observation_space)
        self.raw_obs: Any = None
        """The last observation as the environment gave it, which is what a user's policy expects."""
        self._first: Any = None
        self.spent = False
        """Whether a further episode is known to depend on earlier ones, and so needs a new environment."""

    @property
    def max_steps(self) -> int:
        """The environment's time limit, or the default where it declares none."""
        outermost = self.env.parts if isinstance(self.env, OneAtATime) else None
        limits = [
            vars(layer).get("_max_episode_steps")
            for env in outermost or [self.env]
            for layer in layers(env)
            if isinstance(layer, gymnasium.wrappers.TimeLimit)
        ] or [getattr(getattr(self.env, "spec", None), "max_episode_steps", None)]
        # The environment truncates at the least of them by itself.
        return max(filter(None, limits), default=DEFAULT_MAX_STEPS)

    def reset(self, seed: int) -> Observations:
        inner = getattr(self.env, "unwrapped", self.env)
        world = getattr(inner, "world", None)
        result = self.env.reset(seed=seed)
        # A Box2D world that outlives a reset solves contacts in an order that depends on its past.
        self.spent = type(world).__name__ == "b2World" and world is inner.world
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise WorldgaugeError(f"reset must return (obs, info). {_OLD_API}")
        self.raw_obs = result[0]
        self._first = self.read(self.raw_obs)
        return self.read(self.raw_obs)

    def step(self, action: Any) -> tuple[Observations, float, bool, bool]:
        """The observation, the reward, terminated and truncated."""
        result = self.env.step(self.actions.to_env(action))
        if len(result) != 5:
            raise WorldgaugeError(f"step must return (obs, reward, terminated, truncated, info). {_OLD_API}")
        obs, reward, terminated, truncated, info = result
        if terminated or truncated:
            obs = self._last_observation(obs, info)
        self.raw_obs = obs
        if not isinstance(reward, float) and hasattr(reward, "item"):
            reward = reward.item()
        return self.read(obs), float(reward), bool(terminated), bool(truncated)

    def _last_observation(self, obs: Any, info: dict) -> Any:
        """A wrapper that resets within the step returns the next first one, and the last in `info`."""
        final = info.get("final_obs", info.get("final_observation"))
        if final is None:
            return obs
        last, following = fields_of(self.read(final)), fields_of(self.read(obs))
        first = fields_of(self._first)
        for key, part in last.items():
            # No episode ends by chance on just the fractions that the next one draws for its start.
            drawn = part.dtype.kind == "f" and (part % 1).any() and not np.array_equal(part, first[key])
            if isinstance(self.env, OneAtATime) and drawn and np.array_equal(part, following[key]):
                raise WorldgaugeError(
                    "it reuses its observation's array, and the reset within the step overwrote the "
                    "episode's last observation. Return a copy from step, or use autoreset_mode='NextStep'"
                )
        return final

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()
