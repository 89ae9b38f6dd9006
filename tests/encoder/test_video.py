"""Videos as people make them decode to what a player shows, and the rest are refused with a cause."""

import functools
import io
import itertools
import random
from concurrent.futures import CancelledError
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from support.recordings import audio_track, clip, clip_frames, damaged, encoded, index_first, sound, video_track, wav
from triptych_common.errors import InvalidMedia, RequestError, TooLarge
from triptych_common.media import Size
from triptych_encoder.decoding import video
from triptych_encoder.decoding.video import VideoLimits, VideoReader, measure_video

FRAMES = clip_frames(0, frames=20)
OPTIONS = {
    "libx264": {"x264-params": "b-adapt=0:bframes=2:scenecut=0"},
    "libx265": {"x265-params": "log-level=none:pools=none"},
    "mpeg4": {"bf": "2"},
    "mjpeg": {"pixels": "yuvj420p"},
    "gif": {"pixels": "rgb8"},
    "apng": {"pixels": "rgb24"},
    "prores": {"pixels": "yuv422p10le"},
    "ffv1": {"pixels": "bgr0"},
}
FORMS = [
    *[("mp4", codec) for codec in ("libx264", "libx265", "libsvtav1", "mpeg4")],
    *[("webm", codec) for codec in ("libvpx", "libvpx-vp9")],
    *[("avi", codec) for codec in ("libx264", "mpeg4", "mjpeg")],
    *[(container, "libx264") for container in ("mov", "matroska", "mpegts", "flv")],
    ("mov", "prores"),
    ("mpeg", "mpeg2video"),
    ("asf", "wmv2"),
    ("gif", "gif"),
    ("apng", "apng"),
]


def filmed(container, codec, frames=FRAMES, fps=25, **options):
    return encoded(container, video_track(frames, codec, fps, **OPTIONS.get(codec, {}) | options))


sample = functools.cache(filmed)


def saved(images, kind, **options):
    buffer = io.BytesIO()
    images[0].save(buffer, kind, append_images=images[1:], **options)
    return buffer.getvalue()


def joined(container, *files):
    """The packets of several files as one stream, as from a call whose resolution adapts."""
    buffer, count = io.BytesIO(), itertools.count()
    with av.open(buffer, "w", format=container) as out:
        for data in files:
            with av.open(io.BytesIO(data)) as file:
                if not out.streams:
                    out.add_stream_from_template(file.streams[0], opaque=True)
                for packet in filter(lambda packet: packet.size, file.demux()):
                    packet.stream, packet.time_base = out.streams[0], Fraction(1, 25)
                    packet.pts = packet.dts = next(count)
                    packet.duration = 1
                    out.mux(packet)
    return buffer.getvalue()


def measure(data, seconds=7200, frame_pixels=10**7, total_pixels=10**12, wanted=lambda: True):
    return measure_video(data, VideoLimits(seconds, frame_pixels, total_pixels), wanted)


def play(data):
    size = measure(data)
    reader = VideoReader(data, size)
    images = [reader.frame(index) for index in range(size.frames)]
    reader.close()
    assert {(image.mode, image.size) for image in images} == {("RGB", size.sides)}
    return np.stack(images)


def which(pictures, frames=FRAMES):
    """For each picture, the frame that it is most like."""
    return [int(np.abs(frames - picture.astype(int)).mean((1, 2, 3)).argmin()) for picture in pictures]


@pytest.mark.parametrize(("container", "codec"), FORMS)
def test_formats(container, codec):
    assert measure(sample(container, codec)) == Size(64, 48, 20, 0.8)
    assert which(play(sample(container, codec))) == list(range(20))


@pytest.mark.parametrize(("width", "height", "frames"), [(64, 48, 12), (33, 17, 2), (2, 2, 1)])
def test_a_lossless_clip_comes_out_exactly(width, height, frames):
    assert measure(clip(1, width, height, frames)) == Size(width, height, frames, frames / 4)
    np.testing.assert_array_equal(play(clip(1, width, height, frames)), clip_frames(1, width, height, frames))


@pytest.mark.parametrize("container", ["matroska", "mp4"])
@pytest.mark.parametrize("fps", ["1/2", "3", "24000/1001", "30000/1001", "30", "60000/1001", "240"])
def test_a_constant_rate_is_exact(container, fps):
    data = filmed(container, "libx264", fps=Fraction(fps))
    assert measure(data).duration_s == float(20 / Fraction(fps))
    assert which(play(data)) == list(range(20))


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("webm", "libvpx")])
def test_a_variable_rate_is_sampled_by_time(container, codec):
    times = np.array([*range(0, 300, 30), 1010, 1020, 1500, 3000, *range(3720, 3960, 40)])
    data = filmed(container, codec, times_ms=(times + 5000).tolist(), bf="0", **{"x264-params": "bframes=0"})
    size = measure(data)
    assert (size.frames, size.duration_s) == (20, pytest.approx(3.96, abs=0.05))
    assert which(play(data)) == list(np.searchsorted(times, np.arange(20) * size.duration_s * 50, "right") - 1)


