"""Which episodes are summed together, and the slices (splits and tasks) that a report is cut into."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FOLDS = 5
FEWEST_UNITS_IN_A_GROUP = 16


@dataclass(frozen=True)
class Slice:
    split: str | None
    task: str | None
    units: np.ndarray
    judged: bool = True
    """False where verdicts on it would repeat those on another slice, or on too fine a one."""

    @property
    def whole(self) -> bool:
        return self.split is None and self.task is None

    def __str__(self) -> str:
        """As the end of a sentence's subject: "" for all the data."""
        tags = [
            f"{kind} {tag!r}" for kind, tag in (("split", self.split), ("task", self.task)) if tag is not None
        ]
        return f" in {' and '.join(tags)}" if tags else ""


class Units:
    """Each episode is a unit of evidence, until there are more than `capacity`.

    Past that, episodes with the same tags are dealt out to a fixed number of units. Units are still
    independent, so intervals hold, and memory stops growing with the data.
    """

    def __init__(self, tags: Sequence[tuple[str | None, str | None]], capacity: int) -> None:
        groups: dict[tuple[str | None, str | None], list[int]] = {}
        for index, pair in enumerate(tags):
            groups.setdefault(pair, []).append(index)
        self.of_episode = np.empty(len(tags), dtype=int)
        unit_tags: list[tuple[str | None, str | None]] = []
        for pair, members in groups.items():
            count = min(len(members), max(FEWEST_UNITS_IN_A_GROUP, capacity * len(members) // len(tags)))
            self.of_episode[members] = len(unit_tags) + np.arange(len(members)) % count
            unit_tags += [pair] * count
        self.count = len(unit_tags)
        self.fold_count = min(FOLDS, self.count)
        self.folds = np.arange(self.count) % self.fold_count
        """By unit. Whatever is fitted is used only on a fold that it did not see."""
        self.slices = _slices(unit_tags)


def _slices(unit_tags: list[tuple[str | None, str | None]]) -> list[Slice]:
    members: dict[tuple[str | None, str | None], list[int]] = {}
    for unit, (split, task) in enumerate(unit_tags):
        for pair in dict.fromkeys([(None, None), (split, None), (None, task), (split, task)]):
            members.setdefault(pair, []).append(unit)
    slices, seen = [], set()
    for (split, task), units in sorted(
        members.items(), key=lambda item: [tag is not None for tag in item[0][::-1]]
    ):
        judged = tuple(units) not in seen and None in (split, task)
        seen.add(tuple(units))
        slices.append(Slice(split, task, np.array(units), judged))
    return slices
