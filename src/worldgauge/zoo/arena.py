"""A world of pixels that is small enough to learn in a minute."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

SIDE = 32
RADIUS = 0.14
SPEED = 0.08


class Arena(gymnasium.Env):
    """A disc in a square, seen as a 32×32 grey frame. An action is its velocity, and an episode has 40 steps.

    The reward is minus the disc's distance from `GOAL`, in sides of the square. The goal is not drawn.
    """

    GOAL = np.array([0.7, 0.3])
    STEPS = 40

    def __init__(self) -> None:
        self.observation_space = Box(0, 255, (SIDE, SIDE, 1), np.uint8)
        self.action_space = Box(-1, 1, (2,), np.float32)

    @staticmethod
    def frame(position: np.ndarray) -> np.ndarray:
        """The observation of a disc at this position."""
        rows, columns = (np.mgrid[:SIDE, :SIDE] + 0.5) / SIDE
        inside = RADIUS - np.hypot(columns - position[0], rows - position[1])
        return np.rint(255 * np.clip(inside * SIDE / 2 + 0.5, 0, 1)).astype(np.uint8)[..., None]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.time = self.np_random.uniform(RADIUS, 1 - RADIUS, 2), 0
        return self.frame(self.position), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.position = np.clip(self.position + SPEED * np.clip(action, -1, 1), RADIUS, 1 - RADIUS)
        self.time += 1
        distance = float(np.linalg.norm(self.position - self.GOAL))
        return self.frame(self.position), -distance, False, self.time >= self.STEPS, {}