def test_a_browser_recording_with_sound_and_no_duration():
    data = encoded("webm", audio_track(sound(0, 2), "libopus", 48000), video_track(FRAMES, "libvpx", 30), live="1")
    assert measure(data) == Size(64, 48, 20, 20 / 30)


def test_a_gif_holds_its_last_frame_and_lies_on_white():
    images = [Image.new("RGBA", (16, 16)) for _ in range(4)]
    for index, image in enumerate(images):
        image.paste((50 * index, 0, 0, 255), (0, 0, 8, 16))
    data = saved(images, "GIF", save_all=True, duration=[100, 100, 100, 500])
    assert measure(data) == Size(16, 16, 4, pytest.approx(0.8))
    assert play(data)[:, 0, 0, 0].tolist() == [0, 100, 150, 150]
    assert (play(data)[:, :, 8:] == 255).all()


@pytest.mark.parametrize("start_ms", [0, 3_600_000])
def test_a_clock_that_jumps_between_spliced_streams(start_ms):
    second = filmed("mpegts", "libx264", times_ms=range(start_ms, start_ms + 800, 40))
    data = sample("mpegts", "libx264") + second
    assert measure(data, seconds=2) == Size(64, 48, 40, 1.6)
    assert which(play(data)) == list(range(20)) * 2


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_orientation(degrees, mirrored):
    data = filmed("mov", "png", pixels="rgb24", prepare=lambda stream: stream.set_display_rotation(degrees, mirrored))
    upright = np.rot90(FRAMES, degrees // 90, (1, 2))
    np.testing.assert_array_equal(play(data), upright[:, :, ::-1] if mirrored else upright)


@pytest.mark.parametrize(
    ("container", "degrees", "sides"), [("mp4", 0, (96, 48)), ("mp4", 90, (48, 96)), ("mpegts", 0, (96, 48))]
)
def test_wide_pixels_are_stretched(container, degrees, sides):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(degrees)

    data = filmed(container, "libx264", prepare=prepare)
    assert play(data).shape[2:0:-1] == sides
    with pytest.raises(TooLarge, match="--max-image-pixels"):
        measure(data, frame_pixels=64 * 48)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"),
    [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593), (14, 0.2126, 0.0722)],
    ids=["709", "601", "2020", "unsupported"],
)
def test_colour_matrix_and_range(matrix, red, blue, full):
    r, g, b = colour = (200, 40, 90)
    luma = red * r + (1 - red - blue) * g + blue * b
    yuv = np.array([luma, (b - luma) / (2 - 2 * blue), (r - luma) / (2 - 2 * red)])
    yuv = yuv + np.array([0, 128, 128]) if full else yuv * [219, 224, 224] / 255 + [16, 128, 128]

    def track(file):
        stream = file.add_stream("libx264", 25, {"qp": "0"}, width=16, height=16, pix_fmt="yuv444p")
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + full
        planes = np.rint(yuv).astype(np.uint8).repeat(256).reshape(3, 16, 16)
        return stream, [av.VideoFrame.from_ndarray(planes, format="yuv444p")]

    np.testing.assert_allclose(play(encoded("mp4", track))[0, 8, 8], colour, atol=2)


LONG = clip_frames(0, frames=100)
DECLARING = [
    *[(container, "libx264") for container in ("mp4", "matroska", "avi", "flv")],
    ("webm", "libvpx"),
    ("asf", "wmv2"),
    ("apng", "apng"),
]


@functools.cache
def four_seconds(container, codec):
    data = filmed(container, codec, LONG, g="25")
    return index_first(data) if container == "mp4" else data


@pytest.mark.parametrize("how", ["cut", "zeros at the end", "zeros", "noise", "spliced out"])
@pytest.mark.parametrize(("container", "codec"), DECLARING)
def test_half_a_video_is_refused(container, codec, how):
    with pytest.raises(InvalidMedia, match="truncated"):
        measure(damaged(four_seconds(container, codec), how))


