"""Opens an audio or video file with FFmpeg, which may read only the given bytes: no other file, and no network."""

import contextlib
import errno
import io
import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, Literal

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from triptych_common.errors import InvalidMedia

Kind = Literal["audio", "video"]
Wanted = Callable[[], bool]

# A whitelist, because FFmpeg would also follow playlists and scripts to other files, and guess at headerless data.
_DEMUXERS = "wav,w64,aiff,caf,au,flac,wv,mp3,aac,ac3,eac3,amr,ogg,mov,matroska,asf,avi,flv,mpegts,mpeg,gif,apng"
_STAMPED = ("ogg", "mov", "matroska", "asf", "avi", "flv", "mpegts", "mpeg", "gif", "apng")
_SPLICED = ("mpegts", "mpeg")
_LONGEST_SPLICED_GAP_S = {"audio": 60, "video": 10}
_TAKEN = {
    "audio": "Audio may be WAV, MP3, FLAC, Ogg, M4A, AAC, WebM, AIFF, CAF, AMR, WMA or the sound of a video.",
    "video": "Video may be MP4, MOV, WebM, MKV, AVI, MPEG-TS, MPEG, FLV, WMV or GIF.",
}
_HEIF = rb"....ftyp(hei[cx]|mif1|avif)"
_SIGNATURES = {
    "a web page": rb"(?i)\s*<(!doctype html|html|head|body)",
    "a playlist": rb"#EXTM3U|ffconcat|\[playlist]",
    "a PDF": rb"%PDF",
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|" + _HEIF,
    "": rb"RIFF|RF64|FORM|caff|fLaC|ID3|OggS|#!AMR|FLV|\x1aE\xdf\xa3|0&\xb2u|....ftyp",  # Should have opened.
    "JSON": rb'\s*(\[\s*)?\{\s*"',
    "text": rb"[^\0-\x08\x0e-\x1f\xff]+\Z",
}


def always() -> bool:
    return True


def check_wanted(wanted: Wanted) -> None:
    """Raises CancelledError if `wanted` returns false. Every long loop calls this at each step."""
    if not wanted():
        raise CancelledError


@contextlib.contextmanager
def opened(data: bytes, kind: Kind, track: int = 0, **options: str) -> Iterator[tuple[InputContainer, Any]]:
    """Yields the file and one of its `tracks`, or the last if it has too few. FFmpeg discards the other streams.

    Within the block, FFmpeg's errors become `InvalidMedia`.
    """
    file = _open(data, kind, options)
    try:
        with file:
            chosen = tracks(file, kind)[: track + 1][-1]
            for stream in file.streams:
                stream.discard = Discard.default if stream is chosen else Discard.all
            yield file, chosen
    except av.error.PatchWelcomeError:
        raise InvalidMedia(
            f"The {kind} is truncated, changes format midway, or uses a feature that cannot be decoded."
        ) from None
    except av.FFmpegError as error:
        raise InvalidMedia(f"The {kind} is damaged or cannot be decoded: {error.strerror}.") from None


def tracks(file: InputContainer, kind: Kind) -> list[Stream]:
    """The streams of that kind that can be decoded, the default one first. Raises InvalidMedia if there is none."""
    streams = played_streams(file)
    if not (fitting := [each for each in streams if each.type == kind]):
        raise InvalidMedia(_why_no_stream(file.format.name, kind, {each.type for each in streams}))
    if not (decodable := [each for each in fitting if each.codec_context is not None]):
        raise InvalidMedia(f"The {kind} is in a codec that this server cannot decode.")
    return sorted(decodable, key=lambda each: not each.disposition & Disposition.default)


def played_streams(file: InputContainer) -> list[Stream]:
    """The streams of sound and of moving pictures."""
    streams = [each for each in file.streams if each.type in ("audio", "video")]
    return [each for each in streams if not each.disposition & Disposition.attached_pic]


def demuxer_of(file: InputContainer) -> str:
    return file.format.name.partition(",")[0]


def is_stamped(file: InputContainer) -> bool:
    """Whether the file stores time stamps. For any other, FFmpeg makes them up."""
    return demuxer_of(file) in _STAMPED


def is_spliced(file: InputContainer) -> bool:
    """Whether the format is made for broadcast, in which packets get lost and the clock may jump."""
    return demuxer_of(file) in _SPLICED


def longest_gap_s(file: InputContainer, stream: Stream) -> float:
    """The longest step of the stream's clock that is time passing, and no jump."""
    return _LONGEST_SPLICED_GAP_S[stream.type] if is_spliced(file) else math.inf


def packets(file: InputContainer, stream: Stream | None, wanted: Wanted) -> Iterator[Any]:
    """Yields the packets with data of one stream or of all, up to the file's end or to where it cannot be parsed.

    Raises CancelledError once `wanted` returns false.
    """
    try:
        for packet in file.demux(stream) if stream else file.demux():
            check_wanted(wanted)
            if packet.size:  # An empty one would end the decoder.
                yield packet
    except IndexError:  # PyAV's, at the end of a file in which a stream began late.
        return
    except av.FFmpegError as error:
        if not isinstance(error, av.InvalidDataError) and error.errno != errno.EIO:
            raise


def _open(data: bytes, kind: Kind, options: dict[str, str]) -> InputContainer:
    """Opens the data, or raises InvalidMedia with a guess at what it is instead."""
    if not data:
        raise InvalidMedia(f"The {kind} is empty.")
    if not re.match(_HEIF, data, re.DOTALL):  # FFmpeg would play one tile of such a photo.
        with contextlib.suppress(av.FFmpegError):
            sealed = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
            return av.open(io.BytesIO(data), "r", options=options, container_options=sealed, metadata_errors="replace")
    start = data[:512].removeprefix(b"\xef\xbb\xbf")
    what = next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)
    if what == "":
        raise InvalidMedia(f"The {kind} is damaged or truncated: its header or index cannot be read.")
    cause = f"{what}, not {kind}" if what else f"not {kind}, or its header is damaged"
    raise InvalidMedia(f"The data is {cause}. {_TAKEN[kind]}")


def _why_no_stream(demuxer: str, kind: Kind, present: set[str]) -> str:
    if demuxer in ("gif", "apng"):
        return f"The data is an image, not {kind}. {_TAKEN[kind]}"
    if "video" in present:
        return "The file is a video without sound."
    if "audio" in present:
        return "The file is audio only, not video."
    return f"The file holds no {kind}: it is empty, damaged or truncated."
