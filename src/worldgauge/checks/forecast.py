"""A forecast as the mixture of its particles, scored so that having few of them does not count against it."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np

from worldgauge import metrics
from worldgauge.data.episodes import Observations, fields_of
from worldgauge.distributions import Distribution, Point, Samples
from worldgauge.models.heads import distribution_of
from worldgauge.models.layout import Field, Layout
from worldgauge.models.protocol import Head

TIE = 1e-5
"""A draw this near the truth, as a share of the spread, ties with it."""


class Particles:
    """How the rows of a prediction group into rollouts, and which of them count.

    The truth at step k comes only from episodes that had not ended, so the forecast is conditioned on the
    same: `alive` leaves out the particles that the model ended. None means that all count.
    """

    def __init__(self, count: int, alive: np.ndarray | None = None) -> None:
        self.count, self.alive = count, alive
        self.counted = count if alive is None else alive.sum(1, keepdims=True)

    def group(self, values: np.ndarray) -> np.ndarray:
        """[rollouts × particles, ...] as [rollouts, particles, elements]."""
        return values.reshape(len(values) // self.count, self.count, -1)

    def mean(self, grouped: np.ndarray) -> np.ndarray:
        if self.count == 1:
            return grouped[:, 0]
        if self.alive is not None:
            grouped = np.where(self.alive[..., None], grouped, 0)
        return np.einsum("npe->ne", grouped, dtype=np.result_type(grouped, np.float32)) / self.counted

    def moments(self, grouped: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """The mean, and the unbiased variance between the particles."""
        if self.count == 1:
            return grouped[:, 0], 0.0
        # About one particle, so that identical ones give back their value and a variance of exactly zero.
        origin = (
            grouped[:, 0] if self.alive is None else grouped[np.arange(len(grouped)), self.alive.argmax(1)]
        )
        offsets = grouped - origin[:, None]
        shift = self.mean(offsets)
        squares = np.maximum(self.mean(np.square(offsets, out=offsets)) - np.square(shift), 0)
        return origin + shift, squares * (self.counted / np.maximum(self.counted - 1, 1))

    def mixed_nll(self, grouped: np.ndarray) -> np.ndarray:
        """The NLL under the mixture, from each particle's own."""
        if self.count == 1:
            return grouped[:, 0]
        if self.alive is not None:
            grouped = np.where(self.alive[..., None], grouped, np.inf)
        least = grouped.min(1)
        mixed = least - np.log(self.mean(np.exp(least[:, None] - grouped)))
        return np.where(np.isinf(least), least, mixed)

    def by_size(self, grouped: np.ndarray) -> Iterator[tuple[np.ndarray | slice, np.ndarray]]:
        """Rollouts with equally many particles alive, and those particles."""
        if self.alive is None:
            yield slice(None), grouped
            return
        for size in np.unique(self.counted):
            rows = np.flatnonzero(self.counted == size)
            yield rows, grouped[rows][self.alive[rows]].reshape(len(rows), size, -1)


