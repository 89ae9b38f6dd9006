"""A mixture of experts with no wait for the card: every launch's shape follows from the number of tokens alone.

A *choice* is one of a token's experts, numbered token * TOP_K + its rank. `group` sorts the choices by expert, and each
expert's are cut into tiles. `multiply_grouped` is launched for the most tiles that there can be.
"""

import triton
import triton.language as tl

from triptych_kernels.cuda.elementwise import gated_product
from triptych_kernels.cuda.quantized import load_block, widened_stripe


@triton.jit
def route(
    logits: tl.tensor, expert_ids: tl.tensor, weights: tl.tensor,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a token. Ties go to the first expert, and NaNs still give experts that exist."""
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, PADDED_EXPERTS)
    scores = tl.load(logits + token * EXPERTS + experts, mask=experts < EXPERTS, other=-float("inf")).to(tl.float32)
    left = tl.where(experts < EXPERTS, tl.where(scores > -3e38, scores, -3e38), -float("inf"))
    shares = tl.exp(scores - tl.max(left, 0))
    ranks = tl.full([PADDED_EXPERTS], TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_best = experts == tl.argmax(left, 0)
        ranks = tl.where(is_best, rank, ranks)
        left = tl.where(is_best, -float("inf"), left)
    chosen = ranks < TOP_K
    total = tl.sum(tl.where(chosen, shares, 0.0) if NORMALIZE else shares, 0)
    tl.store(expert_ids + token * TOP_K + ranks, experts.to(tl.int64), mask=chosen)
    tl.store(weights + token * TOP_K + ranks, shares / total, mask=chosen)


@triton.jit(do_not_specialize=["num_choices"])
def group(
    expert_ids: tl.tensor,
    counts: tl.tensor,  # [experts]: how many choices each has.
    choices: tl.tensor,  # [num_choices], sorted by expert.
    num_choices: int,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes an expert. It counts the choices of earlier experts, and writes its own after those."""
    expert = tl.program_id(0)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, num_choices, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        earlier += (tl.load(expert_ids + numbers, mask=numbers < num_choices, other=expert) < expert).to(tl.int32)
    start = tl.sum(earlier, 0)
    end = start
    for first in range(0, num_choices, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        is_own = tl.load(expert_ids + numbers, mask=numbers < num_choices, other=-1) == expert
        tl.store(choices + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, numbers, mask=is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts + expert, end - start)


@triton.jit
def _find_tile(
    counts: tl.tensor, tile: int, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its expert, its first row among the sorted choices, and the end of the expert's rows."""
    experts = tl.arange(0, PADDED_EXPERTS)
    heights = tl.load(counts + experts, mask=experts < EXPERTS, other=0)
    tiles = tl.cdiv(heights, ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    first = tl.sum(tl.where(is_earlier, heights - tiles * ROWS, 0), 0) + tile * ROWS
    return expert, first, tl.sum(tl.where(experts <= expert, heights, 0), 0)


@triton.jit
def _load_tile(
    codes: tl.tensor, outputs: tl.tensor, step: int,
    ENCODING: tl.constexpr, BITS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """DEPTH columns of these outputs: the words of a block, or without an ENCODING the weights themselves."""
    if ENCODING is None:
        columns = step * DEPTH + tl.arange(0, DEPTH)
        homes = codes + outputs[:, None] * COLUMNS + columns[None, :]
        tile = tl.load(homes, mask=(outputs < OUTPUTS)[:, None] & (columns < COLUMNS)[None, :], other=0.0)
    else:
        tile = load_block(codes, outputs, step, BITS, OUTPUTS, COLUMNS)
    return tile


@triton.jit
def _add_product(
    total: tl.tensor, tile: tl.tensor, part: tl.tensor,
    scales: tl.tensor, zeros: tl.tensor, divisors: tl.tensor, groups: tl.tensor,
    outputs: tl.tensor, step: int, STRIPE: tl.constexpr,
    ENCODING: tl.constexpr, BITS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr,
    GROUP_RUNS: tl.constexpr, ZERO: tl.constexpr, DIVIDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`total`, plus one stripe of the tile times its `part` of the inputs. A tile of floats is one stripe."""
    if ENCODING is not None:
        tile = widened_stripe(
            tile, scales, zeros, divisors, groups, outputs, step, STRIPE,
            ENCODING, BITS, OUTPUTS, COLUMNS, RUN, GROUP_RUNS, ZERO, DIVIDED, part.dtype,
        )  # fmt: skip
    return tl.dot(tile, part, total, input_precision="ieee")


@triton.jit
def multiply_grouped(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, divisors: tl.tensor, groups: tl.tensor,
    order: tl.tensor,  # [experts, COLUMNS], if ORDERED.
    counts: tl.tensor, choices: tl.tensor,
    x: tl.tensor,  # [rows, INPUTS]. CHOICES_PER_ROW neighbouring choices share a row.
    out: tl.tensor,  # A row for each choice, of OUTPUTS, or with an ACTIVATION of half as many.
    ENCODING: tl.constexpr, BITS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr,
    GROUP_RUNS: tl.constexpr, ZERO: tl.constexpr, DIVIDED: tl.constexpr,
    GROUPS: tl.constexpr, ORDERED: tl.constexpr, INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, CHOICES_PER_ROW: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes WIDTH results of one tile. Neighbouring programs share the tile, and so its rows of `x`."""
    RESULTS: tl.constexpr = OUTPUTS if ACTIVATION == "none" else OUTPUTS // 2
    PROGRAMS_PER_TILE: tl.constexpr = (RESULTS + WIDTH - 1) // WIDTH
    expert, first, end = _find_tile(counts, tl.program_id(0) // PROGRAMS_PER_TILE, EXPERTS, PADDED_EXPERTS, ROWS)
    if expert >= EXPERTS:
        return
    own = expert.to(tl.int64)
    rows = first + tl.arange(0, ROWS)
    choice = tl.load(choices + rows, mask=rows < end, other=0).to(tl.int64)
    outputs = tl.program_id(0) % PROGRAMS_PER_TILE * WIDTH + tl.arange(0, WIDTH)
    STEPS: tl.constexpr = (COLUMNS + DEPTH - 1) // DEPTH
    SPAN: tl.constexpr = DEPTH * BITS // 16
    codes += own * OUTPUTS * (COLUMNS if ENCODING is None else STEPS * SPAN)
    if ENCODING is not None:
        scales += own * GROUPS * OUTPUTS
        zeros += own * GROUPS * OUTPUTS
        divisors += own * OUTPUTS
        groups += own * (COLUMNS // RUN)
    x_rows = x + (choice // CHOICES_PER_ROW)[None, :] * INPUTS
    total = tl.zeros([WIDTH, ROWS], tl.float32)
    ups = tl.zeros([WIDTH, ROWS], tl.float32)
    for step in range(STEPS):
        tile = _load_tile(codes, outputs, step, ENCODING, BITS, OUTPUTS, COLUMNS, DEPTH)
        if ACTIVATION != "none":
            up_tile = _load_tile(codes, RESULTS + outputs, step, ENCODING, BITS, OUTPUTS, COLUMNS, DEPTH)
        for stripe in tl.static_range(DEPTH // SPAN):
            inputs = step * DEPTH + stripe * SPAN + tl.arange(0, SPAN)
            if ORDERED:
                inputs = tl.load(order + own * COLUMNS + inputs, mask=inputs < COLUMNS, other=INPUTS)
            part = tl.load(x_rows + inputs[:, None], mask=(inputs < INPUTS)[:, None] & (rows < end)[None, :], other=0.0)
            total = _add_product(
                total, tile, part, scales, zeros, divisors, groups, outputs, step, stripe,
                ENCODING, BITS, OUTPUTS, COLUMNS, RUN, GROUP_RUNS, ZERO, DIVIDED,
            )  # fmt: skip
            if ACTIVATION != "none":
                ups = _add_product(
                    ups, up_tile, part, scales, zeros, divisors, groups, RESULTS + outputs, step, stripe,
                    ENCODING, BITS, OUTPUTS, COLUMNS, RUN, GROUP_RUNS, ZERO, DIVIDED,
                )  # fmt: skip
    if ACTIVATION != "none":
        total = gated_product(total, ups, ACTIVATION == "geglu")
    real = (outputs < RESULTS)[:, None] & (rows < end)[None, :]
    tl.store(out + choice[None, :] * RESULTS + outputs[:, None], total.to(out.dtype.element_ty), mask=real)


@triton.jit
def combine(
    results: tl.tensor, weights: tl.tensor, out: tl.tensor,
    ADD: tl.constexpr, TOP_K: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out[tokens, SIZE] (+)= the weighted sum of each token's TOP_K rows of `results`."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < SIZE
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        row = tl.load(results + choice * SIZE + columns, mask=real, other=0.0)
        total += row.to(tl.float32) * tl.load(weights + choice)
    if ADD:
        total += tl.load(out + token * SIZE + columns, mask=real, other=0.0).to(tl.float32)
    tl.store(out + token * SIZE + columns, total.to(out.dtype.element_ty), mask=real)
