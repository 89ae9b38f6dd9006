"""The memory of LoRA adapters, on a rank and in the encoder."""

from collections.abc import Iterable, Sequence

from triptych_common.models.adapters import Adapter
from triptych_common.settings import LlmSettings
from triptych_llm.serving.capacity.experts import DENSE
from triptych_llm.serving.capacity.planning.backend import Backend
from triptych_llm.serving.capacity.planning.model import Kind, Parameter
from triptych_llm.serving.capacity.planning.weights import Weight

_USUAL_RANK = 16


class AdapterOutline:
    """The adapters of --lora-modules.

    Without any, --max-loras and --max-lora-rank describe adapters to come, of every linear module in the decoder's
    layers but the experts. Factors are counted in the type of the activations. A CPU keeps them in 16 bits where that
    is exact.
    """

    def __init__(self, adapters: Sequence[Adapter], settings: LlmSettings) -> None:
        self._adapters = adapters
        self._max_resident = settings.max_loras
        is_wanted = settings.enable_lora or settings.max_loras or settings.max_lora_rank
        self.assumed_rank = (settings.max_lora_rank or _USUAL_RANK) if is_wanted and not adapters else None
        self.count = (settings.max_loras or 1) if self.assumed_rank else len(adapters)

    def rank_bytes(self, weights: Sequence[Weight], backend: Backend) -> int:
        """On the rank that has these weights. A card has --max-loras slots, each of which fits the largest adapter."""
        parts = [weight.part for weight in weights if weight.part.experts == DENSE]  # Experts are never adapted.
        if self.assumed_rank:
            in_layers = (part for part in parts if part.kind is Kind.LINEAR and part.layer is not None)
            sizes = [self.assumed_rank * sum(part.rows + part.columns for part in in_layers)] * self.count
        else:
            sizes = [_num_elements(adapter, parts) for adapter in self._adapters]
        num_slots = len(sizes) if backend.name == "cpu" else self._max_resident or len(sizes)
        return min(sum(sizes), num_slots * max(sizes, default=0)) * backend.dtype.itemsize

    def tower_bytes(self, weights: Sequence[Weight], backend: Backend) -> int:
        """The encoder keeps all on its device, and those that change the tower alike only once."""
        distinct = {adapter.tower_fingerprint: adapter for adapter in self._adapters}
        parts = [weight.part for weight in weights]
        return sum(_num_elements(adapter, parts) for adapter in distinct.values()) * backend.dtype.itemsize


def _num_elements(adapter: Adapter, parts: Iterable[Parameter]) -> int:
    """Of both factors, for these parts of the base's matrices."""
    lookups = {Kind.LINEAR: adapter.linear, Kind.CONVOLUTION: adapter.linear, Kind.TABLE: adapter.table}
    modules = ((part, lookups[part.kind](part.module)) for part in parts if part.kind in lookups)
    return sum(module.rank * (part.rows + part.columns) for part, module in modules if module)
