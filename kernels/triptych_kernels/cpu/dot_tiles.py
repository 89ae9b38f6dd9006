"""The register tile on a dot-product instruction.

Inputs are taken in groups of GROUP_WORDS words: 32 of int8, or 16 of bfloat16. For each group in turn,

- a strip of weights has a line of STRIP words for each of the group's words. In int8, a line of multiples follows.
- a tile of rows has each row's words. In int8, the word that its sums start from and its scale follow.

An int8 strip ends with a line of units. A weight's scale is its group's multiple of its output's unit, because AVX2 can
multiply by an integer for free as it widens a sum.

A group's integer sums are exact, and are scaled and added in order of group. So a row's result depends neither on its
batch nor on which integer instruction is used.
"""

# mypy: allow-untyped-decorators

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from triptych_kernels.cpu.dots import DOTS, Dot
from triptych_kernels.cpu.simd import F32, I32, I64, emit_call, emit_load, emit_store
from triptych_kernels.cpu.target import STRIP, TILE_ROWS
from triptych_kernels.cpu.tile import by_shape, forget_memory, prefetch, step
from triptych_kernels.cpu.weight_tiles import ROW_STRIPS, SPAN

GROUP_WORDS = 8
GROUP_INPUTS = {"int8": 4 * GROUP_WORDS, "bfloat16": 2 * GROUP_WORDS}
GROUP_LINES = {"int8": GROUP_WORDS + 1, "bfloat16": GROUP_WORDS}
ROW_WORDS = {"int8": GROUP_WORDS + 2, "bfloat16": GROUP_WORDS}
START, SCALE = GROUP_WORDS, GROUP_WORDS + 1  # Among a row's words.

_SIZE = types.int64


class _Tile:
    """Writes the code that sums `rows` by some strips, which are few enough for the sums to stay in registers."""

    def __init__(self, builder: Any, dot: Dot, rows: int, strips: int, c: Any) -> None:
        self._builder = builder
        self._dot = dot
        self._words = ir.VectorType(I32, dot.lanes)
        self._floats = ir.VectorType(F32, dot.lanes)
        columns = range(0, strips * STRIP, dot.lanes)
        self._homes = [[step(builder, c, row * SPAN + column, 1) for column in columns] for row in range(rows)]
        self._sums = [[cgutils.alloca_once(builder, dot.sum_type) for _ in columns] for _ in range(rows)]
        for row in range(rows):
            for home, total in zip(self._homes[row], self._sums[row], strict=True):
                emit_store(builder, home if dot.rounding == "int8" else total, self._floats(None))

    def add_group(self, a: Any, strips: list[Any], wanted: list[Any], pace: Any) -> None:
        builder, dot = self._builder, self._dot
        rows = [step(builder, a, row, ROW_WORDS[dot.rounding]) for row in range(len(self._sums))]
        for line in range(GROUP_LINES[dot.rounding]):
            for base in wanted:
                prefetch(builder, step(builder, base, line, pace))
            if line < GROUP_WORDS:
                self._add_line(rows, line, self._line(strips, line, self._words))
            else:
                self._add_scaled(rows, self._line(strips, line, self._words))

    def save(self, strip_ends: list[Any]) -> None:
        builder = self._builder
        for homes, sums in zip(self._homes, self._sums, strict=True):
            if self._dot.rounding == "int8":
                for home, units in zip(homes, self._line(strip_ends, 0, self._floats), strict=True):
                    emit_store(builder, home, builder.fmul(emit_load(builder, home, self._floats), units))
            else:
                for home, total in zip(homes, sums, strict=True):
                    emit_store(builder, home, builder.load(total))

    def _add_line(self, rows: list[Any], line: int, weights: list[Any]) -> None:
        builder, dot = self._builder, self._dot
        for row, sums in zip(rows, self._sums, strict=True):
            inputs = self._broadcast(row, line, self._words)
            for total, vector in zip(sums, weights, strict=True):
                if line == 0 and dot.rounding == "int8":
                    before = builder.bitcast(self._broadcast(row, START, self._words), dot.sum_type)
                else:
                    before = builder.load(total)
                builder.store(dot.emit(builder, before, vector, inputs), total)

    def _add_scaled(self, rows: list[Any], multiples: list[Any]) -> None:
        """Adds a group's integer sums to C."""
        builder = self._builder
        for row, homes, sums in zip(rows, self._homes, self._sums, strict=True):
            scale = self._broadcast(row, SCALE, self._floats)
            for home, total, multiple in zip(homes, sums, multiples, strict=True):
                operands = self._times(builder.load(total), multiple), scale, emit_load(builder, home, self._floats)
                emit_store(
                    builder, home, emit_call(builder, f"llvm.fma.v{self._dot.lanes}f32", self._floats, *operands)
                )
                forget_memory(builder)

    def _times(self, sums: Any, multiples: Any) -> Any:
        """The product as floats. A word of `multiples` is a float or, for sums of int16, the same int16 twice."""
        builder, lanes = self._builder, self._dot.lanes
        if self._dot.sums == "int32":
            return builder.fmul(builder.sitofp(sums, self._floats), builder.bitcast(multiples, self._floats))
        wide = ir.VectorType(I32, 2 * lanes)  # LLVM makes one vpmaddwd of this.
        products = builder.mul(builder.sext(sums, wide), builder.sext(builder.bitcast(multiples, sums.type), wide))
        halves = (builder.shuffle_vector(products, products, self._words([*range(i, 2 * lanes, 2)])) for i in (0, 1))
        return builder.sitofp(builder.add(*halves), self._floats)

    def _line(self, strips: list[Any], line: int, kind: Any) -> list[Any]:
        offsets = range(line * STRIP, (line + 1) * STRIP, self._dot.lanes)
        return [emit_load(self._builder, step(self._builder, base, i, 1), kind) for base in strips for i in offsets]

    def _broadcast(self, row: Any, word: int, kind: Any) -> Any:
        builder = self._builder
        first = builder.insert_element(
            kind(None), emit_load(builder, step(builder, row, word, 1), kind.element), I32(0)
        )
        return builder.shuffle_vector(first, first, self._words(None))


