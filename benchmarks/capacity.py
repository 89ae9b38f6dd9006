"""Checks /v1/capacity against a running stack: asks first, then applies that load.

    triptych serve --kv-cache-memory 256MiB &
    python benchmarks/capacity.py [--url http://127.0.0.1:8000]

Each caller sends a new request when its last one ends. Only the middle of the run counts, where the load is steady.
"""

import argparse
import asyncio
import base64
import os
import random
import re
from statistics import median
from typing import Any

import httpx

WORKLOADS = [(100, 200, 0), (800, 100, 0), (2000, 200, 0), (300, 300, 1)]  # Text tokens, output tokens, images.
WORDS = ["river", "stone", "market", "window", "garden", "engine", "letter", "winter", "bridge", "forest"]
ROUNDS = 3


def chat(words: int, output_tokens: int, images: int) -> dict[str, Any]:
    files = [base64.b64encode(b"P5 448 448 255 " + os.urandom(448**2)).decode() for _ in range(images)]
    content = [{"type": "image_url", "image_url": {"url": f"data:;base64,{file}", "detail": "low"}} for file in files]
    content.append({"type": "text", "text": " ".join(random.choices(WORDS, k=words))})
    options = {"max_tokens": output_tokens, "ignore_eos": True, "temperature": 0, "cache_salt": os.urandom(8).hex()}
    return {"messages": [{"role": "user", "content": content}], **options}


async def preemptions(client: httpx.AsyncClient) -> float:
    return sum(map(float, re.findall(r"num_preemptions_total\{.*\} (\S+)", (await client.get("/metrics")).text)))


async def check(client: httpx.AsyncClient, words: int, output_tokens: int, images: int) -> None:
    counted = (await client.post("/tokenize", json=chat(words, output_tokens, images))).raise_for_status().json()
    text_tokens = counted["count"] - sum(item["tokens"] for item in counted["media"])
    query = {"prompt_tokens": text_tokens, "output_tokens": output_tokens, "images": images, "image_size": "448x448"}
    promised = (await client.get("/v1/capacity", params=query | {"detail": "low"})).raise_for_status().json()
    callers, speed = promised["max_concurrent_requests"], promised["tokens_per_second_per_request"]
    before = await preemptions(client)

    async def call(number: int) -> list[dict[str, float]]:
        await asyncio.sleep(number / callers * (output_tokens / speed + promised["first_token_ms"] / 1e3))
        bodies = (chat(words, output_tokens, images) for _ in range(ROUNDS))
        replies = [(await client.post("/v1/chat/completions", json=body)).raise_for_status() for body in bodies]
        return [reply.json()["timings"] for reply in replies[1:-1]]

    timings = [each for own in await asyncio.gather(*map(call, range(callers))) for each in own]
    measured = median((output_tokens - 1) / each["decode_ms"] * 1e3 for each in timings)
    print(
        f"{text_tokens} text + {images} images in, {output_tokens} out: {callers} at once, "
        f"{await preemptions(client) - before:.0f} preemptions; tokens/s predicted {speed:.1f}, measured "
        f"{measured:.1f} ({speed / measured - 1:+.0%}); first token predicted {promised['first_token_ms']:.0f} ms, "
        f"measured {median(each['first_token_ms'] for each in timings):.0f}",
        flush=True,
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    options = {"timeout": 900, "trust_env": False, "limits": httpx.Limits()}
    async with httpx.AsyncClient(base_url=parser.parse_args().url, **options) as client:
        for workload in WORKLOADS:
            await check(client, *workload)


if __name__ == "__main__":
    asyncio.run(main())
