"""Three things that Numba does not get from LLVM unless they are spelled out. They suit any processor."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core.cgutils import get_or_insert_function, raw_memcpy

# Its stubs describe the function that builds the code, and not the call that a kernel makes.
intrinsic: Any = extending.intrinsic


def polynomial(coefficients: Sequence[float]) -> Callable[..., Any]:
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


@intrinsic(prefer_literal=True)
def vector_sum(_: Any, array: Any, start: Any, length: Any) -> Any:
    """The sum of `length` elements from flat index `start`, as one vector. `length` must be a constant."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scalar, bits = context.get_value_type(array.dtype), array.dtype.bitwidth
        vector = ir.VectorType(scalar, length.literal_value)
        address = _address(context, builder, array, *arguments[:2])
        values = builder.load(builder.bitcast(address, vector.as_pointer()), align=bits // 8)
        name = f"llvm.vector.reduce.fadd.v{vector.count}f{bits}"
        reduce = get_or_insert_function(builder.module, ir.FunctionType(scalar, [scalar, vector]), name)
        return builder.call(reduce, [scalar(-0.0), values], fastmath=("reassoc",))

    return array.dtype(array, types.intp, length), build


@intrinsic
def copy(_: Any, source: Any, start: Any, destination: Any, at: Any, length: Any) -> Any:
    """Copy `length` elements between flat indices. With a constant length, it is a few vector moves."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        origin = _address(context, builder, source, *arguments[:2])
        target = _address(context, builder, destination, *arguments[2:4])
        raw_memcpy(builder, target, origin, arguments[4], source.dtype.bitwidth // 8)

    return types.void(source, types.intp, destination, types.intp, types.intp), build


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])
