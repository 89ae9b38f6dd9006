"""How the memory of each device is spent."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from triptych_common.errors import StartupError
from triptych_common.settings import LlmSettings
from triptych_kernels.selection import AMPERE, KV_DTYPES
from triptych_llm.layers.block_layout import BlockLayout
from triptych_llm.layers.cache_size import CacheSize
from triptych_llm.ranks.placement import CPU, exact_device, rank_devices
from triptych_llm.serving.capacity.experts import DENSE
from triptych_llm.serving.capacity.planning.adapters import AdapterOutline
from triptych_llm.serving.capacity.planning.backend import Backend, card_backend, cpu_backend
from triptych_llm.serving.capacity.planning.model import Kind, ModelOutline
from triptych_llm.serving.capacity.planning.tower import tower_working_bytes
from triptych_llm.serving.capacity.planning.weights import Weight, rank_weights, total_bytes, tower_weights
from triptych_llm.worker.sizing import (
    CPU_KV_BYTES,
    CUDA_CONTEXT_BYTES,
    largest_step,
    least_kv_bytes,
    outside_torch_bytes,
    size_cache,
    step_limits,
)

_SAMPLING_BYTES = 24  # For each logit: its copies in float32, and their running sum in float64.


@dataclass(frozen=True)
class Hardware:
    """The cards to plan for, which are all alike, and where the encoder runs."""

    memory_bytes: int | None = None  # Of each card, if it is known.
    name: str = "the card"
    capability: tuple[int, int] = AMPERE
    encoder_device: str | None = None  # By default, that of the first rank.


@dataclass(frozen=True)
class DeviceMemory:
    """What a rank holds, with the encoder if that is on its device, or what the encoder holds alone."""

    node: int
    device: str
    rank: int | None
    decoder_weight_bytes: int = 0
    tower_weight_bytes: int = 0
    adapter_bytes: int = 0
    working_bytes: int = 0

    @property
    def weight_bytes(self) -> int:
        return self.decoder_weight_bytes + self.tower_weight_bytes + self.adapter_bytes

    @property
    def fixed_bytes(self) -> int:
        """All but the KV cache."""
        return self.weight_bytes + self.working_bytes


class MemoryPlan:
    """The memory of one replica. Every rank has the same blocks: as many as the fullest card has room for."""

    def __init__(self, model: ModelOutline, settings: LlmSettings, hardware: Hardware) -> None:
        self.model = model
        self.settings = settings
        self.hardware = hardware
        self.backend = self._backend(settings.device)
        self.adapters = AdapterOutline(model.adapters, settings)
        self.spec = model.cache_spec(settings.tensor_parallel_size)
        self.devices = self._with_encoder(self._ranks())
        self.fullest = max((each for each in self.devices if each.rank is not None), key=lambda each: each.fixed_bytes)
        self.overfull = self._find_overfull()
        self.cache = self._size_cache()

    @property
    def kv_dtype(self) -> torch.dtype:
        return KV_DTYPES[self.settings.kv_cache_dtype] or self.backend.dtype

    @property
    def token_bytes(self) -> int:
        return self.spec.token_bytes(self.kv_dtype.itemsize)

    @property
    def block_bytes(self) -> int:
        return BlockLayout(self.spec).block_bytes(self.settings.block_size, self.kv_dtype.itemsize)

    @property
    def kv_bytes(self) -> int:
        """Of each rank's blocks and states."""
        return self.cache.total_blocks * self.block_bytes + self.cache.total_states * self.spec.state_bytes

    @property
    def usable_bytes(self) -> int | None:
        """Of each card. A cache of a given size is not held to --gpu-memory-utilization."""
        if self.hardware.memory_bytes is None or self.settings.kv_cache_memory:
            return self.hardware.memory_bytes
        return int(self.hardware.memory_bytes * self.settings.gpu_memory_utilization)

    def smallest_parallel_size(self) -> int | None:
        """The fewest cards, on as many machines as now, that hold the weights and a cache of --max-model-len."""
        if self.hardware.memory_bytes is None or self.settings.device == CPU:
            return None
        for size in (size for size in self.model.parallel_sizes if size % self.settings.nnodes == 0):
            try:
                other = MemoryPlan(
                    self.model, dataclasses.replace(self.settings, tensor_parallel_size=size), self.hardware
                )
            except StartupError:  # Some matrix is too small for that many.
                continue
            if other.cache.longest_sequence() >= (self.settings.max_model_len or 1):
                return size
        return None

    def with_narrower_caches(self) -> list["MemoryPlan"]:
        """The same plan with each smaller size of key and value, the widest first."""
        sixteen_bits = "bfloat16" if self.model.family.overflows_float16 else "float16"
        item_bytes = {sixteen_bits: 2, "fp8": 1} if self.backend.holds_fp8 else {sixteen_bits: 2}
        return [self._with_kv_dtype(name) for name, size in item_bytes.items() if size < self.kv_dtype.itemsize]

    def _with_kv_dtype(self, name: str) -> "MemoryPlan":
        """It does not count the weights again."""
        other = copy.copy(self)
        other.settings = dataclasses.replace(self.settings, kv_cache_dtype=name)
        other.cache = other._size_cache()
        return other

    def _backend(self, device: str) -> Backend:
        if device == CPU:
            return cpu_backend(self.settings.dtype, self.model.stored_dtype)
        card = self.hardware
        return card_backend(self.settings, self.model.stored_dtype, self.model.family, card.name, card.capability)

    def _ranks(self) -> list[DeviceMemory]:
        places = [(node, device) for node in range(self.settings.nnodes) for device in rank_devices(self.settings)]
        return [self._rank(node, device, rank) for rank, (node, device) in enumerate(places)]

    def _rank(self, node: int, device: str, rank: int) -> DeviceMemory:
        weights = rank_weights(self.model, self.settings, self.backend, rank)
        return DeviceMemory(
            node,
            device,
            rank,
            decoder_weight_bytes=total_bytes(weights),
            adapter_bytes=self.adapters.rank_bytes(weights, self.backend),
            working_bytes=0 if device == CPU else self._working_bytes(weights),
        )

    def _with_encoder(self, ranks: list[DeviceMemory]) -> list[DeviceMemory]:
        if not self.model.family.tower:
            return ranks
        device = exact_device(self.hardware.encoder_device or self.settings.device)
        host = next((each for each in ranks if each.device == device), DeviceMemory(0, device, rank=None))
        backend = self._backend(device)
        weights = tower_weights(self.model, self.settings, backend)
        encoder_bytes = (
            0 if device == CPU else tower_working_bytes(self.model, self.settings, backend) + CUDA_CONTEXT_BYTES
        )
        with_encoder = dataclasses.replace(
            host,
            tower_weight_bytes=total_bytes(weights),
            adapter_bytes=host.adapter_bytes + self.adapters.tower_bytes(weights, backend),
            working_bytes=host.working_bytes + encoder_bytes,
        )
        if host.rank is None:
            return [*ranks, with_encoder]
        return [with_encoder if each is host else each for each in ranks]

    def _working_bytes(self, weights: Iterable[Weight]) -> int:
        """An estimate of what a rank takes in its largest step, beside weights and cache. A service measures it."""
        text = self.model.text_config
        num_ranks = self.settings.tensor_parallel_size
        item_bytes = self.backend.dtype.itemsize
        max_tokens, max_seqs = largest_step(self.settings, self.spec)
        activations = max_tokens * (_widest_activations(weights) + 6 * text.hidden_size) * item_bytes
        num_logits = max_seqs * text.vocab_size
        # The ranks' logits are gathered one after another, and then laid side by side.
        gathered = 2 * num_logits * item_bytes if num_ranks > 1 else 0
        return int(outside_torch_bytes(self.settings) + activations + num_logits * _SAMPLING_BYTES + gathered)

    def _find_overfull(self) -> DeviceMemory | None:
        """The fullest card, if its weights leave no room for the smallest cache, or for one of the given size."""
        if (usable := self.usable_bytes) is None:
            return None
        kv_bytes = self.settings.kv_cache_memory or least_kv_bytes(self.settings, self.spec, self.kv_dtype.itemsize)
        needs = {
            each: each.fixed_bytes + (0 if each.rank is None else kv_bytes)
            for each in self.devices
            if each.device != CPU
        }
        return max((each for each in needs if needs[each] > usable), key=needs.__getitem__, default=None)

    def _size_cache(self) -> CacheSize:
        settings = self.settings
        on_cpu = settings.device == CPU
        if self.overfull:
            return BlockLayout(self.spec).size(settings.block_size, 0, 0, step_limits(settings, on_cpu)[0])
        return size_cache(settings, self.spec, self.kv_dtype.itemsize, self._bytes_for_cache(), on_cpu)

    def _bytes_for_cache(self) -> int:
        if self.settings.kv_cache_memory:
            return self.settings.kv_cache_memory
        if self.settings.device == CPU:
            return CPU_KV_BYTES
        if self.usable_bytes is None:
            raise StartupError("give --gpu, --gpu-memory or --kv-cache-memory, or plan for --device cpu")
        return self.usable_bytes - self.fullest.fixed_bytes


def _widest_activations(weights: Iterable[Weight]) -> int:
    """For a token: the gates, ups and products of the widest MLP, and any embeddings that it has for each layer."""
    by_layer = Counter[int | None]()
    beside = 0
    for part in (weight.part for weight in weights):
        if part.module.endswith("embed_tokens_per_layer"):
            beside = 3 * part.columns
        elif part.kind is Kind.LINEAR and part.module.endswith((".down_proj", ".fc2")):
            results = 0 if part.experts == DENSE else part.rows  # Each expert's is kept until they are summed.
            by_layer[part.layer] += part.experts.per_token * (3 * part.columns + results)
    return beside + max(by_layer.values())
