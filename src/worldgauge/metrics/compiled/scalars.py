"""Scalar forms of the elementwise functions, which let Numba compile the formulas.

Numba's own exp, log and erfc call the C library, which stops a loop from vectorising. These are polynomials
that are good to a few roundings, and that give NaN and infinity exactly where the C library does.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba.extending import intrinsic, overload, register_jitable

from ...arrays import elementwise
from ...distributions import continuous
from .. import formulas

# No "reassoc" here: the range reductions depend on the order of their operations.
OPTIONS: Any = {"fastmath": {"contract"}, "error_model": "numpy", "forceinline": True}
inlined = register_jitable(**OPTIONS)

_Scalar = Callable[..., Any]


def _types(x: Any) -> tuple[Any, Any, Any]:
    """For a Numba float type: NumPy's type, the integer type of its width, and its limits."""
    f, i = (np.float32, np.int32) if x.bitwidth == 32 else (np.float64, np.int64)
    return f, i, np.finfo(f)


def _polynomial(coefficients: Sequence[float]) -> _Scalar:
    """Horner's rule, written out in full, for coefficients from the constant term up."""

    @intrinsic
    def evaluate(_: Any, x: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            total = context.get_constant(x, float(coefficients[-1]))
            for coefficient in coefficients[-2::-1]:
                product = builder.fmul(total, arguments[0], flags=("contract",))
                total = builder.fadd(
                    product, context.get_constant(x, float(coefficient)), flags=("contract",)
                )
            return total

        return x(x), build

    return evaluate


def _exponential(x: Any, less_one: bool) -> _Scalar:
    f, i, limits = _types(x)
    series = _polynomial([1 / math.factorial(n) for n in range(1, 8 if x.bitwidth == 32 else 14)])
    digits, bias = limits.nmant, limits.maxexp - 1
    low, high = f(math.log(limits.smallest_subnormal) - 1), f(math.log(limits.max) + 1)
    rounder = f(1.5 * 2**digits)  # Adding it leaves the nearest integer in the low bits.
    rounder_bits = rounder.view(i)
    ln2_head, ln2_tail = f(0.693359375), f(-2.1219444005469058e-4)

    def exponential(x: Any) -> Any:
        # x = k ln 2 + r. These comparisons are false for NaN, which so reaches r and the result.
        x = low if x < low else x
        x = high if x > high else x
        shifted = f(x * f(1 / math.log(2)) + rounder)
        k = shifted - rounder
        r = x - k * ln2_head - k * ln2_tail
        small = r * series(r)
        # 2ᵏ comes in two halves, so that the product can overflow or be subnormal.
        power = i(shifted.view(i) - rounder_bits)
        half = i(power >> 1)
        whole = (
            (f(1) + small) * i((half + bias) << digits).view(f) * i((power - half + bias) << digits).view(f)
        )
        if less_one:
            return small if k == f(0) else whole - f(1)
        return whole

    return exponential


@overload(elementwise.exp, jit_options=OPTIONS)
def _exp(x: Any) -> _Scalar:
    return _exponential(x, less_one=False)


@overload(elementwise.expm1, jit_options=OPTIONS)
def _expm1(x: Any) -> _Scalar:
    return _exponential(x, less_one=True)


@overload(elementwise.log, jit_options=OPTIONS)
def _log(x: Any) -> _Scalar:
    f, i, limits = _types(x)
    series = _polynomial([2 / (2 * n + 1) for n in range(5 if x.bitwidth == 32 else 11)])
    digits, tiny, lift = limits.nmant, limits.tiny, f(2.0**limits.nmant)
    root_half_bits = f(math.sqrt(0.5)).view(i)

    def log(x: Any) -> Any:
        # x = 2ᵏ m with √½ ≤ m < √2, and ln m = 2 atanh((m − 1) / (m + 1)).
        subnormal = x < tiny
        bits = f(x * lift if subnormal else x).view(i)
        power = i(i(bits - root_half_bits) >> digits)
        m = i(bits - (power << digits)).view(f)
        s = (m - f(1)) / (m + f(1))
        value = (f(np.int32(power)) - (f(digits) if subnormal else f(0))) * f(math.log(2)) + s * series(s * s)
        value = value if x < f(math.inf) else x
        value = f(-math.inf) if x == f(0) else value
        return f(math.nan) if x < f(0) else value

    return log


@overload(elementwise.erfc, jit_options=OPTIONS)
def _erfc(x: Any) -> _Scalar:
    import scipy.special

    f, _, _ = _types(x)
    # With t = 2 / (2 + |x|), exp(x²) · erfc|x| / t is smooth on the whole of 0 ≤ t ≤ 1.
    fit = np.polynomial.chebyshev.chebinterpolate(
        lambda u: scipy.special.erfcx(4 / (u + 1) - 2) * 2 / (u + 1), 10 if x.bitwidth == 32 else 24
    )
    series = _polynomial(np.polynomial.chebyshev.cheb2poly(fit).tolist())

    def erfc(x: Any) -> Any:
        t = f(2) / (f(2) + abs(x))
        tail = t * series(f(2) * t - f(1)) * elementwise.exp(-(x * x))
        return f(2) - tail if x < f(0) else tail

    return erfc


@overload(elementwise.sqrt, jit_options=OPTIONS, strict=False)
def _sqrt(x: Any) -> _Scalar:
    return lambda x: np.sqrt(x)


@overload(elementwise.where, jit_options=OPTIONS, strict=False)
def _where(condition: Any, then: Any, otherwise: Any) -> _Scalar:
    return lambda condition, then, otherwise: then if condition else otherwise


@overload(elementwise.real, jit_options=OPTIONS, strict=False)
def _real(x: Any) -> _Scalar:
    f, _, _ = _types(x)
    return lambda x: f


for _formula in (continuous.std_of, continuous.inverse_std_of, continuous.logvar_of):
    inlined(_formula)
for _, _member in inspect.getmembers(formulas, inspect.isfunction):
    if _member.__module__ == formulas.__name__:
        inlined(_member)
