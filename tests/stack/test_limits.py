"""Input past a default limit is refused by services that could not hold it unpacked."""

import asyncio
import contextlib
import json
import platform
import re
import resource
import socket
import sys
from pathlib import Path

import av
import numpy as np
import psutil
import pytest

from support import media, recordings
from support.calls import File, eventually
from support.cluster import running_cluster
from support.pictures import noise, raw_png
from support.processes import free_ports
from support.rest import CHAT, body, error_of, image, running_gateway
from triptych_common.settings import MIB

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")]

ROOM_BYTES = 400 * MIB


@contextlib.asynccontextmanager
async def capped(model, folder, *parts):
    """A cluster whose services may each grow by ROOM_BYTES after a good request, and must answer one at the end."""
    async with running_cluster(model, folder) as cluster:
        assert (await cluster.http.post(CHAT, json=body(*parts))).status_code == 200
        for process in (psutil.Process(service.process.pid) for service in cluster.services):
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + ROOM_BYTES,) * 2)
        yield cluster
        assert (await cluster.http.post(CHAT, json=body("Again.", *parts))).status_code == 200


@pytest.fixture(scope="module")
async def vision(tiny, tmp_path_factory):
    async with capped(tiny("qwen2-vl"), tmp_path_factory.mktemp("logs"), noise(0), media.video(0)) as cluster:
        yield cluster


def black_png(side):
    return raw_png((side, side), 1, 0, [bytes(side // 8)] * side)


@pytest.mark.parametrize("side", [12_256, 30_000])
async def test_pixels(vision, side):
    error = error_of(await vision.http.post(CHAT, json=body(black_png(side))), 413)
    assert "--max-image-pixels" in error["message"] and error["param"] == "messages[0].content[0]"


async def test_pixels_of_a_whole_request(vision):
    error = error_of(await vision.http.post(CHAT, json=body(*[black_png(12_000)] * 8)), 413)
    assert "--max-request-pixels" in error["message"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs malloc_trim")
async def test_deep_images_take_memory_one_at_a_time_and_give_it_back(tiny, tmp_path):
    side = 12_000
    images = [raw_png((side, side), 16, 0, [bytes([level]) * 2 * side] * side) for level in (1, 2)]
    async with running_cluster(tiny("qwen2-vl"), tmp_path) as cluster:
        assert (await cluster.http.post(CHAT, json=body(noise(0)))).status_code == 200
        process = psutil.Process(cluster.encoders[0].process.pid)
        before_bytes = process.memory_info().rss
        response = await cluster.http.post(CHAT, json=body(*(image(data, "low") for data in images)))
        assert response.status_code == 200
        peak_kib = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
        assert int(peak_kib) * 1024 < before_bytes + 900 * MIB
        assert process.memory_info().rss < before_bytes + 150 * MIB


async def test_a_declared_length_is_refused_before_the_body(vision):
    with socket.create_connection(("127.0.0.1", vision.gateway.port), timeout=60) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {128 * MIB + 1}\r\n\r\n".encode())
        assert client.recv(12) == b"HTTP/1.1 413"


async def test_bytes_with_no_declared_length(vision):
    async def spaces():
        for _ in range(2 * ROOM_BYTES // MIB):
            yield b" " * MIB

    assert "--max-request-size" in error_of(await vision.http.post(CHAT, content=spaces()), 413)["message"]


async def test_a_client_that_stalls_is_dropped():
    def is_connected(client):
        ends = [each.raddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_ESTABLISHED]
        return client.getsockname() in ends

    async with running_gateway(f"127.0.0.1:{free_ports(1)[0]}", client_timeout=0.5) as http:
        address = "127.0.0.1", http.base_url.port
        with socket.create_connection(address, timeout=60) as sender:
            sender.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{{".encode())
            assert await asyncio.to_thread(sender.recv, 12) == b"HTTP/1.1 408"
        with socket.socket() as reader:
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            reader.connect(address)
            reader.sendall(b"GET /openapi.json HTTP/1.1\r\nHost: a\r\n\r\n")
            assert await asyncio.to_thread(reader.recv, 12) == b"HTTP/1.1 200"
            await eventually(lambda: not is_connected(reader))


async def test_a_videos_duration(vision):
    track = recordings.video_track(recordings.clip_frames(0, frames=3), "ffv1", times_ms=[0, 3_700_000, 7_400_000])
    response = await vision.http.post(CHAT, json=body(File("video", recordings.encoded("matroska", track))))
    assert "--max-media-duration" in error_of(response, 413)["message"]


async def test_a_recordings_duration(tiny, tmp_path):
    """Three hours of silence, which would be 690 MB at the model's rate."""

    def track(file):
        minute = av.AudioFrame.from_ndarray(np.zeros((1, 60 * 4000), np.int16), format="s16", layout="mono")
        minute.sample_rate = 4000
        return file.add_stream("flac", rate=4000, layout="mono"), [minute] * 180

    too_long = File("audio", recordings.encoded("flac", track))
    async with capped(tiny("qwen2-audio"), tmp_path, media.audio(0, 1)) as cluster:
        response = await cluster.http.post(CHAT, json=body(too_long))
        assert "--max-media-duration" in error_of(response, 413)["message"]


async def test_json_nesting(vision):
    nested = json.dumps(body("a", metadata="HERE")).replace('"HERE"', "[" * 50_000 + "]" * 50_000)
    assert error_of(await vision.http.post(CHAT, content=nested), 400)


@pytest.mark.parametrize(
    "crowded",
    [
        lambda count: {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * count}]},
        lambda count: {"messages": [{"role": "user", "content": ""}] * count},
        lambda count: body("a", unknown=[{}] * 8 * count),
    ],
    ids=["parts", "messages", "values"],
)
async def test_millions_of_small_things(vision, crowded):
    response = await vision.http.post(CHAT, content=json.dumps(crowded(2_000_000)))
    assert "The JSON may have at most" in error_of(response, 413)["message"]


async def test_the_most_that_the_json_may_hold(vision):
    for messages in ([0] * 499_000, [{"role": "user", "content": ""}] * 99_000, [{}] * 99_000):
        assert error_of(await vision.http.post(CHAT, json={"messages": messages}), 400)["param"].startswith("messages")


async def test_text_far_beyond_the_context(vision):
    """Its commas and brackets are no part of the JSON's structure."""
    response = await vision.http.post(CHAT, json=body('[word], {"a"}\\ ' * 2_000_000))
    assert error_of(response, 400)["code"] == "context_length_exceeded"
