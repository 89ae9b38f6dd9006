"""Matmuls with int8 weights, which are widened in registers."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def multiply(
    x: tl.tensor,  # [tokens, INPUTS]
    values: tl.tensor,  # int8 [OUTPUTS, GROUPS, GROUP]
    scales: tl.tensor,  # float32 [OUTPUTS, GROUPS]
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    BIASED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes COLUMNS outputs of all tokens, which are at most ROWS."""
    rows = tl.arange(0, ROWS)
    depth = tl.arange(0, GROUP)
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < OUTPUTS
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for group in range(GROUPS):
        inputs = group * GROUP + depth
        readable = (rows < tokens)[:, None] & (inputs < INPUTS)[None, :]
        part = tl.load(x + rows[:, None] * INPUTS + inputs[None, :], mask=readable, other=0.0)
        weight = tl.load(values + columns[None, :] * (GROUPS * GROUP) + inputs[:, None], mask=real[None, :], other=0)
        scale = tl.load(scales + columns * GROUPS + group, mask=real, other=0.0)
        total += tl.dot(part, weight.to(part.dtype), input_precision="ieee") * scale[None, :]
    if BIASED:
        total += tl.load(bias + columns, mask=real, other=0.0).to(tl.float32)[None, :]
    homes = out + rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(homes, total.to(out.dtype.element_ty), mask=(rows < tokens)[:, None] & real[None, :])
