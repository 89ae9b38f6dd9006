"""Decodes an audio file to 16 kHz mono, a little at a time."""

import contextlib
import functools
import itertools
import re
import struct
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from triptych_common.errors import InvalidMedia, TooLarge
from triptych_common.media import LOUDNESS_SAMPLES, SAMPLE_RATE, Description, Size
from triptych_encoder.containers import Wanted, always, opened, packets
from triptych_encoder.loudness import measure_loudness

Samples = NDArray[np.float32]

_RATES = range(1_000, 768_001)  # Beyond these, the resampler's memory has no bound.
_BLOCK = 1 << 16  # Values converted at once: a frame at a time costs more than decoding does.
_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_SLACK_S = 0.25  # What a healthy file may lack of its declared length.
_UNKNOWN_SIZE = 0x7F00_0000  # Programs that write to a pipe declare this many bytes or more.
_MP3_FRAMES = rb"(?:(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f]|VBRI.{10})(.{4})"  # Odd flags: a count.
_SEGMENT_SIZE = rb"\x18\x53\x80\x67\x01(\0.{6})"  # A live recording has all ones.
_ASF_SIZE = rb"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8}).{40}\x02"  # File properties, flagged as no broadcast.
_NOTHING: Samples = np.empty(0, np.float32)


def measure_audio(data: bytes, max_seconds: float, wanted: Wanted) -> Description:
    """A recording's length and loudness. It decodes the whole file, because headers may be wrong or say nothing."""
    count = 0
    loudness = bytearray()
    rest = _NOTHING  # Samples whose loudness is not yet measured.
    with contextlib.closing(_blocks(data, wanted)) as blocks:
        for block in blocks:
            count += len(block)
            if count > max_seconds * SAMPLE_RATE:
                raise TooLarge(f"The audio is longer than {max_seconds:g} seconds (--max-media-duration).")
            rest = np.concatenate([rest, block])
            whole, rest = np.split(rest, [len(rest) - len(rest) % LOUDNESS_SAMPLES])
            loudness += measure_loudness(whole)
    return Description(Size(samples=count), bytes(loudness) + measure_loudness(rest))


class AudioReader:
    """Reads stretches of the samples that `measure_audio` counted.

    It never seeks, since lossy codecs would then give other values.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._wanted: Wanted = always
        self._blocks: Generator[Samples, None, None] | None = None
        self._held = _NOTHING  # The samples from the last read's start to `_end`.
        self._end = 0  # How many samples have been decoded.

    def read(self, first: int, count: int, wanted: Wanted = always) -> Samples:
        """Returns `count` samples from `first` on, or fewer at the end of the recording.

        A read that starts before the last one did decodes the file again from its beginning.
        """
        if first < self._end - len(self._held):
            self.close()
        self._wanted = wanted
        try:
            self._advance(first, first + count)
        except BaseException:  # It has ended the generator.
            self.close()
            raise
        return self._held[:count].copy()

    def close(self) -> None:
        if self._blocks:
            self._blocks.close()
        self._blocks = None
        self._held = _NOTHING
        self._end = 0

    def _advance(self, first: int, end: int) -> None:
        """Decodes at least up to sample `end`, and holds what lies from `first` on."""
        self._blocks = self._blocks or _blocks(self._data, lambda: self._wanted())
        parts = [_tail(self._held, self._end - first)]
        while self._end < end and (block := next(self._blocks, None)) is not None:
            self._end += len(block)
            if self._end > first:
                parts.append(_tail(block, self._end - first))
        self._held = np.concatenate(parts)


def _tail(samples: Samples, count: int) -> Samples:
    return samples[-count:] if count > 0 else _NOTHING


def _blocks(data: bytes, wanted: Wanted) -> Generator[Samples, None, None]:
    """Yields a file's sound as blocks of 16 kHz mono. At the end, raises InvalidMedia if some of it was missing."""
    with opened(data, "audio", codec_whitelist=_audio_decoders()) as (file, stream):
        count = 0
        lost_ticks = 0  # The length of the packets that did not decode, in the stream's time base.

        def frames() -> Iterator[av.AudioFrame]:
            nonlocal lost_ticks
            for packet in itertools.chain(packets(file, stream, wanted), [None]):
                try:
                    yield from stream.decode(packet)
                except av.FFmpegError:  # Players skip a bad packet. It is often a tag.
                    lost_ticks += (packet and packet.duration) or 0

        for rate, run in itertools.groupby(frames(), lambda frame: frame.sample_rate):
            for block in _resampled(_mono(run), rate):
                count += len(block)
                yield block
        _check_whole(data, file, stream, count / SAMPLE_RATE, float(lost_ticks * stream.time_base))


@functools.cache
def _audio_decoders() -> str:
    """FFmpeg's audio decoders, as a whitelist. Without it, opening a file decodes its pictures, however large."""
    names = []
    for name in av.codecs_available:
        with contextlib.suppress(ValueError):  # Only an encoder.
            if av.Codec(name, "r").type == "audio":
                names.append(name)
    return ",".join(names)


