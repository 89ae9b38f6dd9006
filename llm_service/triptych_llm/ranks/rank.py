"""The life of one rank: it loads its share, and then leads or follows."""

import contextlib
import dataclasses
import gc
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

from triptych_common.errors import StartupError
from triptych_common.models.adapters import Adapter, adapters_of
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.settings import LlmSettings
from triptych_llm.ranks.devices import own_devices, take_share_of_cores
from triptych_llm.ranks.group import Group, Rendezvous
from triptych_llm.ranks.lockstep import LeadRunner, follow, on_all_ranks_or_none
from triptych_llm.ranks.placement import own_ranks
from triptych_llm.ranks.watch import Watch, one_line
from triptych_llm.worker.cuda_graphs import CudaRecorder
from triptych_llm.worker.loader import EncoderGpuBytes, build_decoder
from triptych_llm.worker.model_runner import ModelRunner
from triptych_llm.worker.sizing import count_kv_bytes, size_cache


class Assignment(NamedTuple):
    """All that a rank's process is told."""

    rank: int
    settings: LlmSettings
    checkpoint: Checkpoint
    rendezvous: Rendezvous


class Rank:
    """This process's part in the replica. Whatever fails in it ends all ranks."""

    def __init__(self, assignment: Assignment, watch: Watch, store_listener: socket.socket | None = None) -> None:
        self.watch = watch
        self._assignment = assignment
        self._store_listener = store_listener

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """For rank 0: the other ranks end with the block."""
        try:
            yield
        except BaseException as error:
            self.watch.close(f"rank 0 cannot go on: {one_line(error)}")
            raise
        self.watch.close()

    def load_lead_runner(self, adapters: Sequence[Adapter], encoder_gpu_bytes: EncoderGpuBytes) -> ModelRunner:
        """For rank 0, on the engine's thread."""
        with self.watch.fatal():
            group = self._join_group()
            return self._load(partial(LeadRunner, group=group, watch=self.watch), group, adapters, encoder_gpu_bytes)

    def follow(self, on_serving: Callable[[], None] = lambda: None) -> NoReturn:
        """For any other rank, on the main thread. Its watch ends the process. A stop signal drains the replica."""
        threading.Thread(target=self._load_and_follow, name="model", daemon=True).start()
        self.watch.serving.wait()
        stopped = threading.Event()

        def on_signal(number: int, _: object) -> None:
            if stopped.is_set() and number == signal.SIGINT:
                os._exit(128 + number)
            stopped.set()
            self.watch.ask_to_drain()

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        with self.watch.fatal():
            on_serving()
        while True:
            signal.pause()

    def _load_and_follow(self) -> None:
        with self.watch.fatal():
            group = self._join_group()
            adapters = adapters_of(self._assignment.settings, self._assignment.checkpoint)
            runner = self._load(ModelRunner, group, adapters, dict)
            gc.freeze()  # A full collection would hold up every rank.
            follow(runner, group, self.watch)

    def _join_group(self) -> Group:
        rank, settings, _, rendezvous = self._assignment
        device = own_devices(settings)[own_ranks(settings).index(rank)]
        take_share_of_cores(len(own_ranks(settings)))
        group = Group(rank, settings.tensor_parallel_size, device, rendezvous, self._store_listener)
        self.watch.take_pulse = group.progress.take_pulse
        return group

    def _load(
        self,
        kind: Callable[..., ModelRunner],
        group: Group,
        adapters: Sequence[Adapter],
        encoder_gpu_bytes: EncoderGpuBytes,
    ) -> ModelRunner:
        """This rank's model runner. Its KV cache has as many blocks as the tightest rank can hold."""
        settings = dataclasses.replace(self._assignment.settings, device=str(group.device))
        decoder = build_decoder(settings, self._assignment.checkpoint, adapters, group.parallel)
        kernels = decoder.kernels
        own = f"{kernels.name} kernels in {kernels.dtype}"
        if (first := group.from_first(own)) != own:
            raise StartupError(f"its device runs {own}, and that of rank 0 {first}")
        encoders = group.from_first(dict(encoder_gpu_bytes()) if group.device.type == "cuda" else {})
        kv_bytes = group.least(count_kv_bytes(settings, decoder, lambda: encoders))
        on_cpu = kernels.device.type == "cpu"
        size = size_cache(settings, decoder.cache_spec, kernels.kv_dtype.itemsize, kv_bytes, on_cpu)
        graphs = kernels.replays and not settings.enforce_eager
        record = on_all_ranks_or_none(CudaRecorder(), group) if graphs else None
        return kind(decoder, size.total_blocks, size.block_size, graphs, record, size.total_states, frees_windows=True)
