"""`triptych serve`: the three services as child processes that start and end together."""

import contextlib
import functools
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from triptych_cli import flags, services
from triptych_cli.process import STOP_SIGNALS, configure_process, unwind_on_signals
from triptych_common import network
from triptych_common.errors import StartupError
from triptych_common.settings import EncoderSettings, GatewaySettings, LlmSettings, device_name, setting, whole

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_POLL_S = 0.1
_STOP_S = 8.0


@dataclass(frozen=True, kw_only=True)
class StackSettings:
    encoder_device: str | None = setting(None, device_name, "DEVICE", "The encoder's device. Default: --device.")
    encoder_port: int = setting(0, whole(0, 65535), "PORT", "The encoder's gRPC port. Default: any free one.")
    llm_port: int = setting(0, whole(0, 65535), "PORT", "The LLM service's gRPC port. Default: any free one.")


class Children:
    def __init__(self) -> None:
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, role: str, texts: Mapping[str, str]) -> None:
        """Settings go through the environment, so that no key shows in the process list."""
        environment = os.environ | {flags.variable(name): text for name, text in texts.items()}
        self._processes[role] = subprocess.Popen(
            [sys.executable, "-P", "-m", "triptych_cli", role],
            env=environment | {services.SUPERVISED: "1", "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which then stops them.
        )

    def wait_until(self, ready: Callable[[], bool], starting: bool = True) -> None:
        while not ready():
            for role, process in self._processes.items():
                if (status := process.poll()) == 1 and starting:
                    sys.exit(1)  # It has said why.
                if status is not None:
                    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
                    raise StartupError(f"the {role} service {how}")
            time.sleep(_POLL_S)

    def close(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        deadline = time.monotonic() + _STOP_S
        for process in reversed(self._processes.values()):  # Callers first, so that they finish cleanly.
            process.terminate()
            try:
                process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def serve(texts: Mapping[str, str]) -> None:
    """Only the gateway takes --host. The gRPC services have no API key, so they stay on loopback."""
    gateway, stack = flags.build(GatewaySettings, texts), flags.build(StackSettings, texts)
    model, _ = flags.build(LlmSettings, texts), flags.build(EncoderSettings, texts)
    configure_process("serve", gateway.log_level)
    from triptych_common.families import media_rules
    from triptych_common.hub import open_checkpoint
    from triptych_common.rpc import is_serving

    unwind_on_signals()
    with contextlib.ExitStack() as held:  # Together, so that they differ.
        wanted = [(gateway.host, gateway.port), (_LOOPBACK, stack.encoder_port), (_LOOPBACK, stack.llm_port)]
        port, encoder_port, llm_port = (held.enter_context(network.bind(*each)).getsockname()[1] for each in wanted)
        checkpoint = open_checkpoint(model.model, model.revision)
    checkpoint.fingerprint  # noqa: B018  # A damaged file is reported once, here, and not by both services.
    shared = {**texts, "host": _LOOPBACK, "revision": checkpoint.folder.name, "metrics_port": ""}
    addresses = {"llm": f"{_LOOPBACK}:{llm_port}"}

    with contextlib.closing(Children()) as children:
        if media_rules(checkpoint, model.mm_processor_kwargs):
            addresses["encoder"] = f"{_LOOPBACK}:{encoder_port}"
            device = stack.encoder_device or model.device
            children.start("encoder", shared | {"port": str(encoder_port), "device": device})
        children.start("llm", shared | addresses | {"port": str(llm_port)})
        for address in addresses.values():
            children.wait_until(functools.partial(is_serving, address))
        # The gateway comes last, so that an open port means a stack that can answer.
        children.start("gateway", {**texts, **addresses, "port": str(port)})
        host = {"0.0.0.0": _LOOPBACK, "": _LOOPBACK, "::": "::1"}.get(gateway.host, gateway.host)
        children.wait_until(functools.partial(_accepts, host, port))
        logger.info("ready: REST on http://%s/v1, gRPC on %s", network.host_port(host, port), addresses["llm"])
        children.wait_until(lambda: False, starting=False)


def _accepts(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False
