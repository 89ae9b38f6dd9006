"""Checks /v1/capacity against a running stack: asks first, then applies that load.

    triptych serve --kv-cache-memory 256MiB &
    python benchmarks/capacity.py [--url http://127.0.0.1:8000] [--staggered] [WORKLOAD ...]

Each caller sends a new request when its last one ends. Only the middle of the run counts, where the load is steady.
"""

import argparse
import asyncio
import base64
import os
import random
import re
from statistics import fmean
from typing import Any, NamedTuple

import httpx

WORDS = ["river", "stone", "market", "window", "garden", "engine", "letter", "winter", "bridge", "forest"]
LEAST_MEASURED = 6  # Requests.


class Workload(NamedTuple):
    words: int
    output_tokens: int
    images: int
    callers: int  # Zero for as many as fit.

    @classmethod
    def parse(cls, text: str) -> "Workload":
        return cls(*map(int, text.split(",")))


WORKLOADS = [
    "24,8,1,2",
    "24,32,1,6",
    "300,300,1,0",
    "24,64,2,1",
    "24,8,0,2",
    "24,32,0,8",
    "100,200,0,0",
    "800,100,0,0",
    "2000,200,0,0",
]


def chat(workload: Workload) -> dict[str, Any]:
    files = [base64.b64encode(b"P5 448 448 255 " + os.urandom(448**2)).decode() for _ in range(workload.images)]
    content = [{"type": "image_url", "image_url": {"url": f"data:;base64,{file}", "detail": "low"}} for file in files]
    content.append({"type": "text", "text": " ".join(random.choices(WORDS, k=workload.words))})
    options = {"ignore_eos": True, "temperature": 0, "cache_salt": os.urandom(8).hex()}
    return {"messages": [{"role": "user", "content": content}], "max_tokens": workload.output_tokens, **options}


async def preemptions(client: httpx.AsyncClient) -> float:
    return sum(map(float, re.findall(r"num_preemptions_total\{.*\} (\S+)", (await client.get("/metrics")).text)))


async def steady_load(
    client: httpx.AsyncClient, workload: Workload, callers: int, interval_s: float
) -> list[dict[str, float]]:
    """The timings of the requests after the first round. The load goes on until the last of those has ended."""
    timings: list[dict[str, float]] = []

    async def call(number: int) -> None:
        await asyncio.sleep(number * interval_s)
        while len(timings) < callers + max(callers, LEAST_MEASURED):
            reply = await client.post("/v1/chat/completions", json=chat(workload))
            timings.append(reply.raise_for_status().json()["timings"])

    tasks = [asyncio.create_task(call(number)) for number in range(callers)]
    done, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in running:
        task.cancel()
    await asyncio.gather(*done)
    return timings[callers:]


async def check(client: httpx.AsyncClient, workload: Workload, staggered: bool) -> None:
    counted = (await client.post("/tokenize", json=chat(workload))).raise_for_status().json()
    text_tokens = counted["count"] - sum(item["tokens"] for item in counted["media"])
    query = {"prompt_tokens": text_tokens, "output_tokens": workload.output_tokens, "images": workload.images}
    query |= {"image_size": "448x448", "detail": "low"} | (
        {"concurrency": workload.callers} if workload.callers else {}
    )
    promised = (await client.get("/v1/capacity", params=query)).raise_for_status().json()
    callers = workload.callers or promised["max_concurrent_requests"]
    speed = promised["tokens_per_second_per_request"]
    first_ms = promised["first_token_ms"]
    round_s = workload.output_tokens / speed + first_ms / 1e3

    before = await preemptions(client)
    timings = await steady_load(client, workload, callers, round_s / callers if staggered else 0)
    real_speed = (workload.output_tokens - 1) / fmean(each["decode_ms"] for each in timings) * 1e3
    real_first_ms = fmean(each["first_token_ms"] for each in timings)
    print(
        f"{text_tokens} text + {workload.images} images in, {workload.output_tokens} out: {callers} at once, "
        f"{await preemptions(client) - before:.0f} preemptions; tokens/s predicted {speed:.1f}, measured "
        f"{real_speed:.1f} ({speed / real_speed - 1:+.0%}); first token predicted {first_ms:.0f} ms, "
        f"measured {real_first_ms:.0f} ({first_ms / real_first_ms - 1:+.0%})",
        flush=True,
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--staggered", action="store_true", help="start the callers at even intervals, not together")
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=",".join(Workload._fields))
    arguments = parser.parse_args()
    options = {"timeout": 900, "trust_env": False, "limits": httpx.Limits()}
    async with httpx.AsyncClient(base_url=arguments.url, **options) as client:
        for workload in map(Workload.parse, arguments.workloads):
            await check(client, workload, arguments.staggered)


if __name__ == "__main__":
    asyncio.run(main())
