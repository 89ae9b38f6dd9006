"""What an audio or video file's header declares about its length.

FFmpeg's duration will not do, since it does not say when that is a guess. Any bytes may be given: none of this raises.
"""

import functools
import itertools
import math
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from av.stream import Stream

Data = bytes | memoryview

_UNKNOWN_SIZE = 0x7F00_0000  # Programs that write to a pipe declare this many bytes or more.
_MOST_CHUNKS = 100  # Or tags, before the sound or after it.
_MOST_BOXES = 1 << 17  # A fragment of MP4 has two.
_HEADER_BYTES = 1 << 16  # A field that has no fixed place is looked for this far.

_MP3_FRAMES = rb"(?:(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f]|VBRI.{10})(.{4})"  # Odd flags: a count.
_ASF_PROPERTIES = rb"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8}).{40}\x02.{7}(.{4})"  # Flagged as no broadcast.
_APNG_FRAMES = rb"\0\0\0\x08acTL(.{4})"
_FLV_SIZE = rb"\0\x08filesize\0(.{8})"
_SEGMENT = re.compile(rb"\x18\x53\x80\x67")
_ELEMENT_ID = re.compile(rb"[\x10-\x1f]...|[\xbf\xec]", re.DOTALL)  # Of a segment's child.
CLUSTER_ID = b"\x1fC\xb6u"
_BOX_TYPE = re.compile(rb"[\w \xa9]{4}")


class _Chunking(NamedTuple):
    """How a format lays out its chunks, each of which starts with a name and a size."""

    sound_name: bytes
    first_at: int
    size_format: str
    name_bytes: int = 4
    alignment: int = 2
    counted_header_bytes: int = 0  # Of a chunk's own header, in its size.

    def chunks(self, data: Data, at: int) -> Iterator["Chunk"]:
        """The chunks from `at` on, for as long as their names are printable. The last may overrun the data."""
        for _ in range(_MOST_CHUNKS):
            size_at = at + self.name_bytes
            start = size_at + struct.calcsize(self.size_format)
            if start > len(data) or not re.match(rb"[ -~]{4}", name := bytes(data[at : at + 4])):
                return
            size = max(struct.unpack_from(self.size_format, data, size_at)[0] - self.counted_header_bytes, 0)
            yield Chunk(name, start, size, size_at, self.size_format)
            at = start + size + -size % self.alignment


class Chunk(NamedTuple):
    """A chunk's body, and the field that declares its size."""

    name: bytes
    start: int
    size: int
    size_at: int
    size_format: str

    @property
    def end(self) -> int:
        return self.start + self.size


_WAV = _Chunking(b"data", 12, "<I")
_CHUNKINGS = {
    rb"(RIFF|RF64|BW64)....WAVE": _WAV,
    rb"RIFX....WAVE": _Chunking(b"data", 12, ">I"),
    rb"FORM....AIF[FC]": _Chunking(b"SSND", 12, ">I"),
    rb"caff": _Chunking(b"data", 8, ">Q", alignment=1),
    rb"riff.{20}wave": _Chunking(b"data", 40, "<Q", name_bytes=16, alignment=8, counted_header_bytes=24),
}


def declared_bytes(data: Data) -> int:
    """The offset at which the file's sound and pictures are declared to end at the latest, or 0 if it is not."""
    if chunk := sound_chunk(data):
        return chunk.end
    if _starts(data, rb"RIFF....AVI "):
        size = int.from_bytes(data[4:8], "little")
        return 8 + size if 0 < size < _UNKNOWN_SIZE else 0
    if _starts(data, rb"\.snd"):
        size = int.from_bytes(data[8:12])
        return int.from_bytes(data[4:8]) + size if 0 < size < _UNKNOWN_SIZE else 0
    if _starts(data, rb"....(ftyp|moov|mdat|wide|free)"):
        return _boxes_end(data)
    if _starts(data, rb"\x1aE\xdf\xa3"):
        return _segment_end(data)
    if _starts(data, rb"0&\xb2u") and (properties := _field(data, _ASF_PROPERTIES)):
        return int.from_bytes(properties[1], "little")
    if _starts(data, rb"FLV") and (field := _field(data, _FLV_SIZE)):
        (stated,) = struct.unpack(">d", field[1])
        return max(int(stated), 0) if math.isfinite(stated) else 0
    return 0


def declared_seconds(data: bytes, demuxer: str, stream: Stream) -> float:
    """The stream's length, or 0 unless the header counts its samples or frames."""
    tick_s = float(stream.time_base or 0)
    if demuxer in ("flac", "wv", "mov"):
        return (stream.duration or 0) * tick_s
    if demuxer == "avi" and declared_bytes(data):
        return stream.frames * tick_s
    if demuxer == "mp3" and (rate := getattr(stream, "rate", 0)):
        start = after_tags(data, 0)
        header = re.search(_MP3_FRAMES, data[start : start + 64], re.DOTALL)
        frames = int.from_bytes(header[1]) - 4 if header else 0  # The first and last are padding.
        return max(frames, 0) * (1152 if rate >= 32_000 else 576) / rate
    return 0


