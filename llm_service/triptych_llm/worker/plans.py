"""A step's plans: one for each kind of cache, which all layers of that kind use."""

from collections.abc import Mapping
from typing import Any

from triptych_kernels import Kernels, PagedBatch, StateBatch
from triptych_llm.layers.cache_spec import CacheKind

KindBatches = dict[Any, PagedBatch | StateBatch]
"""By CacheKind."""


def plan_kinds(kernels: Kernels, batches: KindBatches) -> dict[CacheKind, Any]:
    return {
        kind: kernels.plan(batch, kind.heads)
        if isinstance(batch, PagedBatch)
        else kernels.plan_recurrent(batch, kind.heads)
        for kind, batch in batches.items()
    }


def replan_kinds(kernels: Kernels, plans: Mapping[CacheKind, Any], batches: KindBatches) -> None:
    """Points the plans of a recorded step at batches of the same shapes."""
    for kind, batch in batches.items():
        if isinstance(batch, PagedBatch):
            kernels.replan(plans[kind], batch)
        else:
            kernels.replan_recurrent(plans[kind], batch)
