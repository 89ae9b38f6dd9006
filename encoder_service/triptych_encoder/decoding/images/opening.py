"""Opens an image file without decoding it, and turns whatever is wrong with it into an error for its sender."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import pillow_heif
from PIL import IcoImagePlugin, Image, TiffImagePlugin, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from triptych_common.errors import InvalidMedia, RequestError, TooLarge
from triptych_encoder.decoding.images import png, tiff, tiff_pages

# A whitelist, because Pillow would also hand PostScript to Ghostscript, and guess at formats with no signature.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP", "JPEG2000", "PPM", "ICO")
_LONGEST_SIDE = 1 << 20  # Resampling needs memory by the side, not by the pixel.
_ICO_SIGNATURE = b"\0\0\1\0"
_BIG_ENDIAN_BIGTIFF = b"MM\0+"  # Pillow takes it for a classic TIFF.

pillow_heif.register_heif_opener()
tiff.register_layouts()
Image.init()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_image(data: bytes, max_pixels: int, directory: int = 0) -> ImageFile:
    """The first frame, or the one at that offset in a TIFF, ready to load.

    Call it within `refusing`. Raises TooLarge before it spends the memory.
    """
    Image.MAX_IMAGE_PIXELS = max_pixels  # Pillow's own guard, at twice this, also covers embedded images.
    data = _png_in_icon(data) or data
    if data.startswith(png.SIGNATURE):
        image = png.open_png(data)
    else:
        file = tiff_pages.FromDirectory(data, directory) if directory else io.BytesIO(data)
        image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    if image.width * image.height > max_pixels or max(image.size) > _LONGEST_SIDE:
        raise TooLarge(
            f"The image is {image.width}×{image.height}; the limits are {max_pixels:,} pixels "
            f"(--max-image-pixels) and {_LONGEST_SIDE:,} a side."
        )
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        tiff.correct_raw_modes(image)
    return image


@contextlib.contextmanager
def refusing(data: bytes, max_pixels: int) -> Iterator[None]:
    """Turns a failure to open or decode this file in the block into InvalidMedia or TooLarge."""
    try:
        yield
    except Image.DecompressionBombError:
        raise TooLarge(f"The image has more than {max_pixels:,} pixels (--max-image-pixels).") from None
    except UnidentifiedImageError:
        raise InvalidMedia(_why_unreadable(data)) from None
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # Each plug-in fails in its own way.
        raise InvalidMedia(f"The image is damaged or truncated: {error}") from None


def _png_in_icon(data: bytes) -> bytes | None:
    """An icon's largest picture, if that is a PNG. Pillow would decode it, whatever its size, just to open the icon."""
    if data.startswith(_ICO_SIGNATURE):
        offset = IcoImagePlugin.IcoFile(io.BytesIO(data)).entry[0].offset
        if data.startswith(png.SIGNATURE, offset):
            return data[offset:]
    return None


def _why_unreadable(data: bytes) -> str:
    if not data:
        return "The image is empty."
    if data.startswith(_BIG_ENDIAN_BIGTIFF):
        return "A big-endian BigTIFF cannot be read. Save it as a classic TIFF, or in little-endian byte order."
    if tiff_pages.is_tiff(data):
        return (
            "The TIFF's header is damaged, or its samples are of a kind that cannot be read, such as colour in "
            "floating point. Save it with 8 or 16 bits a sample, in grey or RGB."
        )
    return f"{_what_it_is(data)} Images may be JPEG, PNG, WebP, GIF, AVIF, HEIC, TIFF, BMP, JPEG 2000, PNM or ICO."


def _what_it_is(data: bytes) -> str:
    start = data[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith((b"<!doctype html", b"<html")):
        return "The data is a web page, not an image."
    if b"<svg" in start:
        return "The data is an SVG drawing; render it first."
    return "The data is not an image, or its header is damaged."