def _mono(frames: Iterable[av.AudioFrame]) -> Iterator[Samples]:
    """Mixes frames of any sample format and layout down to blocks of mono."""
    for (name, channels), run in itertools.groupby(frames, lambda each: (each.format.name, each.layout.nb_channels)):
        dtype = np.dtype(_TYPES[name.removesuffix("p")])  # A final "p" means one plane for each channel.
        parts = []
        size = 0
        for frame in run:
            planes: Any = frame.planes  # `to_ndarray` knows no 64-bit integers.
            if name.endswith("p"):
                parts.append(np.array([np.frombuffer(plane, dtype, frame.samples) for plane in planes]))
            else:
                parts.append(np.frombuffer(planes[0], dtype, frame.samples * channels).reshape(-1, channels).T)
            if (size := size + parts[-1].size) >= _BLOCK:
                yield _mean(np.concatenate(parts, axis=1))
                parts = []
                size = 0
        if size:
            yield _mean(np.concatenate(parts, axis=1))


def _mean(channels: NDArray[np.number]) -> Samples:
    """The mean of [channels, samples], as floats from -1 to 1.

    FFmpeg's own mix changes the level, drops a channel of 5.1 and refuses layouts that it does not know.
    """
    if channels.dtype.kind == "f":
        levels = np.nan_to_num(channels).clip(-1, 1)
    elif channels.dtype.kind == "u":
        levels = channels.astype(np.float32) / 128 - 1
    else:
        levels = channels.astype(np.float32) / 2.0 ** (8 * channels.itemsize - 1)
    return np.ascontiguousarray(levels, np.float32).mean(axis=0)


def _resampled(blocks: Iterable[Samples], rate: int) -> Iterator[Samples]:
    if rate not in _RATES:
        raise InvalidMedia(f"The audio's sample rate is {rate:,} Hz; it may be {_RATES[0]:,} to {_RATES[-1]:,}.")
    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE, threads=1)
    for frame in itertools.chain((_frame(block, rate) for block in blocks), [None]):
        for out in resampler.resample(frame):
            yield out.to_ndarray()[0].clip(-1, 1)  # The filter overshoots.


def _frame(samples: Samples, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = rate
    return frame


def _check_whole(data: bytes, file: InputContainer, stream: av.AudioStream, heard_s: float, lost_s: float) -> None:
    """Refuses a recording of which less decoded than its header declares.

    Nobody could tell otherwise, since a transcript of half a recording looks like a transcript of all of it.
    """
    demuxer = file.format.name.partition(",")[0]
    if declared_s := _declared_seconds(data, demuxer, stream):
        missing_s = declared_s - heard_s
    else:
        missing_s = heard_s * max(_declared_bytes(data, demuxer, stream) / len(data) - 1, 0)
    if demuxer in ("mov", "matroska"):  # Elsewhere, junk after the sound comes as packets too.
        missing_s += lost_s
    if missing_s > _SLACK_S:
        raise InvalidMedia(
            f"The audio is truncated or damaged: {heard_s:.1f} seconds of about {heard_s + missing_s:.1f} decode."
        )
    if not heard_s:
        raise InvalidMedia("The audio has no samples: it is empty, damaged or truncated.")


def _declared_seconds(data: bytes, demuxer: str, stream: av.AudioStream) -> float:
    """The length that the header declares, or 0 if the file does not count its samples.

    FFmpeg's duration will not do for other files, since it does not say when that is a guess.
    """
    if demuxer in ("flac", "wv"):
        return float((stream.duration or 0) * (stream.time_base or 0))
    if demuxer != "mp3" or not stream.rate:
        return 0
    start = 0
    while data.startswith(b"ID3", start):
        start += 10 + functools.reduce(lambda size, byte: size << 7 | byte, data[start + 6 : start + 10], 0)
    header = re.search(_MP3_FRAMES, data[start : start + 64], re.S)
    frames = int.from_bytes(header[1]) - 4 if header else 0  # The first and last are padding.
    return max(frames, 0) * (1152 if stream.rate >= 32_000 else 576) / stream.rate


def _declared_bytes(data: bytes, demuxer: str, stream: av.AudioStream) -> int:
    """The offset at which the header says that the sound ends, or 0 if it does not say."""
    match demuxer:
        case "wav" if data.startswith(b"RF64"):
            return size if (size := int.from_bytes(data[28:36], "little")) < 1 << 62 else 0
        case "wav":
            return _chunk_end(data, b"data", "<4sI" if data.startswith(b"RIFF") else ">4sI")
        case "aiff":
            return _chunk_end(data, b"SSND", ">4sI")
        case "caf":
            return _chunk_end(data, b"data", ">4sQ", at=8, align=1)
        case "avi":
            return size if (size := int.from_bytes(data[4:8], "little")) < _UNKNOWN_SIZE else 0
        case "mov" if len(stream.index_entries):
            return stream.index_entries[-1].pos
        case "matroska" if segment := re.search(_SEGMENT_SIZE, data[:128], re.S):
            return int.from_bytes(segment[1])
        case "asf" if properties := re.search(_ASF_SIZE, data[:65536], re.S):
            return int.from_bytes(properties[1], "little")
    return 0


def _chunk_end(data: bytes, name: bytes, header: str, at: int = 12, align: int = 2) -> int:
    """The declared end of the chunk called `name`, or 0. `header` is the struct format of a chunk's name and size."""
    for _ in range(100):
        if (body := at + struct.calcsize(header)) > len(data):
            break
        found, size = struct.unpack_from(header, data, at)
        if found == name:
            return body + size if size < _UNKNOWN_SIZE else 0
        at = body + size + size % align
    return 0
