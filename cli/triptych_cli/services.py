"""`triptych encoder`, `llm` and `gateway`, each of which runs one service in this process."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager

import uvloop

from triptych_cli import flags
from triptych_cli.process import DRAINING, configure_process, die_on_signals, unwind_on_signals
from triptych_common import network
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.settings import EncoderSettings, GatewaySettings, LlmSettings, ModelSettings, ServerSettings
from triptych_common.telemetry import streams

logger = logging.getLogger(__name__)

SUPERVISED = "_TRIPTYCH_SUPERVISED"
"""Set for a child of `triptych serve`. Its standard input gets a byte once the services that it calls are up, and
closes when the supervisor is gone."""

_called_services_up = threading.Event()


def encoder(texts: Mapping[str, str]) -> None:
    settings = flags.build(EncoderSettings, texts)
    _prepare("encoder", settings)
    checkpoint = _checkpoint(settings, settings.port)
    from triptych_encoder.server import running

    _run(running(settings, checkpoint), settings)


def llm(texts: Mapping[str, str]) -> None:
    settings = flags.build(LlmSettings, texts)
    _prepare("llm", settings)
    checkpoint = _checkpoint(settings, settings.port)
    from triptych_llm.server import running

    _run(running(settings, checkpoint, starts_with_encoder=bool(os.environ.get(SUPERVISED))), settings)


def gateway(texts: Mapping[str, str]) -> None:
    settings = flags.build(GatewaySettings, texts)
    _prepare("gateway", settings)
    from triptych_gateway.server import running

    if os.environ.get(SUPERVISED):  # An open port then means a stack that can answer.
        _called_services_up.wait()
    _run(running(settings), settings)


def _prepare(role: str, settings: ServerSettings) -> None:
    """Sets up logging and signals, and ties a supervised child's life to its supervisor's."""
    configure_process(role, settings.log_level)
    unwind_on_signals()
    if os.environ.get(SUPERVISED):
        threading.Thread(target=_follow_supervisor, daemon=True).start()


def _follow_supervisor() -> None:
    """Reads the supervisor's pipe, as SUPERVISED describes, and exits the process when it closes."""
    while os.read(sys.stdin.fileno(), 1):
        _called_services_up.set()
    streams.flush()
    os._exit(1)


def _checkpoint(settings: ModelSettings, port: int) -> Checkpoint:
    """Opens the checkpoint, after checking the port so that a taken one is found before a long download."""
    from triptych_common.models.hub import open_checkpoint

    network.bind(settings.host, port).close()
    return open_checkpoint(settings.model, settings.revision)


def _run(service: AbstractAsyncContextManager[int], settings: ServerSettings) -> None:
    """Runs a service until SIGINT or SIGTERM, and then drains it. Ctrl-C during the drain exits at once."""

    async def serve() -> None:
        stopped = asyncio.Event()

        def on_signal(number: int) -> None:
            if stopped.is_set() and number == signal.SIGINT:
                os._exit(128 + number)
            stopped.set()

        async with service:
            gc.freeze()  # A full collection would otherwise walk all of torch in the middle of a stream.
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
            await stopped.wait()
            if not os.environ.get(SUPERVISED):
                logger.info(DRAINING, settings.drain_timeout)

    die_on_signals()
    uvloop.run(serve())
