"""A checkpoint's tensors as its config describes them, without values or memory."""

import functools
import itertools

import torch
from torch import Tensor

from triptych_cli.tiny.qwen3 import with_expert_modules
from triptych_common.models.quantization import Scheme
from triptych_kernels.checks.matrix import input_groups
from triptych_kernels.quantized_weight import Encoding, QuantizedWeight
from triptych_kernels.weights import Index, Parts, Weights, listed
from triptych_llm.serving.capacity.planning.model import ModelOutline
from triptych_llm.serving.capacity.planning.sharding import ROUTERS

_ENCODINGS: dict[str, Encoding] = {"fp8": "e4m3", "nvfp4": "e2m1"}  # Any other layout has integers.
_SCALE_DTYPES = {"fp8": torch.float32, "nvfp4": torch.float8_e4m3fn}


class OutlinedWeights(Weights):
    """Matrices are on the meta device, and quantized as the config says. Any other tensor is of ones."""

    def __init__(self, model: ModelOutline) -> None:
        super().__init__([])
        self._model = model
        self._tensors = with_expert_modules(model.on_meta.state_dict())
        self.names = self._tensors.keys()  # type: ignore[assignment]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> list[int]:
        return list(self._tensors[name].shape)

    def dtype(self, name: str) -> str:
        return "BF16"

    def part(self, name: str, index: Index) -> Tensor:
        dtype = self._model.stored_dtype if self._tensors[name].is_floating_point() else self._tensors[name].dtype
        return torch.ones((), dtype=dtype).expand(self.shape(name))[index]

    def matrices(self, parts: Parts) -> list[Tensor | QuantizedWeight]:
        runs = itertools.groupby(listed(parts), lambda part: self._scheme_of(part[0]))
        return [self._joined(list(run), scheme) for scheme, run in runs]

    def check_all_read(self, names: object) -> None:
        """They are all transformers' own, and a recorder reads only a layer's first expert."""

    def _scheme_of(self, module: str) -> Scheme | None:
        """Routers are left float, whatever a config says. So are tables here, since no kernel reads one."""
        quantization = self._model.quantization
        is_float = module.endswith(ROUTERS) or "embed_tokens" in module
        return quantization.scheme_of(module) if quantization and not is_float else None

    def _joined(self, parts: list[tuple[str, Index]], scheme: Scheme | None) -> Tensor | QuantizedWeight:
        on_meta = functools.partial(torch.empty, device="meta")
        shapes = [self.part(f"{module}.weight", index).shape for module, index in parts]
        weight = on_meta(sum(outputs for outputs, _ in shapes), shapes[0][1], dtype=self._model.stored_dtype)
        if not scheme:
            return weight
        module, index = parts[0]
        groups = input_groups(self.matrix_shape(module)[1], scheme.group_size, scheme.act_order)[index[1:]]
        return QuantizedWeight(
            encoding=_ENCODINGS.get(scheme.layout, "uint4" if scheme.bits == 4 else "uint8"),
            codes=weight,
            scales=on_meta(0, dtype=_SCALE_DTYPES.get(scheme.layout, self._model.stored_dtype)),
            groups=groups - groups.min(),
            zeros=on_meta(0) if scheme.has_zero_points else None,
        )
