"""How a checkpoint's keys and values fit an FP8 cache: the scales that it gives, and the biases that no scale helps."""

import logging
import re
from collections.abc import Iterable
from typing import NamedTuple

from triptych_kernels import CannotLoad
from triptych_kernels.weights import Weights
from triptych_llm.layers.cache_spec import KvCacheSpec, LayerCache

logger = logging.getLogger(__name__)

_LARGE_BIAS = 32  # From here FP8's steps are 4 or more, which is about all that a key differs by from token to token.

# compressed-tensors writes k_scale, ModelOpt k_proj.k_scale, Quark k_proj.output_scale, and AutoFP8 one kv_scale.
_NAME = re.compile(
    r"(?:^|\.)layers\.(?P<layer>\d+)\.(?P<module>self_attn|cross_attn|encoder_attn)\."
    r"(?:(?:attn\.|[kv]_proj\.)?(?P<scaled>k|v|kv)_scale|(?P<projected>k|v)_proj\.output_scale)$"
)


class KvScales(NamedTuple):
    key: float = 1.0
    value: float = 1.0


def read_kv_scales(weights: Weights, names: Iterable[str], spec: KvCacheSpec) -> dict[LayerCache, KvScales]:
    """Those that are among the decoder's tensors, `names`. A layer that shares another's cache has no use for any."""
    own_caches = {cache.layer: cache for cache in spec.self_layers}
    cross_caches = {cache.layer: cache for cache in spec.cross_layers}
    scales: dict[LayerCache, KvScales] = {}
    for match in filter(None, map(_NAME.search, names)):
        caches = own_caches if match["module"] == "self_attn" else cross_caches
        if cache := caches.get(int(match["layer"])):
            scale = _largest(weights, match.string)
            halves = match["scaled"] or match["projected"]
            key, value = scales.get(cache, KvScales())
            scales[cache] = KvScales(scale if "k" in halves else key, scale if "v" in halves else value)
    return scales


def warn_of_biased_keys(weights: Weights, names: Iterable[str]) -> None:
    """Qwen2's keys have such biases. `names` are those of the decoder's tensors."""
    biases = [(weights[name].abs().max().item(), name) for name in names if name.endswith(".k_proj.bias")]
    size, name = max(biases, default=(0, ""))
    if size >= _LARGE_BIAS:
        message = "%s reaches %.0f, and FP8 rounds such keys too coarsely for good answers; prefer a 16-bit KV cache"
        logger.warning(message, name, size)


def _largest(weights: Weights, name: str) -> float:
    """There may be one for each head. FP8 is a float, so the largest serves the other heads nearly as well."""
    scales = weights[name].float()
    if not scales.numel() or not (scales.isfinite() & (scales > 0)).all():
        raise CannotLoad(f"{name} must be a positive number; use another --kv-cache-dtype than fp8")
    return scales.max().item()
