"""Media URLs. Every connection goes to the test's own server on loopback, and names go to a fake resolver."""

import asyncio
import base64
import contextlib
import gzip
import socket
import tracemalloc
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.abc import AbstractResolver

from triptych_common.errors import ForbiddenUrl, InvalidMedia, TooLarge
from triptych_common.settings import GatewaySettings
from triptych_gateway.media import data_urls, url_guard
from triptych_gateway.media.fetcher import MediaAllowance, MediaFetcher

DATA = bytes(range(256))
B64 = base64.b64encode(DATA).decode()
FRAMES = [b"\xff\xd8" + DATA[:size] for size in range(4)]


class FakeResolver(AbstractResolver):
    """Every name but one is loopback."""

    async def resolve(self, host, port=0, family=socket.AF_INET):
        if host == "missing.test":
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [{"hostname": host, "host": "127.0.0.1", "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    async def close(self):
        pass


@pytest.fixture
async def site():
    async def handle(request):
        site.visits.append(request)
        match request.path:
            case "/photo":
                return web.Response(body=DATA, headers={"Set-Cookie": "a=b"})
            case "/redirect":
                raise web.HTTPFound(request.query.get("to", "/redirect"))
            case "/bomb":
                return web.Response(body=gzip.compress(bytes(10**7)), headers={"Content-Encoding": "gzip"})
            case "/drip":
                response = web.StreamResponse()
                await response.prepare(request)
                for _ in range(200):
                    await response.write(b"x")
                    await asyncio.sleep(0.05)
        raise web.HTTPNotFound

    class Site:
        def url(self, path, host="media.test"):
            return f"http://{host}:{runner.addresses[0][1]}{path}"

    site, runner = Site(), web.ServerRunner(web.Server(handle, handler_cancellation=True))
    site.visits = []
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield site
    await runner.cleanup()


async def fetch(*urls, allowance=10**8, is_video=False, **settings):
    async with contextlib.AsyncExitStack() as stack:
        fetcher, left = MediaFetcher(GatewaySettings(**settings), FakeResolver()), MediaAllowance(allowance)
        stack.push_async_callback(fetcher.close)
        return [await fetcher.fetch(url, left, is_video) for url in urls]


ALLOWED = {"allowed_media_domains": ("Media.Test", "missing.test")}


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64," + B64,
        " DATA:IMAGE/PNG;BASE64," + B64 + "\n",
        "data:;base64," + B64.rstrip("="),
        "data:base64," + B64,
        "data:image/png; charset=utf-8; base64, " + B64,
        "data:image/png;base64," + base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(DATA).decode(),
        "data:image/png;base64," + quote(B64, safe=""),
        "data:image/png," + quote(DATA),
        "data:image/png;charset=utf-8," + quote(DATA),
        "data:video/webm;codecs=vp8,opus;base64," + B64,
        'data:video/mp4; codecs="avc1.42E01E, mp4a.40.2"; base64,' + B64,
        "data:video/x-matroska;codecs=avc1,opus;rate=8;base64," + B64,
        "data:image/png;name=İzmir, 2 (1).png;base64," + B64,
        "data:image/png;base64;name=a," + B64 + "===",
    ],
    ids=range(15),
)
@pytest.mark.parametrize("piece_chars", [3, 7, 1000])
async def test_data_url_spellings(url, piece_chars, monkeypatch):
    monkeypatch.setattr(data_urls, "_PIECE_CHARS", piece_chars)
    assert await fetch(url) == await fetch(url, is_video=True) == [DATA]


async def test_a_data_url_within_plain_data_is_data():
    drawing = '<image href="data:image/png;base64,QUJD"/>'
    assert await fetch("data:image/svg+xml;charset=utf-8," + drawing) == [drawing.encode()]


def frame_list(*frames):
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(frame).decode() for frame in frames)


async def test_a_list_of_frames_is_one_video(monkeypatch):
    assert await fetch(frame_list(*FRAMES), is_video=True) == [b"".join(FRAMES)]
    for url, cause in (
        (frame_list(FRAMES[0], b"\x89PNG"), "Frame 2 .* not a JPEG"),
        (frame_list(*FRAMES) + ",", "Frame 5 .* not a JPEG"),
        (frame_list(*FRAMES) + ",@@@@", "Frame 5 .* not valid base64"),
    ):
        with pytest.raises(InvalidMedia, match=cause):
            await fetch(url, is_video=True)
    with pytest.raises(InvalidMedia, match="Only a video_url"):
        await fetch(frame_list(*FRAMES))
    monkeypatch.setattr(data_urls, "_MAX_FRAMES", 3)
    with pytest.raises(TooLarge, match="at most 3 frames"):
        await fetch(frame_list(*FRAMES), is_video=True)


