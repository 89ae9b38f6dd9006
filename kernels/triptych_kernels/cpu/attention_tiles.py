"""The register tile on pages of keys and values."""

# mypy: allow-untyped-decorators

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from triptych_kernels.cpu.kv_elements import read_vector
from triptych_kernels.cpu.simd import I64, LANES, emit_load, emit_store
from triptych_kernels.cpu.target import TILE_ROWS, TILE_VECTORS
from triptych_kernels.cpu.tile import Tile, by_shape, prefetch, step
from triptych_kernels.paged_batch import PAGE

FIRST = TILE_ROWS + 1
"""As a tile's height: TILE_ROWS rows, and it leaves what it reads in `widened`, as floats that lie end to end."""
WARM = TILE_ROWS + 2
"""As a tile's height: TILE_ROWS rows, on what a FIRST tile has left. In their pages, lines would evict each other."""

_SIZE = types.int64
_WIDTHS = sorted({1, TILE_VECTORS})


def _page(builder: Any, base: Any, pages: Any, index: Any, page_stride: Any) -> Any:
    return step(builder, base, builder.sext(builder.load(step(builder, pages, index, 1)), I64), page_stride)


def _add_widened(builder: Any, tile: Tile, a: Any, a_stride: Any, widened: Any, depth: Any, vectors: int) -> None:
    with cgutils.for_range(builder, depth) as loop:
        start = step(builder, widened, loop.index, vectors * LANES)
        line = [emit_load(builder, step(builder, start, i, LANES)) for i in range(vectors)]
        tile.add(builder.gep(a, [loop.index]), a_stride, line)
    tile.save()


def _line(builder: Any, pointer_type: Any, addresses: list[Any], widened: Any, number: Any, height: int) -> list[Any]:
    """The vectors at these addresses as floats. They are the tile's line of that number."""
    line = [read_vector(builder, address, pointer_type.dtype) for address in addresses]
    start = step(builder, widened, number, len(line) * LANES)
    for i, vector in enumerate(line if height == FIRST else ()):
        emit_store(builder, step(builder, start, i, LANES), vector)
    return line


@intrinsic
def score_tile(
    _: Any, rows: Any, count: Any, scores: Any, stride: Any, queries: Any, query_stride: Any, dim: Any,
    keys: Any, page_stride: Any, pages: Any, next_pages: Any, values: Any, value_page_stride: Any, widened: Any,
) -> Any:  # fmt: skip
    """scores[rows, count * PAGE] = queries[rows, dim] @ the keys of 1 or TILE_VECTORS pages.

    Unless it is FIRST or WARM, it meanwhile prefetches their values, and the keys of as many `next_pages`.
    """
    pointer_type = keys

    def body(builder: Any, rows: int, count: int, *operands: Any) -> None:
        scores, stride, queries, query_stride, dim, *paged = operands
        keys, page_stride, pages, next_pages, values, value_page_stride, widened = paged
        columns = [_page(builder, keys, pages, i, page_stride) for i in range(count)]
        wanted = [_page(builder, keys, next_pages, i, page_stride) for i in range(count)]
        wanted += [_page(builder, values, pages, i, value_page_stride) for i in range(count)]
        tile = Tile(builder, scores, stride, min(rows, TILE_ROWS), count, resume=False)
        if rows == WARM:
            _add_widened(builder, tile, queries, query_stride, widened, dim, count)
            return
        with cgutils.for_range(builder, dim) as loop:
            for base in wanted if rows <= TILE_ROWS else ():
                prefetch(builder, step(builder, base, loop.index, PAGE))
            addresses = [step(builder, base, loop.index, PAGE) for base in columns]
            line = _line(builder, pointer_type, addresses, widened, loop.index, rows)
            tile.add(builder.gep(queries, [loop.index]), query_stride, line)
        tile.save()

    paged = keys, _SIZE, pages, pages, values, _SIZE, widened
    signature = types.none(_SIZE, _SIZE, scores, _SIZE, queries, _SIZE, _SIZE, *paged)
    return signature, by_shape("scores", range(1, WARM + 1), _WIDTHS, body)


@intrinsic
def value_tile(
    _: Any, rows: Any, vectors: Any, mixed: Any, mixed_stride: Any, weights: Any, stride: Any,
    values: Any, page_stride: Any, pages: Any, length: Any, widened: Any,
) -> Any:  # fmt: skip
    """mixed[rows, 16 * vectors] += weights[rows, length] @ those columns of the first `length` values in `pages`."""
    pointer_type = values

    def body(builder: Any, rows: int, vectors: int, *operands: Any) -> None:
        mixed, mixed_stride, weights, stride, values, page_stride, pages, length, widened = operands
        tile = Tile(builder, mixed, mixed_stride, min(rows, TILE_ROWS), vectors, resume=True)
        if rows == WARM:
            _add_widened(builder, tile, weights, stride, widened, length, vectors)
            return
        with cgutils.for_range_slice(builder, I64(0), length, I64(PAGE)) as (first, index):
            page = _page(builder, values, pages, index, page_stride)
            left = builder.sub(length, first)
            written = builder.select(builder.icmp_signed("<", left, I64(PAGE)), left, I64(PAGE))
            with cgutils.for_range(builder, written) as loop:
                key = builder.add(first, loop.index)
                start = step(builder, page, loop.index, LANES)
                addresses = [step(builder, start, i, PAGE * LANES) for i in range(vectors)]
                line = _line(builder, pointer_type, addresses, widened, key, rows)
                tile.add(builder.gep(weights, [key]), stride, line)
        tile.save()

    signature = types.none(_SIZE, _SIZE, mixed, _SIZE, weights, _SIZE, values, _SIZE, pages, _SIZE, widened)
    return signature, by_shape("values", range(1, WARM + 1), _WIDTHS, body)
