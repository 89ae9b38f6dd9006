"""What `--quantization int8` does to a float weight. It rounds no activations."""

import torch
from torch import Tensor
from torch.nn import functional

from triptych_kernels.packed_weight import SHORTEST_RUN
from triptych_kernels.quantized_weight import QuantizedWeight

GROUP = 32

_ZERO = 128
_ELEMENTS_AT_ONCE = 1 << 22  # A large vocabulary's head would take gigabytes in float32.


def round_to_int8(weight: Tensor) -> QuantizedWeight:
    """Each GROUP inputs of an output get a float32 scale, which takes the largest of them to ±127."""
    outputs, inputs = weight.shape
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    scales = weight.new_empty(outputs, -(-inputs // GROUP), dtype=torch.float32)
    largest = scales.new_full((), 127)  # A card would multiply by a plain number's inverse, and round some ties apart.
    height = max(1, _ELEMENTS_AT_ONCE // inputs)
    for rows in (slice(first, first + height) for first in range(0, outputs, height)):
        groups = functional.pad(weight[rows].float(), (0, -inputs % GROUP)).unflatten(1, (-1, GROUP))
        scales[rows] = groups.abs().amax(2) / largest
        numbers = (groups / scales[rows, :, None].clamp(min=1e-30)).round_()
        codes[rows] = numbers.add_(_ZERO).flatten(1)[:, :inputs]
    zeros = torch.tensor(_ZERO, dtype=torch.int16).expand(scales.shape)
    return QuantizedWeight("uint8", codes, scales, torch.arange(inputs) // GROUP, zeros)


def int8_bytes(outputs: int, inputs: int) -> int:
    """What the codes and scales of a rounded weight take, once packed."""
    return outputs * (inputs + -inputs % SHORTEST_RUN + 4 * -(-inputs // GROUP))
