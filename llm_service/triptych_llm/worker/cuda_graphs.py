"""Replays decode steps as CUDA graphs. Launching a step's kernels one by one takes longer than running them."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych_kernels import NO_SLOT, PagedBatch, StateBatch
from triptych_kernels.low_rank import RowAdapters
from triptych_kernels.paged_batch import padded
from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import KvCacheSpec, LayerCache
from triptych_llm.models import Decoder
from triptych_llm.worker.pending_tokens import PendingTokens
from triptych_llm.worker.plans import KindBatches, plan_kinds, replan_kinds

logger = logging.getLogger(__name__)

Work = Callable[[], Tensor]

_FEWEST_PAGES = 2048  # That a graph's page tables have room for. Only a longer context needs another graph.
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
    num_tokens: int
    table_widths: tuple[int, ...]  # One for each kind of attention, so cross-attention has graphs of its own.
    has_adapters: bool  # A step of the base alone replays a graph with no low-rank kernels.


class _Step(NamedTuple):
    """A step's inputs, padded to a graph's number of tokens."""

    integers: Tensor  # Each token's id and three positions, and then any `cross_tokens`: [4 or 5, tokens].
    batches: KindBatches
    adapters: RowAdapters | None
    cross_adapters: RowAdapters | None


class _Graph(NamedTuple):
    integers: Tensor
    batch: ForwardBatch
    replay: Work


def graph_sizes(spec: KvCacheSpec, max_seqs: int, max_tokens: int) -> list[int]:
    """The numbers of tokens of the graphs that steps within those limits replay, from the largest down."""
    most = min(max_seqs + (0 if spec.recurrent_layers else _MOST_EXTRA_TOKENS), max_tokens) + bool(spec.cross_layers)
    return sorted({_graph_size(count) for count in range(1, most + 1)}, reverse=True)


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
        self,
        ids_and_positions: NDArray[np.int64],
        pending: PendingTokens | None,
        batches: KindBatches,
        adapters: RowAdapters | None,
        cross_tokens: Sequence[int] = (),
    ) -> Tensor:
        """Takes [4, tokens]: each one's id and its three positions. The result includes the padding."""
        step = self._padded_step(ids_and_positions, batches, adapters, cross_tokens)
        if pending:
            pending.fill_in(step.integers[0])
        widths = tuple(_table_width(batch) for batch in batches.values() if isinstance(batch, PagedBatch))
        shape = _Shape(step.integers.shape[1], widths, adapters is not None)
        if not (graph := self._graphs.get(shape)):
            return self._run_and_record(shape, step)
        graph.integers.copy_(step.integers)
        replan_kinds(self._decoder.kernels, graph.batch.plans, step.batches)
        for plan, rows in ((graph.batch.adapters, step.adapters), (graph.batch.cross_adapters, step.cross_adapters)):
            if plan and rows is not None:
                self._decoder.adapters.replan(plan, rows)
        return graph.replay()

    def _padded_step(
        self,
        ids_and_positions: NDArray[np.int64],
        batches: KindBatches,
        adapters: RowAdapters | None,
        cross_tokens: Sequence[int],
    ) -> _Step:
        """`cross_tokens` are padded with rows of the padding. So there is such a row, unless they are all tokens."""
        count = ids_and_positions.shape[1]
        size = _graph_size(count + (0 < len(cross_tokens) < count))
        integers = np.zeros((5 if cross_tokens else 4, size), np.int64)
        integers[:4, :count] = ids_and_positions
        if cross_tokens:
            integers[4] = np.maximum(np.arange(size), count)
            integers[4, : len(cross_tokens)] = cross_tokens
        adapters = None if adapters is None else padded(adapters, size, 0)
        return _Step(
            self._decoder.kernels.upload(torch.from_numpy(integers)),
            {kind: _padded_batch(batch, size) for kind, batch in batches.items()},
            adapters,
            adapters[integers[4]] if cross_tokens and adapters is not None else None,
        )

    def _run_and_record(self, shape: _Shape, step: _Step) -> Tensor:
        roomy = {
            kind: batch.with_table_width(_table_width(batch)) if isinstance(batch, PagedBatch) else batch
            for kind, batch in step.batches.items()
        }
        batch = ForwardBatch(
            token_ids=step.integers[0],
            positions=step.integers[1:4],
            plans=plan_kinds(self._decoder.kernels, roomy),
            kv_caches=self._kv_caches,
            cross_tokens=step.integers[4] if len(step.integers) > 4 else None,
            adapters=self._decoder.adapters.plan(step.adapters),
            cross_adapters=self._decoder.adapters.plan(step.cross_adapters),
        )
        work: Work = functools.partial(self._decoder.forward, batch)
        result = work()  # It also compiles the kernels, which cannot happen during a recording.
        try:
            replay = self._record(work)
        except torch.OutOfMemoryError:
            advice = "lower --gpu-memory-utilization or --kv-cache-memory"
            logger.warning("for lack of memory a step cannot be recorded as a CUDA graph, and will be slow; %s", advice)
            replay = work
        except RuntimeError:
            logger.warning("a step cannot be recorded as a CUDA graph, so its shape will run eagerly", exc_info=True)
            replay = work
        self._graphs[shape] = _Graph(step.integers, batch, replay)
        return result


def _passes_for_decodes(batch: PagedBatch | StateBatch) -> bool:
    """Keys are stored before any token attends, so tokens can attend side by side. A state takes them in turn."""
    if batch.query_starts[-1] == len(batch.query_starts) - 1:
        return True
    if isinstance(batch, StateBatch):
        return False
    extra_tokens = np.diff(batch.query_starts) - 1
    num_keys = (batch.end_keys - batch.first_keys)[batch.query_starts[:-1]]
    return bool(extra_tokens.sum() <= _MOST_EXTRA_TOKENS and extra_tokens @ num_keys <= _MOST_EXTRA_KEYS)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _graph_size(num_tokens: int) -> int:
    return min(_power_of_two(num_tokens), num_tokens + -num_tokens % _BATCH_STEP)


def _table_width(batch: PagedBatch) -> int:
    return max(_FEWEST_PAGES, _power_of_two(batch.page_table.shape[1]))


def _padded_batch(batch: PagedBatch | StateBatch, size: int) -> PagedBatch | StateBatch:
    """The batch as `size` sequences of one token. Those that it gains store nothing."""
    if isinstance(batch, PagedBatch):
        return batch.as_decodes(size)
    slots = (padded(each, size, NO_SLOT) for each in (batch.read_slots, batch.write_slots))
    return StateBatch(np.arange(size + 1, dtype=np.int32), *slots)
