"""Replays decode steps as CUDA graphs. Launching a step's kernels one by one takes longer than running them."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych_kernels import KvCache, PagedBatch
from triptych_llm.models.base import Batch, Decoder

logger = logging.getLogger(__name__)

Work = Callable[[], Tensor]

_FEWEST_PAGES = 32
_ROW_STEP = 32


class CudaRecorder:
    """Gives work that repeats the recorded launches, on the same memory."""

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


class _Graph(NamedTuple):
    indices: Tensor
    batch: Batch
    replay: Work


class DecodeGraphs:
    """A step is padded to one of a few shapes, and each shape is recorded when it first comes."""

    def __init__(self, decoder: Decoder, caches: Sequence[KvCache], record: Callable[[Work], Work]) -> None:
        self._decoder, self._caches, self._record = decoder, caches, record
        self._graphs: dict[tuple[int, ...], _Graph] = {}

    def forward(self, indices: NDArray[np.int64], paged: PagedBatch) -> Tensor:
        """`indices` is each sequence's one token and its three positions. The result may have more rows."""
        kernels, (indices, paged) = self._decoder.kernels, _padded(indices, paged)
        uploaded = kernels.upload(torch.from_numpy(indices))
        if graph := self._graphs.get(paged.page_table.shape):
            graph.indices.copy_(uploaded)
            kernels.replan(graph.batch.attention, paged)
            return graph.replay()
        batch = Batch(uploaded[0], uploaded[1:], kernels.plan(paged, self._decoder.shape.heads), None, None)

        def work() -> Tensor:
            return self._decoder.forward(batch, self._caches)

        result = work()  # It also compiles the kernels, which cannot happen during a recording.
        try:
            replay = self._record(work)
        except RuntimeError:
            logger.warning("a step cannot be recorded as a CUDA graph, so its shape will run eagerly", exc_info=True)
            replay = work
        self._graphs[paged.page_table.shape] = _Graph(uploaded, batch, replay)
        return result


def _padded(indices: NDArray[np.int64], paged: PagedBatch) -> tuple[NDArray[np.int64], PagedBatch]:
    """Extra rows read one key and store nothing."""
    rows, pages = paged.page_table.shape
    extra = min((1 << (rows - 1).bit_length()) - rows, -rows % _ROW_STEP)
    width = max(_FEWEST_PAGES, 1 << (pages - 1).bit_length())
    return np.pad(indices, ((0, 0), (0, extra))), dataclasses.replace(
        paged,
        query_starts=np.arange(rows + extra + 1, dtype=np.int32),
        context_lens=np.pad(paged.context_lens, (0, extra), constant_values=1),
        page_table=np.pad(paged.page_table, ((0, extra), (0, width - pages))),
        slots=np.pad(paged.slots, (0, extra), constant_values=-1),
        skips=np.pad(paged.skips, (0, extra)),
    )
