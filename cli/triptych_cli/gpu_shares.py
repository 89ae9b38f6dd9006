"""How the models of one `triptych serve` divide the memory of the cards that they share."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from triptych_cli import flags
from triptych_common.errors import StartupError
from triptych_common.models.adapters import adapters_of
from triptych_common.models.families import family_of
from triptych_common.models.quantization import quantization_of
from triptych_common.models.tensors import StoredTensor, stored_tensors
from triptych_common.settings import GIB
from triptych_llm.ranks.placement import CPU, exact_device, rank_devices
from triptych_llm.serving.capacity.planning.deployment import Deployment
from triptych_llm.serving.capacity.planning.sharding import REPLICATED

_PROCESS_BYTES = 2 * GIB  # An allowance for a service's CUDA context and its activations.
_COLLECTIVE_BYTES = GIB  # And for a rank's NCCL.
_PACKING_GROWTH = 1.05  # Once loaded, each output has its own scales, and a zero point takes a byte.


class Tenant:
    """What one model holds on each of its devices, apart from a cache that takes what is left."""

    def __init__(self, name: str, deployment: Deployment, has_own_share: bool) -> None:
        """`has_own_share` says that its entry in the config file has --gpu-memory-utilization."""
        self.name = name
        self.settings = settings = deployment.settings
        self.has_own_share = has_own_share
        self.cards = [device for device in rank_devices(settings) if device != CPU]
        rank_bytes, tower_bytes = _weight_bytes(deployment)
        slots_bytes, tower_adapter_bytes = _adapter_bytes(deployment)
        rank_bytes += slots_bytes
        tower_bytes += tower_adapter_bytes
        beside_bytes = _PROCESS_BYTES + (settings.kv_cache_memory or 0)
        beside_bytes += _COLLECTIVE_BYTES if settings.tensor_parallel_size > 1 else 0
        self.weight_bytes = Counter(dict.fromkeys(self.cards, rank_bytes))
        self.fixed_bytes = Counter(dict.fromkeys(self.cards, rank_bytes + beside_bytes))
        if tower_bytes and deployment.encoder_device:
            self.weight_bytes[exact_device(deployment.encoder_device)] += tower_bytes
            self.fixed_bytes[exact_device(deployment.encoder_device)] += tower_bytes + _PROCESS_BYTES


class _Part(NamedTuple):
    """A model's part of one card. The fields are settings."""

    gpu_memory_utilization: float
    gpu_memory_reserved: int
    kv_cache_share: float


def gpu_part(tenant: Tenant, tenants: Sequence[Tenant]) -> flags.Texts:
    """The settings for its part of --gpu-memory-utilization, which those on a card share unless they have their own.

    They hold for all its ranks, so each is what its tightest card needs.
    """
    others = [other for other in tenants if other is not tenant]
    shared_cards = [card for card in tenant.cards if any(other.fixed_bytes[card] for other in others)]
    if tenant.has_own_share or not shared_cards:
        return {}
    shares, reserved, cache_shares = zip(*(_part_of(card, tenant, others) for card in shared_cards), strict=True)
    return {name: str(value) for name, value in _Part(min(shares), max(reserved), min(cache_shares))._asdict().items()}


def _part_of(card: str, tenant: Tenant, others: Sequence[Tenant]) -> _Part:
    """What weights and caches of a fixed size leave goes to the other caches, in proportion to their weights."""
    apart = [other for other in others if other.has_own_share and card in other.cards]
    sharing = [other for other in others if other not in apart]
    share = round(tenant.settings.gpu_memory_utilization - sum(o.settings.gpu_memory_utilization for o in apart), 6)
    if share <= 0:
        raise StartupError(f"the other models' own shares leave none of --gpu-memory-utilization to {tenant.name}")
    rivals = [other for other in sharing if card in other.cards and other.settings.kv_cache_memory is None]
    cache_share = tenant.weight_bytes[card] / sum(each.weight_bytes[card] for each in (tenant, *rivals))
    return _Part(share, sum(other.fixed_bytes[card] for other in sharing), cache_share)


def _weight_bytes(deployment: Deployment) -> tuple[int, int]:
    """Of each rank and of the tower, from the files' headers. It needs no torch, and errs high."""
    settings, checkpoint, _ = deployment
    family = family_of(checkpoint)
    files = map(stored_tensors, checkpoint.weight_files())
    tensors = [(name.rpartition(".")[0], tensor) for file in files for name, tensor in file.items()]
    if not any(module.endswith(("lm_head", "proj_out")) for module, _ in tensors):  # A tied head is a copy.
        tensors += [(module, tensor) for module, tensor in tensors if module.endswith("embed_tokens")]
    kv_heads = _fewest_kv_heads(checkpoint.config.get("text_config") or checkpoint.config)
    rank_bytes = tower_bytes = 0.0
    for module, tensor in tensors:
        is_widened = settings.dtype == "float32" and tensor.dtype in ("F16", "BF16")
        num_bytes = tensor.size_bytes * (2 if is_widened else 1)
        if family.is_tower_tensor(module):
            tower_bytes += num_bytes
        elif family.is_decoder_tensor(module):
            rank_bytes += num_bytes / _divided_among(module, tensor, settings.tensor_parallel_size, kv_heads)
    growth = _PACKING_GROWTH if quantization_of(checkpoint) else 1
    return int(rank_bytes * growth), int(tower_bytes * growth)


def _fewest_kv_heads(text_config: Mapping[str, Any]) -> int | None:
    """Gemma 4 has fewer in its layers of full attention."""
    layers = (text_config, *(text_config.get("per_layer_config") or {}).values())
    counts = [text_config.get("num_global_key_value_heads"), *(each.get("num_key_value_heads") for each in layers)]
    return min(filter(None, counts), default=None)


def _adapter_bytes(deployment: Deployment) -> tuple[int, int]:
    """Of a rank's slots, as if it held every factor whole, and of the tower's adapters."""
    settings, checkpoint, _ = deployment
    decoder_sizes = []
    tower_size = 0
    for adapter in adapters_of(settings, checkpoint):
        sizes = {name: math.prod(tensor.shape) for name, tensor in stored_tensors(adapter.weights_file).items()}
        decoder_sizes.append(sum(sizes[module.a] + sizes[module.b] for module in adapter.decoder_modules))
        tower_size += sum(sizes[module.a] + sizes[module.b] for module in adapter.tower_modules)
    slots_size = min(sum(decoder_sizes), (settings.max_loras or len(decoder_sizes)) * max(decoder_sizes, default=0))
    item_bytes = 4 if settings.dtype == "float32" else 2
    return slots_size * item_bytes, tower_size * item_bytes


def _divided_among(module: str, tensor: StoredTensor, num_ranks: int, kv_heads: int | None) -> int:
    """Each rank has all of a norm or a router, and at least one KV head."""
    if len(tensor.shape) < 2 or module.endswith(REPLICATED):
        return 1
    return min(num_ranks, kv_heads or num_ranks) if module.endswith(("k_proj", "v_proj")) else num_ranks
