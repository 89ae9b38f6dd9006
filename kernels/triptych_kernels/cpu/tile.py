"""The register tile: the inner loop of both matrix products and attention.

It computes C[rows, 16 * vectors] += A[rows, depth] @ B[depth, 16 * vectors], with C in registers.
Every element is summed in order of depth whatever the tile's shape, so a token's result does not depend
on what it is batched with. The functions here run at compile time and write LLVM's instructions.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from triptych_kernels.cpu.simd import (
    F32,
    FLOATS,
    I32,
    I64,
    LANES,
    emit_call,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)
from triptych_kernels.cpu.target import FULL_PANEL_ROWS, TILE_ROWS
from triptych_kernels.interface import PAGE

# numba has no 16-bit floats, so arrays of them travel as integers.
BFLOAT16, FLOAT16 = types.int16, types.uint16
_SIZE = types.int64


def _step(builder: Any, base: Any, index: Any, stride: Any) -> Any:
    """base + index * stride."""
    index, stride = (I64(n) if isinstance(n, int) else n for n in (index, stride))
    return builder.gep(base, [builder.mul(index, stride)])


def _prefetch(builder: Any, address: Any) -> None:
    """For reading, into L2. Any address is safe."""
    pointer = builder.bitcast(address, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def _widen(builder: Any, address: Any, element: Any) -> Any:
    """16 elements of B as floats."""
    if element == FLOAT16:
        return builder.fpext(emit_load(builder, address, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    if element != BFLOAT16:
        return emit_load(builder, address)
    # Word i holds element i in its low half and element i + 8 in its high half.
    words = ir.VectorType(I32, LANES // 2)
    pairs = emit_load(builder, address, words)
    low, high = builder.shl(pairs, words([16] * 8)), builder.and_(pairs, words([-65536] * 8))
    in_order = ir.VectorType(I32, LANES)(list(range(LANES)))
    return builder.bitcast(builder.shuffle_vector(low, high, in_order), FLOATS)


class _Tile:
    """The sums of one tile of C, from zero or from what C holds."""

    def __init__(self, builder: Any, c: Any, c_stride: Any, rows: int, vectors: int, resume: bool) -> None:
        self._builder = builder
        self._homes = [
            [_step(builder, _step(builder, c, row, c_stride), vector, LANES) for vector in range(vectors)]
            for row in range(rows)
        ]
        self._sums = [
            [cgutils.alloca_once_value(builder, emit_load(builder, h) if resume else FLOATS(None)) for h in row]
            for row in self._homes
        ]

    def add(self, a: Any, a_stride: Any, line: list[Any]) -> None:
        """Adds the outer product of a column of A and a line of B."""
        builder = self._builder
        for row, sums in enumerate(self._sums):
            factor = emit_splat(builder, builder.load(_step(builder, a, row, a_stride), typ=F32))
            for total, vector in zip(sums, line, strict=True):
                builder.store(emit_fma(builder, factor, vector, builder.load(total)), total)

    def save(self) -> None:
        for homes, sums in zip(self._homes, self._sums, strict=True):
            for home, total in zip(homes, sums, strict=True):
                emit_store(self._builder, home, self._builder.load(total))


def _for_each_height(name: str, body: Callable[..., None]) -> Callable[..., None]:
    """Code that calls `body`'s version for the height in its first argument.

    Each version is a function of its own: inlined, it would share registers with the caller's loops.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        height, *operands = args
        done = builder.append_basic_block("done")
        switch = builder.switch(height, done)
        for rows in range(1, TILE_ROWS + 1):
            kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
            function = cgutils.get_or_insert_function(builder.module, kind, f"{name}_{rows}")
            if function.is_declaration:
                function.linkage = "internal"
                function.attributes.add("noinline")
                inner = ir.IRBuilder(function.append_basic_block("entry"))
                body(inner, rows, *function.args)
                inner.ret_void()
            case = builder.append_basic_block(f"rows{rows}")
            switch.add_case(I64(rows), case)
            builder.position_at_end(case)
            builder.call(function, operands)
            builder.branch(done)
        builder.position_at_end(done)

    return codegen


