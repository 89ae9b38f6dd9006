"""The scales by which a checkpoint fits each layer's keys and values into an FP8 cache."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from triptych_kernels import CannotLoad
from triptych_kernels.weights import Weights
from triptych_llm.layers.cache_spec import KvCacheSpec, LayerCache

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


def _largest(weights: Weights, name: str) -> float:
    """There may be one for each head. FP8 is a float, so the largest serves the other heads nearly as well."""
    scales = weights[name].float()
    if not scales.numel() or not (scales.isfinite() & (scales > 0)).all():
        raise CannotLoad(f"{name} must be a positive number; use another --kv-cache-dtype than fp8")
    return scales.max().item()
