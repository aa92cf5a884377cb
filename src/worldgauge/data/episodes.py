"""Episodes in the one time convention: `action[t]` is taken at `obs[t]` and yields `reward[t]` and `obs[t+1]`."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, overload

import numpy as np

from worldgauge.errors import DataError

Observations = np.ndarray | dict[str, np.ndarray]


def fields_of(obs: Any) -> dict[str, Any]:
    """An observation's arrays by key. One that is not a dict has the single key ""."""
    return obs if isinstance(obs, dict) else {"": obs}


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """T+1 observations, and T actions and rewards."""

    obs: Observations
    action: np.ndarray
    reward: np.ndarray | None = None
    terminated: bool | None = False
    """True where the world ended it, False where it was cut off, None where the recording does not say which."""
    _: KW_ONLY
    task: str | None = None
    split: str | None = None
    seed: int | None = None
    """What `env.reset` was given, so that the episode can be replayed."""
    name: str | None = None
    """What its source calls it."""
    state: np.ndarray | None = None
    """The true state behind each observation, [T+1, ...], for probes."""
    policy: np.ndarray | None = None
    """The recorded or searched probabilities of each discrete action, [T, actions]."""

    def __post_init__(self) -> None:
        obs = self.obs
        obs = {key: np.asarray(part) for key, part in obs.items()} if isinstance(obs, Mapping) else np.asarray(obs)
        object.__setattr__(self, "obs", obs)
        for name in ("action", "reward", "state", "policy"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, np.asarray(getattr(self, name)))

    def __len__(self) -> int:
        return len(self.action)

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each array that the episode holds, under the name that messages use for it."""
        for key, part in fields_of(self.obs).items():
            yield (f"obs[{key!r}]" if key else "obs"), part
        for name in ("action", "reward", "state", "policy"):
            if getattr(self, name) is not None:
                yield name, getattr(self, name)


class Episodes(Sequence[Episode]):
    """Episodes of one observation and action layout.

    Args:
        open_loop: True says that the actions did not react to the observations.
        names: one name for each element of a vector observation.
        angles: the indices of the elements of a vector observation that are angles in radians and wrap.
        source: where they came from, for the report.
    """

    def __init__(
        self,
        episodes: Iterable[Episode],
        open_loop: bool = False,
        *,
        names: Sequence[str] | None = None,
        angles: Sequence[int] = (),
        source: str | None = None,
    ) -> None:
        self._episodes = tuple(episodes)
        self.open_loop = open_loop
        self.names = None if names is None else tuple(names)
        self.angles = tuple(angles)
        self.source = source
        if not self._episodes:
            raise DataError("There are no episodes. Give at least one.")

    def __len__(self) -> int:
        return len(self._episodes)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int]) -> "Episodes": ...
    def __getitem__(self, index: int | slice | Sequence[int]) -> "Episode | Episodes":
        if isinstance(index, int | np.integer):
            return self._episodes[index]
        if isinstance(index, slice):
            return self.with_episodes(self._episodes[index])
        return self.with_episodes(self._episodes[i] for i in index)

    def with_episodes(self, episodes: Iterable[Episode]) -> "Episodes":
        """Other episodes under the same description."""
        return Episodes(episodes, self.open_loop, names=self.names, angles=self.angles, source=self.source)

    @property
    def lengths(self) -> np.ndarray:
        """The transitions in each episode."""
        return np.array([len(episode) for episode in self])

    def fingerprint(self) -> str:
        """A SHA-256 hash of the content."""
        digest = hashlib.sha256()
        for episode in self:
            for name, array in episode.arrays():
                digest.update(f"{name}{array.dtype}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
