"""The steps from an image file to its pixels."""

import contextlib
import functools
import io

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from triptych_common.media import Color
from triptych_encoder.decoding.images import child, jpeg, samples
from triptych_encoder.decoding.images.levels import to_eight_bits
from triptych_encoder.decoding.images.opening import open_image, refusing
from triptych_encoder.decoding.images.transparency import Flattened, flatten

_SRGB = ImageCms.createProfile("sRGB")


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    """Decodes the first frame at its full size. Raises InvalidMedia, or TooLarge before it spends the memory."""
    return decode_on_background(data, max_pixels, b"").image


def decode_on_background(data: bytes, max_pixels: int, background: Color, directory: int = 0) -> Flattened:
    """As `decode_image`, with that colour behind whatever is transparent. A TIFF's `directory` chooses its page."""
    with refusing(data, max_pixels):
        # Each step's result takes the one name, so that no more than two full images exist at a time.
        image = _load_eight_bits(data, max_pixels, directory)
        profile = image.info.get("icc_profile")
        if not image.has_transparency_data:
            return Flattened(_to_srgb(image, profile))
        if image.mode not in ("LA", "RGBA"):
            image = image.convert("LA" if image.mode in ("1", "L", "La") else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert(image.mode[:-1])
        image = _to_srgb(image, profile)
        return flatten(image, alpha, background)


def _load_eight_bits(data: bytes, max_pixels: int, directory: int) -> Image.Image:
    """The upright picture, in the file's own colours and with its profile."""
    if data.startswith(jpeg.SIGNATURE):
        return _load_jpeg(data, max_pixels)
    open_file = functools.partial(open_image, data, max_pixels, directory)
    file = open_file()
    if (depth := samples.prepare(file)) is None:
        return _load(file)
    image = _load(file)
    profile = image.info.get("icc_profile")
    image = to_eight_bits(image, depth, lambda: samples.load_low_bytes(open_file(), _load))
    image.info["icc_profile"] = profile
    return image


def _load_jpeg(data: bytes, max_pixels: int) -> Image.Image:
    try:
        return _load(open_image(data, max_pixels))
    except UnidentifiedImageError:
        raise
    except OSError as error:
        cause = str(error)  # Its traceback holds the pixels.
    if whole := jpeg.with_end_marker(data):
        return _load(open_image(whole, max_pixels))
    raise OSError(cause)


def _load(file: ImageFile) -> Image.Image:
    """Decodes the pixels, and turns them upright."""
    image = child.load(file) if child.is_needed(file) else file
    image.load()
    with contextlib.suppress(Exception):  # Broken EXIF is common, and viewers show the picture anyway.
        ImageOps.exif_transpose(image, in_place=True)
    return image._new(image.im)  # The same pixels without the file, whose decoder may hold twice as much.


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("RGB", "L", "CMYK", "LAB"):
        image = image.convert("RGB")
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError, OSError):  # Viewers ignore a broken or misfit profile.
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if not (source.profile.profile_description or "").startswith("sRGB"):
                return ImageCms.profileToProfile(image, source, _SRGB, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")
