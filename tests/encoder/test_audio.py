"""Recordings as people make them decode to what they hold, and the rest are refused with a cause."""

import functools
import io
import random
import struct
import tracemalloc
from concurrent.futures import CancelledError, ThreadPoolExecutor

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from support.recordings import (
    audio_track,
    clip,
    clip_frames,
    damaged,
    encoded,
    index_first,
    restamped,
    sound,
    video_track,
    wav,
)
from triptych_common.audio.importing import import_librosa
from triptych_common.errors import InvalidMedia, RequestError, TooLarge
from triptych_common.media import LOUDNESS_SAMPLES, SAMPLE_RATE, Size
from triptych_encoder.decoding import audio, joins
from triptych_encoder.decoding.audio import AudioReader, measure_audio
from triptych_encoder.decoding.gaps import with_gaps

SOUND = sound(0, 3)
FORMS = {
    **{f"wav {depth}": ("wav", f"pcm_{depth}") for depth in ("u8", "s16le", "s24le", "s32le", "s64le", "f64le")},
    "wav 96k stereo": ("wav", "pcm_s24le", 96000, "stereo"),
    "wav µ-law": ("wav", "pcm_mulaw", 8000),
    "wav A-law": ("wav", "pcm_alaw", 8000),
    "wav adpcm": ("wav", "adpcm_ima_wav", 22050),
    "rf64": ("wav", "pcm_s16le", {"rf64": "always"}),
    "w64": ("w64", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame", 44100, "stereo"),
    "mp3 8k": ("mp3", "libmp3lame", 8000),
    "mp3 bare": ("mp3", "libmp3lame", 22050, {"write_xing": "0", "id3v2_version": "0"}),
    "flac": ("flac", "flac", 44100, "stereo"),
    "flac 7.1": ("flac", "flac", 16000, "7.1"),
    "wavpack": ("wv", "wavpack"),
    "ogg vorbis": ("ogg", "vorbis", 44100, "stereo"),
    "ogg opus": ("ogg", "libopus", 48000),
    "m4a": ("ipod", "aac", 44100),
    "m4a 7.1": ("ipod", "aac", 16000, "7.1"),
    "m4a alac": ("ipod", "alac"),
    "fragmented mp4": ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "500000"}),
    "adts": ("adts", "aac", 32000),
    "ac3 5.1": ("ac3", "ac3", 48000, "5.1(side)"),
    "aiff": ("aiff", "pcm_s16be", 22050),
    "caf": ("caf", "pcm_s16le"),
    "caf alac": ("caf", "alac"),
    "au": ("au", "pcm_mulaw", 8000),
    "wma": ("asf", "wmav2", 44100),
    "webm": ("webm", "libopus", 48000),
    "browser webm": ("webm", "libopus", 48000, {"live": "1"}),
    "avi": ("avi", "pcm_s16le"),
    "mpeg-ts": ("mpegts", "mp2", 48000),
}


@pytest.fixture(autouse=True, scope="module")
def librosa_imported():
    """As in a running encoder, so that its memory and warnings count against no test."""
    import_librosa()


@functools.cache
def recorded(name):
    container, codec, *rest = FORMS[name]
    options = rest.pop() if rest and isinstance(rest[-1], dict) else {}
    extra = {"vorbis": {"strict": "experimental"}, "wmav2": {"b": "128k"}}.get(codec, {})
    return encoded(container, audio_track(SOUND, codec, *rest, **extra), **options)


def picture(kind):
    buffer = io.BytesIO()
    Image.fromarray(clip_frames(0)[0]).save(buffer, kind)
    return buffer.getvalue()


def id3(name, body):
    frame = name + len(body).to_bytes(4) + b"\0\0" + body
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame


def measure(data, max_seconds=7200):
    return measure_audio(data, max_seconds, lambda: True).size


def decode(data):
    recording = measure_audio(data, 7200, lambda: True)
    count, reader = recording.size.samples, AudioReader(data, recording.track)
    samples = reader.read(0, count + 100)
    reader.close()
    assert (samples.dtype, samples.shape) == (np.float32, (count,))
    return samples


