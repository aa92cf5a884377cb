"""Reading a head without caring whether it is a point forecast or a distribution."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from worldgauge.arrays import namespace, to_numpy
from worldgauge.distributions import Distribution, Point, Samples, as_distribution, concatenate
from worldgauge.errors import WorldgaugeError
from worldgauge.models.protocol import Head, Prediction

DRAWS = 32


def read_distribution(head: Head) -> Distribution | None:
    """None for a point forecast. A PyTorch distribution that we have no formulas for is known by its draws."""
    try:
        return as_distribution(head)
    except WorldgaugeError:
        return Samples(head.sample((DRAWS,)), event_dims=len(head.event_shape))


def mean_of(head: Head) -> Any:
    return head.mean if isinstance(head, Distribution) else head


def distribution_of(head: Head) -> Distribution:
    """A point forecast becomes a distribution with no spread."""
    return head if isinstance(head, Distribution) else Point(head)


def scalar_mean(head: Head) -> np.ndarray:
    """[batch] on the host, for a head with one number a row, such as a reward."""
    return to_numpy(mean_of(head)).reshape(-1)


def map_arrays(head: Head, function: Callable[[Any], Any]) -> Head:
    """Apply `function` to a point forecast, or to each batched parameter of a distribution."""
    return head.map(function) if isinstance(head, Distribution) else function(head)


def take(prediction: Prediction, index: Any) -> Prediction:
    """Index every head along its leading axes."""
    return prediction.map(lambda head: map_arrays(head, lambda array: array[index]))


def to_host(prediction: Prediction) -> Prediction:
    return prediction.map(lambda head: map_arrays(head, to_numpy))


def join(predictions: Sequence[Prediction]) -> Prediction:
    """One batch from several that fill the same heads."""
    if len(predictions) == 1:
        return predictions[0]
    return Prediction(
        **{name: _join([getattr(p, name) for p in predictions]) for name, _ in predictions[0].heads()}
    )


def _join(heads: list[Head]) -> Head:
    if isinstance(heads[0], dict):
        return {key: _join([head[key] for head in heads]) for key in heads[0]}
    return (concatenate if isinstance(heads[0], Distribution) else namespace(heads[0]).concatenate)(heads)
