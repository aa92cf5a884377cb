"""Whether recorded actions stand one row away from the transitions that they caused."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from worldgauge.data.episodes import Episode, fields_of

LAGS = (-1, 0, 1)
_MAX_ROWS = 20_000
_ROWS_AT_ONCE = 2048
_MAX_FEATURES = 64
_MAX_WAVES = 192
_STRETCH = 25  # steps that count as one unit of evidence, where there are few episodes
_MIN_UNITS = 8
_MATERIAL = 0.01  # of the variance that the observation leaves unexplained
_DOMINANCE = 10


@dataclass(frozen=True)
class Alignment:
    """`shift` is k where `action[t + k]` is what moves `obs[t]` to `obs[t + 1]`, or None where it is unclear.

    So 0 is our convention, and +1 is a file whose rows hold the action that led to their observation. A world
    whose actions take a step to show in the observation gives −1 too; the data cannot tell that from a shift.
    """

    shift: int | None
    explained: dict[int, float]
    """By k: the share of the observation's change that only `action[t + k]` explains, on held-out steps."""
    message: str


def action_alignment(episodes: Sequence[Episode], angles: Sequence[int] = ()) -> Alignment:
    """Regress each change of the observation on the observation and on the three nearest actions.

    A shift is named only where the neighbouring action explains more than the step's own at 99.9% confidence,
    ten times as much by the estimate, and a policy's reaction to the observations does not account for that.
    """
    steps = _Steps.of(episodes, list(angles))
    if steps is None:
        return Alignment(
            None, {}, "There are too few steps, or too little change, to tell whether actions are shifted."
        )
    before, after, change, actions = steps.before, steps.after, steps.change, steps.actions
    spread = steps.errors([before], change).mean(axis=0)
    weights = (spread > 1e-6) / np.maximum(spread, 1e-6) / max(1, np.count_nonzero(spread > 1e-6))
    full = steps.errors([before, *actions.values()], change) @ weights
    others = {lag: [before, *(actions[k] for k in LAGS if k != lag)] for lag in LAGS}
    gains = {lag: steps.errors(others[lag], change) @ weights - full for lag in LAGS}
    explained = {lag: max(0.0, float(gain.mean())) for lag, gain in gains.items()}

    def dominates(lag: int) -> bool:
        ahead = lag == 0 or (
            explained[lag] > _DOMINANCE * explained[0] and steps.surely_positive(gains[lag] - gains[0])
        )
        return ahead and explained[lag] > _MATERIAL and steps.surely_positive(gains[lag])

    # An action that the rest determines explains nothing by itself, wherever it stands.
    varies = steps.errors(others[0], actions[0]).mean() > 0.1
    # A policy's next action follows from the next observation alone; a cause needs the one before as well.
    is_cause = (
        steps.errors([after, before], actions[1]).sum() < 0.75 * steps.errors([after], actions[1]).sum()
    )
    if varies and is_cause and dominates(1) and explained[1] > explained[-1]:
        return Alignment(
            1,
            explained,
            f"The actions look shifted: action[t+1] explains {explained[1]:.0%} of the change from obs[t] to "
            f"obs[t+1], and action[t] {explained[0]:.0%}. If each row holds the action that led to its "
            "observation, load it with format='dreamerv3-torch'.",
        )
    if varies and dominates(-1) and explained[-1] > explained[1]:
        return Alignment(
            -1,
            explained,
            f"The actions look shifted: action[t-1] explains {explained[-1]:.0%} of the change from obs[t] "
            f"to obs[t+1], and action[t] {explained[0]:.0%}. Either the observations were logged a step "
            "late, or an action takes a step to show in this world.",
        )
    if dominates(0) and explained[0] >= max(explained.values()):
        return Alignment(
            0,
            explained,
            f"The actions look aligned: action[t] explains {explained[0]:.0%} of the change it precedes.",
        )
    reason = (
        "no action stands out as the cause of a change" if varies else "they follow from the observations"
    )
    return Alignment(None, explained, f"It is unclear whether the actions are aligned: {reason}.")


