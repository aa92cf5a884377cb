"""Random actions that last."""

from typing import Any

import numpy as np

from worldgauge.envs.spaces import Actions
from worldgauge.planning.space import ActionSpace


class HeldRandom:
    """A policy that keeps each random action for `hold` of the model's steps on average.

    Actions that change at every step cancel out, and never take a car or a player far.
    """

    def __init__(self, space: ActionSpace, hold: float) -> None:
        self._actions: Actions = space._actions
        self._skip, self._hold = space.frame_skip, hold
        self._time = 0
        self._action: Any = None

    def reset(self) -> None:
        self._time = 0

    def __call__(self, obs: Any, rng: np.random.Generator) -> Any:
        if self._time == 0 or (self._time % self._skip == 0 and rng.random() * self._hold < 1):
            self._action = self._actions.to_env(self._actions.sample(rng, 1)[0])
        self._time += 1
        return self._action
