"""The child processes of `triptych serve`: starting, restarting and stopping them."""

import contextlib
import logging
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

from triptych_cli import flags, lineup, services
from triptych_cli.process import DRAINING, MODEL_LABEL, STOP_SIGNALS
from triptych_common.cpus import most_memory_bytes
from triptych_common.errors import StartupError
from triptych_common.settings import GIB

logger = logging.getLogger(__name__)

_POLL_S = 0.05
_EXIT_S = 20.0  # The time that the children have to flush their logs and exit, on top of the drain.
_MAX_RESTARTS = 3
_STEADY_S = 300.0  # A service that lives this long starts its count of restarts again.
_CALLERS_FIRST = ("gateway", "llm", "encoder")


class _Child:
    """One service's process. Its settings go through the environment, so that no key shows in the process list."""

    def __init__(self, role: str, texts: Mapping[str, str], label: str) -> None:
        self.role = role
        self.restarts = 0
        self._title = f"the {role} service" + (f" of {label}" if label else "")
        already_read = flags.launch_variables(lineup.SERVER_FIELDS)
        self._environment = {name: value for name, value in os.environ.items() if name not in already_read}
        self._environment |= {flags.variable(name): text for name, text in texts.items()}
        self._environment |= {services.SUPERVISED: "1", MODEL_LABEL: label, "HF_HUB_OFFLINE": "1"}
        self._start()

    def release(self) -> None:
        """Tells the child, through its standard input, that the services it calls are up."""
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # Its death is noticed elsewhere.
            self.process.stdin.write(b"\n")

    def death(self) -> str | None:
        """A message that says how the process ended, or None while it runs."""
        if (status := self.process.poll()) is None:
            return None
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
        return f"{self._title} {how}"

    def restart(self) -> None:
        """Starts a dead child again, or raises StartupError if it has died too often in a row."""
        self.restarts = 1 if time.monotonic() - self._started_at > _STEADY_S else self.restarts + 1
        if self.restarts > _MAX_RESTARTS:
            raise StartupError(f"{self.death()}, after {_MAX_RESTARTS} restarts in a row")
        logger.warning("%s; starting it again", self.death())
        self.process.communicate()  # Closes its pipe.
        self._start()
        self.release()

    def _start(self) -> None:
        self._started_at = time.monotonic()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "triptych_cli", self.role],
            env=self._environment,
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which then stops them.
        )


def _lack_of_memory() -> str:
    """The likely cause of a SIGKILL. Linux grants memory that it does not have, and so a service sees no error."""
    if (limit_bytes := most_memory_bytes()) == math.inf:
        return ""
    return (
        f", which is what Linux does when memory runs out: there is {limit_bytes / GIB:.4g} GiB here; try a higher "
        "limit for a container, a quantized checkpoint, --quantization int8 or, on a CPU, a lower --kv-cache-memory"
    )


class Children:
    """The supervised services."""

    def __init__(self, drain_s: float) -> None:
        self._children: list[_Child] = []
        self._drain_s = drain_s
        self._serving = False

    def start(self, role: str, texts: Mapping[str, str], label: str = "") -> None:
        """Starts the subcommand `role`, with the text of each setting by name. `label` names its model in the log."""
        self._children.append(_Child(role, texts, label))

    def release(self) -> None:
        """Tells every child that the services it calls are up. The gateway waits for this to open its port."""
        for child in self._children:
            child.release()

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Polls `ready` during start-up. A child's death is fatal then, since a restart would only repeat it."""
        while not ready():
            for child in self._children:
                if child.process.poll() == 1:
                    sys.exit(1)  # The child has printed the cause.
                if child.process.poll() == -signal.SIGKILL:
                    raise StartupError(f"{child.death()} as it started{_lack_of_memory()}")
                if death := child.death():
                    raise StartupError(death)
            time.sleep(_POLL_S)

    def keep_alive(self, until_clean_exit: bool = False) -> NoReturn:
        """Restarts any child that dies, until a signal, too many deaths or maybe a status of 0 raise an exception."""
        self._serving = True
        while True:
            time.sleep(2 * _POLL_S)
            for child in self._children:
                if not child.death():
                    continue
                if until_clean_exit and child.process.returncode == 0:
                    self._serving = False
                    sys.exit(0)
                child.restart()

    def close(self) -> None:
        """Stops the children, callers first so that their requests can finish. Ctrl-C meanwhile kills them all."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._kill if number == signal.SIGINT else signal.SIG_IGN)
        if self._serving and sys.exc_info()[0] is SystemExit:
            logger.info(DRAINING, self._drain_s)
        deadline = time.monotonic() + self._drain_s + _EXIT_S
        for child in sorted(self._children, key=lambda child: _CALLERS_FIRST.index(child.role)):
            child.process.terminate()
            try:
                child.process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()

    def _kill(self, *_: object) -> None:
        for child in self._children:
            child.process.kill()
