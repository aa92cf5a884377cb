"""Sticky actions for ALE, kept where they can be saved."""

from collections.abc import Callable
from typing import Any

import numpy as np

_SETTING = "repeat_action_probability"


class StickyActions:
    """Stands in for an ALEInterface and repeats actions exactly as it would.

    A clone of ALE's state holds its generator but not the action that would stick, so a restored game
    repeats the last action of whichever branch ran before. Here both are Python state.
    """

    def __init__(self, ale: Any) -> None:
        self.ale = ale
        self.probability = ale.getFloat(_SETTING)
        self.rng = np.random.RandomState(0)
        self.held: tuple = (0,)
        ale.setFloat(_SETTING, 0.0)  # Takes effect when a seeded reset loads the game.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ale, name)

    def loadROM(self, path: Any) -> None:
        self.ale.loadROM(path)
        # The same Mersenne Twister, seeded the same way.
        self.rng.seed(self.ale.getInt("random_seed") % 2**32)

    def reset_game(self) -> None:
        self.ale.reset_game()
        self.held = (0,)

    def act(self, *action: Any) -> Any:
        # ALE draws 32 bits for each of two players.
        if self.rng.randint(2**32, size=2, dtype=np.uint32)[0] / 2**32 >= self.probability:
            self.held = action
        return self.ale.act(*self.held)


def expose_sticky_actions(env: Any) -> Callable[[], None]:
    """Put StickyActions into `env` if it is an Atari game that has them. Returns what takes them out."""
    game = getattr(env, "unwrapped", env)
    ale: Any = getattr(game, "ale", None)
    if type(ale).__name__ != "ALEInterface" or not ale.getFloat(_SETTING):
        return lambda: None
    game.ale = sticky = StickyActions(ale)

    def undo() -> None:
        game.ale = ale
        ale.setFloat(_SETTING, sticky.probability)

    return undo
