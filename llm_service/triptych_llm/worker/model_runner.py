"""Runs one step's tokens through the decoder."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych_kernels import PAGE, PagedBatch
from triptych_llm.inputs.layout import Layout
from triptych_llm.models.base import Batch, Cross, Decoder, Spliced
from triptych_llm.worker.cuda_graphs import CudaRecorder, DecodeGraphs
from triptych_llm.worker.kv_cache import KvPool


class Rows(NamedTuple):
    """Encoder output, and the index in the sequence that each row stands at."""

    places: Sequence[int]
    embeddings: Tensor


class Piece(NamedTuple):
    """One sequence's part of a step."""

    start: int  # The index of its first token.
    tokens: Sequence[int]
    blocks: Sequence[int]
    rows: Sequence[Rows]  # May reach beyond the piece.
    needs_logits: bool
    layout: Layout = Layout()

    @property
    def span(self) -> range:
        """Its real tokens, counted from the sequence's first."""
        start = self.start - self.layout.cross_len
        return range(max(0, start), start + len(self.tokens))

    def own_rows(self) -> Iterator[Rows]:
        for places, embeddings in self.rows:
            first, end = (bisect.bisect_left(places, at) for at in (self.start, self.start + len(self.tokens)))
            if first < end:
                yield Rows(places[first:end], embeddings[first:end])


class ModelRunner:
    def __init__(self, decoder: Decoder, total_blocks: int, block_size: int, graphed: bool = False) -> None:
        self._decoder, self._kernels, self._block_size = decoder, decoder.kernels, block_size
        self._pool = KvPool(decoder.kernels, decoder.shape, total_blocks, block_size)
        self.packing, self.clear = decoder.shape.packing, self._pool.clear
        self._graphs = (
            DecodeGraphs(decoder, self._pool.caches, CudaRecorder()) if graphed and decoder.kernels.replays else None
        )

    def execute(self, pieces: Sequence[Piece], sharing_cores: bool = False) -> Tensor:
        """Float32 logits of the last token of each piece that needs them."""
        self._kernels.share_cores(sharing_cores)
        self._store_cross_rows([piece for piece in pieces if piece.start < piece.layout.cross_len])
        if pieces := [piece for piece in pieces if piece.span]:
            layouts = [(p.span.start, len(p.span), self._pool.split(p.blocks, p.layout.cross_len)[1]) for p in pieces]
            paged = PagedBatch.build(layouts, self._block_size)
            offsets = paged.query_starts.tolist()
            x = self._forward(pieces, paged, offsets)
            if last := [end - 1 for piece, end in zip(pieces, offsets[1:], strict=True) if piece.needs_logits]:
                return self._decoder.logits(x if len(last) == len(x) else x.index_select(0, self._indices(last)))
        return torch.empty(0, self._decoder.vocab_size)

    def _forward(self, pieces: Sequence[Piece], paged: PagedBatch, offsets: Sequence[int]) -> Tensor:
        tokens = [token for piece in pieces for token in piece.tokens[-len(piece.span) :]]
        positions = np.concatenate([p.layout.positions(p.span.start, p.span.stop) for p in pieces], axis=1)
        indices, placed = (
            np.concatenate([[tokens], positions], dtype=np.int64),
            list(zip(pieces, offsets, strict=False)),
        )
        spliced, cross = self._spliced(placed), self._cross(placed)
        if self._graphs and len(tokens) == len(pieces) and not spliced and not cross:
            return self._graphs.forward(indices, paged)
        uploaded, attention = self._indices(indices), self._kernels.plan(paged, self._decoder.shape.heads)
        return self._decoder.forward(Batch(uploaded[0], uploaded[1:], attention, spliced, cross), self._pool.caches)

    def _spliced(self, placed: Sequence[tuple[Piece, int]]) -> Spliced | None:
        found = [(rows, at - p.start) for p, at in placed if not p.layout.cross_len for rows in p.own_rows()]
        if not found:
            return None
        at = self._indices([place + shift for rows, shift in found for place in rows.places])
        return Spliced(at, self._joined([rows for rows, _ in found]))

    def _cross(self, placed: Sequence[tuple[Piece, int]]) -> Cross | None:
        views, at, follows = [], list[int](), list[bool]()
        for piece, offset in placed:
            for tokens, view in piece.layout.views_within(piece.span.start, piece.span.stop):
                views.append((len(tokens), view.rows, self._cross_pages(piece)))
                at += (offset + token - piece.span.start for token in tokens)
                follows += [view.follows_media] * len(tokens)
        if not views:
            return None
        attention = self._kernels.plan(PagedBatch.of_views(views), self._decoder.shape.heads)
        return Cross(
            self._indices(at),
            attention,
            self._kernels.upload(torch.tensor(follows, dtype=self._kernels.dtype)[:, None]),
        )

    def _store_cross_rows(self, pieces: Sequence[Piece]) -> None:
        if found := [(rows, self._cross_pages(piece)) for piece in pieces for rows in piece.own_rows()]:
            places = [(np.array(rows.places, np.int32), pages) for rows, pages in found]
            slots = np.concatenate([pages[at // PAGE] * PAGE + at % PAGE for at, pages in places])
            projections = self._decoder.project_rows(self._joined([rows for rows, _ in found]))
            for kv, cache in zip(projections, self._pool.caches, strict=False):
                self._kernels.store(kv, slots, cache)

    def _cross_pages(self, piece: Piece) -> Any:
        return self._pool.cross_pages(self._pool.split(piece.blocks, piece.layout.cross_len)[0])

    def _joined(self, rows: Sequence[Rows]) -> Tensor:
        return self._kernels.upload(torch.cat([each.embeddings for each in rows])).to(self._kernels.dtype)

    def _indices(self, values: Any) -> Tensor:
        return self._kernels.upload(torch.from_numpy(np.asarray(values, np.int64)))
