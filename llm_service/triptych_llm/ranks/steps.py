"""A step's inputs as plain data, for the other ranks to rebuild.

A layout travels once, with the first chunk that has it. An embedding travels with the chunk that it stands in.
"""

import collections
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from triptych_llm.worker.layout import CrossView, Layout
from triptych_llm.worker.model_runner import ChunkInput, MediaEmbeddings
from triptych_llm.worker.pending_tokens import PendingToken
from triptych_llm.worker.protocol import SequenceChunk


class Step(NamedTuple):
    """All of a step's inputs but two tensors, which follow: its embeddings as rows, and the tokens drawn before it."""

    ended_layouts: Sequence[int]  # Their keys, which may be used again at once.
    new_layouts: Sequence[tuple[int, Any]]
    chunks: Sequence[tuple[Sequence[Any], int]]  # Each with its layout's key.
    media_indices: Sequence[Sequence[int]]  # For each chunk, where its embeddings stand in its sequence.
    pending_rows: Sequence[int | None]  # For each chunk, which of the drawn tokens is its last.


class StepWriter:
    """Rank 0's side. The others keep a layout for as long as anything here does."""

    def __init__(self) -> None:
        self._sent: set[int] = set()
        self._ended: collections.deque[int] = collections.deque()  # Any thread may add to it.

    def write(self, inputs: Sequence[ChunkInput]) -> Step:
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        self._sent.difference_update(ended)
        new = {id(each.layout): each.layout for each in inputs if id(each.layout) not in self._sent}
        for key, layout in new.items():
            self._sent.add(key)
            weakref.finalize(layout, self._ended.append, key)
        return Step(
            ended,
            [(key, _plain(layout)) for key, layout in new.items()],
            [(each.chunk, id(each.layout)) for each in inputs],
            [[index for piece in each.own_media() for index in piece.token_indices] for each in inputs],
            [each.pending.row if each.pending else None for each in inputs],
        )


class StepReader:
    """Another rank's side. It must read every step, in order."""

    def __init__(self) -> None:
        self.layouts: dict[int, Layout] = {}

    def read(self, step: Step, embeddings: Tensor | None, drawn: Tensor | None = None) -> list[ChunkInput]:
        for key in step.ended_layouts:
            del self.layouts[key]
        self.layouts |= {key: _layout(*fields) for key, fields in step.new_layouts}
        pending = (None if drawn is None or row is None else PendingToken(drawn, row) for row in step.pending_rows)
        inputs = [
            ChunkInput(SequenceChunk(*fields), self.layouts[key], pending=token)
            for (fields, key), token in zip(step.chunks, pending, strict=True)
        ]
        return with_embeddings(inputs, step, embeddings)


def with_embeddings(inputs: Sequence[ChunkInput], step: Step, embeddings: Tensor | None) -> list[ChunkInput]:
    """The chunks, each with its own rows of the step's embeddings."""
    if embeddings is None:
        return list(inputs)
    pieces = embeddings.split([len(indices) for indices in step.media_indices])
    media = map(MediaEmbeddings, step.media_indices, pieces)
    return [each._replace(media=[own]) for each, own in zip(inputs, media, strict=True)]


def _plain(layout: Layout) -> tuple[Any, ...]:
    views = [(view.start, view.embeddings.start, view.embeddings.stop) for view in layout.views]
    return layout.cross_len, layout.cross_packing, views, layout.prompt_positions


def _layout(cross_len: int, cross_packing: int, views: Any, positions: Any) -> Layout:
    cross_views = [CrossView(start, range(first, end)) for start, first, end in views]
    return Layout(cross_len, cross_packing, cross_views, None if positions is None else np.array(positions, np.int64))
