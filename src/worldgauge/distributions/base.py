"""What every distribution has."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from ..arrays import Array, namespace
from ..errors import WorldgaugeError


# Not an ABC, whose isinstance is slow enough to show in a small call.
class Distribution:
    """A batch of forecasts. The last `event_dims` axes of a draw are one sample, and the rest the batch.

    Parameters are kept as they were given, uncopied, in their own library and precision.
    """

    event_dims: int

    _arrays: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold parameter arrays, each with all the batch axes in front."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `mean`."""
        raise NotImplementedError

    @property
    def mean(self) -> Array:
        """The point forecast."""
        raise NotImplementedError

    @property
    def variance(self) -> Array:
        """The variance of each element."""
        raise NotImplementedError

    def sample(self, rng: np.random.Generator) -> Array:
        """One draw, shaped like a target."""
        raise NotImplementedError

    @property
    def draw_shape(self) -> tuple[int, ...]:
        """The shape of a draw: `shape`, less the class axis where there is one."""
        return self.shape

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of a score."""
        shape = self.draw_shape
        return shape[: len(shape) - self.event_dims]

    @property
    def joint_dims(self) -> int:
        """How many trailing axes of a draw the density ties together."""
        return 0

    @property
    def factorised(self) -> bool:
        """Whether the elements are independent, so that the marginals' log densities sum to the joint's."""
        return self.joint_dims == 0

    @property
    def has_density(self) -> bool:
        """Whether there is a likelihood."""
        return True

    def over(self, batch_dims: int) -> Self:
        """The same law, with every axis after the first `batch_dims` counted as an event axis."""
        event_dims = len(self.draw_shape) - batch_dims
        if event_dims == self.event_dims:
            return self
        if batch_dims < 0 or event_dims < self.joint_dims:
            raise WorldgaugeError(
                f"{self!r} cannot have {batch_dims} batch axes: a draw is shaped {self.draw_shape}, and its "
                f"last {self.joint_dims} axes are modelled jointly. Check that its parameters have the batch "
                "axes in front, or use .marginals() for a score of each element."
            )
        return self._with(event_dims=event_dims)

    def marginals(self) -> "Distribution":
        """The distribution of each element alone, with no event axes."""
        return self.over(len(self.draw_shape))

    def parameters(self) -> list[Array]:
        """The arrays that `map` visits, in its order."""
        return [self.__dict__[name] for name in self._arrays]

    def map(self, function: Callable[[Array], Array]) -> Self:
        """Apply `function` to every parameter array. It may move one, or index or reshape its batch axes."""
        new = self._with()
        for name in self._arrays:
            new.__dict__[name] = function(self.__dict__[name])
        return new

    def form(self) -> tuple[Any, ...]:
        """All that tells two distributions apart, other than their parameter arrays."""
        return (type(self).__name__, *(v for name, v in self.__dict__.items() if name not in self._arrays))

    def _with(self, **changes: Any) -> Self:
        new = object.__new__(type(self))
        new.__dict__.update(self.__dict__, **changes)
        return new

    def _set_event_dims(self, event_dims: int | None, default: int) -> None:
        axes = len(self.draw_shape)
        if event_dims is None:
            event_dims = min(default, axes)
        elif not isinstance(event_dims, int | np.integer) or not self.joint_dims <= event_dims <= axes:
            raise WorldgaugeError(
                f"event_dims={event_dims!r} does not fit a {type(self).__name__} whose draws are shaped "
                f"{self.draw_shape}. It counts the trailing axes of one sample: pass {self.joint_dims} to "
                f"{axes}."
            )
        self.event_dims = int(event_dims)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, event_dims={self.event_dims})"


def concatenate(distributions: Sequence[Distribution]) -> Distribution:
    """Join distributions of one form along axis 0."""
    if not distributions:
        raise WorldgaugeError("There are no distributions to concatenate.")
    first, form = distributions[0], distributions[0].form()
    for other in distributions[1:]:
        if other.form() != form:
            raise WorldgaugeError(
                f"Cannot concatenate {first!r} and {other!r}: they must be of one kind, built with the same "
                "keywords."
            )
    columns = zip(*(distribution.parameters() for distribution in distributions), strict=True)
    joined = (namespace(column[0]).concatenate(column) for column in columns)
    return first.map(lambda _: next(joined))
