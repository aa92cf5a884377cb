"""A block of episodes laid end to end, so that any batch of steps is one gather."""

import copy
from collections.abc import Sequence

import numpy as np

from worldgauge.data.episodes import Episode, Observations, as_observation, fields_of


class Block:
    """Row `first[e] + t` holds episode e's `obs[t]`, and the action and reward that follow it.

    An episode's last row has no action of its own and repeats the one before.
    """

    def __init__(self, episodes: Sequence[Episode], indices: np.ndarray) -> None:
        self.indices = indices
        """Where each of these episodes stands in the data set."""
        self.episodes = [episodes[int(index)] for index in indices]
        self.lengths = np.array([len(episode) for episode in self.episodes])
        self.first = np.cumsum(self.lengths + 1) - (self.lengths + 1)
        self.terminated = np.array(
            [np.nan if e.terminated is None else e.terminated for e in self.episodes], float
        )
        """1, 0, or NaN where the recording does not say."""
        self._obs = {
            key: np.concatenate([fields_of(episode.obs)[key] for episode in self.episodes])
            for key in fields_of(self.episodes[0].obs)
        }
        self.action = np.concatenate([part for e in self.episodes for part in (e.action, e.action[-1:])])
        self.reward = self._per_transition("reward")
        self.policy = self._per_transition("policy")
        states = [episode.state for episode in self.episodes if episode.state is not None]
        self.state = np.concatenate(states) if len(states) == len(indices) else None

    def obs(self, rows: np.ndarray | slice) -> Observations:
        # For many short rows, `take` is several times as fast as indexing.
        parts = {
            key: part[rows] if isinstance(rows, slice) else part.take(rows, axis=0)
            for key, part in self._obs.items()
        }
        return as_observation(parts)

    def tails(self, episodes: np.ndarray, times: np.ndarray) -> "Block":
        """The same rows, seen as one episode for the rest of each of `episodes` from its time on."""
        view = copy.copy(self)
        view.first, view.lengths = self.first[episodes] + times, self.lengths[episodes] - times
        return view

    def _per_transition(self, name: str) -> np.ndarray | None:
        arrays = [getattr(episode, name) for episode in self.episodes]
        if any(array is None for array in arrays):
            return None
        return np.concatenate([part for array in arrays for part in (array, array[-1:])])


def step_bytes(episode: Episode) -> int:
    """What one row of a block takes."""
    return sum(array[:1].nbytes for _, array in episode.arrays())


def obs_size(episode: Episode) -> int:
    """The elements of one observation."""
    return sum(part[0].size for part in fields_of(episode.obs).values())


def plan_blocks(lengths: np.ndarray, most_episodes: int, most_steps: int, count: int = 1) -> list[np.ndarray]:
    """`count` blocks of about equal work, each cut further where it would pass a limit.

    Episodes of similar length stand together, longest first, so that a filtering pass stays a full batch.
    """
    order = np.argsort(-lengths, kind="stable")
    middles = np.cumsum(lengths[order]) - lengths[order] / 2
    blocks = []
    for rest in np.split(order, np.searchsorted(middles, lengths.sum() * np.arange(1, count) / count)):
        while len(rest):
            steps = np.cumsum(lengths[rest[:most_episodes]] + 1)
            block, rest = np.split(rest, [max(1, int(np.searchsorted(steps, most_steps, side="right")))])
            blocks.append(block)
    return blocks
