"""What code would take of a card, as the meta device shows it: the peak of its tensors, and its operations."""

import contextlib
import weakref

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from triptych_kernels.reference import ReferenceKernels

META = torch.device("meta")


class MetaKernels(ReferenceKernels):
    """The backend of older cards."""

    def __init__(self, dtype=torch.float16):
        super().__init__(META, dtype)

    def upload(self, tensor):
        return tensor.to(META)


class Usage(TorchDispatchMode):
    """Of the meta device, by what is made within it."""

    def __init__(self):
        super().__init__()
        self.peak_bytes = 0
        self.operations = 0
        self._bytes = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        given, made = (_meta_storages(each) for each in ((arguments, options), result))
        self.operations += bool(made)
        for storage in (storage for address, storage in made.items() if address not in given):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, num_bytes):
        self._bytes += num_bytes
        self.peak_bytes = max(self.peak_bytes, self._bytes)


def _meta_storages(tree):
    storages = (each.untyped_storage() for each in tree_leaves(tree) if torch.is_tensor(each) and each.is_meta)
    return {storage._cdata: storage for storage in storages}


class _Fused(TorchFunctionMode):
    """Operations that are one kernel on a V100, and that the meta device would take apart into large tensors."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is functional.interpolate:
            return arguments[0].new_empty(*arguments[0].shape[:2], *options["size"])
        if function is not functional.scaled_dot_product_attention:
            return function(*arguments, **options)
        queries, keys, values, mask = (*arguments, options.get("attn_mask"))[:4]
        if queries.dim() != 4 or queries.shape[:2] != keys.shape[:2]:  # Its fused kernel takes no grouped heads.
            return function(*arguments, **options)
        bias = mask if mask is None or mask.is_floating_point() else torch.zeros_like(mask, dtype=queries.dtype)
        out = queries.new_empty(len(queries), queries.shape[2], queries.shape[1], values.shape[3]).transpose(1, 2)
        del bias  # It lived beside the output.
        return out


@contextlib.contextmanager
def card_usage():
    with torch.no_grad(), _Fused(), Usage() as usage:
        yield usage