@dataclass(frozen=True)
class _Steps:
    """Standardised rows for the steps that have a neighbour on both sides."""

    before: np.ndarray
    after: np.ndarray
    change: np.ndarray
    actions: dict[int, np.ndarray]
    unit: np.ndarray
    half: int
    """The rows of the even units come first, and are this many."""

    @staticmethod
    def of(episodes: Sequence[Episode], angles: list[int]) -> "_Steps | None":
        long = [episode for episode in episodes if len(episode) > 2]
        long = long[:: max(1, len(long) // (_MAX_ROWS // _STRETCH))]
        if not long:
            return None
        counts = [min(len(episode), max(_STRETCH, _MAX_ROWS // len(long))) for episode in long]
        obs = np.concatenate([_observed(episode, n + 1) for episode, n in zip(long, counts, strict=True)])
        action = _encoded(np.concatenate([e.action[:n] for e, n in zip(long, counts, strict=True)]))
        episode = np.repeat(np.arange(len(long)), counts)
        step = np.concatenate([np.arange(n) for n in counts])
        rows = np.flatnonzero((step > 0) & (step < np.repeat(counts, counts) - 1))
        finite = np.isfinite(obs).all(axis=1), np.isfinite(action).all(axis=1)
        usable = [finite[0][rows + episode[rows] + k] for k in (0, 1)] + [finite[1][rows + k] for k in LAGS]
        rows = rows[np.all(usable, axis=0)]
        unit = episode[rows] if len(long) >= _MIN_UNITS else np.arange(len(rows)) // _STRETCH
        unit = np.unique(unit, return_inverse=True)[1]
        if unit.max(initial=0) + 1 < _MIN_UNITS or len(rows) < 6 * (obs.shape[1] + 3 * action.shape[1]):
            return None
        order = np.argsort(unit % 2, kind="stable")
        rows, unit = rows[order], unit[order]
        before, after = obs[rows + episode[rows]], obs[rows + episode[rows] + 1]
        change = after - before
        change[:, angles] = (change[:, angles] + np.pi) % (2 * np.pi) - np.pi
        before, after = (np.hstack([x, np.sin(x[:, angles]), np.cos(x[:, angles])]) for x in (before, after))
        actions = {lag: _standardised(action[rows + lag]) for lag in LAGS}
        # A few crashes or contacts would otherwise hold most of the variance.
        change = _standardised(np.clip(change, *np.quantile(change, [0.02, 0.98], axis=0)))
        if not change.size or not all(part.size for part in actions.values()):
            return None
        return _Steps(
            _with_waves(before), _with_waves(after), change, actions, unit, int((unit % 2 == 0).sum())
        )

    def errors(self, inputs: list[np.ndarray], target: np.ndarray) -> np.ndarray:
        """Squared errors of a linear fit, each from the half of the units that does not hold its row."""
        halves = np.split(np.arange(len(target)), [self.half])
        errors = np.empty_like(target)
        for held, rest in (halves, halves[::-1]):
            gram = moment = np.zeros(())
            for rows, design in _designs(inputs, rest):
                gram, moment = gram + design.T @ design, moment + design.T @ target[rows]
            weights = np.linalg.solve(gram + 1e-6 * len(rest) * np.eye(len(gram)), moment)
            for rows, design in _designs(inputs, held):
                errors[rows] = target[rows] - design @ weights
        return np.minimum(errors**2, 9)  # the targets have variance 1, and no outlier should decide

    def surely_positive(self, values: np.ndarray) -> bool:
        from scipy.special import stdtrit

        sums = np.bincount(self.unit, values)
        return bool(sums.mean() > stdtrit(len(sums) - 1, 0.999) * sums.std(ddof=1) / np.sqrt(len(sums)))


def _designs(inputs: list[np.ndarray], rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The inputs beside a constant, some rows at a time: all at once they would be a run's largest array."""
    for some in np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE)):
        yield some, np.hstack([np.ones((len(some), 1)), *(part[some] for part in inputs)])


def _observed(episode: Episode, rows: int) -> np.ndarray:
    """The vector fields side by side or, where there are only frames, their means over a few bands."""
    parts = [part[:rows] for part in fields_of(episode.obs).values()]
    parts = [part for part in parts if part.ndim <= 2] or parts
    flat = np.hstack([part.reshape(rows, -1) for part in parts])
    return (
        flat.astype(float)
        if all(part.ndim <= 2 for part in parts) and flat.shape[1] <= 512
        else _pooled(flat)
    )


def _pooled(flat: np.ndarray) -> np.ndarray:
    edges = np.unique(np.linspace(0, flat.shape[1], _MAX_FEATURES, endpoint=False).astype(int))
    return np.add.reduceat(flat, edges, axis=1, dtype=float)


def _encoded(action: np.ndarray) -> np.ndarray:
    flat = action.reshape(len(action), -1)
    if flat.dtype.kind in "iu" and flat.shape[1] == 1 and len(values := np.unique(flat)) <= _MAX_FEATURES:
        return (flat == values).astype(float)
    return flat.astype(float) if flat.shape[1] <= _MAX_FEATURES else _pooled(flat)


def _with_waves(rows: np.ndarray) -> np.ndarray:
    """The rows and fixed random cosines of them, which let a linear fit follow nonlinear dynamics."""
    rows = _standardised(rows)
    rng = np.random.default_rng(0)
    count = min(_MAX_WAVES, len(rows) // 40)
    directions = rng.normal(size=(rows.shape[1], count)) / np.sqrt(max(1, rows.shape[1]))
    waves = np.matmul(rows, directions, dtype=np.float32)
    waves += rng.uniform(0, 2 * np.pi, count)
    np.cos(waves, out=waves)
    waves *= 0.02  # so that the ridge holds them back, and they cannot blow up on held-out rows
    return np.hstack([rows, waves], dtype=np.float32)


def _standardised(rows: np.ndarray) -> np.ndarray:
    """Each column that varies, with mean 0 and variance 1."""
    rows = rows / np.maximum(np.abs(rows).max(axis=0), 1e-300)
    spread = rows.std(axis=0)
    varying = spread > 1e-9
    return (rows - rows.mean(axis=0))[:, varying] / spread[varying]
