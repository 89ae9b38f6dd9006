"""The workloads that peers.py races, for any OpenAI-compatible server."""

import asyncio
import base64
import io
import itertools
import json
import random
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import aiohttp
from least_time import LeastTime
from PIL import Image

PHOTOS = sorted((Path(__file__).resolve().parents[1] / "examples").glob("*.jpg"))
IMAGE_SIZE = (512, 384)
MAX_TRIM_PIXELS = 23
# Each is one token after a space, so that a prompt has about as many tokens as words.
NOUNS = ("house", "water", "mountain", "village", "paper", "horse", "morning", "island", "music", "road", "ship")

Part = dict[str, Any]


class RaceError(Exception):
    """The race cannot go on. The message is for the user."""


class Prompts:
    """Content that no cache has seen. Two of one seed give the same content."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def story(self, words: int) -> Part:
        """A request for a long answer, behind that many random words."""
        return text(" ".join(self._random.choices(NOUNS, k=words)) + ". Tell a long tale about them.")

    def image(self) -> Part:
        """An example photo with a random strip trimmed from each side, at the size of one tile."""
        left, top, right, bottom = self._random.choices(range(MAX_TRIM_PIXELS + 1), k=4)
        file = io.BytesIO()
        with Image.open(self._random.choice(PHOTOS)) as photo:
            box = (left, top, photo.width - right, photo.height - bottom)
            photo.resize(IMAGE_SIZE, box=box).save(file, "JPEG", quality=90)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def text(content: str) -> Part:
    return {"type": "text", "text": content}


@dataclass
class Stream:
    """One answer's timing, in seconds of `perf_counter`."""

    sent_at: float = 0
    chunks_at: list[float] = field(default_factory=list)
    begun: asyncio.Event = field(default_factory=asyncio.Event)  # Also set if the request fails.

    @property
    def first_token_s(self) -> float:
        return self.chunks_at[0] - self.sent_at


class Client:
    """Streams greedy chats from one server, and keeps the prompt tokens that the server counts for each."""

    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session = session
        self._url = url
        self._model = model
        self.prompt_tokens: list[int] = []

    async def chat(self, parts: list[Part], output_tokens: int, stream: Stream | None = None) -> Stream:
        """Asks for exactly `output_tokens`. A caller that gives `stream` can watch it fill."""
        stream = stream or Stream()
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": parts}],
            "temperature": 0,
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        usage = {}
        stream.sent_at = perf_counter()
        try:
            async with self._session.post(f"{self._url}/v1/chat/completions", json=body) as response:
                await check_status(response)
                async for line in response.content:
                    data = line.removeprefix(b"data:").strip()
                    if not data.startswith(b"{"):
                        continue
                    event = json.loads(data)
                    if "error" in event:
                        raise RaceError(f"{self._url} ended a stream with {event['error']}")
                    usage = event.get("usage") or usage
                    if any(map(shows_progress, event.get("choices") or ())):
                        stream.chunks_at.append(perf_counter())
                        stream.begun.set()
        finally:
            stream.begun.set()
        if not stream.chunks_at or usage.get("completion_tokens") != output_tokens:
            raise RaceError(f"{self._url} was asked for {output_tokens} tokens, and reported the usage {usage}")
        self.prompt_tokens.append(usage["prompt_tokens"])
        return stream


def shows_progress(choice: dict[str, Any]) -> bool:
    """Whether it has text or ends the answer, whose last tokens may have no text."""
    return bool(choice.get("finish_reason") or choice["delta"].get("content"))


async def check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise RaceError(f"{response.url} answered with HTTP {response.status}: {(await response.text())[:300]}")


def pauses_s(stream: Stream) -> list[float]:
    """The times between a stream's chunks."""
    if len(stream.chunks_at) < 2:
        raise RaceError("an answer came as one chunk, so its tokens cannot be timed")
    return [later - earlier for earlier, later in itertools.pairwise(stream.chunks_at)]


