"""Races compose.yaml's three services against `triptych serve`, on a machine with no Docker engine.

    sudo .venv/bin/python benchmarks/containers.py --only captions --rounds 7

The options are those of peers.py, which runs the race. The services run in namespaces, as namespaces.py describes, with
this Python environment for an image. Their health checks run at the file's interval during their own turns, without
what an engine spends to start each. It needs Compose's client, and the model in the hub's cache.

With an engine, start `docker compose up` and `triptych serve --port 8001`, and give both to peers.py.
"""

import contextlib
import multiprocessing
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from namespaces import Bridge, Container, read_services, started, this_machine, up

BENCHMARKS = Path(__file__).resolve().parent
SERVE_URL = "http://127.0.0.1:8000"
TICKS_PER_S = 10


def check_forever(containers: Iterable[Container]) -> None:
    def check(container: Container) -> None:
        interval_s = int(container.service["healthcheck"]["interval"].removesuffix("s"))
        while True:
            for _ in range(interval_s * TICKS_PER_S):  # One long sleep would run on while this process is suspended.
                time.sleep(1 / TICKS_PER_S)
            if not container.is_healthy():
                print(f"{container.name} failed a health check", file=sys.stderr)

    threads = [threading.Thread(target=check, args=(container,)) for container in containers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@contextlib.contextmanager
def health_checks(containers: Iterable[Container]) -> Iterator[int | None]:
    """Yields the process that runs them, for peers.py to suspend while another server has its turn."""
    process = multiprocessing.get_context("fork").Process(target=check_forever, args=(containers,))
    process.start()
    try:
        yield process.pid
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def serving(bridge: Bridge) -> Iterator[None]:
    """Runs `triptych serve` at SERVE_URL."""
    probe = bridge.on_host([sys.executable, "-c", f"import urllib.request as r; r.urlopen('{SERVE_URL}/health')"])
    with started(bridge.on_host(["env", "HF_HUB_OFFLINE=1", sys.executable, "-m", "triptych_cli", "serve"])) as process:
        while subprocess.run(probe, stderr=subprocess.DEVNULL).returncode:
            if process.poll() is not None:
                sys.exit(f"`triptych serve` exited with {process.returncode}")
            time.sleep(1)
        yield


def main() -> int:
    services = read_services(BENCHMARKS.parent / "compose.yaml")
    with (
        Bridge() as bridge,
        serving(bridge),
        up(services, this_machine(), bridge) as containers,
        health_checks(containers.values()) as checks_pid,
    ):
        servers = [f"Compose=http://{containers['gateway'].address}:8000,{checks_pid}", f"serve={SERVE_URL}"]
        race = [sys.executable, str(BENCHMARKS / "peers.py"), *servers, *sys.argv[1:]]
        return subprocess.run(bridge.on_host(race)).returncode


if __name__ == "__main__":
    sys.exit(main())
