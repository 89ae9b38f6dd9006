"""The register tile on packed weights, which it widens to float32 as it reads them.

A strip holds STRIP outputs, as one line of STRIP elements for each input.
"""

# mypy: allow-untyped-decorators

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from triptych_kernels.cpu.simd import FLOATS, I32, I64, LANES, emit_load, emit_store
from triptych_kernels.cpu.target import STRIP, TILE_ROWS, TILE_VECTORS
from triptych_kernels.cpu.tile import Tile, by_shape, from_memory, prefetch, step

SPAN = 2 * STRIP
ROW_STRIPS = 4
PAIRED_ROWS = 2  # A tile of so few has the registers to take both its strips at once.
UNROLL = 4
"""A tile of UNROLL rows or more may add TILE_ROWS to its height. Its loop then takes UNROLL inputs a turn, which must
divide the depth, and prefetches at half the rate."""

# numba has no 16-bit floats, so arrays of them travel as integers.
_BFLOAT16 = types.int16
_FLOAT16 = types.uint16
_SIZE = types.int64
_STRIP_VECTORS = STRIP // LANES


def read_line(builder: Any, address: Any, element: Any) -> list[Any]:
    """One line of a strip, as vectors of floats."""
    if element == _BFLOAT16:  # Word i holds output i in its low half, and output i + STRIP / 2 in its high half.
        words = ir.VectorType(I32, STRIP // 2)
        pairs = emit_load(builder, address, words)
        low = builder.shl(pairs, words([16] * words.count))
        # A mask that LLVM could see would become a blend, which on Zen costs the tile a fifth of its speed.
        high = builder.and_(pairs, from_memory(builder, "high_halves", words([-65536] * words.count)))
        orders = (ir.VectorType(I32, LANES)(list(range(first, first + LANES))) for first in range(0, STRIP, LANES))
        return [builder.bitcast(builder.shuffle_vector(low, high, order), FLOATS) for order in orders]
    parts = [step(builder, address, vector, LANES) for vector in range(_STRIP_VECTORS)]
    if element == _FLOAT16:
        return [builder.fpext(emit_load(builder, p, ir.VectorType(ir.HalfType(), LANES)), FLOATS) for p in parts]
    return [emit_load(builder, part) for part in parts]


def _codegen(element: Any, resume: bool, lone_row: bool) -> Callable[..., None]:
    def body(builder: Any, height: int, strips: int, *operands: Any) -> None:
        c, a, a_stride, depth, lines, strip_size, ahead, ahead_gap, pace = operands
        rows, unroll = (height - TILE_ROWS, UNROLL) if height > TILE_ROWS else (height, 1)
        at_once = strips if TILE_VECTORS > 1 or rows <= PAIRED_ROWS else 1
        with cgutils.for_range_slice(builder, I64(0), I64(strips), I64(at_once)) as (first, _):
            numbers = [builder.add(first, I64(i)) for i in range(at_once)]
            columns = [step(builder, lines, number, strip_size) for number in numbers]
            wanted = [step(builder, ahead, number, ahead_gap) for number in numbers]
            tile = Tile(builder, step(builder, c, first, STRIP), SPAN, rows, at_once * _STRIP_VECTORS, resume)
            with cgutils.for_range_slice(builder, I64(0), depth, I64(unroll)) as (start, _):
                for i in range(unroll):
                    index = builder.add(start, I64(i))
                    for base in () if i % 2 else wanted:
                        prefetch(builder, step(builder, base, index, pace))
                    addresses = [step(builder, base, index, STRIP) for base in columns]
                    line = [vector for address in addresses for vector in read_line(builder, address, element)]
                    tile.add(builder.gep(a, [index]), a_stride, line)
            tile.save()

    if lone_row:
        return by_shape(f"row_{element}", [1], [ROW_STRIPS], body)
    heights = [*range(1, TILE_ROWS + 1), *range(TILE_ROWS + UNROLL, 2 * TILE_ROWS + 1)]
    widths = (1, 2) if STRIP > LANES else (2,)
    return by_shape(f"weights_{element}_{resume}", heights, widths, body)


def _define(resume: bool = False, lone_row: bool = False) -> Any:
    @intrinsic
    def tile(
        _: Any, rows: Any, strips: Any, c: Any, a: Any, a_stride: Any, depth: Any,
        lines: Any, strip_size: Any, ahead: Any, ahead_gap: Any, pace: Any,
    ) -> Any:  # fmt: skip
        signature = types.none(_SIZE, _SIZE, c, a, _SIZE, _SIZE, lines, _SIZE, ahead, _SIZE, _SIZE)
        return signature, _codegen(lines.dtype, resume, lone_row)

    return tile


weight_tile = _define()
"""C[rows, SPAN] = A[rows, depth] @ one or two strips.

Meanwhile, for each strip, it prefetches pace * depth elements: from `ahead`, and from `ahead_gap` further on.
"""
resumed_tile = _define(resume=True)
"""The same, but it adds to C."""
row_tile = _define(lone_row=True)
"""`weight_tile` for one row and ROW_STRIPS strips. A core reads memory faster in more streams at once."""


@intrinsic
def widen(_: Any, lines: Any, count: Any, out: Any) -> Any:
    """Writes `count` lines of a strip as floats."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        with cgutils.for_range(builder, args[1]) as loop:
            source, target = (step(builder, base, loop.index, STRIP) for base in (args[0], args[2]))
            for number, vector in enumerate(read_line(builder, source, lines.dtype)):
                emit_store(builder, step(builder, target, number, LANES), vector)

    return types.none(lines, _SIZE, out), codegen
