"""Races two OpenAI-compatible servers, and prints the table of docs/performance.md.

Start both with the same model, one tile an image and 2 GiB of KV cache, and wait until they answer:

    triptych serve HuggingFaceTB/SmolVLM-256M-Instruct --port 8000 --kv-cache-memory 2GiB &

    # With vLLM's CPU build, in an environment of its own. It ignores `detail`, so its copy is limited to one tile.
    hf download HuggingFaceTB/SmolVLM-256M-Instruct --exclude 'onnx/*' --local-dir one-tile
    sed -i 's/2048/512/' one-tile/preprocessor_config.json
    VLLM_CPU_KVCACHE_SPACE=2 VLLM_CPU_OMP_THREADS_BIND=0-$(($(nproc) - 1)) \\
        vllm serve one-tile --host 127.0.0.1 --port 8001 --dtype float32 --max-num-seqs 16 --max-model-len 4096 &

    python benchmarks/peers.py http://127.0.0.1:8000 http://127.0.0.1:8001 --suspend-second $!

In each round of a workload the servers take one turn each, with the same new prompts. A server's figure is its median
over the rounds. The ratio is the median of the rounds' own ratios, and above 1 the first server is better. Where the
servers count different prompt tokens they did different work, so there is no ratio, and the exit status is 1.

An idle server may spin on the cores. --suspend-first and --suspend-second stop a process and its descendants during
the other server's turns. They need psutil, which comes with the dev extra.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import itertools
import json
import os
import random
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import aiohttp
from PIL import Image

PHOTOS = sorted((Path(__file__).resolve().parents[1] / "examples").glob("*.jpg"))
IMAGE_SIZE = (512, 384)
MAX_TRIM_PIXELS = 23
# Each is one token after a space, so that a prompt has about as many tokens as words.
NOUNS = (
    "house",
    "water",
    "mountain",
    "village",
    "paper",
    "horse",
    "morning",
    "island",
    "music",
    "road",
    "ship",
    "tree",
)
REQUEST_TIMEOUT_S = 900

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
    """Streams greedy chats from one server, and adds up the prompt tokens that the server counts."""

    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session = session
        self._url = url
        self._model = model
        self.prompt_tokens = 0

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
        self.prompt_tokens += usage["prompt_tokens"]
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
    streams = [await client.chat([prompts.image(), text("Describe this image.")], 2) for _ in range(5)]
    return median(stream.first_token_s for stream in streams)


async def seen_image(client: Client, prompts: Prompts) -> float:
    """The new text comes first, so a prefix cache cannot help, and a cache of embeddings can."""
    image = prompts.image()
    await client.chat([prompts.story(8), image], 2)
    streams = [await client.chat([prompts.story(8), image], 2) for _ in range(3)]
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
        log(f"stall: 256 tokens came in {len(story.chunks_at)} chunks, so a pause may span several tokens")
    return max(pauses_s(story))


@dataclass(frozen=True)
class Workload:
    """One row of the table."""

    measure: Callable[[Client, Prompts], Awaitable[float]]
    unit: str
    description: str

    @property
    def name(self) -> str:
        return self.measure.__name__

    def ratio(self, first: float, second: float) -> float:
        """Above 1 where the first figure is the better one."""
        return second / first if self.unit == "s" else first / second


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(decode_1, "tokens/s", "one stream of 128 tokens"),
        Workload(decode_16, "tokens/s", "16 such streams, prefill included"),
        Workload(first_token, "s", "a new image of one tile"),
        Workload(seen_image, "s", "a known image behind new text"),
        Workload(prefill, "s", "about 1,000 text tokens"),
        Workload(captions, "requests/min", "8 new images at once, 48 tokens each"),
        Workload(stall, "s", "a text stream's longest pause while two images arrive"),
    )
}


@dataclass(frozen=True)
class Turn:
    """What one server did in one round."""

    figure: float
    prompt_tokens: int


Round = tuple[Turn, Turn]


@dataclass(frozen=True)
class Server:
    """A contestant, and the process to suspend while it is idle, if any."""

    url: str
    pid: int | None

    async def take_turn(self, workload: Workload, seed: int) -> Turn:
        """Its connections are new, since a suspended server finds the old ones timed out."""
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S)) as session:
            async with session.get(f"{self.url}/v1/models") as response:
                await check_status(response)
                model = (await response.json())["data"][0]["id"]
            await Client(session, self.url, model).chat([Prompts(seed + 1).image(), text("Hello.")], 8)  # A warm-up.
            client = Client(session, self.url, model)
            return Turn(await workload.measure(client, Prompts(seed)), client.prompt_tokens)


@contextlib.contextmanager
def suspended(pid: int | None) -> Iterator[None]:
    """Stops a process and its descendants, and resumes them however the block ends."""
    if pid is None:
        yield
        return
    import psutil

    def resume(process: psutil.Process) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()

    with contextlib.ExitStack() as stack:
        try:
            root = psutil.Process(pid)
            tree = [root, *root.children(recursive=True)]
            if any(process.pid == os.getpid() for process in tree):
                raise RaceError(f"suspending process {pid} would suspend this script too")
            for process in tree:
                stack.callback(resume, process)
                process.suspend()
        except psutil.Error as error:
            raise RaceError(f"cannot suspend process {pid}: {error}") from None
        yield


def play_round(workload: Workload, first: Server, second: Server) -> Round:
    seed = random.getrandbits(64)  # New in every run too, since the servers may outlive this script.
    turns = []
    for server, idle in ((first, second), (second, first)):
        try:
            with suspended(idle.pid):
                turns.append(asyncio.run(server.take_turn(workload, seed)))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RaceError(f"no answer from {server.url}: {str(error) or 'timed out'}") from None
    return turns[0], turns[1]


def did_equal_work(rounds: list[Round]) -> bool:
    return all(first.prompt_tokens == second.prompt_tokens for first, second in rounds)


def rounded(value: float) -> str:
    """To three significant digits, or to a whole number from 100 on."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table_row(workload: Workload, rounds: list[Round]) -> str:
    by_server = list(zip(*rounds, strict=True))
    figures = [rounded(median(turn.figure for turn in turns)) for turns in by_server]
    if did_equal_work(rounds):
        ratios = [workload.ratio(first.figure, second.figure) for first, second in rounds]
        verdict = f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
    else:
        totals = [sum(turn.prompt_tokens for turn in turns) for turns in by_server]
        verdict = f"unequal work: {totals[0]:,} and {totals[1]:,} prompt tokens"
    return f"| `{workload.name}`: {workload.description} | {figures[0]} {workload.unit} | {figures[1]} | {verdict} |"


