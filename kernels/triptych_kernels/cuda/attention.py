"""Paged attention with grouped queries. The cache is [pages, kv_heads, PAGE, head_dim].

A program takes one KV head and ROWS query rows of one sequence, where a row is a token and one head of its
group, so each key is read once for the whole group. With SPLIT it takes only a share of the keys and leaves a
partial result for `merge_splits`, which lets a few long decodes fill the card.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["table_stride"])
def attend(
    queries: tl.tensor,  # [tokens, KV_HEADS * GROUP, DIM]
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,  # Like `queries`. With SPLIT, float32 [tasks, heads, splits, DIM].
    log_totals: tl.tensor,  # With SPLIT, float32 [tasks, heads, splits]: log2 of the softmax's denominator.
    tasks: tl.tensor,  # [tasks, 2]: sequence, first row
    query_starts: tl.tensor,
    first_keys: tl.tensor,
    end_keys: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    scale_log2: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    task, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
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

    row_firsts = tl.load(first_keys + start + tl.minimum(token, tokens - 1))
    row_ends = tl.load(end_keys + start + tl.minimum(token, tokens - 1))
    first_key = tl.min(row_firsts, 0) // PAGE * PAGE
    end_key = tl.max(row_ends, 0)
    if SPLIT:
        share = tl.cdiv(tl.cdiv(end_key - first_key, tl.num_programs(2)), KEYS) * KEYS
        first_key += split * share
        end_key = tl.minimum(end_key, first_key + share)

    peak = tl.full([ROWS], -1e30, tl.float32)  # Finite, since a row may see nothing of its first chunks.
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for chunk in range(first_key, end_key, KEYS):
        places = chunk + tl.arange(0, KEYS)
        written = places < end_key
        pages = tl.load(page_table + sequence * table_stride + places // PAGE, mask=written, other=0)
        slots = (((pages.to(tl.int64) * KV_HEADS + kv_head) * PAGE + places % PAGE) * DIM)[:, None] + dims[None, :]
        readable = written[:, None] & (dims < DIM)[None, :]
        key = tl.load(keys + slots, mask=readable, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale_log2
        visible = (row_firsts[:, None] <= places[None, :]) & (places[None, :] < row_ends[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        value = tl.load(values + slots, mask=readable, other=0.0)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak

    total = tl.where(total > 0, total, 1.0)  # A split past a short context is empty, and keeps its low peak.
    mixed = mixed / total[:, None]
    if SPLIT:
        parts = (task * (KV_HEADS * GROUP) + head) * tl.num_programs(2) + split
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
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Averages one head's partial results, each weighted by its share of the softmax."""
    task, head = tl.program_id(0), tl.program_id(1)
    split = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED_DIM)
    parts = (task * HEADS + head) * splits + split
    logs = tl.load(log_totals + parts, mask=split < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    real = (split < splits)[:, None] & (dims < DIM)[None, :]
    partial = tl.load(partials + parts[:, None] * DIM + dims[None, :], mask=real, other=0.0)
    mixed = tl.sum(partial * weights[:, None], 0) / tl.sum(weights, 0)
    token = tl.load(query_starts + tl.load(tasks + 2 * task)).to(tl.int64)
    tl.store(out + (token * HEADS + head) * DIM + dims, mixed.to(out.dtype.element_ty), mask=dims < DIM)
