"""Turns a step's chunks into a batch on the device, and runs the decoder on it."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych_kernels import PAGE, PagedBatch, StateBatch
from triptych_kernels.low_rank import RowAdapters
from triptych_llm.layers.batch import ForwardBatch, MediaTokens, OutputTokens
from triptych_llm.layers.block_layout import BlockLayout
from triptych_llm.layers.cache_spec import SlidingWindow
from triptych_llm.models import Decoder
from triptych_llm.worker.cuda_graphs import CudaRecorder, DecodeGraphs, Work
from triptych_llm.worker.kv_cache import KvCacheMemory
from triptych_llm.worker.layout import Layout, positions_of
from triptych_llm.worker.pending_tokens import PendingToken, PendingTokens
from triptych_llm.worker.plans import KindBatches, plan_kinds
from triptych_llm.worker.protocol import Alignment, SequenceChunk


class MediaEmbeddings(NamedTuple):
    """Some of an encoder's output, with the index in the sequence at which each embedding stands."""

    token_indices: Sequence[int]  # Ascending.
    embeddings: Tensor


class ChunkInput(NamedTuple):
    """A chunk, with what the worker knows of its sequence."""

    chunk: SequenceChunk
    layout: Layout = Layout()
    media: Sequence[MediaEmbeddings] = ()  # They may reach beyond the chunk.
    pending: PendingToken | None = None  # It takes the place of the chunk's last token.

    @property
    def tokens(self) -> range:
        """The indices of its real tokens, counted from the sequence's first."""
        start = self.chunk.start - self.layout.cross_len
        return range(start if start > 0 else 0, start + len(self.chunk.token_ids))  # Each step asks many times.

    def own_media(self) -> Iterator[MediaEmbeddings]:
        """The embeddings that stand within the chunk."""
        for token_indices, embeddings in self.media:
            first = bisect.bisect_left(token_indices, self.chunk.start)
            end = bisect.bisect_left(token_indices, self.chunk.end)
            if first < end:
                yield MediaEmbeddings(token_indices[first:end], embeddings[first:end])


