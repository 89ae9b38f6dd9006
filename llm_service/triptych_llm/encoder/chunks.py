"""Embeddings as they travel: in chunks of named tensors, each range followed by its cost."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from triptych.v1 import encoder_pb2 as pb
from triptych_common.errors import ModelMismatch

DATA_TYPES = {
    pb.DATA_TYPE_FLOAT32: torch.float32,
    pb.DATA_TYPE_FLOAT16: torch.float16,
    pb.DATA_TYPE_BFLOAT16: torch.bfloat16,
}


class EmbeddingChunk(NamedTuple):
    """Consecutive embeddings of a media item, from its `start`th on."""

    start: int
    embeddings: torch.Tensor

    @property
    def end(self) -> int:
        return self.start + len(self.embeddings)


class RangeCost(NamedTuple):
    """What a range of embeddings cost the encoder."""

    cached: bool
    preprocess_s: float
    encode_s: float
    tiles: int  # Zero from an older encoder, which does not count them.
    reused_tiles: int


def read_cost(done: pb.RangeDone) -> RangeCost:
    return RangeCost(done.cached, done.preprocess_ms / 1e3, done.encode_ms / 1e3, done.tiles, done.reused_tiles)


def read_chunk(chunk: pb.RowChunk) -> EmbeddingChunk:
    """Its embeddings, with any deepstack features beside them."""
    by_name = {tensor.name: tensor for tensor in chunk.tensors}
    names = ["embeddings", *itertools.takewhile(by_name.__contains__, (f"deepstack_{i}" for i in itertools.count()))]
    if unknown := by_name.keys() - names:
        raise ModelMismatch(f"The encoder gives {', '.join(sorted(unknown))}, which this LLM service cannot use.")
    parts = [torch.frombuffer(bytearray(by_name[n].data), dtype=DATA_TYPES[by_name[n].dtype]) for n in names]
    embeddings = parts[0].view(chunk.count, -1) if len(parts) == 1 else _side_by_side(parts, chunk.count)
    return EmbeddingChunk(chunk.start, embeddings)


def _side_by_side(parts: Sequence[torch.Tensor], count: int) -> torch.Tensor:
    """Joins them through numpy, since torch would start a second team of threads on the event loop's."""
    joined = np.concatenate([part.view(torch.uint8).numpy().reshape(count, -1) for part in parts], axis=1)
    return torch.from_numpy(joined).view(parts[0].dtype)
