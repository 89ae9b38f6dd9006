"""Races OpenAI-compatible servers, and prints the table of docs/performance.md. Ratios are to the last of them.

Start each with the same model, one tile an image and 2 GiB of KV cache, and wait until it answers:

    model=HuggingFaceTB/SmolVLM-256M-Instruct
    triptych serve $model --port 8000 --kv-cache-memory 2GiB &
    triptych serve $model --port 8001 --kv-cache-memory 2GiB --activations int8 &

    # With vLLM's CPU build, in an environment of its own. It ignores `detail`, so its copy is limited to one tile.
    hf download $model --exclude 'onnx/*' --local-dir one-tile
    sed -i 's/2048/512/' one-tile/preprocessor_config.json
    VLLM_CPU_KVCACHE_SPACE=2 VLLM_CPU_OMP_THREADS_BIND=0-$(($(nproc) - 1)) \\
        vllm serve one-tile --host 127.0.0.1 --port 8002 --dtype float32 --max-num-seqs 16 --max-model-len 4096 &

    python benchmarks/peers.py --limit $model \\
        Triptych=http://127.0.0.1:8000 int8=http://127.0.0.1:8001 vLLM=http://127.0.0.1:8002,$!

Where the processor has bfloat16, also race vLLM with that --dtype, beside --activations bfloat16.

In each round of a workload the servers take one turn each, with the same new prompts. A figure is the median over the
rounds, and a ratio the median of the rounds' own ratios; above 1 is better than the last server. Where servers count
different prompt tokens they did different work, so there is no ratio, and the exit status is 1.

A server that is given with its top process's PID is stopped between its turns, since it may spin on the cores. An idle
Triptych sleeps. The limit is for float32 on this machine's CPU, at the best speeds that were measured in the run.
"""

import argparse
import asyncio
import contextlib
import os
import random
import re
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

import aiohttp
import psutil
from least_time import LeastTime
from workloads import WORKLOADS, Client, Prompts, RaceError, Workload, check_status, text

REQUEST_TIMEOUT_S = 900


class Turn(NamedTuple):
    """What one server did in one round."""

    figure: float
    prompt_tokens: list[int]  # Of each request, ascending.


Round = list[Turn]  # Of each server.


class Server(NamedTuple):
    """A contestant, and the process to suspend while it is idle, if any."""

    name: str
    url: str
    pid: int | None = None

    async def take_turn(self, workload: Workload, seed: int) -> Turn:
        """Its connections are new, since a suspended server finds the old ones timed out."""
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S)) as session:
            async with session.get(f"{self.url}/v1/models") as response:
                await check_status(response)
                model = (await response.json())["data"][0]["id"]
            await Client(session, self.url, model).chat([text("Hello.")], 4)  # It wakes the server's threads.
            client = Client(session, self.url, model)
            return Turn(await workload.measure(client, Prompts(seed)), sorted(client.prompt_tokens))


async def warm_up(client: Client, prompts: Prompts) -> float:
    return (await client.chat([prompts.image(), text("Hello.")], 8)).first_token_s


@contextlib.contextmanager
def suspended(pid: int) -> Iterator[None]:
    """Stops a process and its descendants, and resumes them however the block ends."""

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


