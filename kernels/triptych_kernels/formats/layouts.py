"""Which tensors hold a matrix in each format. Each function checks their types and shapes against the config."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from triptych_kernels.formats.matrix import StoredMatrix
from triptych_kernels.formats.tables import Constant, Integers, Module, Packed, Plain
from triptych_kernels.interface import CannotLoad
from triptych_kernels.tensors import FLOATS

_INDICES = ("I32", "I64")
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


class Scheme(Protocol):
    """How one matrix is stored. triptych_common.models.quantization has the record, and says what its fields mean."""

    @property
    def layout(self) -> str: ...
    @property
    def bits(self) -> int: ...
    @property
    def group_size(self) -> int | None: ...
    @property
    def block_outputs(self) -> int | None: ...
    @property
    def has_zero_points(self) -> bool: ...
    @property
    def act_order(self) -> bool: ...


def _fp8(module: Module, scheme: Scheme) -> StoredMatrix:
    """`weight_scale_inv` multiplies, like `weight_scale`."""
    shape = module.matrix_shape("weight")
    codes = Plain(module.tensors, module.checked("weight", ["F8_E4M3"], shape))
    scale = "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"
    scales = _block_table(module, scale, (*FLOATS, "F8_E8M0"), shape, scheme)
    _check_no_zero_points(module)
    return StoredMatrix("e4m3", shape, codes, scales, _groups(module, "weight_g_idx", shape[1], scheme))


def _nvfp4(module: Module, scheme: Scheme) -> StoredMatrix:
    outputs, octets = module.matrix_shape("weight_packed")
    shape = (outputs, 2 * octets)
    name = module.checked("weight_packed", ["U8"], (outputs, octets))
    codes = Packed(module.tensors, name, bits=4, order=range(2), along_rows=False)
    scales = _block_table(module, "weight_scale", ("F8_E4M3", *FLOATS), shape, scheme)
    divisor = module.tensors[module.checked("weight_global_scale", FLOATS, [1], [])].float()
    if not 0 < divisor.item() < math.inf:
        raise CannotLoad(f"{module.name}.weight_global_scale is {divisor.item()}")
    _check_no_zero_points(module)
    groups = _groups(module, "weight_g_idx", shape[1], scheme)
    return StoredMatrix("e2m1", shape, codes, scales, groups, scale_divisor=divisor)


def _int8(module: Module, scheme: Scheme) -> StoredMatrix:
    shape = module.matrix_shape("weight")
    codes = Plain(module.tensors, module.checked("weight", ["I8"], shape), offset=128)
    return _compressed_integers(module, scheme, shape, codes)


def _packed(module: Module, scheme: Scheme) -> StoredMatrix:
    if "weight_shape" in module:
        outputs, inputs = module.tensors[module.checked("weight_shape", _INDICES, [2])].tolist()
    else:  # Fused experts have none. Their words are full.
        outputs, words = module.matrix_shape("weight_packed")
        inputs = words * 32 // scheme.bits
    codes = _words(module, "weight_packed", scheme.bits, (outputs, inputs), along_rows=False)
    return _compressed_integers(module, scheme, (outputs, inputs), codes)


def _compressed_integers(module: Module, scheme: Scheme, shape: tuple[int, int], codes: Integers) -> StoredMatrix:
    """compressed-tensors' integers are signed, and it adds half their range to those that it packs."""
    half = 2 ** (scheme.bits - 1)
    scales = _block_table(module, "weight_scale", FLOATS, shape, scheme)
    zeros: Integers
    if "weight_zero_point" not in module and not scheme.has_zero_points:
        zeros = Constant(half)
    elif module.tensors.dtype(f"{module.name}.weight_zero_point") == "I32":
        zeros_shape = (shape[0], _count(shape[1], scheme.group_size))
        zeros = _words(module, "weight_zero_point", scheme.bits, zeros_shape, along_rows=True)
    else:
        zeros = _block_table(module, "weight_zero_point", ["I8"], shape, scheme, offset=half)
    groups = _groups(module, "weight_g_idx", shape[1], scheme)
    return StoredMatrix("uint4" if scheme.bits == 4 else "uint8", shape, codes, scales, groups, zeros)


