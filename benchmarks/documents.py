"""Measures the time per page and the peak memory of reading documents of 3 and of 300 pages.

    python benchmarks/documents.py [--pages 3 300]

It starts its own encoder, on a tiny random tower with no embedding cache, so that reading is nearly all of the work.
Each A4 page is rendered or decoded, scaled to 1087 × 1536 and encoded as one tile. Memory is the growth of the
resident anonymous memory of the encoder and its child processes, which includes the file as it arrived.
"""

import argparse
import contextlib
import functools
import hashlib
import io
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

import grpc
import psutil
import pypdfium2
from PIL import Image, ImageDraw, ImageFont, TiffImagePlugin
from pypdfium2 import raw

from triptych.v1 import common_pb2, encoder_pb2_grpc
from triptych.v1 import encoder_pb2 as pb
from triptych_common import network
from triptych_common.settings import MIB

WORDS = ["river", "stone", "light", "house", "paper", "green", "window", "market", "winter", "garden", "letter"]
A4_POINTS = (595, 842)
A4_PIXELS = (1654, 2339)  # At 200 to the inch.
SIZE = common_pb2.MediaSize(width=1087, height=1536, split=False)
TRIPTYCH = [sys.executable, "-m", "triptych_cli"]


def lines(page: int) -> list[str]:
    generator = random.Random(page)
    return [" ".join(generator.choices(WORDS, k=14)) for _ in range(50)]


@functools.cache
def scan() -> Image.Image:
    image = Image.new("L", A4_PIXELS, 255)
    ImageDraw.Draw(image).text((140, 140), "\n".join(lines(0)), 0, ImageFont.load_default(30), spacing=10)
    return image


def add_text(document: pypdfium2.PdfDocument, page: pypdfium2.PdfPage, number: int) -> None:
    for row, line in enumerate(lines(number)):
        text = raw.FPDFPageObj_NewTextObj(document, b"Helvetica", 11)
        raw.FPDFText_SetText(text, (raw.FPDF_WCHAR * (len(line) + 1))(*map(ord, line)))
        raw.FPDFPageObj_Transform(text, 1, 0, 0, 1, 50, 780 - 14 * row)
        raw.FPDFPage_InsertObject(page, text)


def add_scan(document: pypdfium2.PdfDocument, page: pypdfium2.PdfPage, number: int) -> None:
    jpeg = io.BytesIO()
    scan().save(jpeg, "JPEG", quality=20)
    image = pypdfium2.PdfImage.new(document)
    image.load_jpeg(jpeg, inline=True)
    image.set_matrix(pypdfium2.PdfMatrix().scale(*A4_POINTS))
    page.insert_obj(image)


def pdf(num_pages: int, fill: Callable[[pypdfium2.PdfDocument, pypdfium2.PdfPage, int], None]) -> bytes:
    file = io.BytesIO()
    with pypdfium2.PdfDocument.new() as document:
        for number in range(num_pages):
            page = document.new_page(*A4_POINTS)
            fill(document, page, number)
            page.gen_content()
        document.save(file)
    return file.getvalue()


def fax(num_pages: int) -> bytes:
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for _ in range(num_pages):
            scan().convert("1", dither=Image.Dither.NONE).save(writer, "TIFF", compression="group4")
            writer.newFrame()
    return file.getvalue()


KINDS: dict[str, Callable[[int], bytes]] = {
    "text PDF": lambda num_pages: pdf(num_pages, add_text),
    "scanned PDF": lambda num_pages: pdf(num_pages, add_scan),
    "fax TIFF": fax,
}


@contextlib.contextmanager
def encoder(folder: str) -> Iterator[tuple[psutil.Process, encoder_pb2_grpc.EncoderServiceStub]]:
    with network.reserved("127.0.0.1", 0) as port, grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        flags = ["--port", str(port), "--embedding-cache-memory", "0", "--log-level", "error"]
        with psutil.Popen([*TRIPTYCH, "encoder", folder, *flags]) as process:
            try:
                grpc.channel_ready_future(channel).result(300)
                yield process, encoder_pb2_grpc.EncoderServiceStub(channel)
            finally:
                process.terminate()


def held_bytes(process: psutil.Process) -> int:
    total = 0
    for each in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            memory = each.memory_info()
            total += memory.rss - memory.shared
    return total


@contextlib.contextmanager
def sampling(process: psutil.Process) -> Iterator[list[int]]:
    samples = [held_bytes(process)]
    stopped = threading.Event()

    def sample() -> None:
        while not stopped.wait(0.005):
            samples.append(held_bytes(process))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        stopped.set()
        thread.join()


def encode(stub: encoder_pb2_grpc.EncoderServiceStub, data: bytes, num_pages: int, salt: str) -> tuple[float, float]:
    """The seconds until the description, and from then on."""
    opening = pb.OpenMedia(
        modality=common_pb2.MODALITY_DOCUMENT,
        sha256=hashlib.sha256(data).digest(),
        size_bytes=len(data),
        cache_salt=salt,
    )
    requests = [pb.EncodeRequest(open=opening)]
    requests += [pb.EncodeRequest(data=pb.MediaData(data=data[at : at + MIB])) for at in range(0, len(data), MIB)]
    requests += [pb.EncodeRequest(rows=pb.RowRange(size=SIZE, page=index + 1)) for index in range(num_pages)]
    started = described = time.perf_counter()
    for reply in stub.Encode(iter(requests)):
        if reply.HasField("description"):
            described = time.perf_counter()
    return described - started, time.perf_counter() - described


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pages", type=int, nargs="+", default=[3, 300])
    counts = parser.parse_args().pages
    print("| document | pages | file, MiB | describe, ms a page | encode, ms a page | peak memory, MiB |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*TRIPTYCH, "tiny", "smolvlm", folder], check=True, capture_output=True)
        for kind, build in KINDS.items():
            with encoder(folder) as (process, stub):
                idle_bytes = held_bytes(process)
                for num_pages in counts:
                    data = build(num_pages)
                    with sampling(process) as samples:  # Sampling takes a core, so the times are of a second run.
                        encode(stub, data, num_pages, "memory")
                    times_ms = (1e3 * seconds / num_pages for seconds in encode(stub, data, num_pages, "time"))
                    figures = [len(data) / MIB, *times_ms, (max(samples) - idle_bytes) / MIB]
                    print(f"| {kind} | {num_pages} | {' | '.join(f'{each:.1f}' for each in figures)} |", flush=True)


if __name__ == "__main__":
    main()