@intrinsic
def weight_tile(_: Any, rows: Any, c: Any, a: Any, depth: Any, panel: Any, ahead: Any, pace: Any) -> Any:
    """C[rows, 32] = A[rows, depth] @ panel. Meanwhile it prefetches 2 * pace * depth elements from `ahead`."""
    element = panel.dtype

    def body(builder: Any, rows: int, c: Any, a: Any, depth: Any, panel: Any, ahead: Any, pace: Any) -> None:
        vectors = 2 if rows <= FULL_PANEL_ROWS else 1
        half_size, ahead_size = builder.mul(depth, I64(LANES)), builder.mul(depth, pace)
        with cgutils.for_range(builder, I64(2 // vectors)) as outer:
            halves = [builder.add(outer.index, I64(vector)) for vector in range(vectors)]
            columns = [_step(builder, panel, half, half_size) for half in halves]
            wanted = [_step(builder, ahead, half, ahead_size) for half in halves]
            tile = _Tile(builder, _step(builder, c, outer.index, LANES), 2 * LANES, rows, vectors, resume=False)
            with cgutils.for_range(builder, depth) as loop:
                for base in wanted:
                    _prefetch(builder, _step(builder, base, loop.index, pace))
                line = [_widen(builder, _step(builder, base, loop.index, LANES), element) for base in columns]
                tile.add(builder.gep(a, [loop.index]), depth, line)
            tile.save()

    return types.none(_SIZE, c, a, _SIZE, panel, ahead, _SIZE), _for_each_height(f"weights_{element}", body)


def _page(builder: Any, base: Any, pages: Any, index: Any, page_stride: Any) -> Any:
    return _step(builder, base, builder.sext(builder.load(builder.gep(pages, [index])), I64), page_stride)


@intrinsic
def score_tile(
    _: Any, rows: Any, scores: Any, stride: Any, queries: Any, dim: Any,
    keys: Any, page_stride: Any, pages: Any, count: Any, values: Any, value_page_stride: Any,
) -> Any:  # fmt: skip
    """scores[rows, count * PAGE] = queries[rows, dim] @ the keys of `count` pages.

    A short tile is a decode's, which finds its pages cold, so it prefetches the next keys and these values.
    """

    def body(builder: Any, rows: int, *operands: Any) -> None:
        scores, stride, queries, dim, keys, page_stride, pages, count, values, value_page_stride = operands
        with cgutils.for_range(builder, count) as outer:
            page = _page(builder, keys, pages, outer.index, page_stride)
            following = builder.add(outer.index, I64(1))
            following = builder.select(builder.icmp_signed("<", following, count), following, outer.index)
            wanted = [
                _page(builder, keys, pages, following, page_stride),
                _page(builder, values, pages, outer.index, value_page_stride),
            ]
            tile = _Tile(builder, _step(builder, scores, outer.index, PAGE), stride, rows, 1, resume=False)
            with cgutils.for_range(builder, dim) as loop:
                for base in wanted if rows < TILE_ROWS else ():
                    _prefetch(builder, _step(builder, base, loop.index, PAGE))
                line = emit_load(builder, _step(builder, page, loop.index, PAGE))
                tile.add(builder.gep(queries, [loop.index]), dim, [line])
            tile.save()

    signature = types.none(_SIZE, scores, _SIZE, queries, _SIZE, keys, _SIZE, pages, _SIZE, values, _SIZE)
    return signature, _for_each_height("scores", body)


@intrinsic
def value_tile(
    _: Any, rows: Any, mixed: Any, mixed_stride: Any, weights: Any, stride: Any,
    values: Any, page_stride: Any, pages: Any, length: Any,
) -> Any:  # fmt: skip
    """mixed[rows, 16] += weights[rows, length] @ 16 columns of the first `length` values in `pages`."""

    def body(builder: Any, rows: int, *operands: Any) -> None:
        mixed, mixed_stride, weights, stride, values, page_stride, pages, length = operands
        tile = _Tile(builder, mixed, mixed_stride, rows, 1, resume=True)
        with cgutils.for_range_slice(builder, I64(0), length, I64(PAGE)) as (first, index):
            page, left = _page(builder, values, pages, index, page_stride), builder.sub(length, first)
            written = builder.select(builder.icmp_signed("<", left, I64(PAGE)), left, I64(PAGE))
            with cgutils.for_range(builder, written) as loop:
                line = emit_load(builder, _step(builder, page, loop.index, LANES))
                tile.add(builder.gep(weights, [builder.add(first, loop.index)]), stride, [line])
        tile.save()

    signature = types.none(_SIZE, mixed, _SIZE, weights, _SIZE, values, _SIZE, pages, _SIZE)
    return signature, _for_each_height("values", body)