def assert_holds(samples, expected=SOUND):
    """The same sound at the same level, give or take a codec's delay and padding."""
    assert len(samples) == pytest.approx(len(expected), abs=0.2 * SAMPLE_RATE)
    middle = expected[4000:-4000]
    spectrum = np.fft.rfft(samples, 1 << 17) * np.fft.rfft(middle, 1 << 17).conj()
    found = samples[np.fft.irfft(spectrum).argmax() :][: len(middle)]
    assert np.corrcoef(found, middle)[0, 1] > 0.9
    assert found.std() == pytest.approx(middle.std(), rel=0.15)


@pytest.mark.parametrize("name", FORMS)
def test_formats(name):
    assert_holds(decode(recorded(name)))


def test_amr():
    frames = b"".join(b"\x3c" + random.Random(seed).randbytes(31) for seed in range(50))
    assert len(decode(b"#!AMR\n" + frames)) == SAMPLE_RATE


@pytest.mark.parametrize("container", ["mp4", "mov", "matroska"])
def test_the_sound_of_a_longer_video(container):
    data = encoded(container, video_track(clip_frames(0, frames=40), "mpeg4"), audio_track(SOUND, "aac"))
    assert_holds(decode(data))


@pytest.mark.parametrize("count", [1, 1000, 200_001])
def test_16_khz_mono_comes_out_sample_for_sample(count):
    samples = sound(1, 13)[:count]
    assert measure(wav(samples)) == Size(samples=count)
    np.testing.assert_array_equal(decode(wav(samples)), samples)


@pytest.mark.parametrize("count", [2, LOUDNESS_SAMPLES, 200_010])
def test_loudness_is_the_decibels_below_full_scale_of_each_tenth_of_a_second(count):
    samples = sound(1, 13)[:count] * np.logspace(0, -7, count, dtype=np.float32)
    tenths = np.split(samples.astype(np.float64), range(LOUDNESS_SAMPLES, count, LOUDNESS_SAMPLES))
    expected = bytes(round(-10 * np.log10(tenth.var())) for tenth in tenths)
    assert measure_audio(wav(samples), 60, lambda: True).loudness == expected


def test_loudness_runs_from_full_scale_to_silence():
    samples = np.repeat([1, 0.1, 0], LOUDNESS_SAMPLES) * np.resize([1, -1], 3 * LOUDNESS_SAMPLES)
    assert list(measure_audio(wav(samples), 60, lambda: True).loudness) == [0, 20, 250]


@pytest.mark.parametrize("rate", [16000, 44100])
def test_a_constant_offset_is_not_loud(rate):
    assert (
        min(measure_audio(wav(np.full(rate, 0.3), rate), 60, lambda: True).loudness[1:-1]) > 80
    )  # Its ends are steps.


@pytest.mark.parametrize("rate", [8000, 11025, 44100, 47999, 192000])
def test_resampling_keeps_length_and_phase(rate):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate)

    samples = decode(wav(tone(rate), rate))
    np.testing.assert_allclose(samples[50 : 2 * SAMPLE_RATE - 50], tone(SAMPLE_RATE)[50:-50], atol=1e-3)
    assert len(samples) - 2 * SAMPLE_RATE in (0, 1)


@pytest.mark.parametrize(("rate", "channels", "count"), [(44100, 2, 300_001), (48000, 1, 70_000), (8000, 1, 5)])
def test_resampling_gives_the_samples_of_librosas_load(rate, channels, count):
    data = wav(np.random.default_rng(0).uniform(-1, 1, (channels, count)), rate)
    expected, _ = import_librosa().load(io.BytesIO(data), sr=SAMPLE_RATE)
    np.testing.assert_allclose(decode(data), expected, atol=1e-6)


@pytest.mark.parametrize(("hertz", "least_drop_db", "most_drop_db"), [(50, 40, 250), (1000, 0, 1), (7000, 40, 250)])
def test_the_voices_loudness_leaves_out_hum_and_hiss(hertz, least_drop_db, most_drop_db):
    recording = measure_audio(wav(0.3 * np.sin(2 * np.pi * hertz * np.arange(80_800) / SAMPLE_RATE)), 60, lambda: True)
    drops = [voice - whole for whole, voice in zip(recording.loudness, recording.voice_loudness, strict=True)]
    assert len(drops) == 51 and all(least_drop_db <= drop <= most_drop_db for drop in drops[:-1])


