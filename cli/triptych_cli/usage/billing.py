"""One charge for each request, chosen exactly and in flat memory, however far apart its lines are."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import msgspec

from triptych_cli.usage.line import Charge
from triptych_common.errors import StartupError

_MAX_HELD = 50_000  # Requests in memory.
_DEALT_AT_ONCE = 4096
_PART_BITS = 7
_NUM_PARTS = 1 << _PART_BITS
_LENGTH_BYTES = 8
_DECODER = msgspec.msgpack.Decoder(list[Charge])


def billed(charges: Iterable[Charge]) -> Iterator[Charge]:
    """The greatest charge of each tenant and id, in no order.

    If they do not fit in memory, a hash of tenant and id deals them into temporary files, each of which is then the
    same problem in small. The files have no names, so even a kill leaves none behind.
    """
    try:
        yield from _billed(iter(charges), depth=0)
    except OSError as error:
        advice = "TMPDIR says where they go"
        raise StartupError(f"the temporary files cannot be written: {error.strerror}; {advice}") from None


def _billed(charges: Iterator[Charge], depth: int) -> Iterator[Charge]:
    held = _greatest_until_full(charges)
    if len(held) < _MAX_HELD:
        yield from held
        return
    with contextlib.ExitStack() as files:
        parts = [files.enter_context(tempfile.TemporaryFile()) for _ in range(_NUM_PARTS)]
        while held:
            _deal(held, parts, depth)
            held.clear()
            held.extend(itertools.islice(charges, _DEALT_AT_ONCE))
        for part in parts:
            yield from _billed(_read(part), depth + 1)


def _greatest_until_full(charges: Iterator[Charge]) -> list[Charge]:
    """The greatest charge of each request so far, once the charges end or there are _MAX_HELD requests."""
    greatest: dict[tuple[str, str], Charge] = {}
    for charge in charges:
        request = (charge.tenant, charge.id)
        if (other := greatest.setdefault(request, charge)) is not charge:
            greatest[request] = max(charge, other)
        elif len(greatest) == _MAX_HELD:
            break
    return list(greatest.values())


def _deal(charges: Iterable[Charge], parts: Sequence[IO[bytes]], depth: int) -> None:
    """Appends one chunk to each part. Each depth goes by other bits of the hash."""
    shift = depth * _PART_BITS
    chunks: list[list[Charge]] = [[] for _ in parts]
    for charge in charges:
        chunks[(hash((charge.tenant, charge.id)) >> shift) % _NUM_PARTS].append(charge)
    for part, chunk in zip(parts, chunks, strict=True):
        data = msgspec.msgpack.encode(chunk)
        part.write(len(data).to_bytes(_LENGTH_BYTES) + data)


def _read(part: IO[bytes]) -> Iterator[Charge]:
    """A part's charges. After the last it is closed, which frees its space."""
    with part:
        part.seek(0)
        while length := part.read(_LENGTH_BYTES):
            yield from _DECODER.decode(part.read(int.from_bytes(length)))
