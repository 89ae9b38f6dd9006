"""The environment, logging and signals of a process that runs models."""

import logging
import os
import signal
import sys

from triptych_common.telemetry import streams
from triptych_common.telemetry.logs import name_the_request

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
DRAINING = "stopping; open requests have %g s to end, and Ctrl-C ends them now"

MODEL_LABEL = "_TRIPTYCH_MODEL_LABEL"
"""Names the model of a child of `triptych serve`, if there are several."""

_SERVERS = ("serve", "encoder", "llm", "gateway")
_ENVIRONMENT = {
    # An idle OpenMP thread spins across the gaps within a step, then sleeps, so the other service gets its core.
    "GOMP_SPINCOUNT": "10000",
    "KMP_BLOCKTIME": "1",
    "OPENBLAS_NUM_THREADS": "1",  # numpy's own pool would only sit beside torch's.
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "GRPC_VERBOSITY": "NONE",
}


def configure_process(role: str, log_level: str, usage_log: str | None = None) -> None:
    """Sets environment defaults and logging. Call it before importing torch or grpc, which read them once.

    It raises StartupError if `usage_log`, the path of --usage-log, cannot be opened.
    """
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if role in _SERVERS:
        streams.queue_standard_error()
    if role in ("llm", "gateway"):  # They write the usage log.
        streams.open_usage_log(usage_log)
    elif role == "serve":  # Its children would find out only after the download.
        streams.check_usage_log(usage_log)
    elif role == "encoder":  # Under `triptych serve` it shares standard output with them.
        streams.divert_standard_output()
    handler = logging.StreamHandler()
    handler.addFilter(name_the_request)
    line = f"%(asctime)s {role:7} %(levelname)s {model_prefix().replace('%', '%%')}%(message)s%(request)s"
    logging.basicConfig(format=line, datefmt="%H:%M:%S", handlers=[handler, streams.FlushOnCritical()])
    for package in ("common", "kernels", "encoder", "llm", "gateway", "cli"):
        logging.getLogger(f"triptych_{package}").setLevel(log_level.upper())


def model_prefix() -> str:
    """What this process's messages start with, so that those of several models can be told apart."""
    return f"[{label}] " if (label := os.environ.get(MODEL_LABEL)) else ""


def unwind_on_signals() -> None:
    """Makes a stop signal raise SystemExit, so that partial downloads and child processes are cleaned up."""
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup keeps its meaning.
            signal.signal(number, lambda *_: sys.exit(0))


def die_on_signals() -> None:
    """Makes a stop signal end the process at once.

    This suits the time while a model loads: there is nothing to clean up, and an exception would wait for the loading
    thread.
    """
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
