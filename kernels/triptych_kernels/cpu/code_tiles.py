"""The register tile on a quantized weight.

Its inputs are cut into segments, each within one group. The tile sums a segment's products with the bare codes,
starting from the zero point's share, and then adds the scaled sum to C. It does so for one row as for many, so a
token's result does not depend on its batch.

A row of A is a token's inputs as `prepare` leaves them, followed by what `prepare` returned for each segment.
"""

# mypy: allow-untyped-decorators

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from triptych_kernels.cpu import codes
from triptych_kernels.cpu.codes import READINGS, STEP
from triptych_kernels.cpu.simd import F32, FLOATS, I32, I64, LANES, emit_across, emit_load, emit_store, record_reader
from triptych_kernels.cpu.target import READS_FLOAT16, STRIP, TILE_ROWS, TILE_VECTORS
from triptych_kernels.cpu.tile import Tile, by_shape, forget_memory, prefetch, step
from triptych_kernels.cpu.weight_tiles import SPAN, read_line
from triptych_kernels.packed_weight import BITS, E2M1_RUN
from triptych_kernels.quantized_weight import Encoding

CARRIERS: dict[Encoding, Any] = {"uint4": np.uint32, "uint8": np.uint8, "e2m1": np.int32, "e4m3": np.int8}
"""A pointer to codes has one of these types only to choose the compiled code. Its offsets are in bytes."""
SCALE_CARRIERS = (types.int16, types.uint16, types.float32)
"""bfloat16, float16 and float32, as `read_line` knows them."""

_FIELDS = (
    "columns",
    "order",  # The address of int32 [columns], or zero: `PackedWeight.order`.
    "segments",
    "starts",  # The address of int32 [segments + 1]: each one's first column.
    "groups",  # The address of int32 [segments].
    "scales",  # The address of [strips, groups, STRIP].
    "scale_type",  # In SCALE_CARRIERS.
    "scale_strip_bytes",
    "scale_line_bytes",
    "zeros",  # The address of bfloat16 [strips, groups, STRIP], or of one line for all, with strides of zero.
    "zero_strip_bytes",
    "zero_line_bytes",
    "factors",  # The address of float32 [outputs], by which the finished sums are multiplied.
    "most_reading_tiles",  # As in `Reading`.
)
GROUPS = np.dtype([(name, np.int64) for name in _FIELDS])
"""All of a quantized weight but its codes, as kernels see it."""

LONGEST_SEGMENT = 128
FIXED_SEGMENTS: dict[Encoding, int] = {"e2m1": E2M1_RUN}
"""The encodings whose segments are all of one length, so that the tile need not look them up."""
WIDE_DEPTH = 128
"""Lines of each strip that `widen` may write."""

_ENCODINGS = {from_dtype(np.dtype(carrier)): encoding for encoding, carrier in CARRIERS.items()}
_SIZE = types.int64
_STRIP_VECTORS = STRIP // LANES
_CACHE_LINE = 64
_CODE_BYTES_AHEAD = 2048


class _Ahead(NamedTuple):
    """How far on a tile prefetches. Past the end of a strip, it skips to the strip that is read next in its place."""

    groups: Any
    strips: Any


class _Groups:
    """Reads a GROUPS record, and what it points to."""

    def __init__(self, builder: Any, record: Any) -> None:
        self._builder = builder
        numbers = builder.bitcast(record, I64.as_pointer())
        self.fields = {name: builder.load(step(builder, numbers, i, 1), typ=I64) for i, name in enumerate(_FIELDS)}

    def entry(self, table: str, index: Any) -> Any:
        builder = self._builder
        address = builder.gep(builder.inttoptr(self.fields[table], I32.as_pointer()), [index])
        return builder.sext(builder.load(address, typ=I32), I64)

    def extent(self, segment: Any, encoding: Encoding) -> tuple[Any, Any]:
        """A segment's first column and its length."""
        builder = self._builder
        if length := FIXED_SEGMENTS.get(encoding):
            return builder.mul(segment, I64(length)), I64(length)
        start = self.entry("starts", segment)
        return start, builder.sub(self.entry("starts", builder.add(segment, I64(1))), start)

    def lines(self, kind: str, strips: Sequence[Any], group: Any, ahead: _Ahead) -> list[Any]:
        """The address of each strip's line of "scale" or "zero". It prefetches those of a later group."""
        builder = self._builder
        line_bytes, strip_bytes = self.fields[f"{kind}_line_bytes"], self.fields[f"{kind}_strip_bytes"]
        first = step(builder, builder.inttoptr(self.fields[f"{kind}s"], cgutils.voidptr_t), group, line_bytes)
        wanted = step(builder, step(builder, first, ahead.groups, line_bytes), ahead.strips, strip_bytes)
        for strip in strips:
            prefetch(builder, step(builder, wanted, strip, strip_bytes))
        return [step(builder, first, strip, strip_bytes) for strip in strips]


