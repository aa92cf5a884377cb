"""Keeping training and evaluation episodes apart: dealing them into parts, and finding those in both."""

import hashlib
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from worldgauge.data.episodes import Episode, fields_of
from worldgauge.errors import DataError

_BLOCK = 1 << 20  # elements hashed at a time
_CHANCE_BITS = 7  # in a small world, chance names a leak in about one call in 2**7 at most


def deal(episodes: Sequence[Episode], shares: Sequence[float], seed: int) -> list[np.ndarray]:
    """The indices of each part of `Episodes.split`."""
    parts = np.ravel(np.asarray(shares, dtype=float))
    if parts.size == 0 or not (parts > 0).all() or parts.sum() > 1 + 1e-9 or parts[0] >= 1:
        raise DataError(
            f"Cannot split into the shares {parts.tolist()}. Give shares between 0 and 1 that add up to at "
            "most 1, as in `train, test = episodes.split(0.8)`."
        )
    bounds = np.cumsum(parts if parts.sum() < 1 - 1e-9 else parts[:-1])
    groups = copies(episodes)
    if len(groups) < len(episodes) and _meet_by_chance(episodes):  # then alike is not the same
        groups = [[index] for index in range(len(episodes))]
    if len(groups) <= len(bounds):
        raise DataError(
            f"{len(groups)} distinct episodes cannot fill {len(bounds) + 1} parts. Record more episodes."
        )
    rng = np.random.default_rng(seed)
    by_task: dict[str | None, list[int]] = {}
    for index, group in enumerate(groups):
        by_task.setdefault(episodes[group[0]].task, []).append(index)
    # Each task is spread evenly over [0, 1), so any stretch of that range holds its share of every task.
    position = np.empty(len(groups))
    for members in by_task.values():
        position[members] = (rng.permutation(len(members)) + rng.random()) / len(members)
    cuts: list[int] = []
    for index, bound in enumerate(bounds):
        least, most = (cuts[-1] if cuts else 0) + 1, len(groups) - len(bounds) + index
        cuts.append(min(max(round(bound * len(groups)), least), most))
    return [np.sort([i for g in part for i in groups[g]]) for part in np.split(np.argsort(position), cuts)]


def copies(episodes: Sequence[Episode]) -> list[list[int]]:
    """The episodes' indices, grouped where their observations and actions are the same throughout."""
    groups: dict[str, list[int]] = {}
    for index, mark in enumerate(marks(episodes)):
        groups.setdefault(mark, []).append(index)
    return list(groups.values())


def marks(episodes: Sequence[Episode]) -> list[str]:
    """A short hash of each episode's observations and actions. Checkpoints store these, so it must not change."""
    digests = [hashlib.sha256() for _ in episodes]
    for digest, episode in zip(digests, episodes, strict=True):
        for _, array in (*sorted(fields_of(episode.obs).items()), ("", episode.action)):
            digest.update(np.ascontiguousarray(array).data)
    return [digest.hexdigest()[:16] for digest in digests]


def find_marked(episodes: Sequence[Episode], trained_on: Collection[str]) -> list[int]:
    """The indices of the `episodes` whose `marks` are among those of a model's training episodes."""
    own, known = marks(episodes), set(trained_on)
    found = [index for index, mark in enumerate(own) if mark in known]
    # In a small world some short episodes recur by chance. There, one whole set must lie in the other.
    if 0 < len(found) < len(own) and not known <= set(own) and _meet_by_chance(episodes):
        return []
    return found


