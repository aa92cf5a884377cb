"""What an ensemble's variance is made of."""

from typing import Any, NamedTuple

from ..arrays import Array
from ..distributions import Mixture
from ..errors import WorldgaugeError
from .driver import per_sample
from .inputs import distribution_of


class VarianceSplit(NamedTuple):
    """The two parts of each element's variance, which sum to the whole."""

    noise: Array
    """The mean of the members' variances: what the ensemble takes to be the world's own randomness."""
    disagreement: Array
    """The variance of the members' means: what it does not know."""


def variance_split(ensemble: Any) -> VarianceSplit:
    """Split the variance of an ensemble, given as a Mixture or as a list of equally weighted members."""
    dist = Mixture(ensemble) if isinstance(ensemble, list | tuple) else distribution_of(ensemble, "ensemble")
    if not isinstance(dist, Mixture):
        raise WorldgaugeError(f"`ensemble` must be a Mixture or a list of distributions, and is {dist!r}.")
    return VarianceSplit(
        *per_sample(Mixture.split_variance, (dist,), dist.choice.draw_shape, block_scale=0.25)
    )