def test_a_lost_start_is_told_from_a_clock_with_an_offset():
    data = four_seconds("webm", "libvpx")
    start = data.index(b"\x1fC\xb6u")
    with pytest.raises(InvalidMedia, match="damaged"):
        measure(data[:start] + bytes(100) + data[start + 100 :])
    assert measure(filmed("webm", "libvpx", times_ms=range(9000, 9800, 40))).frames == 20


def test_fragments_after_a_damaged_one_are_missed():
    data = encoded("mp4", video_track(LONG, "mpeg4", 25, g="10"), movflags="empty_moov+frag_keyframe")
    assert measure(data).frames == 100
    with pytest.raises(InvalidMedia, match="damaged"):
        measure(damaged(data, "zeros"))


@pytest.mark.parametrize(("container", "codec"), DECLARING[:-1])
def test_junk_a_glitch_or_a_lost_index_is_no_damage(container, codec):
    data = four_seconds(container, codec)
    assert measure(data + random.Random(0).randbytes(5000)).frames == 100
    assert measure(data[:-20]).frames >= 97
    assert measure(data[:-2500] + bytes(4) + data[-2496:]).frames >= 90


@pytest.mark.parametrize(
    ("container", "codec", "pixels"),
    [("webm", "libvpx-vp9", "yuva420p"), ("asf", "wmv2", "yuv420p"), ("flv", "flv", "yuv420p")],
)
def test_a_still_picture_is_no_damage(container, codec, pixels):
    def track(file):
        stream = file.add_stream(codec, 25, width=64, height=48, pix_fmt=pixels)
        pictures = np.random.default_rng(0).integers(0, 256, (6, 48, 64, 4), np.uint8)
        frames = [av.VideoFrame.from_ndarray(each, format="rgba") for each in pictures]
        for frame, number in zip(frames, (0, 1, 100, 101, 300, 500), strict=True):
            frame.pts = number
        return stream, frames

    assert measure(encoded(container, track)).frames == 6


def test_sound_that_outlasts_the_pictures_is_no_damage():
    assert measure(encoded("matroska", video_track(FRAMES, "mpeg4", 25), audio_track(sound(0, 4), "aac"))).frames == 20


def test_a_video_that_declares_no_length_gives_the_frames_that_are_there():
    data = encoded("webm", video_track(FRAMES, "libvpx", 25), live="1")
    data = data[: len(data) * 2 // 3]
    size = measure(data)
    assert 5 < size.frames < 16
    assert size.duration_s == size.frames / 25
    assert which(play(data)) == list(range(size.frames))


def test_a_broadcast_that_lost_packets_keeps_its_duration():
    assert measure(damaged(four_seconds("mpegts", "libx264"), "noise")).duration_s == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize("lost_bytes", [50, 150, 300])
def test_a_cut_among_reordered_frames_keeps_the_rate(lost_bytes):
    data = four_seconds("mp4", "libx264")[:-lost_bytes]
    size, shown = measure(data), which(play(data)[-8:], LONG)
    assert size.duration_s == size.frames / 25
    assert shown[:-1] == list(range(size.frames - 8, size.frames - 1))
    assert shown[-1] > shown[-2]


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("flv", "libx264"), ("asf", "wmv2")])
def test_joined_videos_are_not_cut_off_at_the_join(container, codec):
    with pytest.raises(InvalidMedia, match="several files"):
        measure(sample(container, codec) * 2)


def test_joined_webm_plays_on():
    assert which(play(sample("webm", "libvpx") * 2)) == list(range(20)) * 2


def growing(container, codec, side):
    large = np.repeat(clip_frames(1, side, side, 1), 3, 0)
    options = {"x264-params": "bframes=0"} if codec == "libx264" else {}
    source = "mpegts" if container == "mpegts" else "matroska"
    parts = [filmed(source, codec, frames, **options) for frames in (FRAMES[:6], large)]
    return b"".join(parts) if container == "mpegts" else joined(container, *parts)


GROWING = [
    *[("mpegts", codec) for codec in ("libx264", "libx265", "mpeg2video")],
    *[("matroska", codec) for codec in ("libvpx", "libvpx-vp9", "libsvtav1", "mjpeg")],
]


@pytest.mark.parametrize("side", [80, 512], ids=["a little", "past the decoder's guard"])
@pytest.mark.parametrize(("container", "codec"), GROWING)
def test_a_later_frame_may_be_larger_but_not_over_the_limit(container, codec, side):
    data = growing(container, codec, side)
    assert play(data).shape[1:] == (48, 64, 3)
    with pytest.raises(TooLarge, match="--max-image-pixels"):
        measure(data, frame_pixels=64 * 48)


