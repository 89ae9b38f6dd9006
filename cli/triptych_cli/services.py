"""`triptych encoder`, `llm` and `gateway`, each of which runs one service in this process."""

import argparse
import asyncio
import atexit
import gc
import logging
import os
import signal
import sys
import threading
from contextlib import AbstractAsyncContextManager
from typing import NoReturn, TypeVar

import uvloop

from triptych_cli import flags, preflight
from triptych_cli.process import DRAINING, configure_process, die_on_signals, unwind_on_signals
from triptych_common import network
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of
from triptych_common.settings import EncoderSettings, GatewaySettings, LlmSettings, ModelSettings, ServerSettings
from triptych_common.telemetry import streams
from triptych_llm.ranks.placement import check_placement
from triptych_llm.serving.capacity.planning.deployment import Deployment

logger = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=ServerSettings)
OfModel = TypeVar("OfModel", bound=ModelSettings)

SUPERVISED = "_TRIPTYCH_SUPERVISED"
"""Set for a child of `triptych serve`. Its standard input gets a byte once the services that it calls are up, and
closes when the supervisor is gone."""

_called_services_up = threading.Event()


def encoder(arguments: argparse.Namespace) -> None:
    settings = _prepare("encoder", EncoderSettings, arguments)
    settings, checkpoint = _open_model(settings, settings.port, tower_only=True)
    if settings.idle_if_text_only and not family_of(checkpoint).processor:
        from triptych_encoder.idle import running
    else:
        from triptych_encoder.server import running

    _run(running(settings, checkpoint), settings)


def llm(arguments: argparse.Namespace) -> None:
    settings = _prepare("llm", LlmSettings, arguments)
    check_placement(settings)
    settings, checkpoint = _open_model(settings, (settings.health_port or 0) if settings.node_rank else settings.port)
    from triptych_llm.server import run_headless, running

    if settings.node_rank:
        die_on_signals()
        run_headless(settings, checkpoint)
    service = running(settings, checkpoint, starts_with_encoder=bool(os.environ.get(SUPERVISED)))
    if settings.tensor_parallel_size == 1:
        _run(service, settings)
        return
    # NCCL's teardown would wait for the graphs and the ranks that used it, so neither way out may reach it.
    atexit.register(_exit_at_once, 1)  # After an error, which has been printed by then.
    _run(service, settings)
    _exit_at_once(0)


def gateway(arguments: argparse.Namespace) -> None:
    settings = _prepare("gateway", GatewaySettings, arguments)
    from triptych_gateway.server import running

    if os.environ.get(SUPERVISED):  # An open port then means a stack that can answer.
        _called_services_up.wait()
    _run(running(settings), settings)


def _prepare(role: str, kind: type[Settings], arguments: argparse.Namespace) -> Settings:
    """Reads the settings, sets up logging and signals, and ties a supervised child's life to its supervisor's."""
    launch = flags.read_launch(arguments)
    settings = flags.build(kind, launch.texts)
    configure_process(role, settings.log_level, getattr(settings, "usage_log", None))  # The encoder has none.
    unwind_on_signals()
    if os.environ.get(SUPERVISED):
        threading.Thread(target=_follow_supervisor, daemon=True).start()
    else:  # A supervisor has logged them.
        launch.log_warnings()
    return settings


def _follow_supervisor() -> None:
    """Reads the supervisor's pipe, as SUPERVISED describes, and exits the process when it closes."""
    while os.read(sys.stdin.fileno(), 1):
        _called_services_up.set()
    _exit_at_once(1)


def _exit_at_once(status: int) -> NoReturn:
    streams.flush()
    os._exit(status)


def _open_model(settings: OfModel, port: int, tower_only: bool = False) -> tuple[OfModel, Checkpoint]:
    """Opens the checkpoint. A taken port, an unusable card and too large a decoder are found before the download."""
    from triptych_common.models.adapters import resolve_model
    from triptych_common.models.hub import download_weights

    network.bind(settings.host, port).close()
    settings, checkpoint = resolve_model(settings)
    if isinstance(settings, LlmSettings):
        preflight.check([Deployment(settings, checkpoint)])
    else:
        preflight.check_devices([settings.device])
    if family_of(checkpoint).processor or not tower_only:
        download_weights(settings, checkpoint, tower_only)
    return settings, checkpoint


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
            if "triton" in sys.modules:  # Its bindings would report what stays frozen as leaked.
                atexit.register(gc.unfreeze)
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
            await stopped.wait()
            if not os.environ.get(SUPERVISED):
                logger.info(DRAINING, settings.drain_timeout)

    die_on_signals()
    uvloop.run(serve())
