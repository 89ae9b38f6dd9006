"""Times the encoder's work that is skipped or begun early, beside the same requests without that.

    python benchmarks/tiles.py [reuse] [lookahead]

It starts its own services, on the ports 8210 to 8213. Each figure is a time to the first token.

reuse      tiles that are cached by their pixels: an edited screenshot, a blank margin, a still video
lookahead  asking the encoder ahead of a long prefill, with half of the cores for each service
"""

import argparse
import base64
import contextlib
import io
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from triptych_encoder.digests import tile_digest

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
FIRST_PORT = 8210
TILE_SIDE = 512
WORDS = ["river", "stone", "light", "house", "paper", "green", "window", "market", "winter", "garden", "letter"]
QUESTION = {"type": "text", "text": "What is shown here?"}

Part = dict[str, Any]


class Reply(NamedTuple):
    first_token_s: float
    text: str
    tiles: int
    reused_tiles: int


def ask(http: httpx.Client, parts: Sequence[Part], salt: str, **fields: Any) -> Reply:
    chat = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 8, "cache_salt": salt}
    reply = http.post("/v1/chat/completions", json=chat | fields).raise_for_status().json()
    counts = (sum(item[name] for item in reply["media"]) for name in ("tiles", "reused_tiles"))
    return Reply(reply["timings"]["first_token_ms"] / 1e3, reply["choices"][0]["message"]["content"], *counts)


def words(count: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def screen(clock: str = "09:41", lines: int = 30, seed: int = 0) -> Image.Image:
    """1920 × 1080. Thirty lines fill it."""
    picture = Image.new("RGB", (1920, 1080), "white")
    pen = ImageDraw.Draw(picture)
    font = ImageFont.load_default(28)
    pen.text((20, 60), "\n".join(words(24, 100 * seed + line) for line in range(lines)), "black", font)
    pen.text((1800, 10), clock, "black", font)
    return picture


def in_base64(picture: Image.Image, kind: str, **options: Any) -> str:
    picture.save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def image(picture: Image.Image, **options: Any) -> Part:
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + in_base64(picture, "PNG", **options)}}


def video(seeds: Sequence[int]) -> Part:
    frames = ",".join(in_base64(screen(seed=seed).reduce(3), "JPEG") for seed in seeds)
    return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}


@contextlib.contextmanager
def service(role: str, port: int, cpus: Sequence[int], *flags: str) -> Iterator[str]:
    """Yields the address of a service that runs on those CPUs."""
    command = [sys.executable, "-m", "triptych_cli", role, *flags, "--port", str(port)]
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cpus)), *command, "--log-level", "error"]
    with subprocess.Popen(pinned, stdout=subprocess.DEVNULL) as process:
        try:
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


@contextlib.contextmanager
def stack(encoder_cpus: Sequence[int], llm_cpus: Sequence[int], **lookaheads: str) -> Iterator[httpx.Client]:
    """One encoder, and an LLM service of each name with that --encoder-lookahead-memory."""
    with contextlib.ExitStack() as services:
        encoder = services.enter_context(service("encoder", FIRST_PORT + 1, encoder_cpus, MODEL))
        llms = []
        for port, (name, memory) in enumerate(lookaheads.items(), FIRST_PORT + 2):
            flags = ["--encoder", encoder, "--served-model-name", name, "--encoder-lookahead-memory", memory]
            llms.append(services.enter_context(service("llm", port, llm_cpus, MODEL, *flags)))
        gateway = services.enter_context(service("gateway", FIRST_PORT, llm_cpus, "--llm", ",".join(llms)))
        http = services.enter_context(httpx.Client(base_url=f"http://{gateway}", timeout=600, trust_env=False))
        for name in lookaheads:
            warm_up(http, name)
        yield http


def warm_up(http: httpx.Client, model: str) -> None:
    deadline = time.monotonic() + 600
    while True:
        try:
            ask(http, [video([0]), QUESTION], "warm", model=model)
            return
        except httpx.HTTPError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def report(name: str, full: Reply, short: Reply) -> None:
    times = f"{full.first_token_s:5.2f} s -> {short.first_token_s:5.2f} s"
    ratio = full.first_token_s / short.first_token_s
    print(f"{name:20} {times} {ratio:5.2f}x  {short.reused_tiles} of {short.tiles} tiles reused", flush=True)


def hashing_s(num_tiles: int) -> float:
    """All that keying by pixels adds to a new image."""
    tiles = np.random.default_rng(0).integers(0, 256, (num_tiles, TILE_SIDE, TILE_SIDE, 3), np.uint8)
    started = time.perf_counter()
    for tile in tiles:
        tile_digest(tile, b"")
    return time.perf_counter() - started


def reuse(cpus: Sequence[int]) -> None:
    with stack(cpus, cpus, model="256MiB") as http:
        ask(http, [image(screen("09:41")), QUESTION], "session")
        edited = ask(http, [image(screen("09:42")), QUESTION], "session")
        resaved = ask(http, [image(screen("09:42"), compress_level=1), QUESTION], "session")
        full = ask(http, [image(screen("09:42")), QUESTION], "alone")
        assert edited.text == resaved.text == full.text and not full.reused_tiles
        report("an edited screenshot", full, edited)
        report("a file saved again", full, resaved)
        report("a blank margin", full, ask(http, [image(screen(lines=8)), QUESTION], "margin"))
        moving, still = (ask(http, [video(seeds), QUESTION], str(seeds)) for seeds in (range(6), [0] * 6))
        report("a still video", moving, still)
        added_s = hashing_s(full.tiles)
        print(f"hashing adds {added_s * 1e3:.1f} ms to a new image, or {added_s / full.first_token_s:.2%}")


def lookahead(encoder_cpus: Sequence[int], llm_cpus: Sequence[int]) -> None:
    """A long prompt, and then an image whose prompt is too long to be let in beside it."""
    long = [{"type": "text", "text": words(2000, 0)}]
    pictured = [image(screen().crop((0, 0, 1920, 900))), {"type": "text", "text": words(1000, 1)}]
    three_tiles = {"size": {"longest_edge": 2 * TILE_SIDE}}
    times = {}
    with stack(encoder_cpus, llm_cpus, ahead="256MiB", late="0") as http, ThreadPoolExecutor() as threads:
        for model in ("late", "ahead"):
            first = threads.submit(ask, http, long, model, model=model, max_tokens=1)
            time.sleep(0.2)
            second = ask(http, pictured, model, model=model, max_tokens=1, mm_processor_kwargs=three_tiles)
            times[model] = first.result().first_token_s, second.first_token_s
    for whose, late_s, ahead_s in zip(("long prompt", "image"), times["late"], times["ahead"], strict=True):
        print(f"asking ahead, the {whose:11} {late_s:5.2f} s -> {ahead_s:5.2f} s {late_s / ahead_s:5.2f}x")


def main() -> None:
    cpus = sorted(os.sched_getaffinity(0))
    half = len(cpus) // 2
    parts = {
        "reuse": lambda: reuse(cpus),
        "lookahead": lambda: lookahead(cpus[:half] or cpus, cpus[half:]),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="Default: all.")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
