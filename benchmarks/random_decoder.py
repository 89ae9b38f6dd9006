"""A decoder of a real size whose weights are made up as they load, and the bytes of them that a token needs."""

import math
import re
from typing import Any

import torch
import transformers

from triptych_cli.tiny.qwen3 import with_expert_modules
from triptych_common.models.families import FAMILIES
from triptych_common.models.quantization import Scheme
from triptych_kernels import Kernels
from triptych_kernels.quantization import int8_bytes
from triptych_kernels.weights import Index, Weights
from triptych_llm.layers.scope import Scope
from triptych_llm.models import Decoder, load_decoder

INT4 = Scheme("packed", bits=4, group_size=128)  # compressed-tensors' W4A16, which leaves the head float.
ROUTER = re.compile(r"\.(gate|router\.proj)\.weight$")
POOL = 1 << 22  # So many random numbers are repeated to fill a tensor.


class RandomWeights(Weights):
    """Tensors of these shapes, in bfloat16 or as INT4 has them."""

    def __init__(self, shapes: dict[str, list[int]]) -> None:
        super().__init__([], self)
        self._shapes = shapes
        self._floats = torch.randn(POOL).bfloat16()
        self._words = torch.randint(-(2**31), 2**31, (POOL,), dtype=torch.int32)
        self.names = shapes.keys()

    def possible_schemes(self, module: str) -> list[Scheme]:
        return [INT4]

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def dtype(self, name: str) -> str:
        return "I32" if name.endswith(("_packed", "_shape")) else "BF16"

    def shape(self, name: str) -> list[int]:
        return list(self._shapes[name])

    def part(self, name: str, index: Index) -> torch.Tensor:
        self.read.add(name)
        shape = self.shape(name)
        if name.endswith("_shape"):
            outputs, words = self.shape(name.replace("_shape", "_packed"))
            return torch.tensor([outputs, 8 * words])
        if len(shape) < 2:
            return torch.rand(shape).add_(0.5).bfloat16()[index]
        size = math.prod(shape)
        pool = self._words if name.endswith("_packed") else self._floats
        start = int(torch.randint(POOL // 4, ()))
        values = pool[start : start + size].repeat(-(-size // (POOL - start))).resize_(size).view(shape)
        if name.endswith("_scale"):
            values.mul_(0.2 / (shape[1] * 128) ** 0.5)
        elif values.is_floating_point() and "embed_tokens" not in name:
            values.mul_(shape[-1] ** -0.5)
        return values[index]


class RandomDecoder:
    """Its counts come from transformers' model, and not from the code that is measured."""

    def __init__(self, settings: dict[str, Any], weights: str) -> None:
        self._settings = settings
        self._weights = weights
        self._config = transformers.AutoConfig.for_model(**settings)
        with torch.device("meta"):
            model = getattr(transformers, settings["architectures"][0])(self._config)
        tensors = with_expert_modules(model.state_dict())
        self._shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
        self._is_tied = model.lm_head.weight is model.get_input_embeddings().weight
        self.num_layers: int = self._config.num_hidden_layers
        self.held_bytes = sum(map(self._bytes, self._shapes))
        self.head_bytes = self._bytes("lm_head.weight")
        self.token_bytes = sum(self._bytes(name) * self._share(name) for name in self._shapes)
        in_layers = [name for name in self._shapes if ".layers." in name]
        prefilling = self.num_layers - getattr(self._config, "num_kv_shared_layers", 0)  # A prompt skips the others.
        in_prefill = [name for name in in_layers if int(name.split(".layers.")[1].partition(".")[0]) < prefilling]
        self.layer_weights_per_token = sum(math.prod(self._shapes[name]) * self._share(name) for name in in_prefill)
        self._layer_bytes = sum(map(self._bytes, in_layers)) / self.num_layers

    def layers_within(self, num_bytes: float) -> int:
        return max(1, self.num_layers - max(0, math.ceil((self.held_bytes - num_bytes) / self._layer_bytes)))

    def with_layers(self, count: int) -> "RandomDecoder":
        return RandomDecoder(self._settings | {"num_hidden_layers": count}, self._weights)

    def load(self, kernels: Kernels) -> Decoder:
        stored = {}
        for name, shape in self._shapes.items():
            if self._is_int4(name):
                outputs, inputs = shape
                stored[f"{name}_packed"] = [outputs, inputs // 8]
                stored[f"{name}_scale"] = [outputs, inputs // 128]
                stored[f"{name}_shape"] = [2]
            elif not (self._is_tied and name == "lm_head.weight"):
                stored[name] = shape
        family = FAMILIES[self._settings["architectures"][0]]
        return load_decoder(family, self._config, Scope(RandomWeights(stored), kernels))

    def in_transformers(self, kernels: Kernels) -> Any:
        with kernels.device:
            return transformers.AutoModelForCausalLM.from_config(self._config, dtype=kernels.dtype).eval()

    def _is_rounded(self, name: str) -> bool:
        return len(self._shapes[name]) == 2 and "embed_tokens" not in name and not ROUTER.search(name)

    def _is_int4(self, name: str) -> bool:
        is_in_layer = self._is_rounded(name) and ".layers." in name
        return self._weights == "int4" and is_in_layer and self._shapes[name][1] % 128 == 0

    def _bytes(self, name: str) -> int:
        shape = self._shapes[name]
        if self._is_int4(name):
            return INT4.matrix_bytes(*shape)
        return int8_bytes(*shape) if self._weights == "int8" and self._is_rounded(name) else 2 * math.prod(shape)

    def _share(self, name: str) -> float:
        """Of a tensor, that one token reads."""
        if "embed_tokens" in name:
            return 1 / self._shapes[name][0]
        if ".experts." in name:
            top_k = getattr(self._config, "top_k_experts", None) or self._config.num_experts_per_tok
            return float(top_k / self._config.num_experts)
        return 1
