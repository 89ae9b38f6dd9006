"""What it costs to get embeddings from an encoder process, over the real servicer, client and loopback gRPC.

    python benchmarks/split.py

A tiny encoder's embeddings are widened to a real model's, and they are cached, so only the transfer is timed.
"""

import asyncio
import hashlib
import io
import multiprocessing
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from triptych_cli.process import configure_process

configure_process("bench", "warning")  # As a service does, before torch is imported.

import torch  # noqa: E402
import uvloop  # noqa: E402
from PIL import Image  # noqa: E402

from triptych_cli import tiny  # noqa: E402
from triptych_common.media import Detail, Modality  # noqa: E402
from triptych_common.models.families import media_processor  # noqa: E402
from triptych_common.models.hub import open_checkpoint  # noqa: E402
from triptych_common.settings import EncoderSettings, LlmSettings  # noqa: E402
from triptych_encoder import server  # noqa: E402
from triptych_encoder.towers.qwen_vl import Qwen2VlTower  # noqa: E402
from triptych_llm.encoder.chunks import EmbeddingChunk  # noqa: E402
from triptych_llm.encoder.client import EncoderClient  # noqa: E402
from triptych_llm.request import MediaPart  # noqa: E402

CASES = {  # Embeddings, and the float32 values of each.
    "SmolVLM-256M, one tile": (64, 576),
    "SmolVLM-256M, 13 tiles": (832, 576),
    "Qwen3-VL-8B, 1280×720 with deepstack": (880, 4 * 4096),
    "Llama 3.2 Vision, four tiles": (6400, 4096),  # Of 6,404.
}
CELL, KWARGS = 28, {"min_pixels": 28**2, "max_pixels": 10**7}


def serve(folder: str, pipe: Connection) -> None:
    """An image's number of embeddings says which case it is."""
    widths = dict(CASES.values())
    Qwen2VlTower.run = lambda self, tiles, wanted: [
        torch.randn(count := tile.shape[1] * tile.shape[2] // CELL**2, widths.get(count, 1)) for tile in tiles
    ]

    async def run() -> None:
        async with server.running(EncoderSettings(port=0, mm_processor_kwargs=KWARGS), open_checkpoint(folder)) as port:
            pipe.send(port)
            await asyncio.to_thread(pipe.recv)

    uvloop.run(run())


async def measure(folder: str, port: int) -> None:
    checkpoint = open_checkpoint(folder)
    processor = media_processor(checkpoint, KWARGS)
    pool = EncoderClient(LlmSettings(encoder=(f"127.0.0.1:{port}",)), checkpoint, processor)
    for name, (count, width) in CASES.items():
        columns = max(n for n in range(1, count) if count % n == 0 and n * n <= count)
        Image.new("L", (columns * CELL, count // columns * CELL)).save(file := io.BytesIO(), "PNG")
        part, times = MediaPart(Modality.IMAGE, file.getvalue(), Detail.HIGH, ""), []
        for _ in range(12):
            started = time.perf_counter()
            stream = pool.stream(part, hashlib.sha256(part.data).digest(), "bench", cache_salt="", background=b"")
            size, received = processor.sizes((await stream.describe()).size, Detail.HIGH)[0], []
            async for reply in stream.fetch(0, size, count, 0, count):
                received += [reply.embeddings.nbytes] if isinstance(reply, EmbeddingChunk) else []
            times.append(time.perf_counter() - started)
            stream.close()
        assert sum(received) == count * width * 4
        megabytes, seconds = sum(received) / 1e6, statistics.median(times[1:])
        print(f"{name}: {megabytes:.2f} MB in {seconds * 1e3:.1f} ms, {megabytes / seconds:.0f} MB/s")
    await pool.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tiny.write("qwen2-vl", Path(folder))
        ours, theirs = multiprocessing.Pipe()
        encoder = multiprocessing.get_context("spawn").Process(target=serve, args=(folder, theirs), daemon=True)
        encoder.start()
        uvloop.run(measure(folder, ours.recv()))
        ours.send(None)
        encoder.join()


if __name__ == "__main__":
    main()
