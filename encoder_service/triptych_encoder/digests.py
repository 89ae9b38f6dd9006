"""Names a tile by its content, so that equal tiles share their embeddings whichever file they are from."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from triptych_encoder.towers import Tile


def tile_digest(tile: Tile, salt: bytes) -> bytes:
    """The SHA-256 of a cache salt and of all that is in the tile.

    A tower's `run` sees nothing else of an item. So this covers any mask, position or layout that the embeddings
    depend on, and a family whose squares attend to each other has them all in one tile.
    """
    digest = hashlib.sha256()
    for piece in _pieces([salt, tile]):
        digest.update(piece)
    return digest.digest()


def _pieces(value: object) -> Iterator[Any]:
    """Buffers that spell a value. Each part says where it ends, so that no two values are spelled alike."""
    match value:
        case np.ndarray() | np.generic() | Tensor():
            array = np.asarray(value, order="C")
            yield f"array {array.dtype.str} {array.shape}\n".encode()
            yield array
        case list() | tuple():
            yield f"list {len(value)}\n".encode()
            for each in value:
                yield from _pieces(each)
        case Mapping():
            yield from _pieces(list(value.items()))
        case None | int() | float() | str() | bytes():
            yield f"{value!r}\n".encode()
        case _ if dataclasses.is_dataclass(value):
            yield from _pieces(vars(value))
        case _:
            raise TypeError(f"a tile cannot hold a {type(value).__name__}")
