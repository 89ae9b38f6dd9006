"""Starts the ranks of one machine. The calling process becomes the first of them."""

import dataclasses
import pickle
import socket
import subprocess
import sys
from collections.abc import Sequence

import torch

from triptych_common import VERSION
from triptych_common.models.adapters import adapters_of
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.settings import LlmSettings
from triptych_llm.ranks import meeting
from triptych_llm.ranks.devices import own_devices
from triptych_llm.ranks.group import Rendezvous
from triptych_llm.ranks.link import Link
from triptych_llm.ranks.placement import own_ranks
from triptych_llm.ranks.rank import Assignment, Rank
from triptych_llm.ranks.watch import Watch


def start_ranks(settings: LlmSettings, checkpoint: Checkpoint) -> Rank:
    """Meets the other machines, and starts this one's other ranks. Call it on the main thread, with which they die."""
    terms = terms_of(settings, checkpoint) if settings.nnodes > 1 else {}
    if settings.node_rank:
        link, store_port, adopted = meeting.join(settings, terms)
        at = Rendezvous(link.connection.getpeername()[0], store_port, meeting.own_address(link))
        return _first_rank(dataclasses.replace(settings, **adopted), checkpoint, at, above=link)
    machines, listener = meeting.host(settings, terms)
    host, port = listener.getsockname()[:2]
    at = Rendezvous(host, port, host if machines else None)
    return _first_rank(settings, checkpoint, at, machines=machines, store_listener=listener)


def terms_of(settings: LlmSettings, checkpoint: Checkpoint) -> meeting.Terms:
    adapters = [f"{adapter.name} {adapter.fingerprint[:8]}" for adapter in adapters_of(settings, checkpoint)]
    return {
        "its version of Triptych": VERSION,
        "its version of torch": torch.__version__.partition("+")[0],
        "its checkpoint": checkpoint.fingerprint,
        "its adapters": ", ".join(adapters) or "none",
        "--device": own_devices(settings)[0].type,
        "--dtype": settings.dtype,
        "--kv-cache-dtype": settings.kv_cache_dtype,
        "--quantization": settings.quantization or "none",
        "--activations": settings.activations or "none",
        "--block-size": str(settings.block_size),
        "--tensor-parallel-size": str(settings.tensor_parallel_size),
        "--nnodes": str(settings.nnodes),
    }


def _first_rank(
    settings: LlmSettings,
    checkpoint: Checkpoint,
    at: Rendezvous,
    above: Link | None = None,
    machines: Sequence[Link] = (),
    store_listener: socket.socket | None = None,
) -> Rank:
    first, *others = (Assignment(rank, settings, checkpoint, at) for rank in own_ranks(settings))
    below = [*machines, *map(_start_process, others)]
    return Rank(first, Watch(first.rank, settings.peer_timeout, above, below, logs=True), store_listener)


def _start_process(assignment: Assignment) -> Link:
    """The assignment goes through its standard input, since it may hold keys."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "triptych_llm.ranks", str(assignment.rank), str(theirs.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C reaches only the first rank, which drains before it stops the others.
        )
    assert process.stdin
    with process.stdin:
        pickle.dump(assignment, process.stdin)
    return Link(ours, f"rank {assignment.rank}", process)
