"""Cross-validated linear fits among the observations around a step and its three nearest actions.

Each pass reads the episodes a few rows at a time, so that memory does not grow with their number.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from worldgauge.data.episodes import Episode, fields_of

LAGS = (-1, 0, 1)
_MAX_ROWS = 20_000
_ROWS_AT_ONCE = 256
_ELEMENTS_AT_ONCE = 2**18
_MAX_FEATURES = 64
_MAX_WAVES = 192
_STRETCH = 25  # steps that count as one unit of evidence, where there are few episodes
_MIN_UNITS = 8
_TAIL = 0.02  # clipped off each end of the changes, or a few crashes would hold most of the variance

Part = str | int
"""The observation "before" or "after" the step, its "change", or the action at one of `LAGS`."""
Fit = tuple[Sequence[Part], Part]
"""The inputs and the target."""


class StepFits:
    """On a sample of the finite steps that have a neighbour on both sides."""

    def __init__(self, episodes: Sequence[Episode], angles: Sequence[int]) -> None:
        long = [episode for episode in episodes if len(episode) > 2]
        self._episodes, self._angles = long[:: max(1, len(long) // (_MAX_ROWS // _STRETCH))], list(angles)
        self._steps = max(_STRETCH, _MAX_ROWS // max(1, len(self._episodes)))
        self.can_fit = bool(long) and self._survey()
        """Whether there are enough steps, in which both the change and the actions vary."""

    def errors(self, *fits: Fit) -> list[np.ndarray]:
        """For each fit, each unit's part of the mean squared error, as [units, the target's columns].

        The even units are predicted by a fit on the odd ones, and the odd by the even.
        """
        columns = [
            (np.concatenate([[0], *(self._columns[part] for part in inputs)]), self._columns[target])
            for inputs, target in fits
        ]
        weights = self._weights(columns)
        sums = [np.zeros((self._unit.max() + 1, len(target))) for _, target in columns]
        for half, unit, table in self._tables():
            for (inputs, target), by_half, total in zip(columns, weights, sums, strict=True):
                error = table[:, target] - table[:, inputs] @ by_half[1 - half]
                # The targets have variance 1, and no outlier should decide.
                np.add.at(total, unit, np.minimum(error**2, 9) / len(self._unit))
        return sums

    def _weights(self, columns: list[tuple[np.ndarray, np.ndarray]]) -> list[list[np.ndarray]]:
        """Of each fit, on each half."""
        width = 1 + sum(map(len, self._columns.values()))
        grams = np.zeros((2, width, width))
        for half, _, table in self._tables():
            grams[half] += table.T @ table

        def solve(gram: np.ndarray, inputs: np.ndarray, target: np.ndarray) -> np.ndarray:
            ridged = gram[np.ix_(inputs, inputs)]
            ridged[np.diag_indices(len(inputs))] += 1e-6 * gram[0, 0]  # which counts the rows
            return np.linalg.solve(ridged, gram[np.ix_(inputs, target)])

        return [[solve(gram, *fit) for gram in grams] for fit in columns]

    def _survey(self) -> bool:
        """Find the units, and the range and the moments of each column."""
        first = self._episodes[0].action
        self._choices = None
        if first.dtype.kind in "iu" and first[0].size == 1:
            taken = np.unique(np.concatenate([episode.action[: self._steps] for episode in self._episodes]))
            self._choices = taken if len(taken) <= _MAX_FEATURES else None
        owners, ends = [], dict[Part, np.ndarray]()
        for owner, parts in self._chunks():
            owners.append(owner)
            for name, rows in parts.items():
                # The least and the greatest values so far: of the change, enough for its quantiles.
                kept = int(_TAIL * self._steps * len(self._episodes)) + 2 if name == "change" else 1
                ordered = np.sort(np.vstack([ends.get(name, rows[:0]), rows]), axis=0)
                ends[name] = np.delete(ordered, slice(kept, -kept), axis=0)
        owner = np.concatenate(owners)
        unit = owner if len(self._episodes) >= _MIN_UNITS else np.arange(len(owner)) // _STRETCH
        units, self._unit = np.unique(unit, return_inverse=True)
        if len(units) < _MIN_UNITS or len(unit) < 6 * sum(ends[part].shape[1] for part in ("change", *LAGS)):
            return False
        whole, rest = divmod(_TAIL * (len(unit) - 1), 1)
        tails = (ends["change"][::way][int(whole) :] for way in (1, -1))
        ends["change"] = np.array([tail[0] + rest * (tail[1] - tail[0]) for tail in tails])
        self._scales = {name: _Scale(*rows[[0, -1]]) for name, rows in ends.items()}
        for _, parts in self._chunks():
            for name, rows in parts.items():
                self._scales[name].add(rows)
        widths = {name: int(scale.varying.sum()) for name, scale in self._scales.items()}
        waves = min(_MAX_WAVES, len(unit) // 40)
        self._waves = {name: _Waves(widths[name], waves) for name in ("before", "after")}
        stops = 1 + np.cumsum([width + waves * (name in self._waves) for name, width in widths.items()])
        self._columns = dict(zip(widths, np.split(np.arange(1, stops[-1]), stops[:-1] - 1), strict=True))
        return all(widths[part] for part in ("change", *LAGS))

    def _tables(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Some rows of one half: the half, their units, and a constant beside all their standardised parts."""
        done = 0
        for owner, parts in self._chunks():
            unit, done = self._unit[done : done + len(owner)], done + len(owner)
            for half in (0, 1):
                mine = unit % 2 == half
                table = [np.ones((mine.sum(), 1))]
                for name, rows in parts.items():
                    table.append(self._scales[name].standardised(rows[mine]))
                    if name in self._waves:
                        table.append(self._waves[name].of(table[-1]))
                yield half, unit[mine], np.hstack(table)

    def _chunks(self) -> Iterator[tuple[np.ndarray, dict[Part, np.ndarray]]]:
        """Some steps as they were recorded, with the episode of each."""
        stretches: list[tuple[int, np.ndarray, np.ndarray]] = []
        size = sum(part[0].size for part in _observed_fields(self._episodes[0]))
        at_once, held = min(_ROWS_AT_ONCE, 1 + _ELEMENTS_AT_ONCE // max(1, size)), 0
        for index, episode in enumerate(self._episodes):
            last = min(len(episode), self._steps) - 1
            for start in range(1, last, at_once):
                stop = min(start + at_once, last)
                if held + stop - start > _ROWS_AT_ONCE:
                    yield self._parts(stretches)
                    stretches, held = [], 0
                action = self._encoded(episode.action[start - 1 : stop + 1])
                stretches.append((index, _observed(episode, slice(start, stop + 1)), action))
                held += stop - start
        yield self._parts(stretches)

    def _parts(
        self, stretches: list[tuple[int, np.ndarray, np.ndarray]]
    ) -> tuple[np.ndarray, dict[Part, np.ndarray]]:
        owner = np.concatenate([np.full(len(obs) - 1, index) for index, obs, _ in stretches])
        parts: dict[Part, np.ndarray] = {
            "before": np.vstack([obs[:-1] for _, obs, _ in stretches]),
            "after": np.vstack([obs[1:] for _, obs, _ in stretches]),
        }
        parts |= {lag: np.vstack([a[1 + lag : len(a) - 1 + lag] for _, _, a in stretches]) for lag in LAGS}
        finite = np.all([np.isfinite(rows).all(axis=1) for rows in parts.values()], axis=0)
        parts = {name: rows[finite] for name, rows in parts.items()}
        parts["change"] = change = parts["after"] - parts["before"]
        change[:, self._angles] = (change[:, self._angles] + np.pi) % (2 * np.pi) - np.pi
        for name in ("before", "after"):
            angles = parts[name][:, self._angles]
            parts[name] = np.hstack([parts[name], np.sin(angles), np.cos(angles)])
        return owner[finite], parts

    def _encoded(self, action: np.ndarray) -> np.ndarray:
        flat = action.reshape(len(action), -1)
        if self._choices is not None:
            return (flat == self._choices).astype(float)
        return flat.astype(float) if flat.shape[1] <= _MAX_FEATURES else _pooled(flat)


class _Scale:
    """The moments of columns, clipped to a range. They are summed about its middle, in units of its size."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self._low, self._high, self._size = low, high, np.maximum(np.maximum(-low, high), 1e-300)
        self._sums = np.zeros((3, len(low)))

    def add(self, rows: np.ndarray) -> None:
        centred = self._centred(rows)
        self._sums += [(centred**power).sum(axis=0) for power in range(3)]
        self._mean, square = self._sums[1:] / np.maximum(self._sums[0], 1)
        self._spread = np.sqrt(np.maximum(square - self._mean**2, 0))
        self.varying = self._spread > 1e-9

    def standardised(self, rows: np.ndarray) -> np.ndarray:
        """Each column that varies, with mean 0 and variance 1."""
        return (self._centred(rows) - self._mean)[:, self.varying] / self._spread[self.varying]

    def _centred(self, rows: np.ndarray) -> np.ndarray:
        return (np.clip(rows, self._low, self._high) - (self._low / 2 + self._high / 2)) / self._size


class _Waves:
    """Fixed random cosines of standardised rows, which let a linear fit follow nonlinear dynamics."""

    def __init__(self, width: int, count: int) -> None:
        rng = np.random.default_rng(0)
        self._directions = rng.normal(size=(width, count)) / np.sqrt(max(1, width))
        self._phases = rng.uniform(0, 2 * np.pi, count)

    def of(self, rows: np.ndarray) -> np.ndarray:
        # Small, so that the ridge holds them back, and they cannot blow up on held-out rows.
        return 0.02 * np.cos(rows @ self._directions + self._phases, dtype=np.float32)


def _observed_fields(episode: Episode) -> list[np.ndarray]:
    """The vector fields or, where there are only frames, those."""
    parts = list(fields_of(episode.obs).values())
    return [part for part in parts if part.ndim <= 2] or parts


def _observed(episode: Episode, rows: slice) -> np.ndarray:
    """The fields side by side. Frames and long vectors are summed over a few bands."""
    parts = _observed_fields(episode)
    flat = np.hstack([part[rows].reshape(rows.stop - rows.start, -1) for part in parts])
    return flat.astype(float) if parts[0].ndim <= 2 and flat.shape[1] <= 512 else _pooled(flat)


def _pooled(flat: np.ndarray) -> np.ndarray:
    edges = np.unique(np.linspace(0, flat.shape[1], _MAX_FEATURES, endpoint=False).astype(int))
    return np.add.reduceat(flat, edges, axis=1, dtype=float)
