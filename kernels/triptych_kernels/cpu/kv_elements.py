"""How the KV cache's elements are read as floats and written from them. A pointer's type says how they are stored."""

# mypy: allow-untyped-decorators

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from triptych_kernels.cpu.simd import F32, FLOATS, I32, INTS, LANES, emit_load, emit_splat, emit_store
from triptych_kernels.cpu.target import READS_FLOAT16
from triptych_kernels.interface import CannotLoad

# numba has no narrow floats, so they travel as integers.
_BFLOAT16 = types.int16
_FLOAT16 = types.uint16
_FP8 = types.int8
_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: _BFLOAT16,
    torch.float16: _FLOAT16,
    torch.float8_e4m3fn: _FP8,
}

FP8_READ_SCALE = 256.0
"""`read_vector` gives FP8 divided by this, as float16's exponent has a bias of 8 more. Attention's scales undo it."""

_I16 = ir.IntType(16)
_SHORTS = ir.VectorType(_I16, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)


def pointer_type(dtype: torch.dtype) -> Any:
    if _ELEMENTS[dtype] in (_FLOAT16, _FP8) and not READS_FLOAT16:
        raise CannotLoad("this processor has no instructions for a float16 or FP8 cache; use --kv-cache-dtype bfloat16")
    return types.CPointer(_ELEMENTS[dtype])


def read_vector(builder: Any, address: Any, element: Any) -> Any:
    """16 elements as floats."""
    if element == _BFLOAT16:
        words = builder.zext(emit_load(builder, address, _SHORTS), INTS)
        return builder.bitcast(builder.shl(words, _like(words, I32(16))), FLOATS)
    if element == _FLOAT16:
        return builder.fpext(emit_load(builder, address, _HALVES), FLOATS)
    if element == _FP8:
        return builder.fpext(_fp8_as_halves(builder, address), FLOATS)
    return emit_load(builder, address)


def _fp8_as_halves(builder: Any, address: Any) -> Any:
    """Shifted into place, a code's sign also fills the exponent's top bit, which only NaN may have set.

    Adding one to the code flips that bit only for NaN, whose other bits are all ones. So the two differ just then.
    """
    codes = builder.sext(emit_load(builder, address, ir.VectorType(ir.IntType(8), LANES)), _SHORTS)
    shifted = builder.shl(codes, _like(codes, _I16(7)))
    top_bit = builder.and_(builder.add(shifted, _like(codes, _I16(1 << 7))), _like(codes, _I16(1 << 14)))
    return builder.bitcast(builder.xor(shifted, top_bit), _HALVES)


@intrinsic
def write(_: Any, base: Any, offset: Any, value: Any, scale: Any) -> Any:
    """Stores a float or a vector, rounded to nearest even and saturated. FP8 alone is divided by the scale."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x = args[2]
        if base.dtype == _BFLOAT16:
            x = _to_bfloat16(builder, _saturated(builder, x, torch.bfloat16))
        elif base.dtype == _FLOAT16:
            x = builder.fptrunc(_saturated(builder, x, torch.float16), _shaped(x, ir.HalfType()))
        elif base.dtype == _FP8:
            scaled = builder.fdiv(x, args[3] if x.type == F32 else emit_splat(builder, args[3]))
            x = _to_fp8(builder, _saturated(builder, scaled, torch.float8_e4m3fn))
        emit_store(builder, builder.gep(args[0], [args[1]]), x)

    kind = types.float32 if isinstance(value, types.Float) else value
    return types.none(base, types.int64, kind, types.float32), codegen


def _saturated(builder: Any, x: Any, dtype: torch.dtype) -> Any:
    """NaN passes both comparisons."""
    for comparison, limit in ((">", torch.finfo(dtype).max), ("<", torch.finfo(dtype).min)):
        bound = _like(x, F32(limit))
        x = builder.select(builder.fcmp_ordered(comparison, x, bound), bound, x)
    return x


def _to_bfloat16(builder: Any, x: Any) -> Any:
    codes = _rounded_shift(builder, builder.bitcast(x, _shaped(x, I32)), 16)
    codes = builder.select(builder.fcmp_unordered("uno", x, x), _like(x, I32(0x7FC0)), codes)
    return builder.trunc(codes, _shaped(x, _I16))


def _to_fp8(builder: Any, x: Any) -> Any:
    bits = builder.bitcast(x, _shaped(x, I32))
    magnitude_bits = builder.and_(bits, _like(x, I32(0x7FFFFFFF)))
    magnitude = builder.bitcast(magnitude_bits, x.type)
    normal = builder.sub(_rounded_shift(builder, magnitude_bits, 20), _like(x, I32((127 - 7) << 3)))
    # The last place of 2**14 is FP8's smallest step, so the sum's low bits are a subnormal's code.
    subnormal = builder.bitcast(builder.fadd(magnitude, _like(x, F32(2.0**14))), bits.type)
    codes = builder.select(builder.fcmp_ordered("<", magnitude, _like(x, F32(2.0**-6))), subnormal, normal)
    codes = builder.select(builder.fcmp_unordered("uno", x, x), _like(x, I32(0x7F)), codes)
    sign = builder.and_(builder.lshr(bits, _like(x, I32(24))), _like(x, I32(0x80)))
    return builder.trunc(builder.or_(codes, sign), _shaped(x, ir.IntType(8)))


def _rounded_shift(builder: Any, bits: Any, places: int) -> Any:
    """bits / 2**places, to nearest even."""
    odd = builder.and_(builder.lshr(bits, _like(bits, I32(places))), _like(bits, I32(1)))
    almost_half = _like(bits, I32((1 << places - 1) - 1))
    return builder.lshr(builder.add(bits, builder.add(odd, almost_half)), _like(bits, I32(places)))


def _shaped(x: Any, element: Any) -> Any:
    """The type with x's number of lanes, if it has any."""
    return ir.VectorType(element, LANES) if isinstance(x.type, ir.VectorType) else element


def _like(x: Any, constant: Any) -> Any:
    """The constant in each of x's lanes."""
    return _shaped(x, constant.type)([constant] * LANES) if isinstance(x.type, ir.VectorType) else constant
