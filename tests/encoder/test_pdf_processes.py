"""The processes that read PDFs: real crashes, real hangs, and what is left of them."""

import asyncio
import contextlib
import random
import signal
import sys

import psutil
import pytest

from support.calls import eventually
from support.documents import PdfBuilder, pdf, writing
from support.encoding import describe, encode_pages, encoder_stub
from support.processes import is_gone, started, wait_for
from support.stack import refusal
from triptych_common import errors
from triptych_common.media import Size
from triptych_common.settings import MIB, EncoderSettings
from triptych_encoder.decoding.documents import pdf as pdf_decoding
from triptych_encoder.decoding.documents import processes
from triptych_encoder.decoding.documents.pdf import PdfFile

pytestmark = pytest.mark.slow

ENDLESS = PdfBuilder().page(writing("ONE")).endless_page().saved()


def fork_servers(parent=None):
    found = []
    for child in (parent or psutil.Process()).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] * any(word.endswith("forkserver") for word in child.cmdline())
    return found


def readers(parent=None):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [reader for server in fork_servers(parent) for reader in server.children()]
    return []


def busy_readers(parent=None):
    """Those that have computed for longer than any small page takes."""
    found = []
    for reader in readers(parent):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [reader] * (reader.cpu_times().user > 0.1)
    return found


@pytest.fixture
async def pool():
    async with contextlib.aclosing(processes.Processes()) as own:
        yield own
    assert not fork_servers()


@pytest.fixture
async def open_pdf(pool):
    limits = EncoderSettings(model="", page_timeout=600)
    with contextlib.ExitStack() as stack:
        yield lambda data: stack.enter_context(contextlib.closing(PdfFile(data, pool, limits)))


async def render(file, number):
    async with file.rendered(number, Size(288, 144)) as pixels:
        return pixels


async def test_a_page_that_hangs_is_refused_and_its_process_killed(tiny_vlm):
    async with encoder_stub(tiny_vlm, page_timeout=2) as stub:
        error = await refusal(encode_pages(stub, ENDLESS, [{"page": 2}]))
        assert type(error) is errors.InvalidMedia
        assert "Page 2 of the PDF" in error.message and "--page-timeout" in error.message
        await eventually(lambda: not readers())
        assert (await encode_pages(stub, ENDLESS, [{"page": 1}]))[-1].done.page == 1
        (server,) = fork_servers()
    assert not server.is_running()


async def test_a_crash_fails_only_its_own_call_and_cancelling_stops_the_work(tiny_vlm):
    async with encoder_stub(tiny_vlm, page_timeout=600) as stub:
        await describe(stub, ENDLESS)
        bystander = asyncio.create_task(encode_pages(stub, ENDLESS, [{"page": 2}]))
        await eventually(busy_readers)
        (spared,) = busy_readers()
        victim = asyncio.create_task(refusal(encode_pages(stub, ENDLESS, [{"page": 2}])))
        await eventually(lambda: len(busy_readers()) == 2)
        next(reader for reader in busy_readers() if reader != spared).send_signal(signal.SIGSEGV)
        error = await victim
        assert type(error) is errors.InvalidMedia and "Page 2 of the PDF" in error.message and "crash" in error.message
        assert (await encode_pages(stub, pdf("OTHER"), [{}]))[-1].HasField("done")
        assert spared.is_running() and not bystander.done()
        bystander.cancel()
        await eventually(lambda: not readers())


async def test_a_page_that_fills_its_memory_is_refused_when_it_is_measured(open_pdf, monkeypatch):
    monkeypatch.setattr(processes, "MEMORY_BYTES", 128 * MIB)
    file = open_pdf(PdfBuilder().greedy_page().page().saved())
    with pytest.raises(errors.InvalidMedia, match=r"Page 1 of the PDF .* memory"):
        await file.measure([1])
    assert await file.measure([2]) == [Size(288, 144)]


async def test_files_that_hang_in_every_place_hold_up_no_other(pool, open_pdf, monkeypatch):
    monkeypatch.setattr(pdf_decoding, "_QUICK_S", 0.05)
    hanging = [asyncio.create_task(render(open_pdf(ENDLESS), 2)) for _ in range(9)]
    await eventually(lambda: len(pool.slow._waiters or ()) == 5 and len(readers()) == 4)
    monkeypatch.setattr(pdf_decoding, "_QUICK_S", 600)
    assert await render(open_pdf(pdf("OTHER")), 1)
    assert not any(task.done() for task in hanging)
    for task in hanging:
        task.cancel()
    await eventually(lambda: len(readers()) == 1)


