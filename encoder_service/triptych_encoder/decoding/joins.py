"""Finds what lies beyond a file's declared end: more files joined to it, or sound that a stale header leaves out."""

import re
import struct
from collections.abc import Iterator

from triptych_common.errors import TooLarge
from triptych_encoder.decoding.containers import Wanted, check_wanted
from triptych_encoder.decoding.headers import CLUSTER_ID, Chunk, after_chunks, after_tags, declared_bytes, sound_chunk

_MOST_FILES = 16_384
_JUNK_BYTES = 2000  # No more than this is a tag or padding. It would be a quarter second of a telephone call.

# The formats of which FFmpeg may stop at, or trip over, a second header. It reads MP3, AAC, Ogg and MPEG straight on.
_SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE",
        rb"RIFX....WAVE",
        rb"RF64....WAVE",
        rb"riff.{20}wave",
        rb"FORM....AIF[FC]",
        rb"caff\0\x01\0\0desc",
        rb"\.snd\0\0\0.{5}\0\0\0",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"wvpk.{12}\0{4}(?!\0{4}).{5}[\x08-\x0f\x18-\x1f]",  # The first block of the first channels.
        rb"#!AMR(-WB)?\n",
        rb"\0\0\0.ftyp",
        rb"\x1aE\xdf\xa3.{1,8}\x42[\x82\x86]",
        rb"RIFF....AVI ",
        rb"0&\xb2u\x8ef\xcf\x11",
        rb"FLV\x01.\0\0\0\x09",
        rb"\x89PNG\r\n\x1a\n",
    )
]


def split_files(data: bytes, wanted: Wanted) -> Iterator[bytes]:
    """Yields each of the files that were joined byte for byte, with a header that covers all of its sound.

    An ordinary file is yielded as it is, and so is anything unknown.
    """
    rest = memoryview(data)
    for _ in range(_MOST_FILES):
        check_wanted(wanted)
        end = first_file_end(rest)
        file = data if end == len(data) else bytes(rest[:end])
        rest = rest[end:]
        if not rest or not _is_bare_header(file):
            yield _refreshed(file)
        if not rest:
            return
    raise TooLarge(f"The data is more than {_MOST_FILES:,} files joined together.")


def first_file_end(data: memoryview) -> int:
    """The offset at which a second file begins, or else the length of the data."""
    own = next((signature for signature in _SIGNATURES if signature.match(data)), None)
    end = declared_bytes(data)
    if not own or end >= len(data):
        return len(data)
    if (chunk := sound_chunk(data)) and not _is_file(data[end:]):  # Some signatures look like a chunk.
        end = after_chunks(data, chunk)
    if end and _is_file(data[end:]):
        return end
    second = own.search(data, max(end, 1))
    return second.start() if second else len(data)


def _is_file(data: memoryview) -> bool:
    if tags_end := after_tags(data, 0):  # They begin an MP3 if a frame follows them.
        return bool(re.match(rb"\xff[\xe0-\xff]|fLaC", data[tags_end:]))
    return bytes(data[:4]) == b"OggS" or any(signature.match(data) for signature in _SIGNATURES)


def _is_bare_header(data: bytes) -> bool:
    """Whether it is a WebM or MP4 with nothing to play. Web pages put one before each piece of a recording."""
    if data.startswith(b"\x1aE\xdf\xa3"):
        return CLUSTER_ID not in data
    return data.startswith(b"ftyp", 4) and b"mdat" not in data


def _refreshed(data: bytes) -> bytes:
    """The file with any samples after its sound chunk moved into it, as a recorder that was killed leaves them."""
    chunk = sound_chunk(data)
    if not chunk or (not chunk.size and data.startswith(b"RIFF")):  # FFmpeg reads such a WAV to its end.
        return data
    start = after_tags(data, after_chunks(data, chunk))
    if start > chunk.end and data.startswith(b"caff"):  # Its table of packets follows the sound, and ends it.
        return data
    rest_bytes = len(data) - start
    if rest_bytes <= _JUNK_BYTES or data.startswith(b"APETAGEX", start) or data.count(0, start) == rest_bytes:
        return data
    return _extended(memoryview(data), chunk, start)


def _extended(data: memoryview, chunk: Chunk, start: int) -> bytes:
    """The file up to the chunk's end, with all from `start` on added to the chunk."""
    field = struct.Struct(chunk.size_format)
    size = min(field.unpack_from(data, chunk.size_at)[0] + len(data) - start, 256**field.size - 1)
    before, after = data[: chunk.size_at], data[chunk.size_at + field.size : chunk.end]
    return b"".join([before, field.pack(size), after, data[start:]])
