"""Replays decode steps as CUDA graphs. Launching a step's kernels one by one takes longer than running them."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych_kernels import NO_SLOT, PagedBatch, StateBatch
from triptych_kernels.low_rank import AdapterPlan, RowAdapters
from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import LayerCache
from triptych_llm.models import Decoder
from triptych_llm.worker.plans import KindBatches, plan_kinds, replan_kinds

logger = logging.getLogger(__name__)

Work = Callable[[], Tensor]

_FEWEST_PAGES = 32
_BATCH_STEP = 32
_MOST_EXTRA_TOKENS = 128  # Of a step, beyond one for each sequence.
_MOST_EXTRA_KEYS = 128 * 1024  # That those tokens read. With more, tall tiles gain what a graph saves.


class CudaRecorder:
    """Records work as a CUDA graph, and gives work that repeats the same launches on the same memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class _Shape(NamedTuple):
    page_tables: tuple[tuple[int, ...], ...]
    has_adapters: bool  # A step of the base alone replays a graph with no low-rank kernels.


class _Graph(NamedTuple):
    ids_and_positions: Tensor
    batch: ForwardBatch
    replay: Work


class DecodeGraphs:
    """The graphs of a decoder. A step is padded to one of a few shapes, and each is recorded when it first comes."""

    def __init__(self, decoder: Decoder, kv_caches: Mapping[LayerCache, Any], record: Callable[[Work], Work]) -> None:
        self._decoder = decoder
        self._kv_caches = kv_caches
        self._record = record
        self._graphs: dict[_Shape, _Graph] = {}

    @staticmethod
    def suit(batches: KindBatches) -> bool:
        """Whether a step is decodes, or is best run as such: a draft or a short prompt, a token to a sequence."""
        return all(map(_passes_for_decodes, batches.values()))

    def forward(
        self, ids_and_positions: NDArray[np.int64], batches: KindBatches, adapters: RowAdapters | None
    ) -> Tensor:
        """Takes [4, tokens]: each one's id and its three positions. The result includes the padding."""
        kernels = self._decoder.kernels
        count = ids_and_positions.shape[1]
        extra = min(_power_of_two(count) - count, -count % _BATCH_STEP)
        uploaded = kernels.upload(torch.from_numpy(np.pad(ids_and_positions, ((0, 0), (0, extra)))))
        batches = {kind: _padded(batch, extra) for kind, batch in batches.items()}
        adapters = None if adapters is None else np.pad(adapters, (0, extra))
        page_tables = tuple(batch.page_table.shape for batch in batches.values() if isinstance(batch, PagedBatch))
        shape = _Shape(page_tables, adapters is not None)
        if not (graph := self._graphs.get(shape)):
            return self._run_and_record(shape, uploaded, batches, self._decoder.adapters.plan(adapters))
        graph.ids_and_positions.copy_(uploaded)
        replan_kinds(kernels, graph.batch.plans, batches)
        if graph.batch.adapters and adapters is not None:
            self._decoder.adapters.replan(graph.batch.adapters, adapters)
        return graph.replay()

    def _run_and_record(
        self,
        shape: _Shape,
        ids_and_positions: Tensor,
        batches: KindBatches,
        adapters: AdapterPlan | None,
    ) -> Tensor:
        plans = plan_kinds(self._decoder.kernels, batches)
        batch = ForwardBatch(ids_and_positions[0], ids_and_positions[1:], plans, self._kv_caches, adapters=adapters)
        work: Work = functools.partial(self._decoder.forward, batch)
        result = work()  # It also compiles the kernels, which cannot happen during a recording.
        try:
            replay = self._record(work)
        except RuntimeError:
            logger.warning("a step cannot be recorded as a CUDA graph, so its shape will run eagerly", exc_info=True)
            replay = work
        self._graphs[shape] = _Graph(ids_and_positions, batch, replay)
        return result


def _passes_for_decodes(batch: PagedBatch | StateBatch) -> bool:
    """Keys are stored before any token attends, so tokens can attend side by side. A state takes them in turn."""
    extra_tokens = np.diff(batch.query_starts) - 1
    if isinstance(batch, StateBatch):
        return not extra_tokens.any()
    num_keys = (batch.end_keys - batch.first_keys)[batch.query_starts[:-1]]
    return bool(extra_tokens.sum() <= _MOST_EXTRA_TOKENS and extra_tokens @ num_keys <= _MOST_EXTRA_KEYS)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _padded(batch: PagedBatch | StateBatch, extra: int) -> PagedBatch | StateBatch:
    """The batch with `extra` sequences that store nothing."""
    if isinstance(batch, PagedBatch):
        return batch.as_decodes(extra, max(_FEWEST_PAGES, _power_of_two(batch.page_table.shape[1])))
    slots = (np.pad(each, (0, extra), constant_values=NO_SLOT) for each in (batch.read_slots, batch.write_slots))
    return StateBatch(np.arange(len(batch.query_starts) + extra, dtype=np.int32), *slots)