async def test_a_slow_page_that_had_to_wait_for_a_place_is_rendered(pool, open_pdf, monkeypatch):
    monkeypatch.setattr(pdf_decoding, "_QUICK_S", 0)
    pool.slow = asyncio.Semaphore(0)
    file = open_pdf(pdf("ONE"))
    waiting = asyncio.create_task(render(file, 1))
    await eventually(lambda: pool.slow._waiters)
    pool.slow.release()
    assert await waiting == await render(file, 1)


async def test_the_fork_servers_death_is_not_blamed_on_a_page(open_pdf):
    rendering = asyncio.create_task(render(open_pdf(ENDLESS), 2))
    await eventually(busy_readers)
    (first,) = busy_readers()
    fork_servers()[0].kill()
    await eventually(lambda: rendering.done() or (is_gone(first) and busy_readers()))
    assert rendering.cancel()
    await eventually(lambda: not readers())


async def test_a_file_keeps_its_process_shares_it_with_none_and_gives_it_no_keys(open_pdf, monkeypatch):
    monkeypatch.setattr(processes, "_MAX_IDLE", 2)
    monkeypatch.setenv("TRIPTYCH_API_KEY", "secret")
    first, *others = (open_pdf(pdf(word, "TWO")) for word in "ABC")
    page = await render(first, 1)
    (own,) = readers()
    await render(first, 2)
    assert readers() == [own] and "TRIPTYCH_API_KEY" not in own.environ()
    for file in others:
        assert await render(file, 1) != page
    await eventually(lambda: not own.is_running())
    assert len(readers()) == 2 and await render(first, 1) == page


async def test_a_file_outlives_the_death_of_its_idle_process_and_of_the_fork_server(open_pdf):
    file = open_pdf(pdf("ONE"))
    page = await render(file, 1)
    for find in (readers, fork_servers):
        (reader,) = readers()
        find()[0].kill()
        await eventually(lambda reader=reader: is_gone(reader))
        assert await render(file, 1) == page


async def test_a_process_does_not_grow_with_the_pages_that_it_has_read(open_pdf):
    builder, generator = PdfBuilder(), random.Random(0)
    for _ in range(60):
        entries = "/Subtype/Image/Width 1024/Height 1024/ColorSpace/DeviceGray/BitsPerComponent 8"
        scan = builder.stream(generator.randbytes(MIB), entries)
        builder.page("144 0 0 72 0 0 cm /I Do", resources=f"/XObject<</I {scan}>>")
    file, held = open_pdf(builder.saved()), []
    for number in range(1, 61):
        await render(file, number)
        with contextlib.suppress(psutil.NoSuchProcess):
            held += [reader.memory_info().rss for reader in readers()]
    assert max(held) < held[0] + 24 * MIB


def test_no_process_outlives_a_service_that_is_killed(tmp_path):
    (tmp_path / "endless.pdf").write_bytes(ENDLESS)
    program = """
import asyncio, sys
from triptych_common.media import Size
from triptych_common.settings import EncoderSettings
from triptych_encoder.decoding.documents import pdf, processes

assert "pypdfium2" not in sys.modules
file = pdf.PdfFile(open("endless.pdf", "rb").read(), processes.Processes(), EncoderSettings(model="", page_timeout=600))
asyncio.run(file.rendered(2, Size(288, 144)).__aenter__())
"""
    with started([sys.executable, "-c", program], cwd=tmp_path) as service:
        wait_for(lambda: busy_readers(service), service)
        children = service.children(recursive=True)
        service.kill()
        wait_for(lambda: all(map(is_gone, children)))


async def test_a_tenants_file_does_not_wait_for_anothers_backlog(pool, monkeypatch):
    served = []

    async def answer(file, *_):
        served.append(file._tenant)
        await asyncio.sleep(0)
        return 1, False

    monkeypatch.setattr(PdfFile, "_ask", answer)
    await asyncio.gather(*(PdfFile(b"", pool, EncoderSettings(), tenant).count_pages() for tenant in "a" * 20 + "b"))
    assert served.index("b") <= 8
