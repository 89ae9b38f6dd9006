"""Decodes an image file to what a person would see: upright 8-bit sRGB, on white."""

import contextlib
import io
import warnings

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from triptych_common.errors import InvalidMedia, RequestError, TooLarge

# A whitelist, because Pillow would also hand PostScript to Ghostscript, and guess at formats with no signature.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP", "JPEG2000", "PPM", "ICO")
_LONGEST_SIDE = 1 << 20  # Resampling needs memory by the side, not by the pixel.
_SRGB = ImageCms.createProfile("sRGB")

pillow_heif.register_heif_opener()
Image.init()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    """Decodes the first frame at its full size. Raises InvalidMedia, or TooLarge before it spends the memory."""
    if not data:
        raise InvalidMedia("The image is empty.")
    Image.MAX_IMAGE_PIXELS = max_pixels  # Pillow's own guard, at twice this, also covers embedded images.
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
        if image.width * image.height > max_pixels or max(image.size) > _LONGEST_SIDE:
            raise TooLarge(
                f"The image is {image.width}×{image.height}; the limits are {max_pixels:,} pixels "
                f"(--max-image-pixels) and {_LONGEST_SIDE:,} a side."
            )
        _fit_colour_key(image)
        image.load()
        return _to_rgb(_upright(image))
    except Image.DecompressionBombError:
        raise TooLarge(f"The image has more than {max_pixels:,} pixels (--max-image-pixels).") from None
    except UnidentifiedImageError:
        raise InvalidMedia(
            f"{_what_it_is(data)} Images may be JPEG, PNG, WebP, GIF, AVIF, HEIC, TIFF, BMP, JPEG 2000, PNM or ICO."
        ) from None
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # Each plug-in fails in its own way.
        raise InvalidMedia(f"The image is damaged or truncated: {error}") from None


def _what_it_is(data: bytes) -> str:
    start = data[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"%pdf"):
        return "The data is a PDF; send its pages as images."
    if start.startswith((b"<!doctype html", b"<html")):
        return "The data is a web page, not an image."
    if b"<svg" in start:
        return "The data is an SVG drawing; render it first."
    return "The data is not an image, or its header is damaged."


def _fit_colour_key(image: ImageFile.ImageFile) -> None:
    """Scales a PNG's transparent colour to 8 bits. Pillow scales its samples, but leaves that at the file's depth."""
    if image.format != "PNG" or (key := image.info.get("transparency")) is None:
        return
    match image.tile[0].args:
        case "L;2" if key < 4:
            image.info["transparency"] = key * 85
        case "L;4" if key < 16:
            image.info["transparency"] = key * 17
        case "RGB;16B":
            image.info["transparency"] = tuple(sample >> 8 for sample in key)


def _upright(image: Image.Image) -> Image.Image:
    with contextlib.suppress(Exception):  # Broken EXIF is common, and viewers show the picture anyway.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    """Converts any mode to 8-bit sRGB, with white behind whatever is transparent."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert(image.mode[:-1])
    image = _to_srgb(image, profile)
    if alpha is not None:
        page = Image.new("RGB", image.size, "white")
        page.paste(image, mask=alpha)
        return page
    return image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales 16- and 32-bit grey levels to 8 bits. Pillow's own conversion would clip them."""
    levels = np.nan_to_num(np.asarray(image, np.float32))
    peak = float(levels.max())
    if image.mode.startswith("I;16") or image.format == "PPM":
        white = 65535.0
    else:  # 32-bit files do not say what white is.
        white = next((full for full in (1.0, 255.0, 65535.0) if peak <= full), peak)
    grey = Image.fromarray(np.rint(levels.clip(0) * (255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("RGB", "L", "CMYK", "LAB"):
        image = image.convert("RGB")
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError, OSError):  # Viewers ignore a broken or misfit profile.
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if not (source.profile.profile_description or "").startswith("sRGB"):
                return ImageCms.profileToProfile(image, source, _SRGB, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")
