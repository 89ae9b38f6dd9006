"""Files as people save them decode to what a viewer shows."""

import io
import random
import re
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, ImageFile, ImageFilter
from PIL.PngImagePlugin import PngInfo

from support.pictures import CAT, lettered, png_chunk, raw_png, raw_tiff, saved
from triptych_common.errors import InvalidMedia, RequestError, TooLarge
from triptych_encoder.decoding.images import child, decode_image, read_header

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


def keyed_png(depth, colour_type, row, key):
    return raw_png((64, 32), depth, colour_type, [row] * 32, png_chunk(b"tRNS", key))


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
    "1-bit key": (saved(halves("1", 0, 1), transparency=255), BLACK, WHITE),
    "4-bit key": (keyed_png(4, 0, b"\x33" * 16 + b"\x55" * 16, b"\0\3"), WHITE, (85,) * 3),
    "16-bit key": (saved(levels(np.uint16, 1000, 25700), transparency=1000), WHITE, (100,) * 3),
    "48-bit key": (keyed_png(16, 2, b"\x10\x20" * 96 + b"\x64\x64" * 96, b"\x10\x20" * 3), WHITE, (100,) * 3),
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


def pixels(data):
    return np.asarray(decode_image(data, 10**6))


WHITE_INK = lettered("RGBA", (0, 0, 0, 0), "white")


def drawn(image, shape, *arguments, **options):
    image = image.copy()
    getattr(ImageDraw.Draw(image), shape)(*arguments, **options)
    return image


def on(background, data):
    image = Image.open(io.BytesIO(data)).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB"))


def white_card(ink):
    card = drawn(Image.new("RGBA", (256, 96)), "rounded_rectangle", (8, 8, 248, 88), 20, "white")
    return Image.alpha_composite(card, lettered("RGBA", (0, 0, 0, 0), ink))


def with_shadow(image):
    shadow = Image.new("RGBA", image.size)
    shadow.putalpha(image.getchannel("A").filter(ImageFilter.MaxFilter(5)).filter(ImageFilter.GaussianBlur(2)))
    return Image.alpha_composite(shadow, image)


BLACK_INK = lettered("RGBA", (255, 255, 255, 0), "black")
TRANSPARENT = {
    **{f"white ink, {kind}": (saved(WHITE_INK, kind), "black") for kind in ("PNG", "WEBP", "GIF", "TIFF", "AVIF")},
    "white ink, icon": (saved(WHITE_INK, "ICO", sizes=[WHITE_INK.size]), "black"),
    "white ink, grey file": (saved(lettered("LA", (0, 0), (255, 255))), "black"),
    "white ink, palette": (saved(WHITE_INK.quantize(16)), "black"),
    "white ink, colour key": (saved(lettered("1", 0, 1).convert("RGB"), transparency=BLACK), "black"),
    "white ink, large": (saved(WHITE_INK.resize((1024, 384))), "black"),
    "white ink, dark edges": (saved(Image.merge("RGBA", [WHITE_INK.getchannel("A")] * 4)), "black"),
    "white ink, faint": (saved(lettered("RGBA", (255, 255, 255, 0), (255, 255, 255, 90))), "black"),
    "off-white ink": (saved(lettered("RGBA", (0, 0, 0, 0), (230, 237, 243))), "black"),
    "letters cut out of white": (saved(lettered("RGBA", "white", (255, 255, 255, 0))), "black"),
    "white name beside a coloured mark": (saved(drawn(WHITE_INK, "ellipse", (4, 20, 60, 76), RED)), "black"),
    "white name beside a black mark": (saved(drawn(WHITE_INK, "ellipse", (4, 20, 60, 76), BLACK)), "grey"),
    "black ink": (saved(BLACK_INK), "white"),
    "faint black ink": (saved(lettered("RGBA", (0, 0, 0, 0), (0, 0, 0, 40))), "white"),
    "light grey ink": (saved(lettered("RGBA", (0, 0, 0, 0), "lightgrey")), "white"),
    "yellow ink": (saved(lettered("RGBA", (0, 0, 0, 0), "yellow")), "white"),
    "black ink with a white rim": (
        saved(lettered("RGBA", (0, 0, 0, 0), "black", stroke_width=3, stroke_fill="white")),
        "white",
    ),
    "black ink with white specks": (
        saved(drawn(BLACK_INK, "point", [(x, y) for x in range(0, 256, 4) for y in (4, 90)], "white")),
        "white",
    ),
    "white ink with a shadow": (saved(with_shadow(WHITE_INK)), "white"),
    "white card with writing": (saved(white_card("black")), "white"),
    "white card with grey writing": (saved(white_card((195, 195, 195))), "white"),
    "nothing": (saved(Image.new("RGBA", (8, 8))), "white"),
}


@pytest.mark.parametrize("name", TRANSPARENT)
def test_the_background_is_white_unless_that_hides_something(name):
    data, background = TRANSPARENT[name]
    np.testing.assert_allclose(pixels(data), on(background, data), atol=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["JPEG2000", "WEBP", "AVIF"])
