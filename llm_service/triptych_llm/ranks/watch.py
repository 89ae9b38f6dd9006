"""Ends all ranks of a replica when one of them dies, freezes, is cut off or is stuck.

Each process sends a pulse along its links a few times a second. A link that closes or falls silent ends the replica,
as does a step in which no rank moves. A process that has stopped sending is killed by its own deadman timer.
"""

import contextlib
import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

from triptych_common.errors import StartupError
from triptych_common.telemetry import streams
from triptych_kernels import CannotLoad
from triptych_llm.ranks.deadman import DeadmanTimer
from triptych_llm.ranks.link import Link
from triptych_llm.worker import stages

logger = logging.getLogger(__name__)

_LONGEST_TICK_S = 0.25
_LOADING_TIMEOUT_S = 300.0  # Reading one tensor from a slow disk can hold the interpreter's lock for long.
_ECHO_S = 0.3  # A peer's death also shows as an error in a collective. By then its link has told the cause.
_EXIT_S = 15.0


class Pulse(NamedTuple):
    """What a rank, or any of several, has done since its last pulse."""

    has_work: bool = False  # It is within a step.
    has_moved: bool = False


class Watch:
    """One process's links: that towards rank 0, unless this is rank 0, and those to the ranks `below` it."""

    def __init__(self, rank: int, timeout_s: float, above: Link | None, below: Sequence[Link], logs: bool) -> None:
        """`logs` is for a machine's first rank, since the others write to the same place."""
        self.take_pulse: Callable[[], Pulse] = Pulse
        self.serving = threading.Event()
        self._rank = rank
        self.timeout_s = timeout_s
        self._tick_s = min(timeout_s / 20, _LONGEST_TICK_S)
        self._above = above
        self._pulses_below = dict.fromkeys(below, Pulse())
        self._links = [above, *below] if above else below
        self._logs = logs
        self._deadman = DeadmanTimer()
        self._ending = threading.Lock()  # Taken once, and kept.
        threading.Thread(target=self._beat, name="pulse", daemon=True).start()
        for link in self._links:
            threading.Thread(target=self._listen, args=(link,), name=link.peer, daemon=True).start()

    def begin_serving(self) -> None:
        """From now on, --peer-timeout holds on this rank and those below it."""
        self.serving.set()
        self._postpone_death()
        for link in self._pulses_below:
            link.send(serving=True)

    def ask_to_drain(self) -> None:
        """Has rank 0 stop as if it had got SIGTERM. Every rank works on until its requests have ended."""
        if self._above:
            self._above.send(drain=True)
        else:
            os.kill(os.getpid(), signal.SIGTERM)

    @contextlib.contextmanager
    def fatal(self) -> Iterator[None]:
        """A block that the ranks go through together. An error in it ends the replica, since they are out of step."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> NoReturn:
        """Ends the replica, for an error of this rank."""
        time.sleep(_ECHO_S)
        if self.serving.is_set():
            self._exit(f"rank {self._rank} failed: {one_line(error)}", error)
        logger.debug("rank %d cannot start", self._rank, exc_info=error)
        self._exit(f"rank {self._rank} cannot start: {stages.WARM_UP.explain(error) or one_line(error)}")

    def close(self, fault: str | None = None) -> None:
        """Ends the other ranks, cleanly unless there is a `fault`, and leaves this process running."""
        self._ending.acquire()
        self._deadman.cancel()
        self._end_others(fault)

    def _beat(self) -> None:
        moved_at = time.monotonic()
        with self.fatal():
            while not self._ending.locked():
                self._postpone_death()
                pulses = [self.take_pulse(), *self._pulses_below.values()]
                pulse = Pulse(any(each.has_work for each in pulses), any(each.has_moved for each in pulses))
                for link in self._links:
                    link.send(pulse=pulse)
                    self._check_since(link.heard_at, f"{link.peer} has been silent")
                if self._above or pulse.has_moved or not pulse.has_work or not self.serving.is_set():
                    moved_at = time.monotonic()
                self._check_since(moved_at, "a step has been stuck on all ranks")
                time.sleep(self._tick_s)

    def _time_left_s(self, spare_ticks: int) -> float:
        """The timeout, less the time that it takes to notice a fault and pass it on."""
        if not self.serving.is_set():
            return max(self.timeout_s, _LOADING_TIMEOUT_S)
        return self.timeout_s - spare_ticks * self._tick_s

    def _postpone_death(self) -> None:
        self._deadman.set(self._time_left_s(spare_ticks=2))

    def _check_since(self, since: float, what: str) -> None:
        if (waited_s := time.monotonic() - since) > self._time_left_s(spare_ticks=5):
            self._exit(f"{what} for {waited_s:.1f} s")

    def _listen(self, link: Link) -> None:
        with self.fatal():
            while message := link.receive():
                if "pulse" in message and link is not self._above:
                    self._pulses_below[link] = Pulse(*message["pulse"])
                elif "serving" in message:
                    self.begin_serving()
                elif "drain" in message:
                    self.ask_to_drain()
                elif "end" in message:
                    self._exit(message["end"])
        self._exit(link.how_lost())

    def _exit(self, fault: str | None, error: Exception | None = None) -> NoReturn:
        """Ends every rank. It cannot unwind, since the model's thread may wait for a collective for ever."""
        self._ending.acquire()
        if fault is None:
            self._deadman.cancel()
            logger.log(logging.INFO if self._logs else logging.DEBUG, "stopping, since machine 0 has stopped")
        elif self._logs or error:
            logger.error("the replica ends: %s", fault, exc_info=error)
        self._end_others(fault)
        streams.flush()
        os._exit(0 if fault is None else 1)

    def _end_others(self, fault: str | None) -> None:
        for link in self._links:
            link.send(end=fault)
        processes = [link.process for link in self._links if link.process]
        if fault is None:
            for process in processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_S)
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()  # A restart needs its memory.


def one_line(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0][:500]
    return line if isinstance(error, StartupError | CannotLoad) else f"{type(error).__name__}: {line}"