def emit_tile(dot: Dot, builder: Any, rows: int, strips: int, *operands: Any) -> None:
    """C[rows, SPAN] = a tile of rows @ some strips. Meanwhile it prefetches `pace` words a line, from `ahead`."""
    c, a, groups, lines, strip_size, ahead, pace = operands
    at_once = strips if dot.lanes == 16 or rows <= 2 else 1
    group_lines = GROUP_LINES[dot.rounding]
    with cgutils.for_range_slice(builder, I64(0), I64(strips), I64(at_once)) as (first, _):
        tile = _Tile(builder, dot, rows, at_once, step(builder, c, first, STRIP))
        numbers = [builder.add(first, I64(i)) for i in range(at_once)]
        starts = [step(builder, lines, number, strip_size) for number in numbers]
        with cgutils.for_range(builder, groups) as loop:
            line = builder.mul(loop.index, I64(group_lines))
            weights = [step(builder, base, line, STRIP) for base in starts]
            wanted = [step(builder, step(builder, ahead, n, strip_size), line, pace) for n in numbers]
            tile.add_group(step(builder, a, loop.index, TILE_ROWS * ROW_WORDS[dot.rounding]), weights, wanted, pace)
        tile.save([step(builder, base, groups, I64(group_lines * STRIP)) for base in starts])


def _define(name: str, heights: range, widths: tuple[int, ...]) -> Any:
    @intrinsic(prefer_literal=True)
    def tile(
        _: Any, feature: Any, rows: Any, strips: Any, c: Any, a: Any, groups: Any,
        lines: Any, strip_size: Any, ahead: Any, pace: Any,
    ) -> Any:  # fmt: skip
        dot = DOTS[feature.literal_value]
        shaped = by_shape(f"{name}_{dot.feature}", heights, widths, functools.partial(emit_tile, dot))
        signature = types.none(feature, _SIZE, _SIZE, c, a, _SIZE, lines, _SIZE, ahead, _SIZE)
        return signature, lambda context, builder, _, args: shaped(context, builder, signature, args[1:])

    return tile


dot_tile = _define("dots", range(1, TILE_ROWS + 1), (1, 2) if STRIP == 32 else (2,))
"""`emit_tile` for the instruction that a constant names, and one or two strips."""
dot_row_tile = _define("dot_row", range(1, 2), (ROW_STRIPS,))
"""The same for one row and ROW_STRIPS strips."""