def declared_frames(data: bytes) -> int:
    """The number of frames of an animated PNG, or 0."""
    field = _starts(data, rb"\x89PNG") and _field(data, _APNG_FRAMES)
    return int.from_bytes(field[1]) if field else 0


def padded_packet_bytes(data: bytes) -> int:
    """The size to which an ASF file pads its packets, or 0."""
    properties = _starts(data, rb"0&\xb2u") and _field(data, _ASF_PROPERTIES)
    return int.from_bytes(properties[2], "little") if properties else 0


def lacks_first_cluster(data: bytes) -> bool:
    """Whether a Matroska file's header leads to something else than its first packets."""
    if not _starts(data, rb"\x1aE\xdf\xa3") or not (segment := _SEGMENT.search(data, 0, 256)):
        return False
    at, _ = _element_body(data, segment.end())
    for _ in range(_MOST_CHUNKS):
        if not (name := _ELEMENT_ID.match(data, at)):
            return True
        if name[0] == CLUSTER_ID:
            break
        at = sum(_element_body(data, name.end()))
    return False


def sound_chunk(data: Data) -> Chunk | None:
    """The chunk that holds the samples of a WAV, AIFF or CAF file, if its size is declared."""
    if not (chunking := _chunking(data)):
        return None
    chunk = next((each for each in chunking.chunks(data, chunking.first_at) if each.name == chunking.sound_name), None)
    if chunk and _starts(data, rb"(RF|BW)64.{8}ds64.{20}"):
        chunk = chunk._replace(size=int.from_bytes(data[28:36], "little"), size_at=28, size_format="<Q")
    if chunk and chunk.size < (_UNKNOWN_SIZE if chunk.size_format.endswith("I") else 1 << 62):
        return chunk
    return None


def after_chunks(data: Data, sound: Chunk) -> int:
    """The offset after the whole chunks that follow the sound, up to any next file."""
    chunking = _chunking(data) or _WAV
    for at in (sound.end + -sound.size % chunking.alignment, sound.end):  # Not every program pads.
        chunks = itertools.takewhile(
            lambda chunk: chunk.end <= len(data) and not _chunking(data[chunk.size_at - chunking.name_bytes :]),
            chunking.chunks(data, at),
        )
        if ends := [chunk.end + -chunk.size % chunking.alignment for chunk in chunks]:
            return min(ends[-1], len(data))
    return sound.end


def after_tags(data: Data, at: int) -> int:
    """The offset after the ID3 tags that stand at `at`."""
    for _ in range(_MOST_CHUNKS):
        if not _starts(data[at : at + 10], rb"ID3[\x02-\x04]......"):
            break
        at += 10 + functools.reduce(lambda size, byte: size << 7 | byte, data[at + 6 : at + 10], 0)
    return at


def _starts(data: Data, pattern: bytes) -> bool:
    return bool(re.match(pattern, data, re.DOTALL))


def _field(data: Data, pattern: bytes) -> re.Match[bytes] | None:
    return re.search(pattern, data[:_HEADER_BYTES], re.DOTALL)


def _chunking(data: Data) -> _Chunking | None:
    return next((chunking for signature, chunking in _CHUNKINGS.items() if _starts(data, signature)), None)


def _boxes_end(data: Data) -> int:
    """The end of an MP4's last box, which is before any junk or next file."""
    at = 0
    for _ in range(_MOST_BOXES):
        if not (kind := _BOX_TYPE.match(data, at + 4)) or (at and kind[0] == b"ftyp"):
            return at
        size = int.from_bytes(data[at : at + 4])
        if size == 1:
            size = int.from_bytes(data[at + 8 : at + 16])
        if size < 8:  # It runs to the end of the file.
            break
        if at + size > len(data):
            return at + size if kind[0] in (b"mdat", b"moof", b"moov") else at
        at += size
    return len(data)


def _segment_end(data: Data) -> int:
    """The end of a Matroska file."""
    if not (segment := _SEGMENT.search(data, 0, 256)):
        return 0
    start, size = _element_body(data, segment.end())
    return start + size if size else 0


def _element_body(data: Data, size_at: int) -> tuple[int, int]:
    """A Matroska element's start and size, which is 0 if unknown. The size's first set bit gives its own width."""
    width = 9 - int.from_bytes(data[size_at : size_at + 1]).bit_length()
    unknown = (1 << 7 * width) - 1  # As a live recording has it.
    size = int.from_bytes(data[size_at : size_at + width]) & unknown
    return size_at + width, size if width <= 8 and size < unknown else 0
