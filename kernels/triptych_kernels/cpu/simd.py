"""Pointers and 16-float vectors for numba, whose auto-vectorizer cannot be relied on.

LLVM lowers a vector to one AVX-512 register, two of AVX2 or four of NEON. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from triptych_kernels.cpu.target import helper

LANES = 16

Pointer = Any  # These exist only in compiled code.
Vector = Any

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = _VectorType()
FLOAT_POINTER = types.CPointer(types.float32)


def emit_call(builder: Any, name: str, result: Any, *args: Any, **flags: Any) -> Any:
    """Calls one of LLVM's own intrinsics."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **flags)


def emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, INTS(None))


def emit_load(builder: Any, address: Any, kind: Any = FLOATS) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1, typ=kind)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _lanewise(emit: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """The signature and code of an operation whose scalar operands are broadcast."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            arg if kind == VECTOR else emit_splat(builder, context.cast(builder, arg, kind, types.float32))
            for arg, kind in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return VECTOR(*operands), codegen


def _define_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y), (a, b))

    @overload(python_operator, inline="always")
    def choose(a, b):  # type: ignore[no-untyped-def]  # numba wants the lambda's signature.
        return (lambda a, b: apply(a, b)) if VECTOR in (a, b) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _lanewise(lambda builder, x: x, (value,))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return _lanewise(emit_fma, (a, b, c))


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return _lanewise(_emit_maximum, (a, b))


def _emit_exp2(builder: Any, x: Any, may_overflow: bool = True) -> Any:
    """2**x = 2**n * p(f), with n the nearest integer and p a polynomial on [-1/2, 1/2]."""

    def constant(value: float) -> Any:
        return FLOATS([value] * LANES)

    x = _emit_maximum(builder, constant(-127.0), x)
    if may_overflow:
        x = builder.select(builder.fcmp_ordered("<", constant(127.0), x), constant(127.0), x)
    rounder = constant(1.5 * 2**23 + 127)  # Adding it leaves the biased exponent in the low bits.
    shifted = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(shifted, rounder))
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, INTS), INTS([23] * LANES)), FLOATS)
    total = constant(_EXP2_COEFFICIENTS[-1])
    for coefficient in reversed(_EXP2_COEFFICIENTS[:-1]):
        total = emit_fma(builder, total, fraction, constant(coefficient))
    return builder.fmul(total, power)


# The interpolant at Chebyshev nodes. Its error is under float32's rounding, and p(0) is 1.
_EXP2_COEFFICIENTS: Any = (
    np.polynomial.Chebyshev.interpolate(np.exp2, 6, domain=[-0.5, 0.5])
    .convert(kind=np.polynomial.Polynomial)
    .coef.tolist()
)


@intrinsic
def exp2(_: Any, x: Any) -> Any:
    """Exactly 0 at -127 and below, and at most 2**127."""
    return _lanewise(_emit_exp2, (x,))


@intrinsic
def small_exp2(_: Any, x: Any) -> Any:
    """`exp2` of what is at most 127."""
    return _lanewise(lambda builder, x: _emit_exp2(builder, x, may_overflow=False), (x,))


def emit_across(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combines all lanes into a scalar, in a fixed order."""
    lanes = vector.type.count
    for distance in (lanes >> n for n in range(1, lanes.bit_length())):
        order = ir.VectorType(I32, lanes)([(lane + distance) % lanes for lane in range(lanes)])
        vector = combine(vector, builder.shuffle_vector(vector, vector, order))
    return builder.extract_element(vector, I32(0))


def _across_lanes(combine: Callable[..., Any]) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_across(builder, args[0], lambda a, b: combine(builder, a, b))

    return types.float32(VECTOR), codegen


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    return _across_lanes(lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def lane_max(_: Any, vector: Any) -> Any:
    return _across_lanes(_emit_maximum)


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """The first element of a contiguous array, which the caller keeps alive."""
    if array.layout != "C":
        return None

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), codegen


@intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    """The pointer `offset` elements further on."""
    return base(base, types.int64), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@intrinsic
def load(_: Any, base: Any, offset: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_load(builder, builder.gep(args[0], [args[1]]))

    return VECTOR(base, types.int64), codegen


@intrinsic
def store(_: Any, base: Any, offset: Any, vector: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store(builder, builder.gep(args[0], [args[1]]), args[2])

    return types.none(base, types.int64, VECTOR), codegen


@intrinsic(prefer_literal=True)
def scratch(_: Any, floats: Any) -> Any:
    """A constant number of uninitialised floats on the calling function's stack."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            memory = builder.alloca(F32, size=floats.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(types.float32)(floats), codegen


def _pointer_at(element: Any) -> Any:
    kind = types.CPointer(element)
    return kind(types.int64), lambda context, builder, _, args: builder.inttoptr(args[0], context.get_value_type(kind))


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    return _pointer_at(types.float32)


@intrinsic
def ints_at(_: Any, address: Any) -> Any:
    return _pointer_at(types.int32)


@intrinsic
def longs_at(_: Any, address: Any) -> Any:
    return _pointer_at(types.int64)


def record_reader(dtype: np.dtype[np.void]) -> Any:
    """A function of (an array's address, an index) that gives a record of this type."""
    record = from_dtype(dtype)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.add(args[0], builder.mul(args[1], I64(dtype.itemsize)))
        return builder.inttoptr(address, context.get_value_type(record))

    return intrinsic(lambda _, address, index: (record(types.int64, types.int64), codegen))


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Calls a function of `target.native` with a tuple of int64s, pointers and records. Nothing checks their types."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], function_type.as_pointer()), values)

    return types.none(types.int64, arguments), codegen


@helper
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
