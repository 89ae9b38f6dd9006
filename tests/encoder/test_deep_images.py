"""An image with more than 8 bits a sample looks like its 8-bit twin."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

from support.pictures import deep_png, lettered, png_chunk, raw_png, raw_tiff, saved
from triptych_encoder.decoding.images import decode_image

GREY = np.asarray(lettered("L", 255, 0)).astype(np.int64)
COLOUR = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])
DIM = GREY // 8 + 10
SOFT = GREY // 2 + 60
COUNTS = GREY * 2 + 100


def pnm(levels, maximum):
    height, width = levels.shape[:2]
    header = f"P{5 if levels.ndim == 2 else 6} {width} {height} {maximum}\n".encode()
    return header + levels.astype(">u2" if maximum > 255 else "u1").tobytes()


def significant(bits, channels=1):
    return png_chunk(b"sBIT", bytes([bits] * channels))


def opaque(levels):
    return np.dstack([levels, np.full(GREY.shape, 65535)])


def with_corner(levels, value, side=1):
    levels = levels.copy()
    levels[:side, :side] = value
    return levels


def twelve_bits(levels):
    return levels * 4095 // 255


FILES = {
    # The file says what white is.
    "12-bit tiff": (raw_tiff(twelve_bits(SOFT).astype("<u2"), bits=12), SOFT),
    "12-bit tiff, big-endian": (raw_tiff(twelve_bits(SOFT).astype(">u2"), bits=12), SOFT),
    "12-bit tiff, compressed": (raw_tiff(twelve_bits(SOFT).astype("<u2"), bits=12, deflate=True), SOFT),
    "12-bit tiff, dim": (raw_tiff(twelve_bits(DIM).astype("<u2"), bits=12), DIM),
    "12-bit tiff, nearly black": (raw_tiff((GREY // 4).astype("<u2"), bits=12), GREY // 4 * 255 / 63),
    "sBIT, scaled": (deep_png(twelve_bits(DIM) << 4, significant(12)), DIM),
    "sBIT, not scaled": (deep_png(twelve_bits(SOFT), significant(12)), SOFT),
    "sBIT, colour": (deep_png(twelve_bits(COLOUR // 2), significant(12, 3)), COLOUR // 2),
    "pgm": (pnm(twelve_bits(DIM), 4095), DIM),
    "pgm, under 8 bits": (pnm(GREY // 17, 15), GREY // 17 * 17),
    "ppm": (pnm(twelve_bits(COLOUR // 2), 4095), COLOUR // 2),
    # The picture fills its range.
    "16 bits": (deep_png(SOFT * 256), SOFT),
    "16-bit colour": (deep_png((COLOUR // 2 + 20) * 256 + 7), COLOUR // 2 + 20),
    "dim, and once 8 bits": (deep_png(DIM * 257), DIM),
    "dim colour, and once 8 bits": (deep_png(COLOUR // 8 * 257), COLOUR // 8),
    "a faint page": (deep_png(65535 - (255 - GREY) * 10), 245 + GREY * 10 / 255),
    "one dark colour": (deep_png(np.broadcast_to([0, 2000, 9000], COLOUR.shape)), np.array([0, 8, 35])),
    "floats up to 1": (raw_tiff((SOFT / 255).astype("<f4")), SOFT),
    "floats up to 255": (raw_tiff(SOFT.astype("<f4")), SOFT),
    "doubles": (raw_tiff(SOFT / 255), SOFT),
    "signed, up to 32767": (raw_tiff((SOFT * 128).astype("<i2")), SOFT),
    **{
        f"white is zero, {dtype}": (raw_tiff(((255 - SOFT) * scale).astype(dtype), white_is_zero=True), SOFT)
        for dtype, scale in [("<u2", 257), (">u2", 257), ("<f4", 1 / 255)]
    },
    # It uses a small part of its range, or has none.
    "counts": (deep_png(COUNTS), GREY),
    "counts, pgm": (pnm(COUNTS, 65535), GREY),
    "counts, ppm": (pnm(COLOUR * 2 + 100, 65535), COLOUR),
    "counts, jpeg 2000": (saved(Image.fromarray(COUNTS.astype(np.uint16)), "JPEG2000"), GREY),
    "counts, white is zero": (raw_tiff(COUNTS.astype("<u2"), white_is_zero=True), 255 - GREY),
    "counts and a hot pixel": (deep_png(with_corner(COUNTS, 65535)), GREY),
    "counts of 14 bits": (deep_png(GREY * 64), GREY),
    "counts far from zero": (deep_png(GREY * 8 + 29000), GREY),
    "counts in colour": (deep_png(COLOUR * 16), COLOUR),
    "counts with alpha": (deep_png(opaque(COUNTS)), GREY),
    "counts in colour, with alpha": (deep_png(opaque(COLOUR * 16)), COLOUR),
    "counts with a key": (deep_png(with_corner(COUNTS, 65535, 20), png_chunk(b"tRNS", b"\xff\xff")), GREY),
    "a mask": (deep_png(GREY // 128), GREY // 128 * 255),
    "one spot": (deep_png(with_corner(0 * GREY, 900, 2)), with_corner(0 * GREY, 255, 2)),
    "floats around zero": (raw_tiff((GREY / 100 - 1).astype("<f4")), GREY),
    "floats just over 1": (raw_tiff((GREY / 250).astype("<f4")), GREY),
    "tiny floats": (raw_tiff((GREY * 1e-9).astype("<f4")), GREY),
    "floats with holes": (raw_tiff(with_corner(COUNTS.astype("<f4"), np.nan, 20)), with_corner(GREY, 0, 20)),
    "floats with a fill": (raw_tiff(with_corner(COUNTS.astype("<f4"), -3e38, 20)), with_corner(GREY, 0, 20)),
    "heights with no data": (raw_tiff(with_corner(COUNTS, -9999, 20).astype("<i2"), no_data=-9999), GREY),
    "compressed planes": (
        raw_tiff((COLOUR * 16).astype("<u2"), planar=True, deflate=True),
        COLOUR // 16 * 17,  # Pillow gives only their high bytes.
    ),
    "signed bytes": (raw_tiff((GREY - 128).astype("i1")), GREY),
    **{
        f"{dtype}, {'compressed' if deflate else 'raw'}": (raw_tiff(levels.astype(dtype), deflate=deflate), GREY)
        for kind, levels in [
            ("u2", COUNTS),
            ("u4", GREY << 24),
            *((k, GREY * 9 - 1024) for k in ("i2", "i4", "f4", "f8")),
        ]
        for dtype in (f"<{kind}", f">{kind}")
        for deflate in (False, True)
    },
    **{
        f"colour tiff, {dtype}, {layout}": (raw_tiff((COLOUR * 16).astype(dtype), **layout), COLOUR)
        for dtype in ("<u2", ">u2")
        for layout in ({}, {"deflate": True}, {"planar": True})
    },
}


@pytest.mark.parametrize("name", FILES)
def test_levels(name):
    data, expected = FILES[name]
    expected = expected[..., None] if expected.ndim == 2 else expected
    np.testing.assert_allclose(decode_image(data, 10**6), np.broadcast_to(expected, COLOUR.shape), atol=1.5)


def test_counts_in_colour_are_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = deep_png(np.rot90(COLOUR * 16), png_chunk(b"eXIf", exif.tobytes()[6:]))
    np.testing.assert_array_equal(decode_image(data, 10**6), COLOUR)


def test_the_levels_are_never_all_held_as_floats():
    side = 3000
    data = raw_png((side, side), 16, 0, [np.arange(side, dtype=">u2").tobytes()] * side)
    tracemalloc.start()
    try:
        assert decode_image(data, side**2).getpixel((side - 1, side - 1)) == (255, 255, 255)
        assert tracemalloc.get_traced_memory()[1] < side**2 / 2
    finally:
        tracemalloc.stop()
