"""JPEGs, one after another, are the frames of a video."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

from support.recordings import clip_frames
from triptych_common.errors import InvalidMedia, TooLarge
from triptych_common.media import Modality, Size
from triptych_common.settings import EncoderSettings
from triptych_encoder.decoding import frame_lists
from triptych_encoder.decoding.sources import FileSource, decode

FRAMES = clip_frames(0, frames=6)


def saved(pixels, kind="JPEG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, **options)
    return buffer.getvalue()


JPEGS = [saved(frame) for frame in FRAMES]


def play(*files, **limits):
    """The size, and for each frame the one of FRAMES that it is most like."""
    data = b"".join(files)
    description, _ = decode(Modality.VIDEO, data, EncoderSettings(model="", **limits), lambda: True, pairs_frames=True)
    source = FileSource(description, data)
    pictures = [np.asarray(source.picture(index), int) for index in range(description.size.frames)]
    return description.size, [np.abs(FRAMES - each).mean((1, 2, 3)).argmin() for each in pictures]


@pytest.mark.parametrize(("count", "shown"), [(1, [0]), (2, [0, 1]), (3, [0, 1, 2, 2]), (6, [0, 1, 2, 3, 4, 5])])
def test_each_frame_lasts_a_second_and_has_a_pair(count, shown):
    assert play(*JPEGS[:count]) == (Size(64, 48, len(shown), len(shown)), shown)


def test_frames_as_cameras_save_them():
    exif = b"Exif\0\0II*\0\x08\0\0\0" + bytes(6) + JPEGS[5]
    turned = Image.Exif()
    turned[0x0112] = 6
    files = [
        JPEGS[0][:2] + b"\xff\xe1" + struct.pack(">H", 2 + len(exif)) + exif + JPEGS[0][2:],
        saved(FRAMES[1], progressive=True) + bytes(3000),
        saved(FRAMES[2], restart_marker_blocks=1) + b"Image_UTC_Data1700000000000SEFT",
        saved(FRAMES[3], "MPO", save_all=True, append_images=[Image.new("L", (16, 12))]),
        saved(np.rot90(FRAMES[4]), exif=turned),
        JPEGS[5],
    ]
    assert play(*files) == (Size(64, 48, 6, 6), list(range(6)))


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (saved(FRAMES[1, :32]), "frame 1 is 64×48 and frame 2 is 64×32"),
        (JPEGS[1][: len(JPEGS[1]) // 2], "Frame 2 .*truncated"),
        (JPEGS[1][20:], "follows frame 1"),
        (saved(0 * FRAMES[1], "PNG"), "follows frame 1 .*not a JPEG"),
        (b"\xff\xd8" + b"\xff\xfe\0\2" * 2000, "segments"),
    ],
    ids=["size", "cut", "no header", "PNG", "endless"],
)
def test_a_bad_frame_is_named_and_not_skipped(second, cause):
    with pytest.raises(InvalidMedia, match=cause):
        play(JPEGS[0], second, JPEGS[2])


@pytest.mark.parametrize(
    ("limit", "exact"), [("max_media_duration", 6), ("max_image_pixels", 64 * 48), ("max_video_pixels", 6 * 64 * 48)]
)
def test_limits_cost_no_decoding(limit, exact, monkeypatch):
    assert play(*JPEGS, **{limit: exact})[0].frames == 6
    monkeypatch.delattr(frame_lists, "decode_image")
    with pytest.raises(TooLarge, match=limit.replace("_", "-")):
        play(*JPEGS, **{limit: exact - 1})