def test_a_child_process_gives_the_same_picture_or_refusal(kind, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(halves("RGBA", (*RED, 128), BLUE), kind, exif=exif.tobytes(), icc_profile=profile("Swap", True))
    expected = pixels(data)
    monkeypatch.setitem(child._LEAST_PIXELS, kind, 1)
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", None)
    np.testing.assert_array_equal(pixels(data), expected)
    if kind == "JPEG2000":
        with pytest.raises(InvalidMedia, match="broken data stream"):
            pixels(data[:-40])


PHOTO = Image.open(io.BytesIO(CAT)).resize((120, 90))
JPEG_OPTIONS = [
    {},
    {"progressive": True},
    {"restart_marker_rows": 1},
    {"progressive": True, "restart_marker_blocks": 7},
]


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_may_lack_its_end_marker(mode, options):
    exif = Image.Exif()
    exif[0x0112] = 6
    for picture in (PHOTO, lettered("RGB", "white", "black")):
        data = saved(picture.convert(mode), "JPEG", exif=exif, **options)
        for lost in (1, 2):
            np.testing.assert_array_equal(pixels(data[:-lost]), pixels(data))


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_a_jpeg_that_lacks_more_is_refused(options):
    """Also where it ends just before a scan or a restart interval, so that all that is there is whole."""
    data = saved(PHOTO, "JPEG", **options)
    markers = [found.start() for found in re.finditer(rb"\xff[\xd0-\xd7\xda\xc4]", data)]
    for end in [*markers[-12:], len(data) // 2, len(data) - 40]:
        with pytest.raises(InvalidMedia, match="damaged"):
            decode_image(data[:end], 10**6)


def packed(kind, keyword, text):
    return png_chunk(kind, keyword + {b"iTXt": b"\0\1\0\0\0"}.get(kind, b"\0\0") + zlib.compress(text, 1))


HISTORY = b"<li>layer</li>" * 100_000
METADATA = {
    "long text": packed(b"zTXt", b"workflow", HISTORY),
    "long xmp": packed(b"iTXt", b"XML:com.adobe.xmp", HISTORY),
    "much in all": packed(b"zTXt", b"Comment", bytes(1 << 20)) * 70,
    "long profile": packed(b"iCCP", b"name", profile("sRGB") + HISTORY),
    "bad checksum": png_chunk(b"tEXt", b"Title\0Harbor")[:-4] + bytes(4),
    "bad compression": png_chunk(b"zTXt", b"exif\0\1nonsense"),
    "text under a name of Pillow's": png_chunk(b"tEXt", b"transparency\0none"),
}


@pytest.mark.parametrize("name", METADATA)
@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
def test_a_pngs_metadata_does_not_stand_in_its_way(name, at):
    data = saved(COLOURS)
    assert_shows(data[:at] + METADATA[name] + data[at:], RED, BLUE)


def test_a_pngs_metadata_is_not_inflated():
    data = saved(COLOURS)
    data = data[:33] + packed(b"iTXt", b"XML:com.adobe.xmp", bytes(32 << 20)) * 4 + data[33:]
    tracemalloc.start()
    try:
        assert_shows(data, RED, BLUE)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("place", ["xmp", "long xmp", "raw profile"])
def test_a_pngs_text_may_turn_it(place):
    exif = Image.Exif()
    exif[0x0112] = 3
    text = PngInfo()
    if place == "raw profile":
        text.add_text("Raw profile type exif", f"\nexif\n{len(exif.tobytes()):8}\n{exif.tobytes().hex()}\n", zip=True)
    else:
        history = HISTORY.decode() if place == "long xmp" else ""
        text.add_itxt("XML:com.adobe.xmp", f'<x tiff:Orientation="3">{history}</x>', zip=bool(history))
    assert_shows(saved(COLOURS, pnginfo=text), BLUE, RED)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (CAT[:5000], "truncated"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b'<?xml version="1.0"?><svg/>', "SVG"),
        (saved(COLOURS, "EPS"), "not an image"),
        (raw_tiff(np.zeros((4, 4, 3), np.float32)), "floating point"),
        (b"MM\0+" + struct.pack(">HHQQQ", 8, 0, 16, 0, 0), "big-endian BigTIFF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(InvalidMedia, match=cause):
        decode_image(data, 10**6)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("size", "limit"), [((100, 11), 1000), ((100, 100), 1000), ((1, 2**20 + 1), 10**7)])
def test_an_oversized_image_is_refused_from_its_header(size, limit):
    for read in (read_header, decode_image):
        with pytest.raises(TooLarge, match="--max-image-pixels"):
            read(saved(Image.new("1", size))[:60], limit)


def test_a_header_is_read_without_decoding(monkeypatch):
    files = [data for data, *_ in FILES.values()] + [saved(COLOURS, "ICO", sizes=[(64, 32)])]
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", None)
    for data in files:
        header = read_header(data, 10**6)
        assert header.pixels == 64 * 32 and header.decoding_bytes > 4 * header.pixels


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
