"""Runs one step's tokens through the decoder."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triptych_kernels import PAGE, PagedBatch
from triptych_llm.models.llama import LlamaDecoder


class Rows(NamedTuple):
    """Encoder output, and the token index that each row stands at."""

    places: Sequence[int]
    embeddings: Tensor


class Piece(NamedTuple):
    """One sequence's part of a step."""

    start: int  # The index of its first token.
    tokens: Sequence[int]
    blocks: Sequence[int]
    rows: Sequence[Rows]  # May reach beyond the piece.
    needs_logits: bool


class Runner:
    """Owns the KV cache."""

    def __init__(self, decoder: LlamaDecoder, total_blocks: int, block_size: int) -> None:
        self._decoder, self._block_size, self._device = decoder, block_size, decoder.kernels.device
        pages = total_blocks * block_size // PAGE
        self._caches = [decoder.kernels.new_cache(pages, decoder.heads) for _ in range(decoder.layer_count)]

    def run(self, pieces: Sequence[Piece], sharing_cores: bool = False) -> Tensor:
        """Float32 logits of the last token of each piece that needs them."""
        decoder = self._decoder
        decoder.kernels.share_cores(sharing_cores)
        batch = PagedBatch.build([(p.start, len(p.tokens), p.blocks) for p in pieces], self._block_size)
        offsets = batch.query_starts.tolist()
        tokens = [token for piece in pieces for token in piece.tokens]
        positions = [piece.start + i for piece in pieces for i in range(len(piece.tokens))]
        last = [end - 1 for piece, end in zip(pieces, offsets[1:], strict=True) if piece.needs_logits]
        indices = self._indices(tokens + positions + last).split_with_sizes([len(tokens), len(tokens), len(last)])

        x = decoder.embed(indices[0])
        for piece, offset in zip(pieces, offsets, strict=False):
            self._splice(x, offset, piece)
        x = decoder.forward(x, indices[1], decoder.kernels.plan(batch, decoder.heads), self._caches)
        return decoder.logits(x.index_select(0, indices[2])) if last else torch.empty(0, decoder.vocab_size)

    def _splice(self, x: Tensor, offset: int, piece: Piece) -> None:
        for places, embeddings in piece.rows:
            first, end = (bisect.bisect_left(places, at) for at in (piece.start, piece.start + len(piece.tokens)))
            if first < end:
                targets = self._indices([offset + place - piece.start for place in places[first:end]])
                x.index_copy_(0, targets, embeddings[first:end].to(x))

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)