def _meet_by_chance(episodes: Sequence[Episode]) -> bool:
    steps = _Steps.of(episodes, with_actions=True)
    return _is_small_world(steps, len(steps.moves) // 2, episodes[0])


def find_leaks(episodes: Sequence[Episode], train: Sequence[Episode]) -> list[int]:
    """The indices of the `episodes` that also stand in `train`, in whole or as a cut.

    Two episodes match where one starts inside the other and they agree, at float32 precision, in every
    observation and action until one of them ends. Two that only start alike do not. In a world so small that
    separate runs meet the same states, the shared stretch must also be too improbable to be chance,
    or the two must be one episode by their seed.
    """
    _refuse_other_observations(episodes[0], train[0])
    same_actions = episodes[0].action[0].size == train[0].action[0].size
    steps = _Steps.of([*episodes, *train], with_actions=same_actions)
    boundary = int(steps.stops[len(episodes) - 1])
    needed = math.log2(boundary * (len(steps.moves) - boundary)) + _CHANCE_BITS
    if _is_small_world(steps, boundary, episodes[0]):
        bits = _surprise(steps)
    else:
        bits = np.where(_is_unique(steps), needed + 1, 0.0)
    matches = _matches(steps, len(episodes), np.concatenate([[0], np.cumsum(bits)]), needed)
    return sorted(matches | _same_runs(episodes, train, steps))


@dataclass(frozen=True)
class _Steps:
    """Every transition of some episodes, end to end, as integers that are equal where the content is."""

    before: np.ndarray
    after: np.ndarray
    moves: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @staticmethod
    def of(episodes: Sequence[Episode], with_actions: bool) -> "_Steps":
        lengths = np.array([len(episode) for episode in episodes])
        stops = np.cumsum(lengths)
        seen = np.zeros(stops[-1] + len(episodes), np.uint64)
        for key in sorted(fields_of(episodes[0].obs)):
            seen = _combine(seen, _row_hashes([fields_of(episode.obs)[key] for episode in episodes]))
        rows = np.arange(stops[-1]) + np.repeat(np.arange(len(episodes)), lengths)
        moves = _combine(seen[rows], seen[rows + 1])
        if with_actions:
            moves = _combine(moves, _row_hashes([episode.action for episode in episodes]))
        states = np.unique(seen, return_inverse=True)[1]
        moves = np.unique(moves, return_inverse=True)[1]
        return _Steps(states[rows], states[rows + 1], moves, stops - lengths, stops)

    def ways(self, states: np.ndarray) -> np.ndarray:
        """For each state, the distinct moves that have it at the end that `states` lists."""
        of_move = np.empty(self.moves.max() + 1, np.intp)
        of_move[self.moves] = states
        return np.bincount(of_move)


def _refuse_other_observations(episode: Episode, trained_on: Episode) -> None:
    ours, theirs = ({k: v[0].size for k, v in fields_of(e.obs).items()} for e in (episode, trained_on))
    if ours != theirs:
        raise DataError(
            f"The training episodes cannot be searched for leaks, because they observe something else: "
            f"{trained_on!r} against {episode!r}. Load both sets with the same observations."
        )


def _row_hashes(arrays: Sequence[np.ndarray]) -> np.ndarray:
    weights = np.random.default_rng(0).integers(2**64, size=arrays[0][0].size, dtype=np.uint64) | np.uint64(1)
    hashes = []
    for block in blocks(arrays):
        with np.errstate(over="ignore"):
            rounded = np.concatenate(block, dtype=np.float32, casting="unsafe")
        rounded += 0  # −0 becomes 0
        hashes.append(np.einsum("ij,j->i", rounded.view(np.uint32), weights))
    return np.concatenate(hashes)


def blocks(arrays: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """The arrays' rows, flattened, in lists of bounded size."""
    block, size = [], 0
    for array in arrays:
        rows = max(1, _BLOCK // max(1, array[0].size))
        for start in range(0, len(array), rows):
            piece = array[start : start + rows]
            block.append(np.ascontiguousarray(piece).reshape(len(piece), array[0].size))
            size += piece.size
            if size >= _BLOCK:
                yield block
                block, size = [], 0
    if block:
        yield block


def _combine(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    mixed = (left ^ (left >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15) + right
    return (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)


def _is_small_world(steps: _Steps, boundary: int, example: Episode) -> bool:
    """Whether separate runs meet. Copies and cuts add no moves, so they leave this as it is."""
    moves = steps.moves.max() + 1
    merging = 1 - np.count_nonzero(steps.ways(steps.after)) / moves
    branching = 1 - np.count_nonzero(steps.ways(steps.before)) / moves
    if merging > 0.1 or (branching > 0.1 and _is_whole(example.action)):
        return True
    # A fixed policy in a fixed maze neither merges nor branches, but each set repeats itself.
    repeats = all(len(np.unique(part)) <= len(part) / 2 for part in np.split(steps.moves, [boundary]))
    return repeats and all(_is_whole(part) for part in fields_of(example.obs).values())


def _is_whole(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or bool((array == np.round(array)).all())


def _is_unique(steps: _Steps) -> np.ndarray:
    """The moves that only one run can have made: not from a shared start, and not into a resting state."""
    alone = (steps.ways(steps.before)[steps.before] == 1) | (steps.ways(steps.after)[steps.after] == 1)
    moving = steps.before != steps.after
    shared_start = np.zeros(len(steps.moves), bool)
    shared_start[steps.starts] = steps.ways(steps.before)[steps.before[steps.starts]] > 1
    return alone & moving & ~shared_start


def _surprise(steps: _Steps) -> np.ndarray:
    """The bits in each move given its state, from the counts with the two suspected copies left out."""
    taken = np.maximum(np.bincount(steps.moves)[steps.moves] - 2, 0)
    visits = np.maximum(np.bincount(steps.before)[steps.before] - 2, 0)
    return -np.log2((taken + 0.5) / (visits + 1))


def _same_runs(episodes: Sequence[Episode], train: Sequence[Episode], steps: _Steps) -> set[int]:
    """The episodes that equal a training episode and also share its seed or, failing one, its very arrays."""
    keys = [
        (id(episode.action) if episode.seed is None else str(episode.seed), steps.moves[start:stop].tobytes())
        for episode, start, stop in zip([*episodes, *train], steps.starts, steps.stops, strict=True)
    ]
    trained_on = set(keys[len(episodes) :])
    return {index for index, key in enumerate(keys[: len(episodes)]) if key in trained_on}


def _matches(steps: _Steps, evaluated: int, bits: np.ndarray, needed: float) -> set[int]:
    """Look each episode's opening up in the other set, and follow every hit to the end of either."""
    owner = np.repeat(np.arange(len(steps.starts)), steps.stops - steps.starts)
    opening = np.searchsorted(bits, bits[steps.starts] + needed) - steps.starts
    telling = opening <= steps.stops - steps.starts
    leaks: set[int] = set()
    # `runs[i]` hashes the `width` moves from i. An opening is covered by two such runs, which may overlap.
    runs, width = steps.moves.astype(np.uint64), 1
    while (telling & (opening >= width)).any():
        for is_evaluated in (True, False):
            side = (np.arange(len(opening)) < evaluated) == is_evaluated
            asking = np.flatnonzero(side & telling & (opening >= width) & (opening < 2 * width))
            if not asking.size:
                continue
            places = np.flatnonzero(~side[owner[: len(runs)]])
            places = places[np.argsort(runs[places])]
            keys, sorted_runs = runs[steps.starts[asking]], runs[places]
            low, high = np.searchsorted(sorted_runs, keys), np.searchsorted(sorted_runs, keys, "right")
            for k in np.flatnonzero(high > low):
                episode, hits = asking[k], places[low[k] : high[k]]
                start, tail = steps.starts[episode], opening[episode] - width
                hits = hits[hits + opening[episode] <= steps.stops[owner[hits]]]
                for hit in hits[runs[hits + tail] == runs[start + tail]]:
                    suspect = int(episode if is_evaluated else owner[hit])
                    span = min(steps.stops[episode] - start, steps.stops[owner[hit]] - hit)
                    if suspect not in leaks and np.array_equal(
                        steps.moves[start : start + span], steps.moves[hit : hit + span]
                    ):
                        leaks.add(suspect)
        runs, width = _combine(runs[:-width], runs[width:]), 2 * width
    return leaks
