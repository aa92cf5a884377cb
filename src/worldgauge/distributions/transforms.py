"""The squashing functions that reward and value heads are trained through."""

from typing import Any

from ..arrays import Array, as_array, namespace, quietly, widen


def _sign_and_size(x: Any) -> tuple[Any, Array, Array]:
    x = widen(as_array(x, "x"))
    xp = namespace(x)
    # Not sign() and abs(), whose zero gradients at 0 would stop a head that starts there from learning.
    one = xp.ones_like(x)
    sign = xp.where(x < 0, -one, one)
    return xp, sign, sign * x


@quietly
def symlog(x: Any) -> Array:
    """sign(x) · ln(1 + |x|), as in DreamerV3."""
    xp, sign, size = _sign_and_size(x)
    return sign * xp.log1p(size)


@quietly
def symexp(x: Any) -> Array:
    """sign(x) · (exp|x| − 1), the inverse of `symlog`."""
    xp, sign, size = _sign_and_size(x)
    return sign * xp.expm1(size)


@quietly
def muzero_transform(x: Any, *, epsilon: float = 0.001) -> Array:
    """h(x) = sign(x) · (√(|x| + 1) − 1) + εx."""
    xp, sign, size = _sign_and_size(x)
    return sign * (xp.expm1(0.5 * xp.log1p(size)) + epsilon * size)


@quietly
def muzero_inverse(x: Any, *, epsilon: float = 0.001) -> Array:
    """The inverse of `muzero_transform`, in a form that keeps its digits in float32."""
    xp, sign, size = _sign_and_size(x)
    # With r = √(|y| + 1) − 1, the transform reads εr² + (1 + 2ε)r = |x|.
    slope = 1 + 2 * epsilon
    root = 2 * size / (slope + xp.sqrt(slope**2 + 4 * epsilon * size))
    return sign * root * (root + 2)