def log(message: str) -> None:
    print(message, file=sys.stderr)


def parse_arguments() -> argparse.Namespace:
    def base_url(url: str) -> str:
        return url.rstrip("/").removesuffix("/v1")

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=base_url, help="the first server's URL")
    parser.add_argument("second", type=base_url, help="the second server's URL")
    parser.add_argument("--rounds", type=int, default=3, help="of each workload (default: 3)")
    parser.add_argument("--only", default=",".join(WORKLOADS), help="workloads, with commas (default: %(default)s)")
    parser.add_argument("--suspend-first", type=int, metavar="PID", help="the first server's top process")
    parser.add_argument("--suspend-second", type=int, metavar="PID", help="the second server's top process")
    arguments = parser.parse_args()
    arguments.only = arguments.only.split(",")
    if unknown := [name for name in arguments.only if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if any(pid is not None and pid < 1 for pid in (arguments.suspend_first, arguments.suspend_second)):
        parser.error("a PID must be at least 1")
    if arguments.first == arguments.second:
        parser.error("the URLs must differ, or each second turn would find its prompts cached")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):  # Like Ctrl-C, they must not leave a server suspended.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    first = Server(arguments.first, arguments.suspend_first)
    second = Server(arguments.second, arguments.suspend_second)

    results: dict[Workload, list[Round]] = {WORKLOADS[name]: [] for name in arguments.only}
    status = 0
    try:
        for workload, rounds in results.items():
            for number in range(1, arguments.rounds + 1):
                rounds.append(play_round(workload, first, second))
                figures = " and ".join(rounded(turn.figure) for turn in rounds[-1])
                log(f"{workload.name}, round {number}: {figures} {workload.unit}")
    except RaceError as error:
        log(f"peers.py: {error}")
        status = 1
    except KeyboardInterrupt:
        status = 130

    if rows := [table_row(workload, rounds) for workload, rounds in results.items() if rounds]:
        print(
            f"| workload | {first.url} | {second.url} | ratio (range) |", "| --- | --- | --- | --- |", *rows, sep="\n"
        )
    return status or int(not all(map(did_equal_work, results.values())))


if __name__ == "__main__":
    sys.exit(main())
