"""Decodes a video file to what a player shows: upright RGB frames, evenly spaced in time."""

import contextlib
import errno
import math
import struct
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image

from triptych_common.errors import InvalidMedia, TooLarge
from triptych_common.media import Size
from triptych_encoder.decoding.containers import Wanted, always, is_spliced, longest_gap_s, opened, packets
from triptych_encoder.decoding.headers import declared_frames
from triptych_encoder.decoding.joins import first_file_end
from triptych_encoder.decoding.survey import survey

_THREADS = 4  # Each holds a frame.
_SLACK_S = 1.0  # A video may lack this much, as after a glitch, if that is no more than this share of it.
_SLACK_SHARE = 0.1
_TURNS = {  # By the signs of the display matrix's a, b, c and d.
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
_SIDEWAYS = [turn for signs, turn in _TURNS.items() if not signs[0]]


class _Shown(NamedTuple):
    """A frame, and when it is on screen."""

    frame: av.VideoFrame
    start_s: float
    length_s: float


class VideoLimits(NamedTuple):
    """The most that a video may have. `check` raises TooLarge for any given value that is over its limit."""

    seconds: float
    frame_pixels: int
    total_pixels: int

    def check(self, width: int = 0, height: int = 0, total_pixels: int = 0, seconds: float = 0) -> None:
        if width * height > self.frame_pixels:
            raise TooLarge(
                f"The video is {width}×{height}; the limit is {self.frame_pixels:,} pixels (--max-image-pixels)."
            )
        if seconds > self.seconds:
            raise TooLarge(f"The video is longer than {self.seconds:g} seconds (--max-media-duration).")
        if total_pixels > self.total_pixels:
            raise TooLarge(f"The video's frames have more than {self.total_pixels:,} pixels (--max-video-pixels).")


def measure_video(data: bytes, limits: VideoLimits, wanted: Wanted) -> Size:
    """A video's sides as shown, frames and duration. It decodes them all, as headers may be wrong or say nothing."""
    surveyed_s = _check_packets(data, limits, wanted)
    # The decoder's own guard counts its padding, so it gets room, and the exact check comes after.
    guard = {"max_pixels": str(min(2 * limits.frame_pixels + (1 << 16), 2**31 - 1))}
    with opened(data, "video", track=0, **guard) as (file, stream):
        stream.codec_context.options = guard
        count = pixels = width = height = 0
        tally = _Tally()
        for last in _timed(file, stream, _decoded(file, stream, wanted, tally, limits)):
            if not count:
                width, height = _display_sides(stream, last.frame)
                limits.check(width, height)
            count += 1
            pixels += max(last.frame.width * last.frame.height, width * height)
            limits.check(last.frame.width, last.frame.height, pixels, last.start_s)
        if not count:
            raise InvalidMedia("The video has no frames: it is empty, damaged or truncated.")
        duration_s = _duration(stream, count, last)
        if not is_spliced(file):
            lost_share = max(tally.lost_share, 1 - count / max(declared_frames(data), count))
            whole_s = max(surveyed_s, duration_s / count)
            _check_whole((1 - lost_share) * whole_s, lost_share * whole_s)
    limits.check(seconds=duration_s)
    return Size(width, height, count, duration_s)


class VideoReader:
    """Reads the frames of a video, given the `size` that `measure_video` found for it.

    It never seeks, since a file's index may be wrong or absent.
    """

    def __init__(self, data: bytes, size: Size) -> None:
        self._data = data
        self._size = size
        self._wanted: Wanted = always
        self._spans: Generator[tuple[av.VideoFrame, float], None, None] | None = None
        self._turn: Image.Transpose | None = None
        self._frame: av.VideoFrame | None = None
        self._from_s = self._until_s = 0.0  # When that frame is on screen.
        self._reformatter = VideoReformatter()

    def frame(self, index: int, wanted: Wanted = always) -> Image.Image:
        """The picture on screen at `index / frames` of the duration. Going back decodes again from the beginning."""
        if not 0 <= index < self._size.frames:
            raise IndexError(f"There is no frame {index} among {self._size.frames}.")
        step_s = self._size.duration_s / self._size.frames
        time_s = index * step_s + _rounding(step_s)
        if time_s < self._from_s:
            self.close()
        self._wanted = wanted
        self._spans = self._spans or self._play()
        try:
            while self._frame is None or self._until_s <= time_s:
                self._from_s = self._until_s
                self._frame, self._until_s = next(self._spans)
        except BaseException:  # It has ended the generator.
            self.close()
            raise
        return self._picture(self._frame)

    def close(self) -> None:
        if self._spans:
            self._spans.close()
        self._spans = None
        self._frame = None
        self._from_s = self._until_s = 0.0

    def _play(self) -> Generator[tuple[av.VideoFrame, float], None, None]:
        """Yields each frame with the time at which the next replaces it."""
        previous = None
        with opened(self._data, "video") as (file, stream):
            for shown in _timed(file, stream, _decoded(file, stream, lambda: self._wanted(), _Tally())):
                if previous is None:
                    self._turn = _turn(shown.frame)
                else:
                    yield previous, shown.start_s
                previous = shown.frame
        if previous is None:
            raise InvalidMedia("The video has no frames.")
        yield previous, math.inf

    def _picture(self, frame: av.VideoFrame) -> Image.Image:
        sides = self._size.sides[::-1] if self._turn in _SIDEWAYS else self._size.sides
        image = _to_rgb(frame, self._reformatter)
        if image.size != sides:
            image = image.resize(sides, Image.Resampling.BICUBIC)
        return image if self._turn is None else image.transpose(self._turn)


def _check_packets(data: bytes, limits: VideoLimits, wanted: Wanted) -> float:
    """Refuses what is plainly too large or incomplete before any of it is decoded. Returns its rough seconds."""
    with opened(data, "video", codec_whitelist="none") as (file, stream):
        width, height = stream.codec_context.width, stream.codec_context.height
        limits.check(width, height)

        def check(number: int, seconds: float) -> None:
            limits.check(total_pixels=number // 2 * width * height, seconds=seconds)  # A frame may be two fields.

        found = survey(data, file, stream, wanted, check)
    if found.last_offset < first_file_end(memoryview(data)) < len(data):
        raise InvalidMedia("The video is several files joined byte for byte. Send each as a video of its own.")
    _check_whole(found.present_s, found.missing_s)
    return found.length_s


def _check_whole(present_s: float, missing_s: float) -> None:
    """Refuses a part of a video, since an answer about it would look like an answer about all of it."""
    if missing_s > min(_SLACK_S, _SLACK_SHARE * (present_s + missing_s)):
        raise InvalidMedia(
            f"The video is truncated or damaged: {present_s:.1f} seconds of about {present_s + missing_s:.1f} decode."
        )


@dataclass
class _Tally:
    """How the decoding of a stream went, from its first key frame on."""

    packets: int = 0
    intact_frames: int = 0
    faults: int = 0
    group_packets: int = 0  # Since the last key frame.
    longest_group: int = 0

    def add(self, packet: Any) -> None:
        if packet.is_discard or not (self.packets or packet.is_keyframe):
            return
        self.packets += 1
        self.group_packets = 1 if packet.is_keyframe else self.group_packets + 1
        self.longest_group = max(self.longest_group, self.group_packets)

    @property
    def lost_share(self) -> float:
        """The share of the packets that a fault kept from giving an intact frame.

        Healthy packets may give no frame either, so a fault is blamed for no more than a key frame's group.
        """
        lost = min(self.packets - self.intact_frames, self.faults * self.longest_group)
        return max(lost, 0) / max(self.packets, 1)


def _decoded(
    file: InputContainer, stream: av.VideoStream, wanted: Wanted, tally: _Tally, limits: VideoLimits | None = None
) -> Iterator[av.VideoFrame]:
    """Yields every frame that decodes, also from a file that is cut off in the middle of a packet."""
    decoder = stream.codec_context
    decoder.thread_type = "AUTO"
    decoder.thread_count = _THREADS
    spliced = is_spliced(file)
    cut = False
    for packet in packets(file, stream, wanted):
        tally.add(packet)
        # Half a packet's error would cost the frames that the decoder still holds.
        if not (cut := packet.is_corrupt and not spliced):
            yield from _decode(decoder, packet, tally, limits)
    for frame in _decode(decoder, None, tally, limits):
        if cut:  # Frames are stored out of order, so the last ones have gaps that are no change of rate.
            frame.pts = None
        yield frame


def _decode(
    decoder: av.VideoCodecContext, packet: Any, tally: _Tally, limits: VideoLimits | None
) -> list[av.VideoFrame]:
    """Decodes a packet. A bad one is skipped, as players do, unless the decoder refused it for its frame's size."""
    try:
        frames = decoder.decode(packet)
    except av.FFmpegError as error:
        if limits:
            limits.check(decoder.width, decoder.height)
            if error.errno == errno.ERANGE or (error.errno == errno.EINVAL and not decoder.width):
                raise TooLarge(
                    f"A frame of the video has more than {limits.frame_pixels:,} pixels (--max-image-pixels)."
                ) from None
        tally.faults += 1
        return []
    intact = sum(not frame.is_corrupt for frame in frames)
    tally.intact_frames += intact
    tally.faults += len(frames) - intact
    return frames


def _timed(file: InputContainer, stream: av.VideoStream, frames: Iterator[av.VideoFrame]) -> Iterator[_Shown]:
    """Gives the frames times that start at 0 and always rise, whatever the file's time stamps do."""
    tick = stream.time_base or Fraction(1)
    longest = longest_gap_s(file, stream)
    clock = "dts" if file.format.name in ("avi", "asf") else "pts"  # Those two store no other.
    start = Fraction(0)
    length = 1 / (stream.guessed_rate or Fraction(25))
    previous = latest = None
    for frame in frames:
        if previous is not None:
            before, now = getattr(previous, clock), getattr(frame, clock)
            if before is not None and now is not None:
                latest = before if latest is None else max(latest, before)
                before = latest if now > latest else before  # After damage, an old frame may come out late.
                if 0 < (step := (now - before) * tick) <= longest:
                    length = step
                elif -1 < step < 0:  # Stamped in the order of decoding.
                    clock = "dts"
                    latest = None
            start += length
        if frame.duration > 0:
            length = frame.duration * tick
        previous = frame
        yield _Shown(frame, float(start), float(length))


def _duration(stream: av.VideoStream, count: int, last: _Shown) -> float:
    """The video's seconds. Time stamps are rounded, so it goes by the nominal rate if the last frame keeps to that."""
    for stated in filter(None, (stream.guessed_rate, stream.average_rate)):
        ntsc = Fraction(round(stated * 1.001) * 1000, 1001)  # Matroska rounds these rates too.
        step = 1 / (ntsc if math.isclose(stated, ntsc, rel_tol=1e-6) else stated)
        if abs(last.start_s - (count - 1) * step) < _rounding(float(step)) and last.length_s < 2 * step:
            return float(count * step)
    return last.start_s + last.length_s


def _rounding(step_s: float) -> float:
    """How far from its exact time a frame may be stamped. QuickTime's clock ticks 600 times a second."""
    return min(0.002, 0.45 * step_s)


def _display_sides(stream: av.VideoStream, frame: av.VideoFrame) -> tuple[int, int]:
    """A frame's width and height as shown: with square pixels, and upright."""
    stretch = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
    width = max(round(frame.width * stretch), 1)
    return (frame.height, width) if _turn(frame) in _SIDEWAYS else (width, frame.height)


def _turn(frame: av.VideoFrame) -> Image.Transpose | None:
    """The turn or flip that makes a frame upright, to the nearest quarter turn. None if it needs none."""
    # `frame.side_data` would tie the frame in a cycle, and keep its pixels until a collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    a, b, c, d = ((n > 0) - (n < 0) for n in ((a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)))
    return _TURNS.get((a, b, c, d))


def _to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter) -> Image.Image:
    """Converts a frame to RGB, with white behind whatever is transparent, as for an image."""
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    for matrix in (None, Colorspace.ITU709):  # FFmpeg refuses a few rare and reserved ones.
        with contextlib.suppress(av.FFmpegError):
            rgb = reformatter.reformat(frame, format="rgba" if has_alpha else "rgb24", src_colorspace=matrix, threads=1)
            image = Image.fromarray(rgb.to_ndarray())
            if has_alpha:
                return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
            return image
    raise InvalidMedia(f"The video's pixel format, {frame.format.name}, cannot be converted to RGB.")
