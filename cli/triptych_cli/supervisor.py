"""`triptych serve`: a gateway and each model's services as child processes, each started again if it dies."""

import argparse
import contextlib
import functools
import logging
import secrets
import socket
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from triptych_cli import flags, lineup
from triptych_cli.children import Children
from triptych_cli.metrics_page import MetricsPage
from triptych_cli.process import configure_process, unwind_on_signals
from triptych_common import network
from triptych_common.errors import StartupError
from triptych_common.rpc.keys import KeyRing
from triptych_common.settings import GatewaySettings, LlmSettings
from triptych_llm.ranks.placement import check_placement

if TYPE_CHECKING:
    from triptych_cli.members import Member

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


class _Ports(NamedTuple):
    """The gRPC ports of one model."""

    encoder: int
    llm: int


def serve(arguments: argparse.Namespace) -> None:
    """Starts the services, waits until they are ready, and keeps them running until a stop signal.

    Only the gateway listens on --host. The gRPC services have no TLS here, so they stay on loopback.
    """
    launch = flags.read_launch(arguments, lineup.faults)
    gateway = flags.build(GatewaySettings, launch.texts)
    configure_process("serve", gateway.log_level, gateway.usage_log)
    launch.log_warnings()
    from triptych_cli.members import members_of

    unwind_on_signals()
    if _is_headless(launch.models):
        _keep_ranks_running(*members_of(launch.models))
    trust = _trust_texts(gateway)
    with _reserved_ports(gateway, launch.models) as (port, grpc_ports), MetricsPage(gateway, _LOOPBACK) as page:
        members = members_of(launch.models)
        llm_addresses = ", ".join(f"{_LOOPBACK}:{ports.llm}" for ports in grpc_ports)
        with contextlib.closing(Children(gateway.drain_delay + gateway.drain_timeout)) as children:
            own = {"llm": llm_addresses, "port": str(port)} | page.texts_for("")
            children.start("gateway", {**launch.texts, **trust, **own})
            for member, ports in zip(members, grpc_ports, strict=True):
                # One at a time, since each measures its speed and the memory that is free as it loads.
                _load(children, member, ports, trust, page, label=member.name if len(members) > 1 else "")
            children.release()
            host = {"0.0.0.0": _LOOPBACK, "": _LOOPBACK, "::": "::1"}.get(gateway.host, gateway.host)
            children.wait_until(functools.partial(_accepts, host, port))
            url = f"{gateway.scheme}://{network.host_port(host, port)}/v1"
            logger.info("ready: REST on %s, gRPC on %s", url, llm_addresses)
            children.keep_alive()


def _trust_texts(gateway: GatewaySettings) -> dict[str, str]:
    """The key by which the services know each other, unless they are open. A bad key file is refused here, once."""
    return {} if KeyRing(gateway).is_empty else {"trusted_peer_key": secrets.token_urlsafe()}


def _is_headless(models: Sequence[flags.ModelFlags]) -> bool:
    """Whether this machine only lends its devices to another's LLM service. It checks the flags that say so."""
    for settings in (flags.build(LlmSettings, model.texts) for model in models):
        check_placement(settings)
        if settings.nnodes > 1 and len(models) > 1:
            raise StartupError("--nnodes is for one model; start a `triptych llm` for each, with its own --master-port")
    return settings.node_rank > 0


def _keep_ranks_running(member: "Member") -> NoReturn:
    """Runs this machine's ranks, again after each fault, until machine 0 stops or a stop signal comes."""
    children = Children(member.settings.drain_timeout)
    with network.reserved(_LOOPBACK, 0) as port, contextlib.closing(children):
        children.start("llm", _pinned_texts(member) | {"health_port": str(port)})
        children.wait_until(functools.partial(_accepts, _LOOPBACK, port))
        children.keep_alive(until_clean_exit=True)


def _pinned_texts(member: "Member") -> dict[str, str]:
    """The settings of a model's services: on loopback, and at the commit that has been downloaded."""
    return {**member.texts, "host": _LOOPBACK, "revision": member.checkpoint.folder.name}


@contextlib.contextmanager
def _reserved_ports(gateway: GatewaySettings, models: Sequence[flags.ModelFlags]) -> Iterator[tuple[int, list[_Ports]]]:
    """The gateway's port and each model's. They stay reserved, since a restarted service needs its port again."""
    wanted = [(gateway.host, gateway.port)]
    for stack in (flags.build(lineup.StackSettings, model.texts) for model in models):
        wanted += [(_LOOPBACK, stack.encoder_port), (_LOOPBACK, stack.llm_port)]
    with contextlib.ExitStack() as held:
        ports = [held.enter_context(network.reserved(*address)) for address in wanted]
        if len(set(ports)) < len(ports):
            raise StartupError("--port, --encoder-port and --llm-port must differ")
        yield ports[0], list(map(_Ports, ports[1::2], ports[2::2]))


def _load(
    children: Children, member: "Member", ports: _Ports, trust: flags.Texts, page: MetricsPage, label: str
) -> None:
    """Starts a model's services, and waits until they have loaded, which is when they open their ports."""
    texts = {**_pinned_texts(member), **trust}

    def listening_on(port: int) -> dict[str, str]:
        return texts | {"port": str(port)} | page.texts_for(f"{_LOOPBACK}:{port}")

    awaited = [ports.llm]
    if member.media_processor():
        device = flags.build(lineup.StackSettings, texts).encoder_device or member.settings.device
        children.start("encoder", listening_on(ports.encoder) | {"device": device}, label)
        texts["encoder"] = f"{_LOOPBACK}:{ports.encoder}"
        awaited.append(ports.encoder)
    children.start("llm", listening_on(ports.llm), label)
    children.wait_until(lambda: all(_accepts(_LOOPBACK, port) for port in awaited))


def _accepts(host: str, port: int) -> bool:
    """Whether something accepts TCP connections at that address."""
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False