@pytest.mark.parametrize("count", [2, 3, 6, 8, 11, 70])
def test_the_mix_is_the_mean_of_the_channels(count):
    channels = np.zeros((count, 8000), np.float32)
    channels[count // 2] = SOUND[:8000]  # Of six, the one that a downmix drops.
    np.testing.assert_allclose(decode(wav(channels)), SOUND[:8000] / count, atol=1e-6)


@pytest.mark.parametrize(
    "gains", [(1, -1), (-0.9, 1), (1, -1, 0, 0, 0, 0), (0.5, -0.5, 1, 0, 0.2, -0.2)], ids=lambda gains: str(gains)
)
def test_an_inverted_channel_adds_to_the_others(gains):
    samples = decode(wav(np.outer(gains, SOUND)))
    expected = SOUND * np.abs(gains).mean()
    np.testing.assert_allclose(samples * np.sign(samples @ expected), expected, atol=1e-6)


def test_a_channel_may_be_inverted_for_a_while_and_amid_noise():
    left = np.concatenate([SOUND, SOUND, np.zeros_like(SOUND), SOUND, SOUND, SOUND])
    right = left * np.repeat([1, -1, -1, -1, 1, 1], len(SOUND))
    noise = np.random.default_rng(0).normal(0.1, 0.01, (2, len(left)))
    stretches = decode(wav(0.5 * np.stack([left, right]) + noise)).reshape(6, -1)
    assert all(abs(np.corrcoef(stretches[number], SOUND)[0, 1]) > 0.99 for number in (0, 3, 5))


@pytest.mark.parametrize("shared", [1, 0.5, 0, -0.5])
def test_ordinary_stereo_is_exactly_the_mean(shared):
    channels = np.stack([SOUND, shared * SOUND + (1 - abs(shared)) * sound(1, 3)], dtype=np.float32)
    np.testing.assert_array_equal(decode(wav(channels)), channels.mean(axis=0))


def test_an_inverted_channel_survives_a_lossy_codec():
    def track(file):
        frame = av.AudioFrame.from_ndarray(np.stack([SOUND, -SOUND]), format="fltp", layout="stereo")
        frame.sample_rate = SAMPLE_RATE
        return file.add_stream("libmp3lame", rate=44100, layout="stereo"), [frame]

    assert_holds(decode(encoded("mp3", track)))


STAMPED = {"matroska": "aac", "webm": "libopus", "mp4": "aac", "mpegts": "aac", "flv": "aac", "asf": "libmp3lame"}


@functools.cache
def filmed_with_sound(container):
    """Three seconds of sound, and eight of pictures."""
    video = {"webm": "libvpx", "flv": "flv", "asf": "wmv2"}.get(container, "mpeg4")
    tracks = video_track(clip_frames(0, frames=32), video), audio_track(SOUND, STAMPED[container])
    return encoded(container if container in ("flv", "asf") else "matroska", *tracks)


@pytest.mark.parametrize("container", STAMPED)
def test_sound_that_starts_late_or_has_a_gap_keeps_its_time(container):
    samples = decode(restamped(filmed_with_sound(container), lambda t: t + (2 if t < 1.5 else 5), container))
    loud = np.flatnonzero(np.abs(samples) > 0.05) / SAMPLE_RATE
    (pause,) = np.flatnonzero(np.diff(loud) > 0.1)
    assert [loud[0], loud[pause], loud[pause + 1], loud[-1]] == pytest.approx([2, 3.5, 6.5, 8], abs=0.15)


@pytest.mark.parametrize("container", ["matroska", "mp4", "mpegts", "flv"])
def test_a_clock_that_starts_at_an_offset_adds_no_silence(container):
    alone = encoded("matroska", audio_track(SOUND, "aac"))
    for data in (alone, filmed_with_sound(container)):
        assert_holds(decode(restamped(data, lambda t: t + 20_000, container)))


@pytest.mark.parametrize("start_s", [0, 3600])
def test_a_clock_that_jumps_between_spliced_streams_adds_and_loses_nothing(start_s):
    first = recorded("mpeg-ts")
    samples = decode(first + restamped(first, lambda t: t + start_s, "mpegts"))
    assert_holds(samples[: len(samples) // 2])
    assert_holds(samples[len(samples) // 2 :])


@pytest.mark.parametrize(
    ("lateness", "expected"),
    [
        (lambda n: 9e4, {}),
        (lambda n: random.Random(n).uniform(-0.3, 0.3) * bool(n), {}),
        (lambda n: -n % 20 * 0.02, {}),
        (lambda n: 500 * (n == 50) - 500 * (n == 150), {}),
        (lambda n: 2 * (n >= 100) + 3 * (n >= 105), {100: 2, 105: 3}),
        (lambda n: 2 * (n >= 150) - 70 * (n >= 50), {150: 2}),
        (lambda n: 2 * (n >= 150) + 70 * (n >= 50), {150: 2}),
        (lambda n: n * 0.0009, {112: 0.1008}),
    ],
    ids=["offset", "jitter", "bursts", "wild stamps", "gaps", "jump back", "jump ahead", "drift"],
)
def test_only_a_lasting_step_of_the_clock_is_a_gap(lateness, expected):
    found = list(with_gaps(((n, 0.02 * n + lateness(n), 0.02) for n in range(200)), 60))
    assert [n for _, n in found] == list(range(200))
    assert {n: gap_s for gap_s, n in found if gap_s} == pytest.approx(expected)


def test_a_gap_counts_toward_the_limit_and_takes_no_memory():
    data = restamped(recorded("webm"), lambda t: t + 600 * (t > 1.5), "webm")
    with pytest.raises(TooLarge, match="--max-media-duration"):
        measure(data, 600)
    tracemalloc.start()
    try:
        assert measure(data).samples == pytest.approx(603 * SAMPLE_RATE, abs=1600)  # 39 MB as floats.
        assert AudioReader(data).read(602 * SAMPLE_RATE, 1600).any()
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


IDLE = {"zeros": 0 * SOUND, "hiss": np.random.default_rng(0).normal(0, 1e-3, len(SOUND)), "offset": 0 * SOUND + 0.2}


@pytest.mark.parametrize(("container", "idle"), [("mov", "zeros"), *(("matroska", name) for name in IDLE)])
def test_a_silent_track_hides_no_other(container, idle):
    tracks = [audio_track(samples, "pcm_f32le") for samples in (IDLE[idle], IDLE["zeros"], SOUND, sound(1, 3))]
    np.testing.assert_array_equal(decode(encoded(container, *tracks)), SOUND)
    np.testing.assert_array_equal(decode(encoded(container, *tracks[:2])), IDLE[idle].astype(np.float32))


def test_a_quiet_voice_in_the_first_track_is_not_silence():
    whisper = SOUND * np.resize(np.repeat(np.float32([1e-2, 1e-3]), 8000), len(SOUND))
    tracks = [audio_track(samples, "pcm_f32le") for samples in (whisper, SOUND)]
    np.testing.assert_array_equal(decode(encoded("matroska", *tracks)), whisper)


def test_only_so_many_silent_tracks_and_joined_files_are_read(monkeypatch):
    with pytest.raises(TooLarge, match="16 tracks"):
        measure(encoded("matroska", *[audio_track(np.zeros(100), "pcm_s16le")] * 17))
    monkeypatch.setattr(joins, "_MOST_FILES", 3)
    assert measure(wav(SOUND[:10]) * 3).samples == 30
    with pytest.raises(TooLarge, match="3 files"):
        measure(wav(SOUND[:10]) * 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["wav s24le", "rf64", "w64", "aiff", "caf", "au", "flac", "wavpack", "m4a", "wma", "browser webm"]
)
def test_joined_files_play_one_after_another(name):
    np.testing.assert_array_equal(decode(recorded(name) * 2), np.tile(decode(recorded(name)), 2))


@pytest.mark.parametrize(("name", "body"), [("browser webm", b"\x1fC\xb6u"), ("fragmented mp4", b"moof")])
def test_a_header_may_come_twice(name, body):
    data = recorded(name)
    header = data[: data.index(body) - 4 * (body == b"moof")]
    np.testing.assert_array_equal(decode(header + data), decode(data))


def test_joined_files_may_differ_and_have_tags_or_no_length():
    tagged = wav(SOUND) + b"LIST\5\0\0\0INFO\0\0"
    streamed = wav(SOUND)[:40] + b"\xff" * 4 + wav(SOUND)[44:]
    files = [tagged, wav([]), streamed, recorded("wav 96k stereo"), recorded("aiff"), recorded("mp3")]
    expected = np.concatenate([SOUND, *(decode(each) for each in files[2:])])
    np.testing.assert_array_equal(decode(b"".join(files)), expected)
    assert_holds(decode(wav(SOUND) + recorded("ogg opus"))[len(SOUND) :])
    with pytest.raises(InvalidMedia, match="truncated"):
        measure(wav(SOUND) + wav(SOUND)[:50_000])


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("wav", "pcm_s24le", {"rf64": "always"}),
        ("wav", "pcm_u8", {}),
        ("w64", "pcm_s16le", {}),
        ("aiff", "pcm_s16be", {}),
        ("caf", "pcm_s16le", {}),
    ],
)
def test_sound_beyond_a_stale_header_is_heard(container, codec, options):
    early, whole = (encoded(container, audio_track(each, codec), **options) for each in (SOUND[:8000], SOUND))
    np.testing.assert_array_equal(decode(early + whole[len(early) :]), decode(whole))


@pytest.mark.parametrize(
    "tail",
    [b"id3 \x88\x13\0\0" + b"x" * 5000, id3(b"APIC", b"x" * 5000), b"APETAGEX" + b"x" * 5000, bytes(5000)],
    ids=["chunk", "ID3", "APE", "padding"],
)
def test_tags_after_a_wav_are_not_sound(tail):
    np.testing.assert_array_equal(decode(wav(SOUND) + tail), SOUND)


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("adts", "aac")])
def test_rate_and_layout_may_change(container, codec):
    first, second = (encoded(container, audio_track(SOUND, codec, *form)) for form in [(44100, "stereo"), (16000,)])
    samples = decode(first + second)
    assert_holds(samples[: len(samples) // 2])
    assert_holds(samples[len(samples) // 2 :])


@pytest.mark.parametrize("name", ["ogg opus", "ogg vorbis"])
def test_chained_ogg(name):
    container, codec, *form = FORMS[name]
    second = encoded(container, audio_track(SOUND, codec, *form, strict="experimental"))
    assert len(decode(recorded(name) + second)) == pytest.approx(2 * len(SOUND), rel=0.02)
    with pytest.raises(InvalidMedia, match="changes format"):  # Not cut off at the join.
        measure(second + encoded(container, audio_track(SOUND, codec, 24000, "stereo", strict="experimental")))


@pytest.mark.parametrize("rate", [16000, 44100])
def test_wild_floats_are_tamed(rate):
    wild = np.stack([SOUND, SOUND])
    wild[:, :6] = [[np.nan, np.inf, -np.inf, 3e38, 3e38, 0], [0, -np.inf, np.nan, 3e38, -3e38, 0]]
    wild[:, 1000:2000] *= 32768
    samples = decode(wav(wild, rate))
    assert 1 <= np.abs(samples).max() < 2  # A resampler overshoots.
    np.testing.assert_array_equal(samples[3000:], decode(wav(SOUND, rate))[3000:])


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_streamed_wav(size):
    data, field = wav(SOUND), struct.pack("<I", size)
    np.testing.assert_array_equal(decode(data[:4] + field + data[8:40] + field + data[44:]), SOUND)


def test_a_vbr_mp3_whose_estimated_duration_is_far_off():
    samples = np.concatenate([np.zeros(10 * SAMPLE_RATE), SOUND])
    data = encoded("mp3", audio_track(samples, "libmp3lame", abr="1", b="64k"), write_xing="0")
    with av.open(io.BytesIO(data)) as file:
        assert file.duration > 15e6
    assert measure(data).samples == pytest.approx(len(samples), abs=3000)


@pytest.mark.parametrize("padding", [0, 2_000_000])
def test_cover_art_and_badly_encoded_tags(padding):
    cover = id3(b"APIC", b"\0image/png\0\3\0" + picture("PNG") + bytes(padding))
    assert_holds(decode(cover + id3(b"TIT2", b"\3caf\xe9") + recorded("mp3")))


@pytest.mark.parametrize("junk", [b"TAG" + bytes(125), bytes(9000), random.Random(0).randbytes(900)], ids=len)
@pytest.mark.parametrize("name", ["wav s16le", "mp3", "flac", "ogg opus", "m4a", "adts", "aiff", "caf", "webm", "wma"])
def test_trailing_junk(name, junk):
    assert_holds(decode(recorded(name) + junk))


@pytest.mark.parametrize("kept", [0.01, 0.5, 0.8])
@pytest.mark.parametrize(
    "name",
    ["wav s16le", "wav adpcm", "rf64", "mp3", "mp3 8k", "flac", "wavpack", "m4a", "aiff", "caf", "webm", "wma", "avi"],
)
def test_a_file_cut_short_is_refused(name, kept):
    data = recorded(name)
    with pytest.raises(InvalidMedia, match="truncated"):
        measure(data[: int(len(data) * kept)])


def test_an_m4a_with_its_index_first_but_not_all_its_sound_is_refused():
    data = index_first(recorded("m4a"))
    assert_holds(decode(data))
    for broken in (data[:-8000], data[:-8000] + bytes(8000)):
        with pytest.raises(InvalidMedia, match=r"truncated or damaged: [12]\.\d seconds of about [23]\.\d"):
            measure(broken)


@pytest.mark.parametrize("how", ["zeros", "noise", "spliced out"])
@pytest.mark.parametrize("name", ["mp3", "flac", "m4a", "fragmented mp4", "caf alac", "wma", "webm"])
def test_a_file_that_is_damaged_in_the_middle_is_refused(name, how):
    with pytest.raises(InvalidMedia, match="damaged"):
        measure(damaged(recorded(name), how))


@pytest.mark.parametrize("name", ["browser webm", "mp3 bare", "adts", "ogg opus"])
def test_a_file_that_declares_no_length_may_stop_anywhere(name):
    data = recorded(name)
    samples = decode(data[: len(data) * 3 // 4])
    assert len(samples) > len(SOUND) / 2
    np.testing.assert_array_equal(samples[:-2000], decode(data)[: len(samples) - 2000])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (wav([]), "no samples"),
        (wav(SOUND)[:30], "truncated"),
        (wav(SOUND, 1), "sample rate"),
        (b"\n<!DOCTYPE html><title>404</title>", "web page.*WAV, MP3"),
        (b'{"error": "denied"}', "JSON"),
        ("Très bien.\n".encode() * 500, "text"),
        *[(picture(kind), "an image") for kind in ("PNG", "JPEG", "GIF", "WEBP", "AVIF")],
        (clip(0), "video without sound"),
        (random.Random(0).randbytes(50_000), "not audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(InvalidMedia, match=cause):
        measure(data)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(wav(SOUND))
    monkeypatch.chdir(tmp_path)
    playlist = b"ffconcat version 1.0\nfile private.wav\n"
    with av.open(io.BytesIO(playlist)) as file:  # Left to itself, FFmpeg does follow it.
        assert next(file.decode(audio=0)).samples
    with pytest.raises(InvalidMedia, match="playlist"):
        measure(playlist)
    with pytest.raises(InvalidMedia, match="playlist"):
        AudioReader(playlist).read(0, 1)


class Polls:
    """A `wanted` that counts packets."""

    def __init__(self, allowed=10**9):
        self.count, self.allowed = 0, allowed

    def __call__(self):
        self.count += 1
        return self.count <= self.allowed


def test_the_limit_stops_the_decoding():
    data, whole, refused = wav(sound(2, 60)), Polls(), Polls()
    assert measure_audio(data, 60, whole).size.samples == 60 * SAMPLE_RATE
    with pytest.raises(TooLarge, match="--max-media-duration"):
        measure_audio(data, 1, refused)
    assert refused.count < whole.count / 10


@pytest.mark.parametrize("name", FORMS)
def test_what_is_too_long_is_not_decoded(name, monkeypatch):
    data = recorded(name)
    monkeypatch.delattr(audio, "_decoded")
    with pytest.raises(TooLarge, match="--max-media-duration"):
        measure(data, 2)


def test_unwanted_work_stops_and_leaves_the_reader_usable():
    data = recorded("mp3")
    with pytest.raises(CancelledError):
        measure_audio(data, 60, Polls(3))
    reader = AudioReader(data)
    with pytest.raises(CancelledError):
        reader.read(40_000, 100, Polls(3))
    np.testing.assert_array_equal(reader.read(40_000, 100), decode(data)[40_000:40_100])


@pytest.mark.parametrize("name", ["mp3", "m4a", "wav 96k stereo"])
def test_reads_agree_in_any_order_and_on_any_thread(name):
    whole, reader, rng = decode(recorded(name)), AudioReader(recorded(name)), random.Random(0)
    for _ in range(20):
        first, count = rng.randrange(len(whole) + 5000), rng.choice((0, 1, 3000, 30_000))
        with ThreadPoolExecutor(1) as pool:
            samples = pool.submit(reader.read, first, count).result()
        np.testing.assert_array_equal(samples, whole[first : first + count])
        samples[:] = 9  # The caller owns it.


def test_overlapping_reads_decode_nothing_twice():
    samples, once, reads = sound(3, 60), Polls(), Polls()
    measure_audio(wav(samples), 60, once)
    reader = AudioReader(wav(samples))
    for first in range(0, len(samples), 70_001):
        np.testing.assert_array_equal(reader.read(first, 200_000, reads), samples[first : first + 200_000])
    assert reads.count <= once.count


def test_a_caller_that_keeps_going_back_costs_one_more_decoding():
    samples, once, reads = sound(3, 60), Polls(), Polls()
    measure_audio(wav(samples), 60, once)
    reader = AudioReader(wav(samples))
    for first in [700_000, 10_000] * 5:
        np.testing.assert_array_equal(reader.read(first, 200_000, reads), samples[first : first + 200_000])
    assert reads.count <= 2 * once.count


@pytest.mark.slow
def test_an_hour_needs_the_memory_of_a_window():
    header = struct.pack("<4sI4s4sIHHIIHH4sI", b"RIFF", 0, b"WAVE", b"fmt ", 16, 1, 1, 4000, 4000, 1, 8, b"data", 0)
    data, window = header + random.Random(0).randbytes(4000) * 3600, 30 * SAMPLE_RATE
    reader, process = AudioReader(data), psutil.Process()
    before = process.memory_info().rss
    tracemalloc.start()
    try:
        assert measure(data).samples == 3600 * SAMPLE_RATE  # 230 MB as floats.
        for first in range(60 * window, 119 * window, window - 1000):
            assert len(reader.read(first, window)) == window
        assert tracemalloc.get_traced_memory()[1] < 15e6
    finally:
        tracemalloc.stop()
    assert process.memory_info().rss - before < 60e6  # With FFmpeg's share.


@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_a_damaged_file_decodes_or_is_refused_quietly(capfd):
    rng, outcomes, files = random.Random(0), set(), [recorded(name) for name in FORMS]
    capfd.readouterr()
    for data in files * 4:
        broken = bytearray(data[: rng.choice((len(data), rng.randrange(1, len(data))))])
        for _ in range(4):
            broken[rng.randrange(min(len(broken), rng.choice((100, 10**6))))] = rng.randrange(256)
        try:
            assert np.abs(decode(bytes(broken))).max() < 2
            outcomes.add(200)
        except RequestError as error:
            outcomes.add(error.http_status)
    assert {200, 400} <= outcomes <= {200, 400, 413}
    assert capfd.readouterr() == ("", "")
