"""Seeded sounds and clips, and the files that hold them."""

import io
import struct
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np

from triptych_common.media import SAMPLE_RATE


def sound(seed, seconds):
    """A new chord four times a second, over noise: no two stretches are alike."""
    rng = np.random.default_rng(seed)
    count = round(seconds * SAMPLE_RATE)
    note = np.arange(count) // (SAMPLE_RATE // 4)
    samples = rng.normal(0, 0.01, count)
    for _ in range(3):
        pitch, level = rng.uniform((100, 0.03), (3000, 0.25), (count // (SAMPLE_RATE // 4) + 1, 2)).T
        samples += level[note] * np.sin(np.cumsum(pitch[note]) * (2 * np.pi / SAMPLE_RATE))
    return samples.astype(np.float32)


def wav(samples, rate=SAMPLE_RATE):
    """A float WAV of `[samples]` or `[channels, samples]`, which holds exactly these values."""
    samples = np.atleast_2d(np.asarray(samples, "<f4"))
    body = samples.T.tobytes()
    width = 4 * len(samples)
    header = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, len(samples), rate, rate * width, width, 32)
    return struct.pack("<4sI4s24s4sI", b"RIFF", 36 + len(body), b"WAVE", header, b"data", len(body)) + body


def clip_frames(seed, width=64, height=48, frames=12):
    """`[frames, height, width, 3]` of coloured blocks, different in every frame."""
    blocks = np.random.default_rng(seed).integers(0, 256, (frames, -(-height // 8), -(-width // 8), 3), np.uint8)
    return np.ascontiguousarray(blocks.repeat(8, 1).repeat(8, 2)[:, :height, :width])


def clip(seed, width=64, height=48, frames=12, fps=4):
    """A video that holds exactly `clip_frames`."""
    return encoded("matroska", video_track(clip_frames(seed, width, height, frames), "ffv1", fps, "bgr0"))


def encoded(container, *tracks, **options):
    """A file of `audio_track`s and `video_track`s. `options` go to the muxer."""

    def write():
        buffer = io.BytesIO()
        with av.open(buffer, "w", format=container, container_options=options) as file:
            for stream, frames in [track(file) for track in tracks]:
                for frame in (*frames, None):
                    file.mux(stream.encode(frame))
        return buffer.getvalue()

    # For root, SVT-AV1 gives the thread that opens it a real-time priority. That must end with the thread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(write).result()


def restamped(data, clock, container):
    """The same packets in `container`, with each of the sound's moved from its second `t` to `clock(t)`."""
    buffer = io.BytesIO()
    with av.open(io.BytesIO(data)) as file, av.open(buffer, "w", format=container) as out:
        streams = [out.add_stream_from_template(stream, opaque=True) for stream in file.streams]
        for packet in filter(lambda packet: packet.size, file.demux()):
            if packet.stream.type == "audio":
                packet.pts = packet.dts = round(clock(float(packet.pts * packet.time_base)) / packet.time_base)
            packet.stream = streams[packet.stream_index]
            out.mux(packet)
    return buffer.getvalue()


def damaged(data, how):
    """A file as a failed transfer leaves it, with about half of it lost."""
    start, end = len(data) * 3 // 10, len(data) * 7 // 10
    return {
        "cut": data[: len(data) // 2],
        "zeros at the end": data[: len(data) // 2].ljust(len(data), b"\0"),
        "zeros": data[:start] + bytes(end - start) + data[end:],
        "noise": data[:start] + np.random.default_rng(0).bytes(end - start) + data[end:],
        "spliced out": data[:start] + data[end:],
    }[how]


def index_first(data):
    """An MP4 as it is served for streaming."""
    mdat, moov = data.index(b"mdat") - 4, data.rindex(b"moov") - 4
    index = bytearray(data[moov:])
    table = index.index(b"stco") + 12
    for at in range(table, table + 4 * int.from_bytes(index[table - 4 : table]), 4):
        index[at : at + 4] = (int.from_bytes(index[at : at + 4]) + len(index)).to_bytes(4)
    return data[:mdat] + bytes(index) + data[mdat:moov]


def audio_track(samples, codec, rate=SAMPLE_RATE, layout="mono", **options):
    """16 kHz `samples`, resampled to `rate` and the same in every channel. `options` go to the encoder."""

    def add(file):
        stream = file.add_stream(codec, rate=rate, layout=layout, options=options)
        planes = np.tile(np.asarray(samples, np.float32), (stream.layout.nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(planes.T.reshape(1, -1).copy(), format="flt", layout=layout)
        frame.sample_rate = SAMPLE_RATE
        frame.pts = 0
        return stream, [frame]

    return add


def video_track(pictures, codec, fps=4, pixels="yuv420p", times_ms=None, prepare=None, **options):
    """RGB `pictures` at `fps`, or at `times_ms`. `prepare` may edit the stream, and `options` go to the encoder."""

    def add(file):
        stream = file.add_stream(codec, rate=Fraction(fps).limit_denominator(1001), options=options)
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt = pixels
        stream.codec_context.thread_count = 1
        frames = [av.VideoFrame.from_ndarray(np.ascontiguousarray(each), format="rgb24") for each in pictures]
        if times_ms is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
            for frame, time in zip(frames, times_ms, strict=True):
                frame.pts, frame.time_base = time, Fraction(1, 1000)
        if prepare:
            prepare(stream)
        return stream, frames

    return add