@pytest.mark.parametrize("header", ["data:,", "data:;base64,"])
async def test_escapes_take_little_memory_and_let_others_run(header, monkeypatch):
    monkeypatch.setattr(data_urls, "_PIECE_CHARS", 600)
    url = header + "%41" * 40_000
    fetching = asyncio.ensure_future(fetch(url))
    turns = 0
    tracemalloc.start()
    try:
        while not fetching.done():
            turns += 1
            await asyncio.sleep(0)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(fetching.result()[0]) >= 30_000 and peak_bytes < 10 * len(url) and turns >= 200


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        ("data:image/png;base64,QUJDR", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        (f"data:image/png;base64,{B64.encode()}", "decode"),
        ("data:image/png;base64,QQ==QUJD", "after its padding"),
        ("data:image/png;base64,data:image/png;base64,QUJD", "only once"),
        (B64 * 100, "data URL"),
        ("", "data URL"),
        ("http://", "data URL"),
        ("http://[", "data URL"),
        ("ftp://media.test/photo", "http"),
    ],
    ids=range(12),
)
async def test_bad_urls(url, cause):
    with pytest.raises(InvalidMedia, match=cause):
        await fetch(url)


def test_which_addresses_are_public():
    private = "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 127.1 2130706433"
    private += " :: ::1 fe80::1 fec0::1 fc00::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    assert [address for address in private.split() if url_guard.is_public(address)] == []
    assert all(map(url_guard.is_public, ["93.184.216.34", "2606:2800::1", "::ffff:93.184.216.34"]))


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]", "inside.test"]
)
async def test_loopback_is_refused_however_it_is_spelled(site, host):
    with pytest.raises(ForbiddenUrl, match="--allowed-media-domains"):
        await fetch(site.url("/photo", host))
    assert not site.visits


async def test_a_listed_host_is_fetched_and_no_other(site):
    assert await fetch(site.url("/photo"), site.url("/redirect?to=/photo"), **ALLOWED) == [DATA, DATA]
    assert not any("Cookie" in visit.headers for visit in site.visits)
    assert await fetch(site.url("/photo", "127.0.0.1"), allowed_media_domains=("127.0.0.1",)) == [DATA]
    for url in (site.url("/photo", "other.test"), site.url("/redirect?to=" + site.url("/photo", "other.test"))):
        with pytest.raises(ForbiddenUrl):
            await fetch(url, **ALLOWED)


@pytest.mark.parametrize("host", ["inside.test", "127.0.0.1"])
async def test_a_public_host_cannot_redirect_inside(site, monkeypatch, host):
    verdicts = iter([True])  # Only the first connection passes for public.
    monkeypatch.setattr(url_guard, "is_public", lambda address: next(verdicts, False))
    with pytest.raises(ForbiddenUrl):
        await fetch(site.url("/redirect?to=" + site.url("/photo", host)))
    assert [visit.path for visit in site.visits] == ["/redirect"]


@pytest.mark.parametrize(
    ("path", "options", "kind", "cause"),
    [
        ("/gone?signature=secret", {}, InvalidMedia, "HTTP 404"),
        ("/redirect", {}, InvalidMedia, "redirects more than"),
        ("/redirect?to=file:///photo", {}, InvalidMedia, "http"),
        ("/drip", {"media_fetch_timeout": 0.2}, InvalidMedia, "--media-fetch-timeout"),
        ("/drip", {"max_media_fetch_size": 2}, TooLarge, "--max-media-fetch-size"),
        ("/photo", {"max_media_fetch_size": 255}, TooLarge, "--max-media-fetch-size"),
        ("/bomb", {"max_media_fetch_size": 10**5}, TooLarge, "--max-media-fetch-size"),
        ("/photo", {"allowance": 300}, TooLarge, "in all"),
    ],
)
async def test_a_fetch_fails_with_its_cause(site, path, options, kind, cause):
    with pytest.raises(kind, match=cause) as failure:
        await fetch(site.url(path), site.url(path), **ALLOWED, **options)
    assert "secret" not in failure.value.message


async def test_a_signed_url_is_sent_as_written(site):
    target = "/%70hoto?key=a%2Fb%3Ac%7E+d%2b"
    await fetch(site.url(target), site.url("/photo?name=a é"), **ALLOWED)
    assert [visit.raw_path for visit in site.visits] == [target, "/photo?name=a%20%C3%A9"]


async def test_a_name_that_does_not_resolve(site):
    with pytest.raises(InvalidMedia, match="does not resolve"):
        await fetch(site.url("/photo", "missing.test"), **ALLOWED)


async def test_local_files(tmp_path):
    folder, outside = tmp_path / "media", tmp_path / "media-private"
    folder.mkdir()
    for path in (folder / "a photo é.png", outside):
        path.write_bytes(DATA)
    (folder / "link").symlink_to(outside)
    allowed, photo = {"allowed_local_media_path": str(folder)}, (folder / "a photo é.png").as_uri()
    assert await fetch(photo, **allowed) == [DATA]
    with pytest.raises(ForbiddenUrl, match="--allowed-local-media-path"):
        await fetch(photo)
    for tail in ("-private", "/link", "/../media-private", "/%2e%2e/media-private", "/../absent"):
        with pytest.raises(ForbiddenUrl):
            await fetch(folder.as_uri() + tail, **allowed)
    for tail in ("", "/absent", "/%00"):
        with pytest.raises(InvalidMedia):
            await fetch(folder.as_uri() + tail, **allowed)
