"""Decodes an audio file to 16 kHz mono, a little at a time, with every sound at the time when a player plays it."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from triptych_common.audio.loudness import LoudnessMeter
from triptych_common.audio.silence import is_steady_noise
from triptych_common.errors import InvalidMedia, TooLarge
from triptych_common.media import LOUDNESS_SAMPLES, REREAD_SAMPLES, SAMPLE_RATE, Description, Size
from triptych_encoder.decoding.channels import Samples, mix_down
from triptych_encoder.decoding.containers import (
    Wanted,
    always,
    check_wanted,
    demuxer_of,
    is_stamped,
    longest_gap_s,
    opened,
    packets,
    tracks,
)
from triptych_encoder.decoding.gaps import with_gaps
from triptych_encoder.decoding.headers import declared_bytes, declared_seconds, sound_chunk
from triptych_encoder.decoding.joins import split_files
from triptych_encoder.decoding.resampling import resample
from triptych_encoder.decoding.survey import survey

_RATES = range(1_000, 768_001)  # Beyond these, the resampler's memory has no bound.
_SLACK_S = 0.25  # By which a healthy file may differ from its declared length.
_MOST_TRACKS = 16
_IDLE_TRACK_DB = -40
_NOTHING: Samples = np.empty(0, np.float32)
_SILENCE: Samples = np.zeros(40 * LOUDNESS_SAMPLES, np.float32)


class Track(NamedTuple):
    """One of a file's sound tracks."""

    number: int = 0  # The default track is the first.
    lead_s: float = 0.0  # Of silence before it, while the file's other streams play.


_MAIN_TRACK = Track()


@dataclass(frozen=True)
class Recording(Description):
    """The description of one track."""

    track: Track = _MAIN_TRACK


def measure_audio(data: bytes, max_seconds: float, wanted: Wanted) -> Recording:
    """The length and loudness of the first track that is not silent, or else of the first.

    It decodes the whole track, because headers may be wrong or say nothing.
    """
    silent = None
    for number in range(_MOST_TRACKS):
        lead_s, track_count = _check_packets(data, number, max_seconds, wanted)
        recording = _measure_track(data, Track(number, lead_s), max_seconds, wanted)
        if not is_steady_noise(recording.loudness, _IDLE_TRACK_DB):
            return recording
        if recording.size.samples:
            silent = silent or recording
        if number + 1 >= track_count:
            break
    else:
        raise TooLarge(f"The audio's first {_MOST_TRACKS} tracks are silent, and no more are read.")
    if not silent:
        raise InvalidMedia("The audio has no samples: it is empty, damaged or truncated.")
    return silent


class AudioReader:
    """Reads stretches of the samples that `measure_audio` counted, given the `track` that it chose.

    It never seeks, since lossy codecs would then give other values.
    """

    def __init__(self, data: bytes, track: Track = _MAIN_TRACK) -> None:
        self._data = data
        self._track = track
        self._wanted: Wanted = always
        self._blocks: Generator[Samples, None, None] | None = None
        self._held = _NOTHING  # The samples that end at `_end`, and start no later than the last read did.
        self._kept_behind = 0  # How many of them to keep from before a read's start.
        self._end = 0  # How many samples have been decoded.

    def read(self, first: int, count: int, wanted: Wanted = always) -> Samples:
        """Returns `count` samples from `first` on, or fewer at the end of the recording.

        A read that starts before the last one did decodes the file again from its beginning. From then on the reader
        keeps REREAD_SAMPLES behind it, since a caller that has gone back once will do so again.
        """
        if first < self._end - len(self._held):
            self.close()
            self._kept_behind = REREAD_SAMPLES
        self._wanted = wanted
        try:
            self._advance(first - self._kept_behind, first + count)
        except BaseException:  # It has ended the generator.
            self.close()
            raise
        return _tail(self._held, self._end - first)[:count].copy()

    def close(self) -> None:
        if self._blocks:
            self._blocks.close()
        self._blocks = None
        self._held = _NOTHING
        self._end = 0

    def _advance(self, first: int, end: int) -> None:
        """Decodes at least up to sample `end`, and holds what lies from `first` on."""
        self._blocks = self._blocks or _blocks(self._data, self._track, lambda: self._wanted())
        parts = [_tail(self._held, self._end - first)]
        while self._end < end and (block := next(self._blocks, None)) is not None:
            self._end += len(block)
            if self._end > first:
                parts.append(_tail(block, self._end - first))
        self._held = np.concatenate(parts)


def _tail(samples: Samples, count: int) -> Samples:
    return samples[-count:] if count > 0 else _NOTHING


def _check_packets(data: bytes, number: int, max_seconds: float, wanted: Wanted) -> tuple[float, int]:
    """Refuses a track that is too long or incomplete, without decoding. Returns its lead and the count of tracks."""
    lead_s = None
    total_s = 0.0
    track_count = 0

    def check(_: int, seconds: float) -> None:
        _check_length(total_s + seconds - _SLACK_S, max_seconds)

    for part in split_files(data, wanted):
        options = {"codec_whitelist": _audio_decoders()}
        if sound_chunk(part):  # FFmpeg's long search for AC-3 or DTS among the samples would change no length.
            options["max_probe_packets"] = "1"
        with opened(part, "audio", number, **options) as (file, stream):
            track_count = max(track_count, len(tracks(file, "audio")))
            _checked_rate(stream.rate or SAMPLE_RATE)  # A wrong one would look like a wrong length.
            length_s = _header_seconds(part, file, stream)
            if is_stamped(file) or not length_s:
                found = survey(part, file, stream, wanted, check)
                _check_whole(found.present_s, found.missing_s)
                length_s = found.length_s
                lead_s = found.lead_s if lead_s is None else lead_s
            total_s += length_s
            check(0, lead_s or 0.0)
    return lead_s or 0.0, track_count


