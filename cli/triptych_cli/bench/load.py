"""The load generator: a closed loop at a fixed concurrency, or an open loop at a fixed rate."""

import asyncio
from collections.abc import Callable, Sequence
from time import perf_counter

from triptych_cli.bench.client import Client
from triptych_cli.bench.record import Record
from triptych_cli.bench.spool import Body
from triptych_cli.bench.workload import Workload


async def offer(workload: Workload, bodies: Sequence[Body], ended: Callable[[Record], None]) -> None:
    """Sends every body, and calls `ended` with each record as soon as its request ends."""
    settings = workload.settings
    waiting = iter(bodies)

    async def one_after_another() -> None:
        for body in waiting:
            ended(await client.send(workload, body))

    async def arrive(body: Body, due: float) -> None:
        ended(await client.send(workload, body, due))

    async with Client(settings) as client, asyncio.TaskGroup() as tasks:
        if settings.rate:
            arrivals = workload.arrivals(settings.rate)
            origin = perf_counter()
            for body, arrival in zip(bodies, arrivals, strict=True):
                await asyncio.sleep(origin + arrival - perf_counter())
                tasks.create_task(arrive(body, origin + arrival))
        else:
            for _ in range(min(settings.concurrency or 1, len(bodies))):
                tasks.create_task(one_after_another())