def _floats(builder: Any, lines: Sequence[Any], carrier: Any) -> list[Any]:
    element = ir.IntType(carrier.bitwidth).as_pointer()
    return [vector for line in lines for vector in read_line(builder, builder.bitcast(line, element), carrier)]


def _save_scaled(builder: Any, tile: Tile, scale_type: Any, lines: Sequence[Any]) -> None:
    """Branches on the type of the scales, so that one compiled tile serves them all."""
    done = builder.append_basic_block("saved")
    switch = builder.switch(scale_type, done)
    for number, carrier in enumerate(SCALE_CARRIERS):
        if carrier == types.uint16 and not READS_FLOAT16:
            continue
        case = builder.append_basic_block(f"scales_{carrier}")
        switch.add_case(I64(number), case)
        builder.position_at_end(case)
        tile.save(_floats(builder, lines, carrier))
        forget_memory(builder)  # Or the cases would share their ends, with every scale in a register.
        builder.branch(done)
    builder.position_at_end(done)


def _input_bytes(encoding: Encoding) -> int:
    """Of a strip's codes."""
    return STRIP * BITS[encoding] // 8


def _code_lines(builder: Any, encoding: Encoding, strips: Sequence[Any], column: Any) -> Iterator[Sequence[Any]]:
    """The lines of a step, from pointers to the strips' codes."""
    addresses = [step(builder, strip, column, _input_bytes(encoding)) for strip in strips]
    vectors = [codes.read(builder, encoding, address, v) for address in addresses for v in range(_STRIP_VECTORS)]
    return zip(*vectors, strict=True)


