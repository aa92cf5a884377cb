"""Helpers that put one test through every way of computing a score."""

from dataclasses import dataclass

import numpy as np
import pytest

import worldgauge as wg
from worldgauge.arrays import to_numpy
from worldgauge.distributions import Laplace


@dataclass
class Path:
    way: str
    dtype: str

    def __call__(self, values):
        array = np.array(values, self.dtype)
        return (
            pytest.importorskip("torch").tensor(array, requires_grad=True)
            if self.way == "autograd"
            else array
        )

    def check(self, result, expected, floor=1.0):
        """The promised accuracy: relative, or absolute for a value under `floor`."""
        tolerance = 1e-5 if self.dtype == "float32" else 1e-10
        assert to_numpy(result).dtype == self.dtype
        assert tuple(result.shape) == np.shape(expected)
        np.testing.assert_allclose(to_numpy(result), np.array(expected, float), tolerance, tolerance * floor)


def noise(seed):
    """A source of normal arrays whose values float32 holds exactly, so that an oracle sees the same input."""
    rng = np.random.default_rng(seed)
    return lambda *shape, scale=1: (scale * rng.standard_normal(shape)).astype(np.float32).astype(np.float64)


def positive(values):
    return np.exp(values).astype(np.float32).astype(np.float64)


def every_kind(rows, convert=np.asarray, seed=0):
    """One distribution of each kind and composition, with `rows` on axis 0."""
    normal = noise(seed)

    def draw(*shape):
        return convert(normal(rows, *shape))

    def gaussian(**options):
        return wg.Normal(draw(3), logvar=draw(3), **options)

    def mixed():
        return wg.Concat([gaussian(), wg.Bernoulli(logits=draw(2)), wg.Categorical(logits=draw(3))])

    def two_hot():
        return wg.TwoHot(draw(5), np.arange(-2, 3), transform="symlog", interpolate="raw")

    return {
        "normal": gaussian(),
        "shared scale": wg.Normal(draw(3), std=[0.5, 1.0, 2.0]),
        "laplace": Laplace(draw(3), scale=0.7),
        "full": wg.MultivariateNormal(draw(3), cov=convert(np.array([[2, 1, 0], [1, 2, 0.5], [0, 0.5, 1]]))),
        "categorical": wg.Categorical(logits=draw(2, 3), event_dims=1),
        "bernoulli": wg.Bernoulli(logits=draw()),
        "two-hot": two_hot(),
        "joint mixture": wg.Mixture([gaussian(), gaussian()], logits=draw(2)),
        "mixture by dimension": wg.Mixture(
            [gaussian(event_dims=0), gaussian(event_dims=0)], logits=draw(3, 2)
        ),
        "nested mixture": wg.Mixture([wg.Mixture([gaussian(), gaussian()]), gaussian()], probs=[0.3, 0.7]),
        "mixture of concats": wg.Mixture([mixed(), mixed()]),
        "mixture of two-hots": wg.Mixture([two_hot(), two_hot()]),
        "mixture of classes": wg.Mixture([wg.Categorical(logits=draw(2, 3), event_dims=1) for _ in range(2)]),
        "concat": mixed(),
        "samples": wg.Samples(draw(5, 3), axis=1),
        "concat with a point": wg.Concat([gaussian(), draw(2)]),
    }


KINDS = list(every_kind(1))
