"""Image files for requests."""

import base64
import io
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

ROOT = Path(__file__).resolve().parents[2]
CAT, COFFEE = ((ROOT / "examples" / name).read_bytes() for name in ("cat.jpg", "coffee.jpg"))


def saved(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def noise(seed, width=90, height=60):
    """A PNG. At this size and high detail, the tiny model cuts it into 3 × 2 tiles and one of the whole."""
    return saved(Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)))


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def lettered(mode, paper, ink, **style):
    """A word, 256 × 96."""
    image = Image.new(mode, (256, 96), paper)
    ImageDraw.Draw(image).text((150, 48), "HARBOR", ink, ImageFont.load_default(40), anchor="mm", **style)
    return image


def png_chunk(kind, data):
    return struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(kind + data))


def raw_png(size, depth, colour_type, rows, *chunks):
    """A PNG from the bytes of its rows, for depths that Pillow does not write and sizes that it should not hold."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0))
    packer = zlib.compressobj()
    pixels = png_chunk(b"IDAT", b"".join([*(packer.compress(b"\0" + row) for row in rows), packer.flush()]))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + pixels + png_chunk(b"IEND", b"")


def deep_png(levels, *chunks):
    """A 16-bit PNG of [height, width] or [height, width, channels]."""
    levels = np.atleast_3d(levels).astype(">u2")
    height, width, channels = levels.shape
    return raw_png((width, height), 16, (0, 4, 2, 6)[channels - 1], (row.tobytes() for row in levels), *chunks)


def raw_tiff(levels, bits=None, planar=False, deflate=False, white_is_zero=False, no_data=None):
    """A TIFF in the array's own type and byte order. With `bits`, the samples are packed."""
    levels = np.atleast_3d(levels)
    height, width, channels = levels.shape
    order = ">" if levels.dtype.byteorder == ">" else "<"
    strips = [plane.tobytes() for plane in (np.moveaxis(levels, -1, 0) if planar else [levels])]
    if bits:
        strips = [np.packbits(levels.astype(int) >> np.arange(bits)[::-1] & 1).tobytes()]
    if deflate:
        strips = [zlib.compress(strip) for strip in strips]
    tags = {
        256: [width],
        257: [height],
        258: [bits or 8 * levels.itemsize],
        259: [8 if deflate else 1],
        262: [2 if channels > 1 else int(not white_is_zero)],
        273: np.cumsum([8, *map(len, strips[:-1])]),
        277: [channels],
        278: [height],
        279: list(map(len, strips)),
        284: [2 if planar else 1],
        339: [" uif".index(levels.dtype.kind)],
    }
    fields = [(tag, 4, len(values), np.array(values, f"{order}u4").tobytes()) for tag, values in tags.items()]
    if no_data is not None:
        fields.append((42113, 2, 16, str(no_data).encode().ljust(15) + b"\0"))
    body, entries = b"".join(strips), b""
    for tag, kind, count, value in fields:
        if len(value) > 4:
            body, value = body + value, struct.pack(f"{order}I", 8 + len(body))
        entries += struct.pack(f"{order}HHI", tag, kind, count) + value
    start = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(fields)) + entries + bytes(4)
