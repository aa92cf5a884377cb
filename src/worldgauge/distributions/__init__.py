"""Forecasts as distributions: their parameters, moments and draws. `worldgauge.metrics` scores them."""

from .base import Distribution, concatenate
from .composite import Concat, Mixture
from .continuous import Laplace, Normal
from .conversion import as_distribution
from .discrete import Bernoulli, Categorical
from .empirical import Point, Samples
from .multivariate import MultivariateNormal
from .twohot import TwoHot

__all__ = [
    "Bernoulli",
    "Categorical",
    "Concat",
    "Distribution",
    "Laplace",
    "Mixture",
    "MultivariateNormal",
    "Normal",
    "Point",
    "Samples",
    "TwoHot",
    "as_distribution",
    "concatenate",
]
