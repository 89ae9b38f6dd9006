"""Paged attention with grouped queries. The cache is [pages, kv_heads, PAGE, head_dim].

A program takes one KV head and ROWS query rows of one sequence, where a row is a token and one head of its
group, so each key is read once for the whole group. With SPLIT it takes only a share of the keys and leaves a
partial result for `merge_splits`, which lets a few tokens with a long context fill the card.
"""

import triton
import triton.language as tl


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


@triton.jit(do_not_specialize=["table_stride"])
def attend(
    queries: tl.tensor,  # [tokens, KV_HEADS * GROUP, DIM]
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,  # Like `queries`. With SPLIT, float32 [tasks, KV_HEADS, ROWS, splits, DIM].
    log_totals: tl.tensor,  # With SPLIT, float32 [tasks, KV_HEADS, ROWS, splits]: log2 of the softmax's denominator.
    tasks: tl.tensor,  # [tasks, 2]: sequence, first row
    query_starts: tl.tensor,
    first_keys: tl.tensor,
    end_keys: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    scale_log2: float,
    value_scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    CLEAR_LOOP: tl.constexpr,
) -> None:
    """With CLEAR_LOOP, the keys that every row sees get a loop of their own, which needs no masks."""
    task = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(1)
    sequence = tl.load(tasks + 2 * task)
    first_row = tl.load(tasks + 2 * task + 1)
    start = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - start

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
    first_key = tl.min(row_firsts, 0) // PAGE * PAGE
    end_key = tl.max(row_ends, 0)
    if SPLIT:
        share = tl.cdiv(tl.cdiv(end_key - first_key, tl.num_programs(1)), KEYS) * KEYS
        first_key += split * share
        end_key = tl.minimum(end_key, first_key + share)

    keys += kv_head * PAGE * DIM
    values += kv_head * PAGE * DIM
    pages = page_table + sequence * table_stride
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

    total = tl.where(total > 0, total, 1.0)  # A split past a short context is empty, and keeps its low peak.
    mixed *= (value_scale / total)[:, None]
    if SPLIT:
        parts = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)) * tl.num_programs(1) + split
        tl.store(out + parts[:, None] * DIM + dims[None, :], mixed, mask=real)
        tl.store(log_totals + parts, peak + tl.log2(total), mask=token < tokens)
    else:
        tl.store(out + homes, mixed.to(out.dtype.element_ty), mask=real)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    tasks: tl.tensor,
    query_starts: tl.tensor,
    splits: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Averages one row's partial results, each weighted by its share of the softmax."""
    task = tl.program_id(0) // KV_HEADS
    sequence = tl.load(tasks + 2 * task)
    row = tl.load(tasks + 2 * task + 1) + tl.program_id(1)
    token = tl.load(query_starts + sequence) + row // GROUP
    if token >= tl.load(query_starts + sequence + 1):
        return
    split = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED_DIM)
    parts = (tl.program_id(0) * ROWS + tl.program_id(1)) * splits + split
    logs = tl.load(log_totals + parts, mask=split < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    real = (split < splits)[:, None] & (dims < DIM)[None, :]
    partial = tl.load(partials + parts[:, None] * DIM + dims[None, :], mask=real, other=0.0)
    mixed = tl.sum(partial * weights[:, None], 0) / tl.sum(weights, 0)
    head = tl.program_id(0) % KV_HEADS * GROUP + row % GROUP
    homes = out + (token.to(tl.int64) * (KV_HEADS * GROUP) + head) * DIM + dims
    tl.store(homes, mixed.to(out.dtype.element_ty), mask=dims < DIM)