class Forecast:
    """The observation head of one step, against what happened. Scores are [rollouts, dimensions]."""

    def __init__(
        self,
        layout: Layout,
        head: Head,
        particles: Particles,
        truth: Observations,
        rng: Callable[[str], np.random.Generator],
    ) -> None:
        self._layout, self._truth, self._rng = layout, fields_of(truth), rng
        self._heads = {field.key: distribution_of(fields_of(head)[field.key]) for field in layout.fields}
        self.target = layout.flatten(truth)
        self.particle_means = particles.group(layout.flatten({k: h.mean for k, h in self._heads.items()}))
        """[rollouts, particles, elements]"""
        means = self.particle_means
        if len(layout.angles):
            centre = means[:, :1].copy()
            centre[:, 0, layout.angles] = np.angle(particles.mean(np.exp(1j * means[..., layout.angles])))
            means = layout.nearest(means, centre)
        self.mean, self._between = particles.moments(means)
        self.error = layout.difference(self.mean, self.target)
        self.particles = particles
        if particles.count > 1 and not np.any(self._between) and self._same_variances():
            # The particles have not parted yet, so any one of them is the exact forecast.
            first = np.arange(len(means)) * particles.count + (
                0 if particles.alive is None else particles.alive.argmax(1)
            )
            self._heads = {key: part.map(lambda array: array[first]) for key, part in self._heads.items()}
            self.particles = Particles(1)

    @cached_property
    def squared_error(self) -> np.ndarray:
        """Less the variance of the particles' mean, which makes it unbiased for infinitely many particles."""
        squared = np.square(self.error)
        if self.particles.count > 1:
            squared -= self._between / self.particles.counted
        else:
            for field in self._layout.fields:
                if isinstance(head := self._heads[field.key], Samples) and head.count > 1:
                    squared[:, field.elements] -= head.variance.reshape(len(squared), -1) / head.count
        return self._layout.pool(squared)

    @cached_property
    def variance(self) -> np.ndarray:
        """By element: the noise within a particle, and the spread between them."""
        return self.particles.mean(self._variances(self.particles)) + self._between

    @property
    def has_density(self) -> bool:
        return all(head.has_density for head in self._heads.values())

    def nll(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the whole observation, [rollouts], and of each dimension on its own."""
        joint, columns = self.particle_nll()
        return self.particles.mixed_nll(joint)[:, 0], self.particles.mixed_nll(columns)

    def particle_nll(self) -> tuple[np.ndarray, np.ndarray]:
        """As `nll`, under each particle alone: [rollouts, particles, 1] and [rollouts, particles, dimensions]."""
        joint, columns = np.zeros((len(self.mean), self.particles.count, 1)), []
        for field in self._layout.fields:
            head, target = self._heads[field.key], self._particle_target(field)
            each = self.particles.group(metrics.nll(head.marginals(), target))
            whole = (
                each.sum(-1, keepdims=True)
                if head.factorised
                else self.particles.group(metrics.nll(head.over(1), target))
            )
            joint += whole
            columns.append(whole if field.pooled else each)
        return joint, np.concatenate(columns, axis=-1)

    def crps(self) -> np.ndarray:
        columns = []
        for field in self._layout.fields:
            if field.classes:  # the CRPS of a flag is its squared error
                columns.append(self.squared_error[:, self._layout.keys.index(field.key), None])
                continue
            scores = self._scored(field, metrics.crps)
            columns.append(scores.mean(1, keepdims=True) if field.pooled else scores)
        return np.hstack(columns)

    def pit(self, spread: np.ndarray) -> list[np.ndarray]:
        """For each field, [rollouts, elements]: uniform on 0 to 1 where the forecast is exact. `spread` is by element."""
        rng = self._rng("pit")

        def transform(field: Field, forecast: Distribution, target: np.ndarray) -> np.ndarray:
            if isinstance(forecast, Samples) and not field.classes:
                # Where the world has an atom, such as a wall, draws meet the truth only to within rounding.
                stored = self._truth[field.key].dtype
                digits = 8 * np.finfo(stored).eps if stored.kind == "f" else 0
                near = np.maximum(
                    TIE * spread[field.elements].reshape(target.shape[1:]), digits * np.abs(target)
                )
                offsets = forecast.draws - target[..., None]
                offsets[np.abs(offsets) <= near[..., None]] = 0
                forecast, target = Samples(offsets, axis=-1, event_dims=0), np.zeros_like(offsets[..., 0])
            return metrics.pit(forecast, target, seed=rng)

        return [self._scored(field, partial(transform, field)) for field in self._layout.fields]

    def _scored(self, field: Field, score: Callable[..., np.ndarray]) -> np.ndarray:
        """An elementwise score: of the head itself, or of one draw from each particle."""
        head, rollouts = self._heads[field.key], len(self.mean)
        if self.particles.count == 1:
            return score(head.marginals(), self._particle_target(field)).reshape(rollouts, -1)
        target = self._target(field).reshape(rollouts, -1).astype(self.mean.dtype)
        target = self._layout.nearest(target, self.mean)
        scores = np.empty(target.shape)
        for rows, draws in self.particles.by_size(self._draws[field.key]):
            # One draw has a rank, but no fair CRPS.
            lone = draws.shape[1] == 1 and score is metrics.crps
            forecast = Point(draws[:, 0], event_dims=0) if lone else Samples(draws, axis=1, event_dims=0)
            scores[rows] = score(forecast, target[rows])
        return scores

    @cached_property
    def _draws(self) -> dict[str, np.ndarray]:
        rng, draws = self._rng("draws"), {}
        for key, head in self._heads.items():
            drawn = self.particles.group(head.sample(rng))
            draws[key] = self._layout.nearest(drawn.astype(self.mean.dtype, copy=False), self.mean[:, None])
        return draws

    def _target(self, field: Field) -> np.ndarray:
        truth = self._truth[field.key]
        if not field.classes:
            return self.target[:, field.elements].reshape(truth.shape)
        return truth.astype(int) if truth.shape[1:] == field.shape else truth.argmax(-1)

    def _particle_target(self, field: Field) -> np.ndarray:
        target = self._target(field)
        target = np.repeat(target, self.particles.count, axis=0) if self.particles.count > 1 else target
        return self._layout.nearest(target, self._heads[field.key].mean)

    def _variances(self, particles: Particles) -> np.ndarray:
        parts = {key: head.variance for key, head in self._heads.items()}
        return particles.group(self._layout.flatten(parts))

    def _same_variances(self) -> bool:
        return not np.any(self.particles.moments(self._variances(self.particles))[1])
