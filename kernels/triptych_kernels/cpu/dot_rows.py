"""Rounds a row of inputs, as `triptych_kernels.rounding` defines it, into the words that `dot_tiles` reads."""

# mypy: allow-untyped-decorators

import functools
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from triptych_kernels.cpu.dot_tiles import SCALE, START
from triptych_kernels.cpu.dots import DOTS, I8, I16, Dot
from triptych_kernels.cpu.simd import (
    F32,
    FLOATS,
    I32,
    LANES,
    Pointer,
    at,
    ceil_div,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
    scratch,
)
from triptych_kernels.cpu.target import helper
from triptych_kernels.cpu.tile import step
from triptych_kernels.rounding import GROUP, LEAST_SCALE, MOST_CODE, MOST_NORM, SIGNS

_FLOATS, _INTS = ir.VectorType(F32, GROUP), ir.VectorType(I32, GROUP)
_BATCH_FLOATS = LANES * GROUP
ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's low bits.


def _pick(builder: Any, vector: Any, lanes: Iterable[int]) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(order))(order))


def _swap(builder: Any, vector: Any, distance: int) -> Any:
    return _pick(builder, vector, (lane ^ distance for lane in range(vector.type.count)))


def _by_half(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Four lanes: twice the combination of the group's first half, and twice that of its second."""
    while (lanes := vector.type.count) > 4:
        vector = combine(_pick(builder, vector, range(lanes // 2)), _pick(builder, vector, range(lanes // 2, lanes)))
    return combine(vector, _swap(builder, vector, 1))


def _rotate(builder: Any, x: Any) -> Any:
    """The fast Walsh-Hadamard transform."""
    x = builder.fmul(x, _FLOATS([float(sign) for sign in SIGNS]))
    for distance in (1 << bit for bit in range(GROUP.bit_length() - 1)):
        signs = _FLOATS([-1.0 if lane & distance else 1.0 for lane in range(GROUP)])
        x = emit_call(builder, f"llvm.fmuladd.v{GROUP}f32", _FLOATS, x, signs, _swap(builder, x, distance))
    return x


def larger(builder: Any, a: Any, b: Any) -> Any:
    """A NaN in `b` is kept."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _squared_scale(builder: Any, x: Any) -> Any:
    """Rotation has spread a NaN or an infinity to every lane. The scale is then one too, and so are all results."""
    most = functools.partial(larger, builder)
    four = ir.VectorType(F32, 4)
    squares = builder.fmul(x, x)
    pairs = builder.fadd(x, _swap(builder, x, 1))
    peaks = _by_half(builder, most(squares, builder.fmul(pairs, pairs)), most)
    norms = _by_half(builder, squares, builder.fadd)
    both = most(builder.fmul(peaks, four([MOST_CODE**-2] * 4)), builder.fmul(norms, four([MOST_NORM**-2] * 4)))
    return builder.extract_element(most(both, _swap(builder, both, 2)), I32(0))


def _start(builder: Any, dot: Dot, integers: Any) -> Any:
    """The word that takes the weights' zero point out of the sums. Only the low 16 bits of `integers` count."""
    sums = _pick(builder, _by_half(builder, integers, builder.add), (0, 2))
    halves = builder.trunc(sums, ir.VectorType(I16, 2))
    if dot.sums == "int16":
        return builder.bitcast(builder.mul(halves, halves.type([-dot.weight_zero] * 2)), I32)
    total = builder.add(*(builder.extract_element(halves, I32(half)) for half in range(2)))
    return builder.mul(builder.sext(total, I32), I32(-dot.weight_zero))


def _round_to_int8(builder: Any, dot: Dot, source: Any, groups: Any, words: Any, stride: Any) -> None:
    """Each stage has a loop of its own. In one, a group's long chain of steps would leave the processor waiting."""
    rotated = builder.bitcast(cgutils.alloca_once(builder, _FLOATS, LANES), F32.as_pointer())
    scales, factors = (builder.bitcast(cgutils.alloca_once(builder, FLOATS), F32.as_pointer()) for _ in range(2))
    emit_store(builder, scales, FLOATS(None))
    with cgutils.for_range(builder, groups) as loop:
        x = emit_load(builder, step(builder, source, loop.index, GROUP), _FLOATS)
        emit_store(builder, step(builder, rotated, loop.index, GROUP), _rotate(builder, x))
    with cgutils.for_range(builder, groups) as loop:
        x = emit_load(builder, step(builder, rotated, loop.index, GROUP), _FLOATS)
        emit_store(builder, step(builder, scales, loop.index, 1), _squared_scale(builder, x))
    roots = emit_call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, emit_load(builder, scales))
    roots = larger(builder, FLOATS([LEAST_SCALE] * LANES), roots)
    emit_store(builder, scales, roots)
    emit_store(builder, factors, builder.fdiv(FLOATS([1.0] * LANES), roots))
    with cgutils.for_range(builder, groups) as loop:
        x = emit_load(builder, step(builder, rotated, loop.index, GROUP), _FLOATS)
        scale, factor = (emit_load(builder, step(builder, each, loop.index, 1), F32) for each in (scales, factors))
        factor = _pick(builder, emit_splat(builder, factor), [0] * GROUP)
        shifted = emit_call(builder, f"llvm.fmuladd.v{GROUP}f32", _FLOATS, x, factor, _FLOATS([ROUNDER] * GROUP))
        integers = builder.bitcast(shifted, _INTS)
        own = step(builder, words, loop.index, stride)
        emit_store(builder, own, builder.trunc(integers, ir.VectorType(I8, GROUP)))
        emit_store(builder, step(builder, own, START, 1), _start(builder, dot, integers))
        emit_store(builder, step(builder, own, SCALE, 1), scale)


def bfloat16_bits(builder: Any, x: Any) -> Any:
    """In the low halves of words: the nearest, and of two the even one. A NaN stays one."""
    words = ir.VectorType(I32, x.type.count)

    def each(value: int) -> Any:
        return words([value] * words.count)

    bits = builder.bitcast(x, words)
    is_odd = builder.and_(builder.lshr(bits, each(16)), each(1))
    rounded = builder.lshr(builder.add(builder.add(bits, each(0x7FFF)), is_odd), each(16))
    return builder.select(builder.fcmp_unordered("uno", x, x), each(0x7FC0), rounded)


def emit_round(dot: Dot, builder: Any, source: Any, groups: Any, words: Any, stride: Any) -> None:
    """Rounds up to LANES whole groups."""
    if dot.rounding == "int8":
        _round_to_int8(builder, dot, source, groups, words, stride)
        return
    with cgutils.for_range(builder, groups) as loop:
        bits = bfloat16_bits(builder, emit_load(builder, step(builder, source, loop.index, LANES)))
        emit_store(builder, step(builder, words, loop.index, stride), builder.trunc(bits, ir.VectorType(I16, LANES)))


@intrinsic(prefer_literal=True)
def _round_groups(_: Any, feature: Any, source: Any, groups: Any, words: Any, stride: Any) -> Any:
    dot = DOTS[feature.literal_value]
    signature = types.none(feature, source, types.int64, words, types.int64)
    return signature, lambda context, builder, _, args: emit_round(dot, builder, *args[1:])


@helper
def round_row(feature: str, group_inputs: int, x: Pointer, inputs: int, words: Pointer, stride: int) -> None:
    """For the instruction that a constant names. Groups' words lie `stride` apart, and zeros fill the last group."""
    padded = scratch(_BATCH_FLOATS)
    for first in range(0, inputs, LANES * group_inputs):
        source = at(x, first)
        length = min(LANES * group_inputs, inputs - first)
        groups = ceil_div(length, group_inputs)
        if length % group_inputs:
            for i in range(groups * group_inputs):
                padded[i] = source[i] if i < length else 0
            source = padded
        _round_groups(feature, source, groups, at(words, first // group_inputs * stride), stride)
