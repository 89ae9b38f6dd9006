"""Matmuls with a `PackedWeight` whose codes are in `stripes`, and are widened in registers.

Every encoding is widened by moving its bits: Ampere has no FP8 type, and converting an integer is slow on any card.
"""

import math

import triton
import triton.language as tl

from triptych_kernels.cuda import stripes

_BLOCK = tl.constexpr(stripes.BLOCK)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def _field_ptx(shift: int, mask: int) -> str:
    """0xEA is the truth table of `a & b | c`."""
    move = f"shl.b32 moved, $1, {shift}" if shift >= 0 else f"shr.b32 moved, $1, {-shift}"
    return f"{{ .reg .b32 moved; {move}; lop3.b32 $0, moved, {mask * 0x10001}, $2, 0xEA; }}"


@triton.constexpr_function
def _columns_alike(run: int, group_runs: int | None) -> int:
    """Into pieces of how many columns a block falls, each with one scale."""
    return math.gcd(stripes.BLOCK, run * (group_runs or 1))


@triton.jit
def _field(words: tl.tensor, FROM: tl.constexpr, TO: tl.constexpr, SIZE: tl.constexpr, rest: tl.tensor) -> tl.tensor:
    """`rest`, with SIZE bits of each word moved into it. In PTX two words take two instructions, and otherwise five."""
    MASK: tl.constexpr = ((1 << SIZE) - 1) << TO
    if _INTERPRETED:
        field = (((words.to(tl.int32) >> FROM) << TO) & MASK).to(tl.int16) | rest
    else:
        field = tl.inline_asm_elementwise(_field_ptx(TO - FROM, MASK), "=r,r,r", [words, rest], tl.int16, True, 2)
    return field