def _awq(module: Module, scheme: Scheme) -> StoredMatrix:
    inputs, words = module.matrix_shape("qweight")
    outputs = words * len(_AWQ_ORDER)
    group_count = _count(inputs, scheme.group_size)
    awq_words = functools.partial(_words, module, bits=4, along_rows=True, transposed=True, order=_AWQ_ORDER)
    codes = awq_words("qweight", shape=(outputs, inputs))
    scales = Plain(module.tensors, module.checked("scales", FLOATS, (group_count, outputs)), transposed=True)
    has_zeros = scheme.has_zero_points or "qzeros" in module
    zeros = awq_words("qzeros", shape=(outputs, group_count)) if has_zeros else Constant(8)
    return StoredMatrix("uint4", (outputs, inputs), codes, scales, _groups(module, "g_idx", inputs, scheme), zeros)


def _gptq(module: Module, scheme: Scheme) -> StoredMatrix:
    """Version 1 takes 1 from each zero point. GPTQModel does so for a whole word at once, so a 0 borrows."""
    words, outputs = module.matrix_shape("qweight")
    inputs = words * 32 // scheme.bits
    group_count = _count(inputs, scheme.group_size)
    ones = 0 if scheme.layout == "gptq_v2" else (2**32 - 1) // (2**scheme.bits - 1)
    gptq_words = functools.partial(_words, module, bits=scheme.bits, transposed=True)
    codes = gptq_words("qweight", shape=(outputs, inputs), along_rows=False)
    scales = Plain(module.tensors, module.checked("scales", FLOATS, (group_count, outputs)), transposed=True)
    zeros = gptq_words("qzeros", shape=(outputs, group_count), along_rows=True, word_offset=ones)
    groups = _groups(module, "g_idx", inputs, scheme)
    return StoredMatrix("uint4" if scheme.bits == 4 else "uint8", (outputs, inputs), codes, scales, groups, zeros)


def _words(
    module: Module,
    tensor: str,
    bits: int,
    shape: tuple[int, int],
    along_rows: bool,
    transposed: bool = False,
    order: Sequence[int] = (),
    word_offset: int = 0,
) -> Packed:
    """A table of that shape, packed into int32. The last word may have room left."""
    order = order or range(32 // bits)
    rows, columns = shape
    stored = (_count(rows, len(order)), columns) if along_rows else (rows, _count(columns, len(order)))
    name = module.checked(tensor, ["I32"], stored[::-1] if transposed else stored)
    return Packed(module.tensors, name, bits, order, along_rows, transposed, word_offset)


def _block_table(
    module: Module, tensor: str, dtypes: Sequence[str], shape: tuple[int, int], scheme: Scheme, offset: int = 0
) -> Plain:
    """One number for each block of the matrix. FP8's configs do not tell one for each output from one for all."""
    outputs, inputs = shape
    blocks = _count(outputs, scheme.block_outputs)
    groups = _count(inputs, scheme.group_size)
    shapes = [[blocks, groups]]
    if groups == 1:
        shapes.append([blocks])
    if scheme.group_size is None and (blocks == 1 or scheme.layout == "fp8"):
        shapes += [[1, 1], [1], []]
    name = module.checked(tensor, dtypes, *shapes)
    is_single = math.prod(module.tensors.shape(name)) == 1
    return Plain(module.tensors, name, outputs if is_single else scheme.block_outputs or outputs, offset=offset)


def _groups(module: Module, tensor: str, inputs: int, scheme: Scheme) -> Tensor:
    """Each input's group. They are in order, unless the tensor says otherwise; a tensor of -1 says nothing."""
    in_order = torch.arange(inputs) // (scheme.group_size or inputs)
    if tensor not in module and not scheme.act_order:
        return in_order
    groups = module.tensors[module.checked(tensor, _INDICES, [inputs])].long()
    if (groups == -1).all():
        return in_order
    if groups.min() < 0 or groups.max() > in_order[-1]:
        raise CannotLoad(f"{module.name}.{tensor} names groups outside 0 to {int(in_order[-1])}")
    return groups


def _check_no_zero_points(module: Module) -> None:
    """Early compressed-tensors saved zeros beside float codes."""
    if "weight_zero_point" in module and module.tensors[f"{module.name}.weight_zero_point"].float().any():
        raise CannotLoad(f"{module.name}.weight_zero_point is not zero")


def _count(total: int, size: int | None) -> int:
    """How many runs of `size` hold `total`. None is one run."""
    return math.ceil(total / size) if size else 1


LAYOUTS: dict[str, Callable[[Module, Scheme], StoredMatrix]] = {
    "fp8": _fp8,
    "int8": _int8,
    "packed": _packed,
    "nvfp4": _nvfp4,
    "awq": _awq,
    "gptq": _gptq,
    "gptq_v2": _gptq,
}
