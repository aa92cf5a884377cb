"""Ridge regression that is always used on other episodes than it was fitted on."""

import math
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

PENALTIES = (1e-7, 1e-5, 1e-3, 1e-2, 1e-1, 1.0, 100.0)
"""For each row, on standardised features."""
ROWS = 2048
"""More rows than this are not worth a copy of them all."""


@dataclass(frozen=True)
class CrossFit:
    """One linear map for each fold, fitted on the rows of all the others."""

    centre: np.ndarray
    weights: np.ndarray
    """[folds, features, targets]"""
    offsets: np.ndarray
    """[folds, targets]"""

    def predict(self, features: np.ndarray, folds: np.ndarray) -> np.ndarray:
        # For few rows it is cheaper to apply every map than to sort them.
        if self.weights.size <= 4096 and len(features) <= ROWS:
            every = (features - self.centre) @ np.hstack(list(self.weights)) + self.offsets.ravel()
            return every.reshape(len(folds), *self.offsets.shape)[np.arange(len(folds)), folds]
        predicted = np.empty((len(features), self.weights.shape[-1]))
        for fold, (weights, offset) in enumerate(zip(self.weights, self.offsets, strict=True)):
            rows = np.flatnonzero(folds == fold)
            predicted[rows] = (features[rows] - self.centre) @ weights + offset
        return predicted


def cross_fit(features: np.ndarray, targets: np.ndarray, folds: np.ndarray, fold_count: int) -> CrossFit:
    """Fit [rows, features] to [rows, targets]. Each target gets the penalty that does best across the folds."""
    centre, target_centre = features.mean(0, dtype=np.float64), targets.mean(0, dtype=np.float64)

    def products(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        design = np.ones((len(rows), len(centre) + 1))
        np.subtract(features[rows], centre, out=design[:, :-1])
        return design.T @ design, design.T @ (targets[rows] - target_centre)

    # A fold at a time, and scaled afterwards, so that the features are never copied whole.
    each = [products(np.flatnonzero(folds == fold)) for fold in range(fold_count)]
    grams, moments = map(np.stack, zip(*each, strict=True))
    spread = np.sqrt(grams.sum(0).diagonal() / len(features))
    spread = np.where(spread > 1e-7 * np.abs(np.r_[centre, 0]), spread, np.inf)[:, None]
    grams, moments = grams / spread / spread.T, moments / spread

    values, vectors = np.linalg.eigh(grams.sum(0) - grams)
    rotated = vectors.swapaxes(1, 2) @ (moments.sum(0) - moments)
    best, least = np.zeros_like(moments), np.full(targets.shape[1], np.inf)
    for penalty in PENALTIES:
        weights = vectors @ (rotated / (np.maximum(values, 0) + penalty * len(features))[..., None])
        held_out = (weights * (grams @ weights - 2 * moments)).sum((0, 1))
        better = held_out < least
        best[..., better], least[better] = weights[..., better], held_out[better]
    return CrossFit(centre, best[:, :-1] / spread[:-1], best[:, -1] + target_centre)


class Curves:
    """The inputs with fixed nonlinear features beside them, so that a ridge can fit smooth curves.

    A few inputs get their products, which extrapolate well. Random units make up the rest of `count`.
    """

    def __init__(self, specimen: np.ndarray, count: int) -> None:
        self._centre, spread = specimen.mean(0), specimen.std(0)
        self._spread = np.where(spread > 0, spread, np.inf)
        inputs = specimen.shape[1]
        degree = next((d for d in (3, 2) if math.comb(inputs + d, d) <= count), 0)
        # Factor 0 is a constant, and the first terms are the constant and the inputs themselves.
        terms = list(combinations_with_replacement(range(inputs + 1), degree))[inputs + 1 :]
        self._factors = np.array(terms, dtype=int).reshape(len(terms), degree).T
        rng, units = np.random.default_rng(0), max(count - len(terms), count // 2)
        # From nearly linear to a bend within one deviation.
        sharpness = np.geomspace(0.2, 1.5, units) / np.sqrt(max(inputs, 1))
        self._weights = (rng.normal(size=(units, inputs + 1)) * sharpness[:, None]).astype(np.float32)
        self._weights[:, 0] = rng.uniform(-1.5, 1.5, units)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        scaled = np.vstack(
            [np.ones(len(inputs)), ((inputs - self._centre) / self._spread).T], dtype=np.float32
        )
        products = [math.prod(scaled[factor] for factor in self._factors)] if self._factors.size else []
        units = self._weights @ scaled
        return np.vstack([inputs.T, *products, np.tanh(units, out=units)]).T