def _measure_track(data: bytes, track: Track, max_seconds: float, wanted: Wanted) -> Recording:
    count = 0
    meter = LoudnessMeter()
    with contextlib.closing(_blocks(data, track, wanted)) as blocks:
        for block in blocks:
            count += len(block)
            _check_length(count / SAMPLE_RATE, max_seconds)
            meter.add(block)
    loudness, voice_loudness = meter.finish()
    return Recording(Size(samples=count), loudness, track, voice_loudness=voice_loudness)


def _blocks(data: bytes, track: Track, wanted: Wanted) -> Generator[Samples, None, None]:
    """Yields a track as blocks of 16 kHz mono. At the end of a file, raises InvalidMedia if some of it was missing."""
    yield from _silence(track.lead_s, wanted)
    for part in split_files(data, wanted):
        with opened(part, "audio", track.number, codec_whitelist=_audio_decoders()) as (file, stream):
            frames = _with_total_gaps(with_gaps(_decoded(part, file, stream, wanted), longest_gap_s(file, stream)))
            filled_s = 0.0
            for (gaps_s, rate), run in itertools.groupby(frames, lambda each: (each[0], each[1].sample_rate)):
                yield from _silence(gaps_s - filled_s, wanted)
                filled_s = gaps_s
                yield from resample(mix_down(frame for _, frame in run), rate)


def _with_total_gaps(frames: Iterable[tuple[float, av.AudioFrame]]) -> Iterator[tuple[float, av.AudioFrame]]:
    """Each frame with the seconds of all gaps so far, given it with those of the gap before it."""
    gaps_s = 0.0
    for gap_s, frame in frames:
        gaps_s += gap_s
        yield gaps_s, frame


def _silence(seconds: float, wanted: Wanted) -> Iterator[Samples]:
    for left in range(round(seconds * SAMPLE_RATE), 0, -len(_SILENCE)):
        check_wanted(wanted)
        yield _SILENCE[:left]


def _decoded(
    data: bytes, file: InputContainer, stream: av.AudioStream, wanted: Wanted
) -> Iterator[tuple[av.AudioFrame, float | None, float]]:
    """Yields each frame with its time stamp and its length. At the end, raises InvalidMedia if some were missing."""
    tick_s = float(stream.time_base or 0)
    stamped = is_stamped(file)
    heard_s = lost_s = 0.0
    for packet in itertools.chain(packets(file, stream, wanted), [None]):
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:  # Players skip a bad packet. It is often a tag.
            lost_s += ((packet and packet.duration) or 0) * tick_s
            continue
        for frame in frames:
            length_s = frame.samples / _checked_rate(frame.sample_rate)
            heard_s += length_s
            yield frame, frame.pts * tick_s if stamped and frame.pts is not None else None, length_s
    if not declared_bytes(data) and demuxer_of(file) != "matroska":  # Junk after the sound has come as packets too.
        lost_s = 0
    _check_whole(heard_s, lost_s + (0 if stamped else _shortfall_s(data, file, stream, heard_s)))


def _header_seconds(data: bytes, file: InputContainer, stream: av.AudioStream) -> float:
    """The length of a file without time stamps, if that takes no reading. Otherwise 0."""
    if (stream.codec_context.name or "").startswith("pcm_") and 0 < declared_bytes(data) <= len(data):
        return float((stream.duration or 0) * (stream.time_base or 0))
    return declared_seconds(data, demuxer_of(file), stream)


def _shortfall_s(data: bytes, file: InputContainer, stream: av.AudioStream, heard_s: float) -> float:
    """The seconds that a file without time stamps lacks of its declared length."""
    if declared_s := declared_seconds(data, demuxer_of(file), stream):
        return max(declared_s - heard_s, 0)
    return heard_s * max(declared_bytes(data) / len(data) - 1, 0)


@functools.cache
def _audio_decoders() -> str:
    """FFmpeg's audio decoders, as a whitelist. Without it, opening a file decodes its pictures, however large."""
    names = []
    for name in av.codecs_available:
        with contextlib.suppress(ValueError):  # Only an encoder.
            if av.Codec(name, "r").type == "audio":
                names.append(name)
    return ",".join(names)


def _checked_rate(rate: int) -> int:
    if rate not in _RATES:
        raise InvalidMedia(f"The audio's sample rate is {rate:,} Hz; it may be {_RATES[0]:,} to {_RATES[-1]:,}.")
    return rate


def _check_length(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise TooLarge(f"The audio is longer than {max_seconds:g} seconds (--max-media-duration).")


def _check_whole(present_s: float, missing_s: float) -> None:
    """Refuses a part of a recording, since its transcript would look like a transcript of all of it."""
    if missing_s > _SLACK_S:
        raise InvalidMedia(
            f"The audio is truncated or damaged: {present_s:.1f} seconds of about {present_s + missing_s:.1f} decode."
        )