@pytest.mark.parametrize("container", ["mp4", "mpegts"])
@pytest.mark.parametrize(
    ("limit", "exact", "flag"),
    [
        ("seconds", 0.8, "--max-media-duration"),
        ("frame_pixels", 64 * 48, "--max-image-pixels"),
        ("total_pixels", 64 * 48 * 20, "--max-video-pixels"),
    ],
)
def test_limits(container, limit, exact, flag, monkeypatch):
    data = sample(container, "libx264")
    assert measure(data, **{limit: exact}).frames == 20
    with pytest.raises(TooLarge, match=flag):
        measure(data, **{limit: type(exact)(exact * 0.999)})
    if container == "mp4" or limit == "seconds":  # What is far over costs no decoding.
        monkeypatch.delattr(video, "_decoded")
        with pytest.raises(TooLarge, match=flag):
            measure(data, **{limit: type(exact)(exact / 3)})


def song_with_cover():
    def prepare(stream):
        stream.disposition = av.stream.Disposition.attached_pic

    cover = video_track(FRAMES[:1], "png", pixels="rgb24", prepare=prepare)
    return encoded("mp3", audio_track(sound(0, 1), "libmp3lame"), cover)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html><body>Sign in", "web page.*MP4, MOV"),
        (wav(sound(0, 1)), "audio only"),
        (song_with_cover(), "audio only"),
        *[(saved([Image.fromarray(FRAMES[0])], kind), "an image") for kind in ("PNG", "JPEG", "AVIF")],
        (sample("mp4", "mpeg4")[:5000], "truncated"),
        (clip(0)[:700], "truncated"),
        (clip(0).replace(b"V_FFV1", b"V_NONE"), "codec"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(InvalidMedia, match=cause):
        measure(data)


@pytest.mark.parametrize(
    "playlist",
    ["ffconcat version 1.0\nfile private.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"],
    ids=["concat", "hls"],
)
def test_a_playlist_is_not_followed(playlist, tmp_path, monkeypatch):
    (tmp_path / "private.ts").write_bytes(sample("mpegts", "libx264"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidMedia, match="playlist"):
        measure(playlist.format(tmp_path / "private.ts").encode())


def test_frames_come_in_any_order_and_going_forward_decodes_nothing_twice():
    data, polls = clip(0, frames=20), []
    reader = VideoReader(data, measure(data))
    for index in (0, 0, 7, 7, 8, 19, 19):
        np.testing.assert_array_equal(reader.frame(index, lambda: not polls.append(1)), FRAMES[index])
    assert len(polls) <= 21
    for index in (18, 3, 12, 0):
        np.testing.assert_array_equal(reader.frame(index), FRAMES[index])
    with pytest.raises(IndexError):
        reader.frame(20)


def test_unwanted_work_stops_and_leaves_the_reader_usable():
    data = clip(0, frames=20)
    for allowed in (0, 30):  # In the first pass, and in the second.
        with pytest.raises(CancelledError):
            measure(data, wanted=iter([True] * allowed + [False]).__next__)
    reader = VideoReader(data, measure(data))
    with pytest.raises(CancelledError):
        reader.frame(15, lambda: False)
    np.testing.assert_array_equal(reader.frame(15), FRAMES[15])


def test_an_hour_needs_the_memory_of_a_few_frames():
    data = filmed("mpegts", "libx264", [clip_frames(0, 640, 480, 1)[0]] * 20, Fraction(1, 3), preset="ultrafast") * 60
    process, seen = psutil.Process(), []

    def watch():
        seen.append(process.memory_info().rss)
        return True

    size = measure(data, wanted=watch)
    assert (size.frames, size.duration_s) == (1200, 3600)  # 550 MB as decoded.
    reader = VideoReader(data, size)
    for index in range(0, 1200, 10):
        reader.frame(index, watch)
    reader.close()
    assert max(seen) - seen[0] < 60e6


def test_a_damaged_file_decodes_or_is_refused_quietly(capfd):
    rng, outcomes, files = random.Random(0), set(), [sample(*form) for form in FORMS]
    capfd.readouterr()
    for data in files * 6:
        broken = bytearray(data[: rng.choice((len(data), rng.randrange(1, len(data))))])
        for _ in range(4):
            broken[rng.randrange(min(len(broken), rng.choice((600, 10**6))))] = rng.randrange(256)
        try:
            assert measure(bytes(broken), frame_pixels=10**5).duration_s > 0
            play(bytes(broken))
            outcomes.add(200)
        except RequestError as error:
            outcomes.add(error.http_status)
    assert {200, 400} <= outcomes <= {200, 400, 413}
    assert capfd.readouterr() == ("", "")
