"""Paged attention with grouped queries. The cache is [pages, kv_heads, PAGE, head_dim].

A program takes one KV head of one task, as `attention_tasks` describes those. It reads each key once for the whole
group of query heads. A task that has only a split of its rows' keys leaves a partial result for `merge_splits`.
"""

import triton
import triton.language as tl

from triptych_kernels.cuda.attention_tasks import Task

_TASK_SIZE = tl.constexpr(len(Task._fields))


@triton.jit
def _task(tasks: tl.tensor, number: tl.tensor) -> tuple[tl.tensor, ...]:
    """The fields of a `Task`."""
    task = tasks + number * _TASK_SIZE
    return (
        tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3),
        tl.load(task + 4), tl.load(task + 5), tl.load(task + 6), tl.load(task + 7),
    )  # fmt: skip


@triton.jit
def _attend_to_chunk(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor,
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, pages: tl.tensor,
    first_key: int, end_key: int, row_firsts: tl.tensor, row_ends: tl.tensor, scale_log2: float,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One step of the online softmax, over KEYS keys. Unless MASKED, every row sees them all."""
    places = first_key + tl.arange(0, KEYS)
    dims = tl.arange(0, query.shape[1])
    readable = (dims < DIM)[None, :]
    if MASKED:
        page = tl.load(pages + places // PAGE, mask=places < end_key, other=0)
        readable &= (places < end_key)[:, None]
    else:
        page = tl.load(pages + places // PAGE)
    slots = (page.to(tl.int64) * (KV_HEADS * PAGE * DIM))[:, None] + (tl.arange(0, KEYS) % PAGE * DIM)[:, None] + dims
    key = tl.load(keys + slots, mask=readable, other=0.0).to(query.dtype)
    value = tl.load(values + slots, mask=readable, other=0.0).to(query.dtype)
    scores = tl.dot(query, tl.trans(key), input_precision="ieee")
    if MASKED:
        visible = (row_firsts[:, None] <= places[None, :]) & (places[None, :] < row_ends[:, None])
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale_log2)
    weights = tl.exp2(scores * scale_log2 - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(query.dtype), value, mixed * fade[:, None], input_precision="ieee")
    return new_peak, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def attend(
    queries: tl.tensor,  # [tokens, KV_HEADS * GROUP, DIM]
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,  # Like `queries`.
    partials: tl.tensor,  # float32 [parts, KV_HEADS, ROWS, DIM]
    log_totals: tl.tensor,  # float32 [parts, KV_HEADS, ROWS]: log2 of the softmax's denominator.
    tasks: tl.tensor,
    first_keys: tl.tensor,
    end_keys: tl.tensor,
    page_table: tl.tensor,
    scale_log2: float,
    value_scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CLEAR_LOOP: tl.constexpr,
) -> None:
    """With CLEAR_LOOP, the keys that every row sees get a loop of their own, which needs no masks."""
    start, tokens, first_row, table_start, first_key, end_key, splits, part = _task(tasks, tl.program_id(0) // KV_HEADS)
    kv_head = tl.program_id(0) % KV_HEADS
    if tokens == 0:
        return

    rows = first_row + tl.arange(0, ROWS)
    token = rows // GROUP
    head = kv_head * GROUP + rows % GROUP
    dims = tl.arange(0, PADDED_DIM)
    real = (token < tokens)[:, None] & (dims < DIM)[None, :]
    homes = (((start + token).to(tl.int64) * (KV_HEADS * GROUP) + head) * DIM)[:, None] + dims[None, :]
    query = tl.load(queries + homes, mask=real, other=0.0)
    if keys.dtype.element_ty == tl.float8e4nv and query.dtype == tl.bfloat16:
        query = query.to(tl.float16)  # A card widens FP8 to this at once, and to bfloat16 slowly.

    row_firsts = tl.load(first_keys + start + tl.minimum(token, tokens - 1))
    row_ends = tl.load(end_keys + start + tl.minimum(token, tokens - 1))
    keys += kv_head * PAGE * DIM
    values += kv_head * PAGE * DIM
    pages = page_table + table_start
    peak = tl.full([ROWS], -1e30, tl.float32)  # Finite, since a row may see nothing of its first chunks.
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    clear_start = first_key
    clear_length = 0
    if CLEAR_LOOP:
        clear_start += tl.cdiv(tl.maximum(0, tl.max(row_firsts, 0) - first_key), KEYS) * KEYS
        clear_length = tl.maximum(0, tl.minimum(end_key, tl.min(row_ends, 0)) - clear_start) // KEYS * KEYS
        for chunk in range(clear_start, clear_start + clear_length, KEYS):
            peak, total, mixed = _attend_to_chunk(
                peak, total, mixed, query, keys, values, pages, chunk, end_key, row_firsts, row_ends, scale_log2,
                KV_HEADS, DIM, PAGE, KEYS, MASKED=False,
            )  # fmt: skip
    for edge in range(first_key, end_key - clear_length, KEYS):
        chunk = tl.where(edge < clear_start, edge, edge + clear_length)
        peak, total, mixed = _attend_to_chunk(
            peak, total, mixed, query, keys, values, pages, chunk, end_key, row_firsts, row_ends, scale_log2,
            KV_HEADS, DIM, PAGE, KEYS, MASKED=True,
        )  # fmt: skip

    total = tl.where(total > 0, total, 1.0)  # A row that sees nothing of this split keeps its low peak.
    mixed *= (value_scale / total)[:, None]
    if splits > 1:
        lines = (part * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)
        tl.store(partials + lines[:, None] * DIM + dims[None, :], mixed, mask=real)
        tl.store(log_totals + lines, peak + tl.log2(total), mask=token < tokens)
    else:
        tl.store(out + homes, mixed.to(out.dtype.element_ty), mask=real)


@triton.jit(do_not_specialize=["tile_rows"])
def merge_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    merges: tl.tensor,  # The first task of each tile that is split.
    tile_rows: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Averages one row's partial results, each weighted by its share of the softmax."""
    start, tokens, first_row, _, _, _, splits, first_part = _task(merges, tl.program_id(0) // KV_HEADS)
    kv_head = tl.program_id(0) % KV_HEADS
    row = first_row + tl.program_id(1)
    if row >= tokens * GROUP:
        return
    split = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED_DIM)
    lines = ((first_part + split) * KV_HEADS + kv_head) * tile_rows + tl.program_id(1)
    real = (split < splits)[:, None] & (dims < DIM)[None, :]
    partial = tl.load(partials + lines[:, None] * DIM + dims[None, :], mask=real, other=0.0)
    logs = tl.load(log_totals + lines, mask=split < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    mixed = tl.sum(partial * weights[:, None], 0) / tl.sum(weights, 0)
    head = kv_head * GROUP + row % GROUP
    homes = out + ((start + row // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + head) * DIM + dims
    tl.store(homes, mixed.to(out.dtype.element_ty), mask=dims < DIM)
