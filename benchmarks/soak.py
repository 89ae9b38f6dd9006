"""Sends a tiny model thousands of mixed requests, with bad input and cancels, and checks that nothing piles up.

    python benchmarks/soak.py [--requests 4000] [--clients 16]

It starts its own stack, with caches so small that they keep evicting and a KV cache so small that it preempts. It
exits with 1 if a request ends wrongly, a block stays held, or a service's memory grows over the second half.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import httpx
import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from triptych_common import network
from triptych_common.settings import MIB

TRIPTYCH = [sys.executable, "-m", "triptych_cli"]
FLAGS = ["--device", "cpu", "--kv-cache-memory", "512KiB", "--embedding-cache-memory", "256KiB"]
FLAGS += ["--min-output-tokens", "8", "--max-num-seqs", "8", "--max-num-queued-reqs", "8", "--log-level", "warning"]
ROUNDS, PICTURES, ALLOWED_GROWTH_MIB = 8, 200, 8
HELD = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "queued_bytes")
HELD += ("encoder_queue_tiles", "encoder_queued_bytes", "http_requests_open")
KINDS = {"text": 3, "image": 5, "cancelled": 3, "bad image": 1, "bad field": 1, "too long": 1}

Json = dict[str, Any]


def picture(rng: random.Random) -> bytes:
    size, buffer = (rng.randint(1, 200), rng.randint(1, 200)), io.BytesIO()
    Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1])).save(buffer, rng.choice(("PNG", "JPEG")))
    return buffer.getvalue()


def chat(kind: str, rng: random.Random, pictures: list[bytes]) -> Json:
    files = [] if kind == "text" else rng.sample(pictures, rng.randint(1, 2))
    if kind == "bad image":
        files[-1] = rng.choice((files[-1][:40], rng.randbytes(500)))
    urls = [f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files]
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": rng.choice(("low", "high"))}} for url in urls]
    text = rng.randbytes(3000 if kind == "too long" else rng.randint(1, 30)).hex()
    return {
        "messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}],
        "max_tokens": 200 if kind == "cancelled" else rng.randint(1, 24),
        "temperature": -1 if kind == "bad field" else rng.choice((0, 1)),
        "ignore_eos": True,
        "stream": rng.random() < 0.5,
    }


async def outcome(http: httpx.AsyncClient, kind: str, body: Json, patience_s: float) -> str:
    try:
        async with asyncio.timeout(patience_s if kind == "cancelled" else None):
            response = await http.post("/v1/chat/completions", json=body)
    except TimeoutError:
        return "cancelled"
    if response.status_code == 429:
        return "queue full"
    if kind in ("bad image", "bad field", "too long"):
        return "refused" if response.status_code == 400 else f"WRONG: {kind} got {response.status_code}"
    whole = response.text.endswith("data: [DONE]\n\n") if body["stream"] else response.status_code == 200
    return "answered" if whole else f"WRONG: {kind} ended with {response.text[-200:]!r}"


async def totals(http: httpx.AsyncClient) -> Counter[str]:
    sums: Counter[str] = Counter()
    for family in text_string_to_metric_families((await http.get("/metrics")).text):
        for sample in family.samples:
            sums[sample.name.removeprefix("triptych:")] += sample.value
    return sums


async def still_held(http: httpx.AsyncClient) -> Json:
    """After the last cancels have had time to arrive."""
    for _ in range(100):
        sums = await totals(http)
        if not (held := {name: sums.get(name, "missing") for name in HELD if sums.get(name) != 0}):
            break
        await asyncio.sleep(0.1)
    return held


async def soak(url: str, serve: psutil.Process, requests: int, clients: int) -> list[str]:
    """Returns what went wrong."""
    rng, outcomes, faults, history = random.Random(0), Counter[str](), [], []
    pictures = [picture(rng) for _ in range(PICTURES)]
    services = {child.cmdline()[-1]: child for child in serve.children()}

    async def client(kinds: Iterator[str]) -> None:
        for kind in kinds:
            outcomes[await outcome(http, kind, chat(kind, rng, pictures), rng.uniform(0, 0.7) ** 2)] += 1

    print(f"{'requests':>8}{''.join(f'{role:>10}' for role in services)}   (resident MiB)")
    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
        for _ in range(ROUNDS):
            kinds = iter(rng.choices(list(KINDS), list(KINDS.values()), k=-(-requests // ROUNDS)))
            await asyncio.gather(*(client(kinds) for _ in range(clients)))
            faults += [f"{name} is {value} when idle" for name, value in (await still_held(http)).items()]
            history.append({role: process.memory_info().rss / MIB for role, process in services.items()})
            print(f"{outcomes.total():8}{''.join(f'{size:10.1f}' for size in history[-1].values())}", flush=True)
        print(f"{dict(outcomes)}, {(await totals(http))['num_preemptions_total']:g} preemptions")
    for role in services:
        if (growth := history[-1][role] - history[ROUNDS // 2 - 1][role]) > ALLOWED_GROWTH_MIB:
            faults.append(f"the {role} grew by {growth:.1f} MiB over the second half")
    return faults + [name for name in outcomes if name.startswith("WRONG")]


@contextlib.contextmanager
def serving() -> Iterator[tuple[str, psutil.Process]]:
    with network.bind("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*TRIPTYCH, "tiny", "smolvlm", folder], check=True, stdout=subprocess.DEVNULL)
        serve = psutil.Popen([*TRIPTYCH, "serve", folder, "--port", str(port), *FLAGS], stdout=subprocess.DEVNULL)
        try:
            while not is_up(url := f"http://127.0.0.1:{port}"):
                if serve.poll() is not None:
                    sys.exit("the stack did not start")
                time.sleep(0.2)
            yield url, serve
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                serve.terminate()
            serve.wait()


def is_up(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).json()["status"] == "ok"
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=4000)
    parser.add_argument("--clients", type=int, default=16)
    arguments = parser.parse_args()
    with serving() as (url, serve):
        faults = asyncio.run(soak(url, serve, arguments.requests, arguments.clients))
    if faults:
        sys.exit("\n".join(faults))
    print("Memory is flat, and every block was free after each round.")


if __name__ == "__main__":
    main()
