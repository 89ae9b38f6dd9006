"""Runs one service in this process."""

import gc
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager

import uvloop

from triptych_cli import flags
from triptych_cli.process import configure_process, die_on_signals, print_usage_lines, unwind_on_signals
from triptych_common import network
from triptych_common.checkpoint import Checkpoint
from triptych_common.settings import EncoderSettings, GatewaySettings, LlmSettings, ModelSettings, ServerSettings

SUPERVISED = "_TRIPTYCH_SUPERVISED"
"""Set for a child of `triptych serve`, whose standard input closes when the supervisor is gone."""


def encoder(texts: Mapping[str, str]) -> None:
    settings = flags.build(EncoderSettings, texts)
    _prepare("encoder", settings)
    checkpoint = _checkpoint(settings, settings.port)
    from triptych_encoder.server import running

    _run(running(settings, checkpoint))


def llm(texts: Mapping[str, str]) -> None:
    settings = flags.build(LlmSettings, texts)
    _prepare("llm", settings)
    print_usage_lines()
    checkpoint = _checkpoint(settings, settings.port)
    from triptych_llm.server import running

    _run(running(settings, checkpoint))


def gateway(texts: Mapping[str, str]) -> None:
    settings = flags.build(GatewaySettings, texts)
    _prepare("gateway", settings)
    from triptych_gateway.server import running

    _run(running(settings))


def _prepare(role: str, settings: ServerSettings) -> None:
    configure_process(role, settings.log_level)
    unwind_on_signals()
    if os.environ.get(SUPERVISED):
        threading.Thread(target=_end_with_supervisor, daemon=True).start()


def _end_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _checkpoint(settings: ModelSettings, port: int) -> Checkpoint:
    from triptych_common.hub import open_checkpoint

    network.bind(settings.host, port).close()
    return open_checkpoint(settings.model, settings.revision)


def _run(service: AbstractAsyncContextManager[int]) -> None:
    from triptych_common.rpc import until_stopped

    async def serve() -> None:
        async with service:
            gc.freeze()  # A full collection would otherwise walk all of torch in the middle of a stream.
            await until_stopped()

    die_on_signals()
    uvloop.run(serve())