@triton.jit
def _numbers(
    words: tl.tensor, zeros: tl.tensor, FROM: tl.constexpr, ENCODING: tl.constexpr, BITS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Exactly what the codes at the bit FROM stand for, in a 16-bit dtype whose mantissa holds them."""
    MANTISSA: tl.constexpr = 7 if dtype == tl.bfloat16 else 10
    BIAS: tl.constexpr = 127 if dtype == tl.bfloat16 else 15
    if ENCODING == "e2m1" or ENCODING == "e4m3":  # As a float whose exponent has a larger bias.
        OWN_MANTISSA: tl.constexpr = 1 if ENCODING == "e2m1" else 3
        OWN_BIAS: tl.constexpr = 1 if ENCODING == "e2m1" else 7
        signs = _field(words, FROM + BITS - 1, 15, 1, tl.zeros_like(words))
        bits = _field(words, FROM, MANTISSA - OWN_MANTISSA, BITS - 1, signs)
        numbers = bits.to(dtype, bitcast=True) * tl.full([], 2.0 ** (BIAS - OWN_BIAS), dtype)
    else:  # As the mantissa of a float whose last bit is worth 1.
        exponents = tl.full(words.shape, (BIAS + MANTISSA) << MANTISSA, tl.int16)
        numbers = _field(words, FROM, 0, BITS, exponents).to(dtype, bitcast=True)
        numbers -= (zeros + 2.0**MANTISSA).to(dtype)
    return numbers


@triton.jit
def _by_run(values: tl.tensor, groups: tl.tensor, outputs: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """Of [groups, OUTPUTS], as [outputs, runs]. A vector goes straight to the registers that need it."""
    real = outputs < OUTPUTS
    if groups.shape[0] == 1:
        found = tl.load(values + tl.sum(groups, 0) * OUTPUTS + outputs, mask=real, other=0)[:, None]
    else:
        found = tl.load(values + groups[None, :] * OUTPUTS + outputs[:, None], mask=real[:, None], other=0)
    return found


@triton.jit
def _by_column(by_run: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """[outputs, runs] as something that broadcasts to [outputs, COLUMNS]."""
    if by_run.shape[1] > 1:
        runs = tl.broadcast_to(by_run[:, :, None], [by_run.shape[0], by_run.shape[1], COLUMNS // by_run.shape[1]])
        by_run = tl.reshape(runs, [by_run.shape[0], COLUMNS])
    return by_run


@triton.jit
def load_block(
    codes: tl.tensor, outputs: tl.tensor, block: int, BITS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """These outputs' words of one block."""
    WORDS: tl.constexpr = _BLOCK * BITS // 16
    rows = codes + outputs[:, None] * ((COLUMNS + _BLOCK - 1) // _BLOCK * WORDS)
    return tl.load(rows + block * WORDS + tl.arange(0, WORDS)[None, :], mask=(outputs < OUTPUTS)[:, None], other=0)


@triton.jit
def widened_stripe(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, divisors: tl.tensor, groups: tl.tensor,
    outputs: tl.tensor, block: int, STRIPE: tl.constexpr,
    ENCODING: tl.constexpr, BITS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr,
    GROUP_RUNS: tl.constexpr, ZERO: tl.constexpr, DIVIDED: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights of one stripe of a block's `words`, finite beyond the matrix. ZERO is None if `zeros` vary.

    They are scaled in 16 bits where that has the scales' range.
    """
    SPAN: tl.constexpr = words.shape[1]
    ALIKE: tl.constexpr = _columns_alike(RUN, GROUP_RUNS)  # Stripes within so many columns share their loads.
    # The tensor comes first in each sum, or Triton 3.7's interpreter takes the sum for a constant.
    firsts = tl.arange(0, (SPAN + ALIKE - 1) // ALIKE) * ALIKE + STRIPE * SPAN // ALIKE * ALIKE
    runs = tl.minimum(firsts // RUN + block * (_BLOCK // RUN), COLUMNS // RUN - 1)
    group = tl.load(groups + runs) if GROUP_RUNS is None else runs // GROUP_RUNS
    scale = _by_run(scales, group, outputs, OUTPUTS)
    if DIVIDED:
        scale = scale.to(tl.float32) * (1 / tl.load(divisors + outputs, mask=outputs < OUTPUTS, other=1.0))[:, None]
    if ZERO is None:
        zero = _by_column(_by_run(zeros, group, outputs, OUTPUTS).to(tl.float32), SPAN)
    else:
        zero = tl.full([], ZERO, tl.float32)

    number_dtype: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 and BITS == 4 else tl.float16
    has_range: tl.constexpr = number_dtype == dtype and (dtype == tl.bfloat16 or scale.dtype == dtype)
    product_dtype: tl.constexpr = dtype if has_range else tl.float32
    numbers = _numbers(words, zero, STRIPE * BITS, ENCODING, BITS, number_dtype)
    return (numbers.to(product_dtype) * _by_column(scale.to(product_dtype), SPAN)).to(dtype)


@triton.jit(do_not_specialize=["tokens", "blocks_per_split"])
def multiply(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, divisors: tl.tensor, groups: tl.tensor,
    x: tl.tensor,  # [tokens, COLUMNS]
    bias: tl.tensor,
    out: tl.tensor,  # [splits, tokens, OUTPUTS], to be summed over the splits.
    tokens: int, blocks_per_split: int,
    ENCODING: tl.constexpr, BITS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr,
    GROUP_RUNS: tl.constexpr, ZERO: tl.constexpr, DIVIDED: tl.constexpr,
    WIDTH: tl.constexpr, BIASED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS tokens, WIDTH outputs and one split of the blocks.

    The weights are the left operand, since only that one may stay in registers on Hopper.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    split = tl.program_id(2)
    total = tl.zeros([WIDTH, ROWS], tl.float32)
    end_block = tl.minimum((split + 1) * blocks_per_split, tl.cdiv(COLUMNS, _BLOCK))
    for block in range(split * blocks_per_split, end_block):
        words = load_block(codes, outputs, block, BITS, OUTPUTS, COLUMNS)
        for stripe in tl.static_range(16 // BITS):
            columns = block * _BLOCK + stripe * words.shape[1] + tl.arange(0, words.shape[1])
            readable = (rows < tokens)[None, :]
            if COLUMNS % _BLOCK.value:
                readable &= (columns < COLUMNS)[:, None]
            part = tl.load(x + rows[None, :] * COLUMNS + columns[:, None], mask=readable, other=0.0)
            weights = widened_stripe(
                words, scales, zeros, divisors, groups, outputs, block, stripe,
                ENCODING, BITS, OUTPUTS, COLUMNS, RUN, GROUP_RUNS, ZERO, DIVIDED, part.dtype,
            )  # fmt: skip
            total = tl.dot(weights, part, total, input_precision="ieee")
    real = outputs < OUTPUTS
    if BIASED and split == 0:
        total += tl.load(bias + outputs, mask=real, other=0.0).to(tl.float32)[:, None]
    homes = out + (split * tokens + rows[None, :]).to(tl.int64) * OUTPUTS + outputs[:, None]
    tl.store(homes, total.to(out.dtype.element_ty), mask=real[:, None] & (rows < tokens)[None, :])


@triton.jit(do_not_specialize=["splits"])
def sum_splits(
    partials: tl.tensor, out: tl.tensor, splits: int, OUTPUTS: tl.constexpr, MAX_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """out[tokens, OUTPUTS] is the sum of partials[splits, tokens, OUTPUTS]. A program takes WIDTH of a token's."""
    token = tl.program_id(0)
    outputs = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    split = tl.arange(0, MAX_SPLITS)[:, None]
    homes = partials + (split * tl.num_programs(0) + token) * OUTPUTS + outputs[None, :]
    total = tl.sum(tl.load(homes, mask=(split < splits) & (outputs < OUTPUTS)[None, :], other=0.0), 0)
    tl.store(out + token * OUTPUTS + outputs, total.to(out.dtype.element_ty), mask=outputs < OUTPUTS)


@triton.jit(do_not_specialize=["first_output", "count"])
def widen(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, divisors: tl.tensor, groups: tl.tensor,
    out: tl.tensor,  # [count, COLUMNS]
    first_output: int, count: int,
    ENCODING: tl.constexpr, BITS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr,
    GROUP_RUNS: tl.constexpr, ZERO: tl.constexpr, DIVIDED: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the weights of `count` outputs. A program takes WIDTH of them and one block."""
    block = tl.program_id(0)
    rows = tl.program_id(1).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    words = load_block(codes, first_output + rows, block, BITS, OUTPUTS, COLUMNS)
    for stripe in tl.static_range(16 // BITS):
        weights = widened_stripe(
            words, scales, zeros, divisors, groups, first_output + rows, block, stripe,
            ENCODING, BITS, OUTPUTS, COLUMNS, RUN, GROUP_RUNS, ZERO, DIVIDED, out.dtype.element_ty,
        )  # fmt: skip
        columns = block * _BLOCK + stripe * words.shape[1] + tl.arange(0, words.shape[1])
        real = (rows < count)[:, None] & (columns < COLUMNS)[None, :]
        tl.store(out + rows[:, None] * COLUMNS + columns[None, :], weights, mask=real)