class ModelRunner:
    """A decoder and its KV cache. From one step to the next it keeps only that, and the resident adapters.

    Under tensor parallelism, the other ranks repeat each call of `hidden_states`, `logits`, `align`, `copy_blocks`,
    `clear_blocks` and `share_cores`. So all use of the weights and the cache goes through those.
    """

    def __init__(
        self,
        decoder: Decoder,
        total_blocks: int,
        block_size: int,
        cuda_graphs: bool = False,
        record: Callable[[Work], Work] | None = None,
        total_states: int | None = None,
        frees_windows: bool = False,
    ) -> None:
        """By default a sequence has one block table, and there is a state slot for each block if layers need them."""
        spec = decoder.cache_spec
        self.decoder = decoder
        self.total_blocks = total_blocks
        self.block_size = block_size
        self.total_states = (total_states or total_blocks) if spec.recurrent_layers else 0
        self.block_layout = BlockLayout(spec, frees_windows)
        self.kv_cache = KvCacheMemory(
            decoder.kernels, spec, self.block_layout, total_blocks, block_size, self.total_states, decoder.kv_scales
        )
        self._kernels = decoder.kernels
        self._adapters = decoder.adapters
        self._self_kinds = {cache.kind: self.block_layout.placements[cache.kind].table for cache in spec.self_layers}
        self._recurrent_kinds = list(dict.fromkeys(cache.kind for cache in spec.recurrent_layers))
        self._graphs: DecodeGraphs | None = None
        if cuda_graphs and decoder.kernels.replays:
            self._graphs = DecodeGraphs(decoder, self.kv_cache.by_layer, record or CudaRecorder())

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None

    def execute(self, inputs: Sequence[ChunkInput]) -> Tensor:
        """Float32 logits of the last `num_logits` tokens of each chunk, end to end."""
        return self.last_logits(inputs, self.hidden_states(inputs))

    def hidden_states(self, inputs: Sequence[ChunkInput]) -> Tensor:
        """Computes the chunks, and gives a row for each of their real tokens, end to end. Padding may follow.

        Only the rows that `last_logits` and `scoring_rows` take are sure to have passed through every layer.
        """
        self._store_cross_kv([each for each in inputs if each.chunk.start < each.layout.cross_len])
        if inputs := [each for each in inputs if each.tokens]:
            return self._forward(inputs)
        return torch.empty(0, self.decoder.hidden_size)

    def last_logits(self, inputs: Sequence[ChunkInput], hidden: Tensor) -> Tensor:
        """As `execute`, from the chunks' `hidden_states`."""
        ends = itertools.accumulate(len(each.tokens) for each in inputs)
        pairs = zip(inputs, ends, strict=True)
        if last := [row for each, end in pairs for row in range(end - each.chunk.num_logits, end)]:
            wanted = hidden if len(last) == len(hidden) else hidden.index_select(0, self._upload_indices(last))
            return self.logits(wanted, [each.chunk.adapter for each in inputs for _ in range(each.chunk.num_logits)])
        return torch.empty(0, self.decoder.vocab_size, device=self._kernels.device)

    def scoring_rows(self, inputs: Sequence[ChunkInput], hidden: Tensor) -> Iterator[tuple[SequenceChunk, Tensor]]:
        """Each chunk that has tokens to score, with the `hidden_states` of the tokens before those."""
        for each, offset in _with_offsets(inputs):
            shift = offset - each.tokens.start - each.layout.cross_len
            if rows := [token.token_index - 1 + shift for token in each.chunk.to_score]:
                yield each.chunk, hidden.index_select(0, self._upload_indices(rows))

    def logits(self, hidden: Tensor, adapters: Sequence[int]) -> Tensor:
        """Float32 logits of some rows of `hidden_states`, given the adapter of each, or the one of them all."""
        rows = self._adapters.of_rows((adapter, len(hidden) // len(adapters)) for adapter in adapters)
        return self.decoder.logits(hidden, self._adapters.plan(rows))

    def align(self, each: ChunkInput, alignment: Alignment) -> Tensor:
        """Computes a chunk that has all of its sequence's real tokens, and gives the decoder's alignment of them."""
        heads, num_embeddings = alignment
        self._store_cross_kv([each])
        pages = self._upload_indices(self._cross_pages(each))
        return self._forward([each], lambda batch: self.decoder.align(batch, heads, pages, num_embeddings))

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        self.kv_cache.copy(*zip(*copies, strict=True))

    def clear_blocks(self, blocks: Sequence[int], state_slots: Sequence[int]) -> None:
        self.kv_cache.clear(blocks, state_slots)

    def share_cores(self, sharing: bool) -> None:
        self._kernels.share_cores(sharing)

    def _forward(self, inputs: Sequence[ChunkInput], run: Callable[[ForwardBatch], Tensor] | None = None) -> Tensor:
        """`run` takes the batch in place of the decoder's `forward`."""
        token_ids = [token_id for each in inputs for token_id in each.chunk.token_ids[-len(each.tokens) :]]
        positions = positions_of([(each.layout, each.tokens) for each in inputs])
        ids_and_positions = np.concatenate([[token_ids], positions], dtype=np.int64)
        pending = self._pending_tokens(inputs)
        batches = self._self_attention(inputs) | self._recurrence(inputs)
        media = self._media_tokens(inputs)
        adapters = self._adapters.of_rows((each.chunk.adapter, len(each.tokens)) for each in inputs)
        cross_tokens: list[int] = []
        if cross := self._cross_attention(inputs):
            cross_tokens, batches[self.decoder.cache_spec.cross_layers[0].kind] = cross
        if self._graphs and not (media or run) and self._graphs.suit(batches):
            return self._graphs.forward(ids_and_positions, pending, batches, adapters, cross_tokens)
        cross_adapters = adapters[cross_tokens] if cross_tokens and adapters is not None else None
        uploaded = self._upload_indices(ids_and_positions)
        if pending:
            pending.fill_in(uploaded[0])
        batch = ForwardBatch(
            token_ids=uploaded[0],
            positions=uploaded[1:],
            plans=plan_kinds(self._kernels, batches),
            kv_caches=self.kv_cache.by_layer,
            media=media,
            cross_tokens=self._upload_indices(cross_tokens) if cross_tokens else None,
            adapters=self._adapters.plan(adapters),
            cross_adapters=self._adapters.plan(cross_adapters),
            outputs=self._output_tokens(inputs, batches, adapters) if self.decoder.skips_unused_tokens else None,
        )
        return (run or self.decoder.forward)(batch)

    def _pending_tokens(self, inputs: Sequence[ChunkInput]) -> PendingTokens | None:
        """One step has drawn them all."""
        if not (first := next((each.pending for each in inputs if each.pending), None)):
            return None
        ends = itertools.accumulate(len(each.tokens) for each in inputs)
        places = [(end - 1, each.pending.row) for each, end in zip(inputs, ends, strict=True) if each.pending]
        token_indices, rows = self._upload_indices(list(zip(*places, strict=True)))
        return PendingTokens(token_indices, first.drawn.index_select(0, rows))

    def _self_attention(self, inputs: Sequence[ChunkInput]) -> KindBatches:
        batches: KindBatches = {}
        for kind, table in self._self_kinds.items():
            sequences = [(each.tokens.start, len(each.tokens), self._token_blocks(each, table)) for each in inputs]
            batch = self.kv_cache.paged_batch(kind, sequences)
            if kind.two_way_media:
                batch = batch.two_way(_media_runs(inputs))
            batches[kind] = batch.windowed(kind.num_tokens) if isinstance(kind, SlidingWindow) else batch
        return batches

    def _recurrence(self, inputs: Sequence[ChunkInput]) -> KindBatches:
        if not self._recurrent_kinds:
            return {}
        query_starts = np.cumsum([0, *(len(each.tokens) for each in inputs)], dtype=np.int32)
        read_slots, write_slots = np.array([each.chunk.state_slots for each in inputs], np.int32).T.copy()
        return dict.fromkeys(self._recurrent_kinds, StateBatch(query_starts, read_slots, write_slots))

    def _media_tokens(self, inputs: Sequence[ChunkInput]) -> MediaTokens | None:
        if not any(each.media for each in inputs):
            return None
        token_indices: list[int] = []
        found: list[MediaEmbeddings] = []
        for each, offset in _with_offsets(inputs):
            for media in () if each.layout.cross_len else each.own_media():
                token_indices += (offset + index - each.chunk.start for index in media.token_indices)
                found.append(media)
        return MediaTokens(self._upload_indices(token_indices), self._upload_embeddings(found)) if found else None

    def _output_tokens(
        self, inputs: Sequence[ChunkInput], batches: Mapping[Any, Any], adapters: RowAdapters | None
    ) -> OutputTokens | None:
        """All tokens of a chunk that scores some, and of any other those that need logits. None if that is all."""
        rows: list[int] = []
        for each, offset in _with_offsets(inputs):
            end = offset + len(each.tokens)
            rows += range(offset if each.chunk.to_score else end - each.chunk.num_logits, end)
        if len(rows) == end:
            return None
        indices = np.array(rows, np.int64)
        plans = plan_kinds(self._kernels, {kind: batch.only(indices) for kind, batch in batches.items() if rows})
        own_adapters = self._adapters.plan(adapters[indices]) if rows and adapters is not None else None
        return OutputTokens(self._upload_indices(indices), plans, own_adapters)

    def _cross_attention(self, inputs: Sequence[ChunkInput]) -> tuple[list[int], PagedBatch] | None:
        """The indices of the tokens that cross-attend, and what they see. None if there are no such tokens."""
        if not any(each.layout.views for each in inputs):
            return None
        views = []
        token_indices: list[int] = []
        for each, offset in _with_offsets(inputs):
            if not each.layout.views:
                continue
            pages = self._cross_pages(each)
            shift = offset - each.tokens.start
            for tokens, embeddings in each.layout.views_within(each.tokens):
                views.append((len(tokens), embeddings, pages))
                token_indices += range(tokens.start + shift, tokens.stop + shift)
        return (token_indices, PagedBatch.of_views(views)) if views else None

    def _store_cross_kv(self, inputs: Sequence[ChunkInput]) -> None:
        """Projects the chunks' cross-attention embeddings to keys and values, and writes those to the cache."""
        found = [(each, media) for each in inputs for media in each.own_media()]
        if not found:
            return
        indices = [(np.array(media.token_indices, np.int32), self._cross_pages(each)) for each, media in found]
        slots = np.concatenate([pages[index // PAGE] * PAGE + index % PAGE for index, pages in indices])
        embeddings = self._upload_embeddings([media for _, media in found])
        adapters = self._adapters.of_rows((each.chunk.adapter, len(media.embeddings)) for each, media in found)
        for layer, kv in self.decoder.cross_kv(embeddings, self._adapters.plan(adapters)):
            self._kernels.store(kv, slots, self.kv_cache.by_layer[layer])

    def _num_cross_blocks(self, each: ChunkInput) -> int:
        """A block table starts with the blocks of cross-attention embeddings, and goes on with those of tokens."""
        return each.layout.cross_slots // self.block_size

    def _token_blocks(self, each: ChunkInput, table: int) -> Sequence[int]:
        return each.chunk.other_tables[table - 1] if table else each.chunk.block_table[self._num_cross_blocks(each) :]

    def _cross_pages(self, each: ChunkInput) -> NDArray[np.int32]:
        kind = self.decoder.cache_spec.cross_layers[0].kind
        return self.kv_cache.pages(kind, each.chunk.block_table[: self._num_cross_blocks(each)])

    def _upload_embeddings(self, media: Sequence[MediaEmbeddings]) -> Tensor:
        return self._kernels.upload(torch.cat([each.embeddings for each in media])).to(self._kernels.dtype)

    def _upload_indices(self, values: Any) -> Tensor:
        return self._kernels.upload(torch.from_numpy(np.asarray(values, np.int64)))


def _with_offsets(inputs: Sequence[ChunkInput]) -> Iterator[tuple[ChunkInput, int]]:
    """Each chunk, with the index in the batch of its first real token."""
    return zip(inputs, itertools.accumulate((len(each.tokens) for each in inputs), initial=0), strict=False)


def _media_runs(inputs: Sequence[ChunkInput]) -> Iterator[range]:
    """The rows of the batch of each unbroken run of embeddings, in whatever pieces those came."""
    for each, offset in _with_offsets(inputs):
        if indices := sorted(index for media in each.own_media() for index in media.token_indices):
            rows = np.array(indices) + (offset - each.chunk.start)
            yield from (range(run[0], run[-1] + 1) for run in np.split(rows, 1 + np.flatnonzero(np.diff(rows) > 1)))
