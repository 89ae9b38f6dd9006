"""Times a short request on a running stack: alone, and then again and again while one caller sends something heavy.

triptych serve &
python benchmarks/neighbours.py [--url http://127.0.0.1:8000] [--prompt-tokens 7500]
"""

import argparse
import asyncio
import os
import time
from statistics import median
from typing import Any

import httpx

CHAT = "/v1/chat/completions"
INTERVAL_S = 2.5


def chat(text: str, **fields: Any) -> dict[str, Any]:
    uncached = {"ignore_eos": True, "cache_salt": os.urandom(8).hex()}
    return {"messages": [{"role": "user", "content": text}], **uncached, **fields}


def heavy_loads(prompt_tokens: int) -> dict[str, tuple[str, list[dict[str, Any]]]]:
    """By name: a route, and the bodies that are sent to it at once."""
    prompts = {"prompt": [f"a {number}" for number in range(128)], "max_tokens": 60, "ignore_eos": True}
    return {
        "a long prompt": (CHAT, [chat(" river" * prompt_tokens, max_tokens=1)]),
        "128 choices": (CHAT, [chat("a", n=128, max_tokens=60, logprobs=True, top_logprobs=20)]),
        "a list of 128 prompts": ("/v1/completions", [prompts]),
        "40 texts far over the context": ("/tokenize", [chat("a " * 20 * prompt_tokens)] * 40),
    }


async def short_request_s(client: httpx.AsyncClient) -> float:
    started = time.perf_counter()
    (await client.post(CHAT, json=chat("hi", max_tokens=10))).raise_for_status()
    return time.perf_counter() - started


def report(name: str, times_s: list[float]) -> None:
    print(f"{name}: median {median(times_s):.2f} s, worst {max(times_s):.2f} s of {len(times_s)}", flush=True)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--prompt-tokens", type=int, default=7500)
    arguments = parser.parse_args()
    async with httpx.AsyncClient(base_url=arguments.url, timeout=900, trust_env=False) as client:
        report("alone", [await short_request_s(client) for _ in range(5)])
        for name, (route, bodies) in heavy_loads(arguments.prompt_tokens).items():
            load = asyncio.gather(*(client.post(route, json=body) for body in bodies))
            await asyncio.sleep(0.1)
            times_s = [await short_request_s(client)]
            while not (await asyncio.wait([load], timeout=INTERVAL_S))[0]:
                times_s.append(await short_request_s(client))
            report(f"beside {name} (status {load.result()[0].status_code})", times_s)


if __name__ == "__main__":
    asyncio.run(main())
