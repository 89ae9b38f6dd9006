"""Chooses the instruction for `--activations`, and tries it before a service relies on it."""

import functools
import logging

import torch
from torch import Tensor

from triptych_kernels.cpu import target
from triptych_kernels.cpu.dots import DOTS, Dot
from triptych_kernels.cpu.linear import PackedLinear, blas_is_faster, race, trial_layer
from triptych_kernels.cpu.memory import Arena
from triptych_kernels.interface import CannotLoad
from triptych_kernels.rounding import Rounding, rounded_product

logger = logging.getLogger(__name__)

_NEEDS = {"int8": "AVX2, VNNI or Arm's dot product", "bfloat16": "AVX512-BF16 or Arm's BF16"}
_TOLERANCE = 2e-3  # Of a row's norm. A number halfway between two codes may be rounded either way.


def choose_dot(rounding: Rounding) -> Dot | None:
    """None if this CPU has no instruction for that type, so that rounding would only slow it."""
    dot = next((dot for dot in DOTS.values() if dot.rounding == rounding and target.has(dot.feature)), None)
    if dot is None:
        logger.warning("--activations %s has no effect: this CPU does not have %s", rounding, _NEEDS[rounding])
    return dot


@functools.cache
def try_out(dot: Dot) -> None:
    """Checks its results, and logs its speed. That starts numba's threads, so a backend must have counted them."""
    check(dot)
    layers = (trial_layer(torch.bfloat16, each, blas_is_faster(torch.bfloat16, each)) for each in (None, dot))
    float_s, rounded_s = race(*layers)
    level = logging.INFO if rounded_s < float_s else logging.WARNING
    message = "--activations %s uses %s, with which a large matmul has %.2f times the speed of float32"
    logger.log(level, message, dot.rounding, dot.mnemonic, float_s / rounded_s)


def check(dot: Dot) -> None:
    """Raises CannotLoad unless every shape of tile agrees with plain arithmetic."""
    weight = torch.randn(11 * 32, 200, generator=torch.Generator().manual_seed(0))
    layer = PackedLinear(weight, None, "none", Arena(), threads=1, dot=dot)
    for rows in range(1, 2 * target.TILE_ROWS + 1):
        x = weight[:rows] * torch.tensor([1.0, -1.0]).repeat(rows)[:rows, None]  # These give the largest sums.
        require_close(layer(x), rounded_product(x, weight, dot.rounding), _TOLERANCE, dot)


def require_close(actual: Tensor, expected: Tensor, tolerance: float, dot: Dot) -> None:
    """Raises CannotLoad if a row's error is more than that share of its norm."""
    if not ((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all():
        raise CannotLoad(
            f"--activations {dot.rounding} gives wrong results with this CPU's {dot.mnemonic} ({dot.feature}); "
            "start without it, and report this"
        )
