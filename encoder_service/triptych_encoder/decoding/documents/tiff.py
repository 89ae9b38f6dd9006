"""A TIFF's pages, each decoded as an image is. Everything here blocks, and so runs on a worker thread."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from triptych_common.errors import InvalidMedia, RequestError, TooLarge
from triptych_common.media import Color, Size
from triptych_common.settings import EncoderSettings
from triptych_encoder.decoding.footprints import check_request_pixels
from triptych_encoder.decoding.images import RGB_BYTES, decode_on_background, tiff_pages
from triptych_encoder.decoding.images.header import header_of
from triptych_encoder.decoding.images.opening import open_image, refusing

_UNCOMPRESSED = 1
_SIDEWAYS = (5, 6, 7, 8)  # Orientations that swap the width and the height.
_MOST_STRETCH = 5  # A fax has 98 to 408 dots an inch either way. Resolutions further apart are a mistake.


class TiffPage(NamedTuple):
    """What a page's directory says."""

    number: int
    directory: int  # Its offset.
    size: Size  # Upright, and in square pixels.
    is_transparent: bool
    decoding_bytes: int


def find_directories(data: bytes) -> list[int]:
    """The offset of each page's directory. Raises InvalidMedia unless all of them can be found."""
    directories, fault = tiff_pages.find_pages(data)
    if not directories:
        raise InvalidMedia("The TIFF is damaged or truncated: it has no page.")
    if fault:
        raise InvalidMedia(f"The TIFF {fault}.")
    return directories


def measure_page(data: bytes, number: int, directory: int, limits: EncoderSettings) -> TiffPage:
    """Reads a page's directory, and decodes nothing. Raises InvalidMedia or TooLarge."""
    max_pixels = limits.max_image_pixels
    with _naming(number), refusing(data, max_pixels):
        image = open_image(data, max_pixels, directory)
        assert isinstance(image, TiffImageFile)
        if _is_truncated(image, len(data)):
            raise InvalidMedia("Its pixels lie beyond the end of the file, which is truncated.")
        size = _own_size(image)
        if (pixels := size.width * size.height) > max_pixels:
            raise TooLarge(f"With square pixels it has more than {max_pixels:,} (--max-image-pixels).")
        check_request_pixels(pixels, limits)
        is_transparent = image.has_transparency_data
        header = header_of(image)
        stretching_bytes = RGB_BYTES * pixels if pixels > header.pixels else 0
        return TiffPage(number, directory, size, is_transparent, header.decoding_bytes + stretching_bytes)


def decode_page(data: bytes, page: TiffPage, max_pixels: int, background: Color) -> Image.Image:
    """The page at its own size. Raises InvalidMedia."""
    with _naming(page.number):
        picture = decode_on_background(data, max_pixels, background, page.directory).image
    return picture if picture.size == page.size.sides else picture.resize(page.size.sides, Image.Resampling.BILINEAR)


@contextlib.contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise type(error)(f"Page {number} of the TIFF cannot be read. {error.message}") from None


def _own_size(image: TiffImageFile) -> Size:
    """The coarser axis is stretched to the resolution of the finer."""
    tags = image.tag_v2
    width = tags[Tag.ImageWidth]
    height = tags[Tag.ImageLength]
    across, down = (float(tags.get(tag, 0)) for tag in (Tag.XResolution, Tag.YResolution))
    if down and 1 / _MOST_STRETCH <= (ratio := across / down) <= _MOST_STRETCH:
        width = round(width * max(1, 1 / ratio))
        height = round(height * max(1, ratio))
    return Size(height, width) if image.getexif().get(Tag.Orientation) in _SIDEWAYS else Size(width, height)


def _is_truncated(image: TiffImageFile, file_bytes: int) -> bool:
    """Whether the file ends within the page's strips or tiles."""
    tags = image.tag_v2
    offsets = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets, ())
    counts = tags.get(Tag.StripByteCounts) or tags.get(Tag.TileByteCounts, ())
    missing_bytes = sum(min(count, max(0, at + count - file_bytes)) for at, count in zip(offsets, counts, strict=False))
    if missing_bytes and tags.get(Tag.Compression, _UNCOMPRESSED) == _UNCOMPRESSED:
        # Some writers count a short last strip as a full one.
        row_bits = tags[Tag.ImageWidth] * tags.get(Tag.BitsPerSample, (1,))[0] * tags.get(Tag.SamplesPerPixel, 1)
        return sum(counts) - missing_bytes < -(-row_bits // 8) * tags[Tag.ImageLength]
    return missing_bytes > 0
