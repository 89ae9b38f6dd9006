"""Files as people save them decode to what a viewer shows."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from support.pictures import CAT, saved
from triptych_common.errors import InvalidMedia, RequestError, TooLarge
from triptych_encoder.images import decode_image

WHITE, BLACK, RED, BLUE = (255, 255, 255), (0, 0, 0), (200, 30, 30), (30, 30, 200)


def halves(mode, left, right):
    image = Image.new(mode, (64, 32), right)
    image.paste(Image.new(mode, (32, 32), left))
    return image


def levels(dtype, left, right):
    return Image.fromarray(np.repeat(np.array([[left, right]], dtype), 32, 1).repeat(32, 0))


def palette(transparency):
    image = halves("P", 0, 1)
    image.putpalette([0, 0, 0, *BLUE])
    image.info["transparency"] = transparency
    return image


def raw_png(depth, colour_type, row, key):
    """Depths that Pillow reads but does not write."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 64, 32, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + row) * 32))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"tRNS", key) + pixels + chunk(b"IEND", b"")


def profile(name, swap_red_and_blue=False):
    data = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    if swap_red_and_blue:
        data = data.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return data.replace("sRGB".encode("utf-16-be"), name.encode("utf-16-be"))


FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM")
COLOURS = halves("RGB", RED, BLUE)
FILES = {
    **{kind: (saved(COLOURS, kind), RED, BLUE) for kind in FORMATS},
    "cmyk": (saved(COLOURS.convert("CMYK"), "JPEG"), RED, BLUE),
    "phone's multi-picture jpeg": (
        saved(COLOURS, "MPO", save_all=True, append_images=[COLOURS.rotate(180)]),
        RED,
        BLUE,
    ),
    **{
        f"animated {kind}": (saved(COLOURS, kind, save_all=True, append_images=[COLOURS.rotate(180)]), RED, BLUE)
        for kind in ("GIF", "WEBP", "PNG")
    },
    **{
        f"alpha {kind}": (saved(halves("RGBA", (0, 0, 0, 0), (0, 0, 0, 128)), kind), WHITE, (127,) * 3)
        for kind in ("PNG", "WEBP", "TIFF", "AVIF", "HEIF")
    },
    "grey alpha": (saved(halves("LA", (0, 0), (0, 255))), WHITE, BLACK),
    "palette key": (saved(palette(0)), WHITE, BLUE),
    "palette alphas": (saved(palette(b"\x80\xff")), (127,) * 3, BLUE),
    "gif key": (saved(palette(0), "GIF"), WHITE, BLUE),
    "colour key": (saved(COLOURS, transparency=RED), WHITE, BLUE),
    "grey key": (saved(halves("L", 10, 60), transparency=10), WHITE, (60,) * 3),
    "1-bit key": (saved(halves("1", 0, 1), transparency=0), WHITE, WHITE),
    "4-bit key": (raw_png(4, 0, b"\x33" * 16 + b"\x55" * 16, b"\0\3"), WHITE, (85,) * 3),
    "16-bit key": (saved(levels(np.uint16, 1000, 25700), transparency=1000), WHITE, (100,) * 3),
    "48-bit key": (raw_png(16, 2, b"\x10\x20" * 96 + b"\x64\x64" * 96, b"\x10\x20" * 3), WHITE, (100,) * 3),
    **{
        f"16-bit {kind}": (saved(levels(np.uint16, 10280, 51400), kind), (40,) * 3, (200,) * 3)
        for kind in ("PNG", "TIFF", "PPM")
    },
    "16-bit big-endian": (saved(levels(">u2", 10280, 51400), "TIFF"), (40,) * 3, (200,) * 3),
    "32-bit": (saved(levels(np.int32, 10280, 51400), "TIFF"), (40,) * 3, (200,) * 3),
    "float": (saved(levels(np.float32, 0.2, 0.8), "TIFF"), (51,) * 3, (204,) * 3),
    "fax": (saved(halves("1", 0, 1), "TIFF", compression="group4"), BLACK, WHITE),
    "lab": (saved(halves("RGB", RED, (90, 90, 160)).convert("LAB"), "TIFF"), RED, (90, 90, 160)),
    "colour profile": (saved(COLOURS, icc_profile=profile("Swap", True)), BLUE, RED),
    "profile and alpha": (saved(halves("RGBA", (0,) * 4, (*RED, 255)), icc_profile=profile("Swap", True)), WHITE, BLUE),
    "broken profile": (saved(COLOURS, icc_profile=b"nonsense"), RED, BLUE),
    "misfit profile": (saved(halves("L", 40, 200), icc_profile=profile("Some")), (40,) * 3, (200,) * 3),
    "broken exif": (saved(COLOURS, "JPEG", exif=b"Exif\0\0nonsense"), RED, BLUE),
}


def assert_shows(data, left, right):
    image = decode_image(data, 10**6)
    assert (image.mode, image.size) == ("RGB", (64, 32))
    np.testing.assert_allclose([image.getpixel((8, 16)), image.getpixel((56, 16))], [left, right], atol=6)


@pytest.mark.parametrize("name", FILES)
def test_colours(name):
    assert_shows(*FILES[name])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")]
)
def test_orientation(kind, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_shows(saved(COLOURS.transpose(Image.Transpose[stored]), kind, exif=exif.tobytes()), RED, BLUE)


def test_an_srgb_photo_is_left_exactly_as_it_is():
    photo = Image.open(io.BytesIO(CAT))
    assert decode_image(saved(photo, icc_profile=profile("sRGB")), 10**6).tobytes() == photo.tobytes()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (CAT[:5000], "truncated"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"%PDF-1.7", "PDF"),
        (b'<?xml version="1.0"?><svg/>', "SVG"),
        (saved(COLOURS, "EPS"), "not an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(InvalidMedia, match=cause):
        decode_image(data, 10**6)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("size", "limit"), [((100, 11), 1000), ((100, 100), 1000), ((1, 2**20 + 1), 10**7)])
def test_an_oversized_image_is_refused_from_its_header(size, limit):
    with pytest.raises(TooLarge, match="--max-image-pixels"):
        decode_image(saved(Image.new("1", size))[:60], limit)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_decodes_or_is_refused():
    rng, outcomes = random.Random(0), set()
    for data, *_ in list(FILES.values()) * 10:
        damaged = bytearray(data[: rng.choice((len(data), rng.randrange(1, len(data))))])
        for _ in range(3):
            damaged[rng.randrange(min(len(damaged), 300))] = rng.randrange(256)
        try:
            outcomes.add(decode_image(bytes(damaged), 10**5).mode)
        except RequestError as error:
            outcomes.add(error.http_status)
    assert {"RGB", 400} <= outcomes <= {"RGB", 400, 413}