def _add_codes(
    builder: Any, tile: Tile, encoding: Encoding, strips: Sequence[Any], column: Any, a: Any, a_stride: Any
) -> None:
    """Adds a step's lines. An E2M1 look-up holds its register for half a step, so pairs of strips take turns."""
    together = 2 if encoding == "e2m1" else len(strips)
    turns = {
        i: _code_lines(builder, encoding, strips[i : i + together], column) for i in range(0, len(strips), together)
    }
    for half in (range(STEP // 2), range(STEP // 2, STEP)):
        for first_strip, lines in turns.items():
            for i in half:
                tile.add(step(builder, a, i, 1), a_stride, next(lines), first_strip * _STRIP_VECTORS)
                forget_memory(builder)


def _add_widened(builder: Any, tile: Tile, strips: Sequence[Any], first_line: Any, a: Any, a_stride: Any) -> None:
    for i in range(STEP):
        addresses = [step(builder, strip, builder.add(first_line, I64(i)), STRIP) for strip in strips]
        tile.add(step(builder, a, i, 1), a_stride, _floats(builder, addresses, types.float32))


def _codegen(encoding: Encoding, heights: Sequence[int], widths: Sequence[int], widened: bool) -> Callable[..., None]:
    input_bytes = _input_bytes(encoding)

    def body(builder: Any, rows: int, strips: int, *operands: Any) -> None:
        c, a, record, weight, first_strip, first_segment, end_segment, wide = operands
        groups = _Groups(builder, record)
        columns = groups.fields["columns"]
        a_stride = builder.add(columns, groups.fields["segments"])
        strip_bytes = builder.mul(columns, I64(input_bytes))
        first_column = groups.entry("starts", first_segment)
        columns_ahead = WIDE_DEPTH if widened else _CODE_BYTES_AHEAD // input_bytes
        groups_ahead = builder.udiv(builder.mul(groups.fields["segments"], I64(columns_ahead)), columns)
        at_once = strips if TILE_VECTORS > 1 or rows <= 2 else 1
        with cgutils.for_range_slice(builder, I64(0), I64(strips), I64(at_once)) as (first, _):
            places = [builder.add(first, I64(i)) for i in range(at_once)]
            numbers = [builder.add(first_strip, place) for place in places]
            code_strips = [step(builder, builder.bitcast(weight, cgutils.voidptr_t), n, strip_bytes) for n in numbers]
            wide_strips = [step(builder, wide, place, WIDE_DEPTH * STRIP) for place in places]
            with cgutils.for_range_slice(builder, first_segment, end_segment, I64(1)) as (segment, _):
                start, length = groups.extent(segment, encoding)
                group = groups.entry("groups", segment)
                is_past = builder.icmp_signed(">=", builder.add(start, I64(columns_ahead)), columns)
                ahead = _Ahead(groups_ahead, builder.select(is_past, I64(strips - 1), I64(0)))
                wanted = [step(builder, strip, ahead.strips, strip_bytes) for strip in code_strips]
                vectors = at_once * _STRIP_VECTORS
                tile = Tile(builder, step(builder, c, first, STRIP), SPAN, rows, vectors, False)
                zero_share = builder.gep(a, [builder.add(columns, segment)])
                if encoding in ("uint4", "uint8"):
                    zeros = groups.lines("zero", numbers, group, ahead)
                    tile.add(zero_share, a_stride, _floats(builder, zeros, types.int16))
                elif zero := READINGS[encoding].zero:
                    tile.add(zero_share, a_stride, [FLOATS([zero] * LANES)] * vectors)
                with cgutils.for_range_slice(builder, I64(0), length, I64(STEP)) as (place, _):
                    column = builder.add(start, place)
                    for base in wanted:
                        later = step(builder, base, builder.add(column, I64(columns_ahead)), input_bytes)
                        for offset in range(0, STEP * input_bytes, _CACHE_LINE):
                            prefetch(builder, step(builder, later, offset, 1))
                    inputs = builder.gep(a, [column])
                    if widened:
                        _add_widened(builder, tile, wide_strips, builder.sub(column, first_column), inputs, a_stride)
                    else:
                        _add_codes(builder, tile, encoding, code_strips, column, inputs, a_stride)
                scales = groups.lines("scale", numbers, group, ahead)
                _save_scaled(builder, tile, groups.fields["scale_type"], scales)

    return by_shape(f"codes_{encoding}_{widened}", heights, widths, body)


def _define(heights: Sequence[int], widths: Sequence[int], widened: bool = False) -> Any:
    @intrinsic
    def tile(
        _: Any, rows: Any, strips: Any, c: Any, a: Any, groups: Any, weight: Any,
        first_strip: Any, first_segment: Any, end_segment: Any, wide: Any,
    ) -> Any:  # fmt: skip
        signature = types.none(_SIZE, _SIZE, c, a, groups, weight, _SIZE, _SIZE, _SIZE, wide)
        return signature, _codegen(_ENCODINGS[weight.dtype], heights, widths, widened)

    return tile


_HEIGHTS = range(1, TILE_ROWS + 1)
_WIDTHS = (1, 2) if STRIP > LANES else (2,)

code_tile = _define(_HEIGHTS, _WIDTHS)
"""C[rows, SPAN] += some segments of A @ one or two strips, whose codes it widens in registers."""
row_tile = _define([1], [4])
"""The same for one row and four strips, which gives it enough independent sums."""
wide_tile = _define(_HEIGHTS, _WIDTHS, widened=True)
"""The same as `code_tile`, from the lines that `widen` has written to `wide` for these segments."""


@intrinsic
def widen(_: Any, weight: Any, first: Any, count: Any, out: Any) -> Any:
    """Writes `count` lines of codes as floats. `first` counts lines from the start of the first strip."""
    encoding = _ENCODINGS[weight.dtype]

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        strip = step(builder, builder.bitcast(args[0], cgutils.voidptr_t), args[1], _input_bytes(encoding))
        with cgutils.for_range_slice(builder, I64(0), args[2], I64(STEP)) as (column, _):
            home = step(builder, args[3], column, STRIP)
            vectors = (vector for line in _code_lines(builder, encoding, [strip], column) for vector in line)
            for number, vector in enumerate(vectors):
                emit_store(builder, step(builder, home, number, LANES), vector)

    return types.none(weight, _SIZE, _SIZE, out), codegen


@intrinsic
def prepare(_: Any, weight: Any, x: Any, count: Any, out: Any) -> Any:
    """Writes a segment's inputs in the form that `Reading` says. Returns what a zero point of 1 adds to a sum."""
    reading = READINGS[_ENCODINGS[weight.dtype]]
    floats = ir.VectorType(F32, STEP)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = cgutils.alloca_once_value(builder, floats(None))
        with cgutils.for_range_slice(builder, I64(0), args[2], I64(STEP)) as (column, _):
            values = emit_load(builder, builder.gep(args[1], [column]), floats)
            values = builder.shuffle_vector(values, values, ir.VectorType(I32, STEP)(reading.inputs))
            emit_store(builder, builder.gep(args[3], [column]), builder.fmul(values, floats(reading.input_factors)))
            builder.store(builder.fadd(builder.load(sums), values), sums)
        return builder.fmul(
            emit_across(builder, builder.load(sums), builder.fadd), F32(-codes.INPUT_GAIN * reading.unit)
        )

    return types.float32(weight, x, _SIZE, out), codegen


groups_at = record_reader(GROUPS)
