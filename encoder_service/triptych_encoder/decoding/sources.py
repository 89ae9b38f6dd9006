"""A media file of any kind as a tower's `Source`. Everything here blocks, and so runs on a worker thread."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from triptych_common.media import Color, Description, Modality, Size, is_frame_list
from triptych_common.settings import EncoderSettings
from triptych_encoder.decoding.audio import AudioReader, Recording, measure_audio
from triptych_encoder.decoding.frame_lists import FrameList, FrameListReader, measure_frame_list
from triptych_encoder.decoding.images import decode_on_background, tiff_pages
from triptych_encoder.decoding.video import VideoLimits, VideoReader, measure_video


@dataclass(frozen=True)
class Picture(Description):
    """The description of an image, whichever background it was decoded on."""

    own_background: Color = b""  # Empty if it is opaque.


class FileSource:
    """One file's `Source`. An image is held decoded; audio and video are decoded when read, until `close`."""

    def __init__(self, description: Description, content: bytes | Image.Image) -> None:
        self.original = description.size
        self._description = description
        self._content = content
        self._audio: AudioReader | None = None
        self._video: VideoReader | FrameListReader | None = None
        self._open = True
        self._reading = threading.Lock()

    def picture(self, frame: int = 0) -> Image.Image:
        if isinstance(self._content, Image.Image):
            return self._content
        with self._reading:
            self._video = self._video or _video_reader(self._content, self._description)
            return self._video.frame(frame, lambda: self._open)

    def samples(self, window: range) -> NDArray[np.float32]:
        assert isinstance(self._content, bytes) and isinstance(self._description, Recording)
        with self._reading:
            self._audio = self._audio or AudioReader(self._content, self._description.track)
            return self._audio.read(window.start, len(window), lambda: self._open)

    def close(self) -> None:
        """Frees the decoders. Safe on any thread: it interrupts a read, and waits only for that to notice."""
        self._open = False
        with self._reading:
            for reader in (self._audio, self._video):
                if reader:
                    reader.close()


def decode(
    modality: Modality,
    data: bytes,
    limits: EncoderSettings,
    wanted: Callable[[], bool],
    background: Color = b"",
    pairs_frames: bool = False,
) -> tuple[Description, FileSource]:
    """Decodes a whole file, so that any fault in it is found before it is encoded.

    Raises InvalidMedia or TooLarge, or CancelledError soon after `wanted` turns false.
    """
    if modality == Modality.IMAGE:
        picture, own_background = decode_on_background(data, limits.max_image_pixels, background)
        total_pages = len(tiff_pages.find_pages(data).directories) if tiff_pages.is_tiff(data) else 0
        description: Description = Picture(Size(*picture.size), own_background=own_background, total_pages=total_pages)
        return description, FileSource(description, picture)
    if modality == Modality.AUDIO:
        description = measure_audio(data, limits.max_media_duration, wanted)
    else:
        description = _describe_video(data, limits, wanted, pairs_frames)
    return description, FileSource(description, data)


def _describe_video(data: bytes, settings: EncoderSettings, wanted: Callable[[], bool], in_pairs: bool) -> Description:
    limits = VideoLimits(settings.max_media_duration, settings.max_image_pixels, settings.max_video_pixels)
    if is_frame_list(data):
        return measure_frame_list(data, limits, wanted, in_pairs)
    return Description(measure_video(data, limits, wanted))


def _video_reader(data: bytes, description: Description) -> VideoReader | FrameListReader:
    if isinstance(description, FrameList):
        return FrameListReader(data, description)
    return VideoReader(data, description.size)
