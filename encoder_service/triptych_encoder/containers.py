"""Opens an audio or video file with FFmpeg, which may read only the given bytes: no other file, and no network."""

import contextlib
import errno
import io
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


@contextlib.contextmanager
def opened(data: bytes, kind: Kind, **options: str) -> Iterator[tuple[InputContainer, Any]]:
    """Yields the file and its main stream of that kind. Within the block, FFmpeg's errors become `InvalidMedia`."""
    file = _open(data, kind, options)
    try:
        with file:
            yield file, _main_stream(file, kind)
    except av.error.PatchWelcomeError:
        raise InvalidMedia(f"The {kind} changes format midway, or uses a feature that cannot be decoded.") from None
    except av.FFmpegError as error:
        raise InvalidMedia(f"The {kind} is damaged or cannot be decoded: {error.strerror}.") from None


def packets(file: InputContainer, stream: Stream, wanted: Wanted) -> Iterator[Any]:
    """Yields the stream's packets that hold data, up to the end of the file or to where it can no longer be parsed.

    Raises CancelledError once `wanted` returns false.
    """
    try:
        for packet in file.demux(stream):
            if not wanted():
                raise CancelledError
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


def _main_stream(file: InputContainer, kind: Kind) -> Stream:
    """Picks the default stream of that kind, or else the first, and has FFmpeg discard the others."""
    streams = [each for each in file.streams if not each.disposition & Disposition.attached_pic]
    if not (fitting := [each for each in streams if each.type == kind]):
        raise InvalidMedia(_why_no_stream(file.format.name, kind, {each.type for each in streams}))
    if not (decodable := [each for each in fitting if each.codec_context is not None]):
        raise InvalidMedia(f"The {kind} is in a codec that this server cannot decode.")
    main = max(decodable, key=lambda each: bool(each.disposition & Disposition.default))
    for stream in file.streams:
        stream.discard = Discard.default if stream is main else Discard.all
    return main


def _why_no_stream(demuxer: str, kind: Kind, present: set[str]) -> str:
    if demuxer in ("gif", "apng"):
        return f"The data is an image, not {kind}. {_TAKEN[kind]}"
    if "video" in present:
        return "The file is a video without sound."
    if "audio" in present:
        return "The file is audio only, not video."
    return f"The file holds no {kind}: it is empty, damaged or truncated."
