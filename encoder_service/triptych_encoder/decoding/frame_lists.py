"""Takes JPEG files, one after another, as the frames of a video. That is what vLLM's `video/jpeg` holds."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from triptych_common.errors import InvalidMedia
from triptych_common.media import JPEG_START, Description, Size
from triptych_encoder.decoding.containers import Wanted, always, check_wanted
from triptych_encoder.decoding.images import decode_image
from triptych_encoder.decoding.video import VideoLimits

_FRAME_S = 1.0  # As in vLLM. Models sample more often than this, and so see every frame.
_MARKER = re.compile(rb"\xff([^\0\x01\xd0-\xd7\xff])")  # The others have no length, and occur within a scan.
_SIDES_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_SEGMENTS = 1024  # Of one frame.
_TRAILER_BYTES = 512  # Cameras append notes of their own to a JPEG.
_OTHER_IMAGE = re.compile(rb"\x89PNG|RIFF|GIF8|BM....\0\0\0\0|II\*\0|MM\0\*|....ftyp|.*\xff\xd9", re.DOTALL)


@dataclass(frozen=True)
class FrameList(Description):
    """The description of a list of frames."""

    max_frame_pixels: int = 0


class _Jpeg(NamedTuple):
    """One JPEG within the data."""

    span: slice
    sides: tuple[int, int]
    has_companions: bool  # Such as a preview or a gain map, which follow it as JPEGs of their own.


def measure_frame_list(data: bytes, limits: VideoLimits, wanted: Wanted, in_pairs: bool) -> FrameList:
    """The frames' sides and number. It decodes them all, once their headers have passed the limits.

    A model that takes frames `in_pairs` might drop an odd last one, so that one then counts twice.
    """
    frames: list[_Jpeg] = []
    pixels = 0
    for frame in _frames(data, wanted):
        frames.append(frame)
        pixels += frame.sides[0] * frame.sides[1]
        limits.check(*frame.sides, pixels, len(frames) * _FRAME_S)
    sides = None
    for number, frame in enumerate(frames, 1):
        check_wanted(wanted)
        try:
            own = decode_image(data[frame.span], limits.frame_pixels).size
        except InvalidMedia as error:
            raise InvalidMedia(f"Frame {number} of the video cannot be read. {error.message}") from None
        if own != (sides := sides or own):
            raise InvalidMedia(
                f"The video's frames must have one size, but frame 1 is {sides[0]}×{sides[1]} "
                f"and frame {number} is {own[0]}×{own[1]}."
            )
    count = len(frames) + len(frames) % 2 if in_pairs and len(frames) > 1 else len(frames)
    return FrameList(Size(*own, count, count * _FRAME_S), max_frame_pixels=limits.frame_pixels)


class FrameListReader:
    """Reads the frames that `measure_frame_list` described."""

    def __init__(self, data: bytes, description: FrameList) -> None:
        self._data = data
        self._max_pixels = description.max_frame_pixels
        self._frames: list[_Jpeg] = []

    def frame(self, index: int, wanted: Wanted = always) -> Image.Image:
        check_wanted(wanted)
        self._frames = self._frames or list(_frames(self._data, wanted))
        frame = self._frames[min(index, len(self._frames) - 1)]
        return decode_image(self._data[frame.span], self._max_pixels)

    def close(self) -> None:
        self._frames = []


def _frames(data: bytes, wanted: Wanted) -> Iterator[_Jpeg]:
    """Yields each JPEG that is not the companion of an earlier one."""
    main = None
    start = 0
    number = 0
    while start < len(data):
        check_wanted(wanted)
        jpeg = _jpeg_at(data, start)
        if not main or not main.has_companions or sorted(jpeg.sides) == sorted(main.sides):
            main = jpeg
            number += 1
            yield jpeg
        end = jpeg.span.stop
        start = found if (found := data.find(JPEG_START, end)) >= 0 else len(data)
        trailer = data[end:start].lstrip(b"\0")
        if len(trailer) > _TRAILER_BYTES or _OTHER_IMAGE.match(trailer):
            raise InvalidMedia(f"In a list of JPEG frames, what follows frame {number} is damaged or not a JPEG.")


def _jpeg_at(data: bytes, start: int) -> _Jpeg:
    """Walks a JPEG's segments, and so passes over any thumbnail within them. It ends where the next one starts."""
    sides = (0, 0)
    has_companions = False
    at = start + 2
    for _ in range(_MOST_SEGMENTS):
        if not (marker := _MARKER.search(data, at)):
            return _Jpeg(slice(start, len(data)), sides, has_companions)
        code, at = marker[1][0], marker.end()
        if code in (0xD8, 0xD9):  # The next start, or its own end.
            return _Jpeg(slice(start, at if code == 0xD9 else marker.start()), sides, has_companions)
        if code in _SIDES_MARKERS and at + 7 <= len(data):
            sides = struct.unpack_from(">HH", data, at + 3)[::-1]
        has_companions |= code == 0xE2 and data.startswith(b"MPF\0", at + 2)
        at += int.from_bytes(data[at : at + 2])
    raise InvalidMedia(f"A frame of the video is damaged: it has more than {_MOST_SEGMENTS:,} JPEG segments.")