@contextlib.contextmanager
def all_suspended(servers: Iterable[Server]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for pid in filter(None, (server.pid for server in servers)):
            stack.enter_context(suspended(pid))
        yield


def play_round(workload: Workload, servers: Sequence[Server]) -> Round:
    seed = random.getrandbits(64)  # New in every run too, since the servers may outlive this script.
    turns = []
    for server in servers:
        try:
            with all_suspended(other for other in servers if other != server):
                turns.append(asyncio.run(server.take_turn(workload, seed)))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RaceError(f"no answer from {server.url}: {str(error) or 'timed out'}") from None
    return turns


def measure_peaks(least: LeastTime, servers: Sequence[Server]) -> None:
    import limits

    with all_suspended(servers):
        least.flop_per_s = max(least.flop_per_s, limits.peak_flop_per_s())
        least.bytes_per_s = max(least.bytes_per_s, limits.peak_bytes_per_s())


def did_equal_work(rounds: Sequence[Round]) -> bool:
    return all(turn.prompt_tokens == turns[-1].prompt_tokens for turns in rounds for turn in turns)


def rounded(value: float) -> str:
    """To three significant digits, or to a whole number from 100 on."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def cells(workload: Workload, rounds: Sequence[Round], least: LeastTime | None) -> list[str]:
    """Each server's figure, the ratios to the last, and the limit with the first server's share of it."""
    by_server = list(zip(*rounds, strict=True))
    figures = [median(turn.figure for turn in turns) for turns in by_server]
    row = [f"{rounded(figures[0])} {workload.unit}", *map(rounded, figures[1:])]
    for turns in by_server[:-1]:
        pairs = list(zip(turns, by_server[-1], strict=True))
        ratios = [workload.ratio(own.figure, peer.figure) for own, peer in pairs]
        verdict = f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
        row.append(verdict if did_equal_work([list(pair) for pair in pairs]) else "unequal prompt tokens")
    if not (least and workload.limit):
        return [*row, ""]
    limit = workload.limit(least, fmean(count for turn in by_server[0] for count in turn.prompt_tokens))
    return [*row, f"{rounded(limit)} ({workload.ratio(figures[0], limit):.0%})"]


def print_table(servers: Sequence[Server], results: dict[Workload, list[Round]], least: LeastTime | None) -> None:
    names = [server.name for server in servers]
    head = ["workload", *names, *(f"{name}: ratio (range)" for name in names[:-1]), f"limit ({names[0]}'s share)"]
    rows = [
        [f"`{workload.name}`: {workload.description}", *cells(workload, rounds, least)]
        for workload, rounds in results.items()
    ]
    for row in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(row), "|")
    if least:
        print(f"\nThe limit is at {least.flop_per_s / 1e9:.0f} GFLOP/s and {least.bytes_per_s / 1e9:.1f} GB/s.")


def read_server(argument: str) -> Server:
    if not (match := re.fullmatch(r"([^=]+)=(https?://[^,]+?)(?:/v1)?/?(?:,([1-9]\d*))?", argument)):
        raise argparse.ArgumentTypeError(f"{argument!r} is neither NAME=URL nor NAME=URL,PID")
    name, url, pid = match.groups()
    return Server(name, url, pid and int(pid))


def read_model(name: str) -> LeastTime:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(name)
    if config.model_type not in ("idefics3", "smolvlm"):
        raise argparse.ArgumentTypeError(f"only SmolVLM's operations are counted, and this is a {config.model_type}")
    return LeastTime(config)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", type=read_server, metavar="NAME=URL[,PID]")
    parser.add_argument("--rounds", type=int, default=3, help="of each workload (default: 3)")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--limit", type=read_model, metavar="MODEL", help="the served SmolVLM, whose limit to measure")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if len({server.url for server in arguments.servers}) < len(arguments.servers):
        parser.error("the URLs must differ, or a later turn would find its prompts cached")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):  # Like Ctrl-C, they must not leave a server suspended.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    results: dict[Workload, list[Round]] = {}
    status = 0
    try:
        play_round(Workload(warm_up, "s", ""), arguments.servers)
        for workload in map(WORKLOADS.__getitem__, arguments.only):
            if arguments.limit:
                measure_peaks(arguments.limit, arguments.servers)
            for number in range(1, arguments.rounds + 1):
                turns = play_round(workload, arguments.servers)
                results.setdefault(workload, []).append(turns)
                figures = ", ".join(rounded(turn.figure) for turn in turns)
                print(f"{workload.name}, round {number}: {figures} {workload.unit}", file=sys.stderr)
    except RaceError as error:
        print(f"peers.py: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = 130
    if results:
        print_table(arguments.servers, results, arguments.limit)
    return status or int(not all(map(did_equal_work, results.values())))


if __name__ == "__main__":
    sys.exit(main())
