"""Rounds the columns of a tile's sums into the two strips that `dot_tiles` reads as weights.

Each lane of a register is one column, so nothing here crosses lanes.
"""

# mypy: allow-untyped-decorators

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from triptych_kernels.cpu.dot_rows import ROUNDER, bfloat16_bits, larger
from triptych_kernels.cpu.dot_tiles import GROUP_LINES, GROUP_WORDS
from triptych_kernels.cpu.dots import DOTS, Dot
from triptych_kernels.cpu.simd import F32, I32, I64, emit_call, emit_load, emit_store
from triptych_kernels.cpu.target import STRIP
from triptych_kernels.cpu.tile import step
from triptych_kernels.cpu.weight_tiles import SPAN
from triptych_kernels.rounding import GROUP, LEAST_SCALE, MOST_CODE, MOST_MULTIPLE, MOST_NORM, SIGNS

_ROUNDER_BITS = 0x4B400000


class _Columns:
    """Writes the code for one register's columns, from `source` to `lines`."""

    def __init__(self, builder: Any, dot: Dot, source: Any, lines: Any) -> None:
        self._builder = builder
        self._dot = dot
        self._source = source
        self._lines = lines
        self._floats = ir.VectorType(F32, dot.lanes)
        self._words = ir.VectorType(I32, dot.lanes)

    def to_bfloat16(self, groups: Any) -> None:
        builder = self._builder
        with cgutils.for_range(builder, builder.mul(groups, I64(GROUP_WORDS))) as loop:
            low, high = (bfloat16_bits(builder, x) for x in self._inputs(loop.index, 2))
            word = builder.or_(low, builder.shl(high, self._word(16)))
            emit_store(builder, step(builder, self._lines, loop.index, STRIP), word)

    def to_int8(self, groups: Any) -> None:
        """The unit is a share of the scales' sum, which unlike their largest keeps a NaN."""
        builder = self._builder
        total = cgutils.alloca_once_value(builder, self._floats(None))
        with cgutils.for_range(builder, groups) as loop:
            rotated = self._rotate(self._inputs(loop.index, GROUP))
            scale = self._scale(rotated)
            factor = builder.fdiv(self._float(1), scale)
            for line in range(GROUP_WORDS):
                emit_store(builder, self._line(loop.index, line), self._codes(rotated[4 * line : 4 * line + 4], factor))
            emit_store(builder, self._line(loop.index, GROUP_WORDS), scale)
            builder.store(builder.fadd(builder.load(total), scale), total)
        unit = builder.fmul(builder.load(total), self._float(1 / MOST_MULTIPLE))
        emit_store(builder, self._line(groups, 0), builder.fmul(unit, self._float(1 / GROUP)))
        factor = builder.fdiv(self._float(1), unit)
        with cgutils.for_range(builder, groups) as loop:
            home = self._line(loop.index, GROUP_WORDS)
            shifted = self._call("fmuladd", emit_load(builder, home, self._floats), factor, self._float(ROUNDER))
            if self._dot.sums == "int16":
                low = builder.and_(builder.bitcast(shifted, self._words), self._word(0xFFFF))
                emit_store(builder, home, builder.or_(low, builder.shl(low, self._word(16))))
            else:
                emit_store(builder, home, builder.fsub(shifted, self._float(ROUNDER)))

    def _rotate(self, inputs: list[Any]) -> list[Any]:
        builder = self._builder
        x = [each if sign > 0 else builder.fneg(each) for each, sign in zip(inputs, SIGNS, strict=True)]

        def transform(part: list[Any]) -> list[Any]:
            if len(part) == 1:
                return part
            halves = transform(part[: len(part) // 2]), transform(part[len(part) // 2 :])
            return [*map(builder.fadd, *halves), *map(builder.fsub, *halves)]

        return transform(x)

    def _scale(self, rotated: list[Any]) -> Any:
        builder = self._builder
        most = functools.partial(larger, builder)
        squares = [builder.fmul(x, x) for x in rotated]
        norms = (_tree(builder.fadd, [x for i, x in enumerate(squares) if i // 2 % 2 == half]) for half in range(2))
        by_norm = builder.fmul(most(*norms), self._float(MOST_NORM**-2))
        by_peak = builder.fmul(_tree(most, squares), self._float(MOST_CODE**-2))
        return most(self._float(LEAST_SCALE), self._call("sqrt", most(by_peak, by_norm)))

    def _codes(self, rotated: list[Any], factor: Any) -> Any:
        """Four inputs' word. Each is rounded with 128 added, so that none borrows from the next."""
        builder = self._builder
        word = self._word(-_ROUNDER_BITS * 0x01010101)
        for byte, x in enumerate(rotated):
            bits = builder.bitcast(self._call("fmuladd", x, factor, self._float(ROUNDER + 128)), self._words)
            word = builder.add(word, builder.shl(bits, self._word(8 * byte)))
        return builder.xor(word, self._word((128 - self._dot.weight_zero) * 0x01010101))

    def _inputs(self, number: Any, count: int) -> list[Any]:
        first = step(self._builder, self._source, number, count * SPAN)
        return [emit_load(self._builder, step(self._builder, first, i, SPAN), self._floats) for i in range(count)]

    def _line(self, group: Any, line: int) -> Any:
        return step(self._builder, step(self._builder, self._lines, group, GROUP_LINES["int8"] * STRIP), line, STRIP)

    def _call(self, name: str, *operands: Any) -> Any:
        return emit_call(self._builder, f"llvm.{name}.v{self._dot.lanes}f32", self._floats, *operands)

    def _float(self, value: float) -> Any:
        return self._floats([float(value)] * self._dot.lanes)

    def _word(self, value: int) -> Any:
        return self._words([value % 2**32] * self._dot.lanes)


def _tree(combine: Any, values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else combine(*(_tree(combine, values[first::2]) for first in range(2)))


@intrinsic(prefer_literal=True)
def round_columns(_: Any, feature: Any, source: Any, groups: Any, strips: Any, strip_size: Any) -> Any:
    """`source` is whole groups of rows of SPAN floats. A constant names the instruction."""
    dot = DOTS[feature.literal_value]

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _, source, groups, strips, strip_size = args
        with cgutils.for_range_slice(builder, I64(0), I64(SPAN), I64(dot.lanes)) as (column, _):
            strip = step(builder, strips, builder.udiv(column, I64(STRIP)), strip_size)
            lines = step(builder, strip, builder.urem(column, I64(STRIP)), 1)
            columns = _Columns(builder, dot, step(builder, source, column, 1), lines)
            (columns.to_int8 if dot.rounding == "int8" else columns.to_bfloat16)(groups)

    return types.none(feature, source, types.int64, strips, types.int64), codegen
