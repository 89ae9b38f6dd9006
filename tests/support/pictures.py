"""Image files for requests."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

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
