"""What a media file's header tells about the work of decoding it."""

import contextlib

from triptych_common.errors import RequestError, TooLarge
from triptych_common.media import Modality
from triptych_common.settings import MIB, EncoderSettings
from triptych_encoder.decoding.containers import opened
from triptych_encoder.decoding.images import Header, jpeg, read_header

_AUDIO_BYTES = 16 * MIB  # A few blocks of samples, or the windows of one cut.
_VIDEO_BYTES_PER_PIXEL = 32  # Of one frame: the decoder holds about 16, and one is converted to RGB.
_USUAL_FRAME_PIXELS = 1920 * 1080


def read_footprint(modality: Modality, data: bytes, limits: EncoderSettings) -> Header:
    """The pixels of an image or of one frame, and the memory of decoding, which does not grow with a file's duration.

    Raises InvalidMedia or TooLarge for an image. What is wrong with audio or video is left for its decoder to say.
    """
    if modality == Modality.AUDIO:
        return Header(0, _AUDIO_BYTES)
    if modality == Modality.VIDEO:
        pixels = _frame_pixels(data, limits.max_image_pixels) or _USUAL_FRAME_PIXELS
        return Header(pixels, _VIDEO_BYTES_PER_PIXEL * pixels)
    header = read_header(data, limits.max_image_pixels)
    check_request_pixels(header.pixels, limits)
    return header


def check_request_pixels(pixels: int, limits: EncoderSettings) -> None:
    if pixels > limits.max_request_pixels:
        raise TooLarge(f"The image has more than {limits.max_request_pixels:,} pixels (--max-request-pixels).")


def _frame_pixels(data: bytes, max_pixels: int) -> int:
    """The pixels of a video's frames, or 0 if its header does not say, or says that they will not be decoded."""
    with contextlib.suppress(RequestError):
        if data.startswith(jpeg.SIGNATURE):  # A list of frames.
            return read_header(data, max_pixels).pixels
        with opened(data, "video", codec_whitelist="none") as (_, stream):
            pixels = stream.codec_context.width * stream.codec_context.height
            return pixels if pixels <= max_pixels else 0
    return 0
