"""Gated DeltaNet. A decode updates its matrices in one visit. A prefill goes in chunks, in the WY form.

A task is (sequence, first token of a chunk). `projected` has each token's q, k, v, z, b and a, and `mixed` its q, k and
v after the convolution. A matrix is [KEY_DIM, VALUE_DIM], and stays float32 throughout.
"""

import triton
import triton.language as tl

from triptych_kernels import recurrent

_L2_EPS = tl.constexpr(recurrent.L2_EPS)


@triton.jit
def _task(tasks: tl.tensor, query_starts: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's sequence, the row where that starts, its number of tokens, and the first of the chunk."""
    sequence = tl.load(tasks + 2 * tl.program_id(0))
    start = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - start
    return sequence, start.to(tl.int64), length, tl.load(tasks + 2 * tl.program_id(0) + 1)


@triton.jit
def _conv_inputs(
    rows: tl.tensor,
    history: tl.tensor,
    earliest: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    INPUT_WIDTH: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    CONV_SIZE: tl.constexpr,
) -> tl.tensor:
    """Those of the tokens before the step's first are in the slot's `history`. None exists before `earliest`."""
    new = tl.load(rows + tokens.to(tl.int64) * INPUT_WIDTH, mask=real & (tokens >= 0), other=0.0)
    remembered = real & (tokens < 0) & (tokens >= earliest)
    old = tl.load(history + (CONV_SIZE - 1 + tokens) * CONV_WIDTH, mask=remembered, other=0.0)
    return new.to(tl.float32) + old


@triton.jit
def convolve(
    projected: tl.tensor,
    taps: tl.tensor,
    conv: tl.tensor,
    mixed: tl.tensor,
    tasks: tl.tensor,
    query_starts: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    INPUT_WIDTH: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    PADDED_CONV_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The convolution and SiLU. Only a sequence's first chunk reads its slot, so that one also writes the new one."""
    sequence, start, length, first = _task(tasks, query_starts)
    read_slot = tl.load(read_slots + sequence).to(tl.int64)
    write_slot = tl.load(write_slots + sequence).to(tl.int64)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    rows = projected + start * INPUT_WIDTH + channels
    history = conv + read_slot * (CONV_SIZE - 1) * CONV_WIDTH + channels
    earliest = tl.where(read_slot >= 0, 1 - CONV_SIZE, 0)

    tokens = first + tl.arange(0, CHUNK)[:, None]
    real = (tokens < length) & (channels < CONV_WIDTH)
    total = tl.zeros((CHUNK, CHANNELS), tl.float32)
    for tap in tl.static_range(CONV_SIZE):
        sources = tokens + (tap + 1 - CONV_SIZE)
        x = _conv_inputs(rows, history, earliest, sources, real, INPUT_WIDTH, CONV_WIDTH, CONV_SIZE)
        total += x * tl.load(taps + tap * CONV_WIDTH + channels, mask=channels < CONV_WIDTH, other=0.0)
    total *= tl.sigmoid(total)
    tl.store(mixed + (start + tokens) * CONV_WIDTH + channels, total.to(mixed.dtype.element_ty), mask=real)

    if (first == 0) & (write_slot >= 0):
        ages = tl.arange(0, PADDED_CONV_SIZE)[:, None]
        kept = (ages < CONV_SIZE - 1) & (channels < CONV_WIDTH)
        last = ages + length + (1 - CONV_SIZE)
        inputs = _conv_inputs(rows, history, earliest, last, kept, INPUT_WIDTH, CONV_WIDTH, CONV_SIZE)
        tl.debug_barrier()  # The slots may be the same, and other threads read what this one writes.
        tl.store(conv + (write_slot * (CONV_SIZE - 1) + ages) * CONV_WIDTH + channels, inputs, mask=kept)


@triton.jit
def _queries_and_keys(
    mixed: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Those of this program's value head, scaled, as [rows, PADDED_KEY_DIM]."""
    dims = tl.arange(0, PADDED_KEY_DIM)[None, :]
    key_head = tl.program_id(1) // (VALUE_HEADS // KEY_HEADS)
    homes = mixed + rows[:, None] * (2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM) + key_head * KEY_DIM + dims
    mask = real[:, None] & (dims < KEY_DIM)
    queries = tl.load(homes, mask=mask, other=0.0).to(tl.float32)
    keys = tl.load(homes + KEY_HEADS * KEY_DIM, mask=mask, other=0.0).to(tl.float32)
    queries *= tl.rsqrt((tl.sum(queries * queries, 1) + _L2_EPS) * KEY_DIM)[:, None]
    return queries, keys * tl.rsqrt(tl.sum(keys * keys, 1) + _L2_EPS)[:, None]


@triton.jit
def _gates(
    projected: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    INPUT_WIDTH: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's beta and the log of its decay. A row that is not real changes nothing."""
    head = tl.program_id(1)
    homes = projected + (rows + 1) * INPUT_WIDTH - VALUE_HEADS + head
    b = tl.load(homes - VALUE_HEADS, mask=real, other=0.0).to(tl.float32)
    a = tl.load(homes, mask=real, other=0.0).to(tl.float32) + tl.load(dt_bias + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))
    return tl.where(real, tl.sigmoid(b), 0.0), tl.where(real, -tl.load(rates + head) * softplus, 0.0)


@triton.jit
def _store_gated_norm(
    read: tl.tensor,
    projected: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    eps: float,
    INPUT_WIDTH: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
) -> None:
    dims = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    columns = tl.program_id(1) * VALUE_DIM + dims
    mask = real[:, None] & (dims < VALUE_DIM)
    z_homes = projected + (rows[:, None] + 1) * INPUT_WIDTH - VALUE_HEADS * (VALUE_DIM + 2) + columns
    z = tl.load(z_homes, mask=mask, other=0.0).to(tl.float32)
    normed = read * tl.rsqrt(tl.sum(read * read, 1) / VALUE_DIM + eps)[:, None]
    gated = normed * tl.load(norm + dims, mask=dims < VALUE_DIM, other=0.0) * z * tl.sigmoid(z)
    tl.store(out + rows[:, None] * VALUE_HEADS * VALUE_DIM + columns, gated.to(out.dtype.element_ty), mask=mask)


@triton.jit
def _matrix(
    matrices: tl.tensor,
    slot: tl.tensor,
    columns: tl.tensor,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where these columns of this program's head are in a slot, and their mask, which is empty for NO_SLOT."""
    dims = tl.arange(0, PADDED_KEY_DIM)[:, None]
    rows = (slot.to(tl.int64) * VALUE_HEADS + tl.program_id(1)) * KEY_DIM + dims
    return matrices + rows * VALUE_DIM + columns, (rows >= 0) & (dims < KEY_DIM) & (columns < VALUE_DIM)


@triton.jit
def decode(
    projected: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    norm: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    tasks: tl.tensor,
    query_starts: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    eps: float,
    INPUT_WIDTH: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
) -> None:
    """The delta rule and the gated norm, for one value head of a sequence with one token."""
    sequence, start, length, _ = _task(tasks, query_starts)
    head = tl.program_id(1)
    row = start + tl.arange(0, 1)
    real = row < start + length
    query, key = _queries_and_keys(mixed, row, real, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, PADDED_KEY_DIM)
    beta, log_decay = _gates(projected, rates, dt_bias, row, real, INPUT_WIDTH, VALUE_HEADS)
    columns = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    value_homes = mixed + start * CONV_WIDTH + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
    value = tl.load(value_homes, mask=columns < VALUE_DIM, other=0.0).to(tl.float32)

    read_slot = tl.load(read_slots + sequence)
    homes, exists = _matrix(matrices, read_slot, columns, VALUE_HEADS, KEY_DIM, VALUE_DIM, PADDED_KEY_DIM)
    matrix = tl.load(homes, mask=exists, other=0.0)
    matrix *= tl.exp(log_decay)[:, None]
    matrix += tl.trans(key) * (beta[:, None] * (value - tl.sum(tl.trans(key) * matrix, 0)[None, :]))
    read = tl.sum(tl.trans(query) * matrix, 0)[None, :]
    write_slot = tl.load(write_slots + sequence)
    homes, exists = _matrix(matrices, write_slot, columns, VALUE_HEADS, KEY_DIM, VALUE_DIM, PADDED_KEY_DIM)
    tl.store(homes, matrix, mask=exists)
    _store_gated_norm(read, projected, norm, out, row, real, eps, INPUT_WIDTH, VALUE_HEADS, VALUE_DIM, PADDED_VALUE_DIM)


@triton.jit
def solve_chunks(
    projected: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    solved: tl.tensor,
    tasks: tl.tensor,
    query_starts: tl.tensor,
    INPUT_WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """What a chunk's tokens do to each other, which does not depend on the state. `solved` is [rows, heads, 2, CHUNK].

    The first matrix turns the old state's errors into the tokens' updates, and the second has each query read those.
    """
    _, start, length, first = _task(tasks, query_starts)
    offsets = tl.arange(0, CHUNK)
    rows = start + first + offsets
    real = first + offsets < length
    queries, keys = _queries_and_keys(mixed, rows, real, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, PADDED_KEY_DIM)
    betas, log_decays = _gates(projected, rates, dt_bias, rows, real, INPUT_WIDTH, VALUE_HEADS)
    later = offsets[:, None]
    earlier = offsets[None, :]
    # Each stretch is summed by itself. A difference of running sums would lose small decays that follow a large one.
    between = tl.exp(tl.cumsum(tl.where(later > earlier, log_decays[:, None], 0.0), 0))
    scores = tl.where(later >= earlier, tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * between, 0.0)
    overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
    system = tl.where(later > earlier, betas[:, None] * overlaps * between, 0.0)

    inverse = tl.where(later == earlier, 1.0, 0.0)  # Of 1 + system, by forward substitution.
    for token in range(1, CHUNK):
        factors = tl.sum(tl.where(later == token, system, 0.0), 0)
        inverse -= tl.where(later == token, tl.sum(factors[:, None] * inverse, 0)[None, :], 0.0)
    homes = solved + (rows[:, None] * VALUE_HEADS + tl.program_id(1)) * 2 * CHUNK + earlier
    tl.store(homes, inverse * betas[None, :], mask=real[:, None])
    tl.store(homes + CHUNK, scores, mask=real[:, None])


@triton.jit
def scan_chunks(
    projected: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    solved: tl.tensor,
    matrices: tl.tensor,
    reads: tl.tensor,
    tasks: tl.tensor,
    query_starts: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    INPUT_WIDTH: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Takes some columns of a matrix through all of a sequence's chunks, and writes what the queries read."""
    sequence, start, length, _ = _task(tasks, query_starts)
    head = tl.program_id(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    read_slot = tl.load(read_slots + sequence)
    homes, exists = _matrix(matrices, read_slot, columns, VALUE_HEADS, KEY_DIM, VALUE_DIM, PADDED_KEY_DIM)
    matrix = tl.load(homes, mask=exists, other=0.0)

    offsets = tl.arange(0, CHUNK)
    for first in range(0, length, CHUNK):
        rows = start + first + offsets
        real = first + offsets < length
        mask = real[:, None] & (columns < VALUE_DIM)
        queries, keys = _queries_and_keys(mixed, rows, real, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, PADDED_KEY_DIM)
        log_decays = _gates(projected, rates, dt_bias, rows, real, INPUT_WIDTH, VALUE_HEADS)[1]
        value_homes = mixed + rows[:, None] * CONV_WIDTH + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
        values = tl.load(value_homes, mask=mask, other=0.0).to(tl.float32)
        solved_homes = solved + (rows[:, None] * VALUE_HEADS + head) * 2 * CHUNK + offsets[None, :]
        to_updates = tl.load(solved_homes, mask=real[:, None], other=0.0)
        scores = tl.load(solved_homes + CHUNK, mask=real[:, None], other=0.0)
        since_start = tl.exp(tl.cumsum(log_decays, 0))[:, None]
        until_end = tl.exp(tl.sum(tl.where(offsets[None, :] > offsets[:, None], log_decays[None, :], 0.0), 1))[:, None]

        errors = values - since_start * tl.dot(keys, matrix, input_precision=PRECISION)
        updates = tl.dot(to_updates, errors, input_precision=PRECISION)
        read = since_start * tl.dot(queries, matrix, input_precision=PRECISION)
        read += tl.dot(scores, updates, input_precision=PRECISION)
        tl.store(reads + (rows[:, None] * VALUE_HEADS + head) * VALUE_DIM + columns, read, mask=mask)
        matrix *= tl.exp(tl.sum(log_decays, 0))
        matrix += tl.dot(tl.trans(keys), updates * until_end, input_precision=PRECISION)
    write_slot = tl.load(write_slots + sequence)
    homes, exists = _matrix(matrices, write_slot, columns, VALUE_HEADS, KEY_DIM, VALUE_DIM, PADDED_KEY_DIM)
    tl.store(homes, matrix, mask=exists)


@triton.jit
def gated_norm(
    projected: tl.tensor,
    reads: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    tasks: tl.tensor,
    query_starts: tl.tensor,
    eps: float,
    INPUT_WIDTH: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Of one value head of a chunk."""
    _, start, length, first = _task(tasks, query_starts)
    tokens = first + tl.arange(0, CHUNK)
    rows = start + tokens
    real = tokens < length
    dims = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    homes = reads + (rows[:, None] * VALUE_HEADS + tl.program_id(1)) * VALUE_DIM + dims
    read = tl.load(homes, mask=real[:, None] & (dims < VALUE_DIM), other=0.0)
    _store_gated_norm(
        read, projected, norm, out, rows, real, eps, INPUT_WIDTH, VALUE_HEADS, VALUE_DIM, PADDED_VALUE_DIM
    )