async def first_token(client: Client, prompts: Prompts) -> float:
    streams = [await client.chat([prompts.image(), text("Describe this image.")], 2) for _ in range(3)]
    return median(stream.first_token_s for stream in streams)


async def seen_image(client: Client, prompts: Prompts) -> float:
    """The new text comes first, so a prefix cache cannot help, and a cache of embeddings can."""
    image = prompts.image()
    await client.chat([prompts.story(8), image], 2)
    streams = [await client.chat([prompts.story(8), image], 2) for _ in range(5)]
    return median(stream.first_token_s for stream in streams)


async def prefill(client: Client, prompts: Prompts) -> float:
    streams = [await client.chat([prompts.story(1000)], 2) for _ in range(3)]
    return median(stream.first_token_s for stream in streams)


async def decode_1(client: Client, prompts: Prompts) -> float:
    """The clock starts at the first token, which is therefore not counted."""
    streams = [await client.chat([prompts.story(16)], 128) for _ in range(3)]
    return median((128 - 1) / sum(pauses_s(stream)) for stream in streams)


async def all_at_once_s(client: Client, chats: list[list[Part]], output_tokens: int) -> float:
    started_at = perf_counter()
    await asyncio.gather(*(client.chat(parts, output_tokens) for parts in chats))
    return perf_counter() - started_at


async def decode_16(client: Client, prompts: Prompts) -> float:
    chats = [[prompts.story(16)] for _ in range(16)]
    return len(chats) * 128 / await all_at_once_s(client, chats, 128)


async def captions(client: Client, prompts: Prompts) -> float:
    chats = [[prompts.image(), text("Describe this image in detail.")] for _ in range(8)]
    return len(chats) * 60 / await all_at_once_s(client, chats, 48)


async def stall(client: Client, prompts: Prompts) -> float:
    story = Stream()
    questions = [[prompts.image(), text("What is this?")] for _ in range(2)]

    async def interrupt() -> None:
        await story.begun.wait()
        await all_at_once_s(client, questions, 2)

    await asyncio.gather(client.chat([prompts.story(16)], 256, story), interrupt())
    if len(story.chunks_at) < 0.9 * 256:
        print(f"stall: 256 tokens came in {len(story.chunks_at)} chunks, so a pause may span several", file=sys.stderr)
    return max(pauses_s(story))


@dataclass(frozen=True)
class Workload:
    """One row of the table. `limit` gives the best figure that a machine allows, from a prompt's tokens."""

    measure: Callable[[Client, Prompts], Awaitable[float]]
    unit: str
    description: str
    limit: Callable[[LeastTime, float], float] | None = None

    @property
    def name(self) -> str:
        return self.measure.__name__

    def ratio(self, first: float, second: float) -> float:
        """Above 1 where the first figure is the better one."""
        return second / first if self.unit == "s" else first / second


def first_token_limit(least: LeastTime, tokens: float) -> float:
    return least.tiles_s() + least.prefill_s(tokens)


def decode_1_limit(least: LeastTime, tokens: float) -> float:
    return (128 - 1) / least.decode_s(tokens, 128)


def decode_16_limit(least: LeastTime, tokens: float) -> float:
    return 16 * 128 / (least.prefill_s(tokens, 16) + least.decode_s(tokens, 128, 16))


def captions_limit(least: LeastTime, tokens: float) -> float:
    return 8 * 60 / (least.tiles_s(8) + least.prefill_s(tokens, 8) + least.decode_s(tokens, 48, 8))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(first_token, "s", "a new image of one tile", first_token_limit),
        Workload(seen_image, "s", "a known image behind new text", LeastTime.prefill_s),
        Workload(prefill, "s", "about 1,000 text tokens", LeastTime.prefill_s),
        Workload(decode_1, "tokens/s", "one stream of 128 tokens", decode_1_limit),
        Workload(decode_16, "tokens/s", "16 such streams, prefill included", decode_16_limit),
        Workload(captions, "requests/min", "8 new images at once, 48 tokens each", captions_limit),
        Workload(stall, "s", "a text stream's longest pause while two images arrive"),
    )
}
