"""Matmuls with a `PackedWeight`, whose codes are widened in registers.

Every encoding is widened by moving its bits: Ampere has no FP8 type, and converting an integer is slow on any card.
"""

import triton
import triton.language as tl


@triton.jit
def _by_run(values: tl.tensor, groups: tl.tensor, outputs: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """Of [groups, OUTPUTS], as float32 [outputs, runs, 1]."""
    homes = values + groups[None, :] * OUTPUTS + outputs[:, None]
    return tl.load(homes, mask=(outputs < OUTPUTS)[:, None], other=0).to(tl.float32)[:, :, None]


@triton.jit
def widened_tile(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, divisors: tl.tensor, groups: tl.tensor,
    outputs: tl.tensor, step: int,
    ENCODING: tl.constexpr, BITS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr,
    ZERO: tl.constexpr, DIVIDED: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [WIDTH, DEPTH] from the column step * DEPTH, finite beyond the matrix. ZERO is None if `zeros` vary."""
    places = step * (DEPTH * BITS // 8) + tl.arange(0, DEPTH * BITS // 8)
    real = (outputs < OUTPUTS)[:, None] & (places < COLUMNS * BITS // 8)[None, :]
    code = tl.load(codes + outputs[:, None] * (COLUMNS * BITS // 8) + places[None, :], mask=real, other=0)
    if BITS == 4:
        code = tl.join(code & 15, code >> 4)
    code = tl.reshape(code, [WIDTH, DEPTH // RUN, RUN]).to(tl.int32)

    runs = step * (DEPTH // RUN) + tl.arange(0, DEPTH // RUN)
    group = tl.load(groups + runs, mask=runs < COLUMNS // RUN, other=0)
    scale = _by_run(scales, group, outputs, OUTPUTS)
    if DIVIDED:
        scale /= tl.load(divisors + outputs, mask=outputs < OUTPUTS, other=1.0)[:, None, None]

    if ENCODING == "e2m1":  # As a float16, whose exponent's bias is larger by 14.
        number = ((code & 8) << 12 | (code & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        scale *= 2**14
    elif ENCODING == "e4m3":
        number = ((code & 128) << 8 | (code & 127) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        scale *= 2**8
    else:  # As the mantissa of 2**23.
        zero = _by_run(zeros, group, outputs, OUTPUTS) if ZERO is None else ZERO
        number = (code | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 2.0**23)
    return tl.reshape(number * scale, [WIDTH, DEPTH])


@triton.jit(do_not_specialize=["tokens", "steps_per_split"])
def multiply(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, divisors: tl.tensor, groups: tl.tensor,
    x: tl.tensor,  # [tokens, COLUMNS]
    bias: tl.tensor,
    out: tl.tensor,  # [splits, tokens, OUTPUTS], to be summed over the splits.
    tokens: int, steps_per_split: int,
    ENCODING: tl.constexpr, BITS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr,
    ZERO: tl.constexpr, DIVIDED: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    BIASED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS tokens, WIDTH outputs and one split of the columns, in steps of DEPTH.

    The weights are the left operand, since only that one may stay in registers on Hopper.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    split = tl.program_id(2)
    total = tl.zeros([WIDTH, ROWS], tl.float32)
    for step in range(split * steps_per_split, tl.minimum((split + 1) * steps_per_split, tl.cdiv(COLUMNS, DEPTH))):
        columns = step * DEPTH + tl.arange(0, DEPTH)
        readable = (columns < COLUMNS)[:, None] & (rows < tokens)[None, :]
        part = tl.load(x + rows[None, :] * COLUMNS + columns[:, None], mask=readable, other=0.0)
        weights = widened_tile(
            codes, scales, zeros, divisors, groups, outputs, step,
            ENCODING, BITS, OUTPUTS, COLUMNS, RUN, ZERO, DIVIDED, WIDTH, DEPTH,
        )  # fmt: skip
        total = tl.dot(weights.to(part.dtype), part, total, input_precision="ieee")
    real = outputs < OUTPUTS
    if BIASED and split == 0:
        total += tl.load(bias + outputs, mask=real, other=0.0).to(tl.float32)[:, None]
    homes = out + (split * tokens + rows[None, :]).to(tl.int64) * OUTPUTS + outputs[:, None]
    tl.store(homes, total.to(out.dtype.element_ty), mask=real[:, None] & (rows < tokens)[None, :])


@triton.jit(do_not_specialize=["first_output", "count"])
def widen(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, divisors: tl.tensor, groups: tl.tensor,
    out: tl.tensor,  # [count, COLUMNS]
    first_output: int, count: int,
    ENCODING: tl.constexpr, BITS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr,
    ZERO: tl.constexpr, DIVIDED: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the weights of `count` outputs. A program takes WIDTH of them and DEPTH columns."""
    rows = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    step = tl.program_id(1)
    weights = widened_tile(
        codes, scales, zeros, divisors, groups, first_output + rows, step,
        ENCODING, BITS, OUTPUTS, COLUMNS, RUN, ZERO, DIVIDED, WIDTH, DEPTH,
    )  # fmt: skip
    columns = step * DEPTH + tl.arange(0, DEPTH)
    real = (rows < count)[:, None] & (columns < COLUMNS)[None, :]
    tl.store(out + rows[:, None] * COLUMNS + columns[None, :], weights.to(out.dtype.element_ty), mask=real)
