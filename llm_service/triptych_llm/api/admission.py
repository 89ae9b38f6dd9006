"""Admission control: it bounds the requests that wait, and sees that each is recorded however it ends."""

import contextlib
from collections.abc import Callable, Iterator

from triptych_common.byte_budget import ByteBudget
from triptych_common.errors import QueueFull, RequestError
from triptych_common.rpc import status
from triptych_common.settings import LlmSettings
from triptych_common.telemetry.tracing import Tracer
from triptych_common.telemetry.usage import Attempt
from triptych_common.telemetry.usage_log import UsageLog
from triptych_llm.api.names import Target
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.telemetry.metrics import LlmMetrics
from triptych_llm.telemetry.request_stats import PassStats, RequestStats

HoldBytes = Callable[[int], None]
"""Claims that many more bytes until the call ends, or raises QueueFull. A negative number releases them."""


class AdmissionController:
    """Every call that carries a prompt passes through here."""

    def __init__(
        self, settings: LlmSettings, engine: AsyncEngine, usage_log: UsageLog, metrics: LlmMetrics, tracer: Tracer
    ) -> None:
        self._engine = engine
        self._usage_log = usage_log
        self._metrics = metrics
        self._tracer = tracer
        self._bytes = ByteBudget(settings.max_queued_bytes)
        self._max_waiting = settings.max_num_queued_reqs
        self._num_open = 0
        self._open: dict[str, set[RequestStats]] = {}  # By tenant, of those that have any.
        metrics.gauge("num_requests_running", "Requests that hold KV blocks.", lambda: engine.load().num_running)
        metrics.gauge("num_requests_waiting", "Requests that wait for their turn.", self._num_waiting)
        metrics.gauge("kv_cache_usage_perc", "The share of the cache held, 0 to 1.", self._kv_cache_usage)
        cache = engine.config.cache
        metrics.labelled(
            block_size=str(cache.block_size),
            cache_dtype=settings.kv_cache_dtype,
            num_gpu_blocks=str(cache.total_blocks),
        ).gauge("cache_config_info", "Always 1. Its labels describe the KV cache, on any device.", lambda: 1)
        metrics.gauge("queued_bytes", "Bytes that open requests hold.", lambda: self._bytes.used_bytes)

    @contextlib.contextmanager
    def open_call(self, call: str, context: status.Context, request_id: str) -> Iterator[HoldBytes]:
        """For a call that does not enter the engine: a span, and a claim on the memory for requests."""
        with self._tracer.serving(call, context.invocation_metadata(), request_id), self._bytes.claim() as hold_bytes:
            yield hold_bytes

    @contextlib.contextmanager
    def admit(
        self, attempt: Attempt, target: Target, context: status.Context
    ) -> Iterator[tuple[RequestStats, HoldBytes]]:
        """For a call that enters the engine: also a place in the queue, and a record that is closed at its end."""
        with self.open_call(attempt.call, context, attempt.request_id) as hold_bytes:
            stats = self._stats(RequestStats, attempt, target)
            try:
                self._usage_log.check_room()
                with self._place(attempt.tenant, stats):
                    yield stats, hold_bytes
            except RequestError as error:
                stats.close(error.code)
                raise
            except Exception:
                stats.close("abort" if context.done() else RequestError.code)
                raise
            finally:
                stats.close("abort")

    @contextlib.contextmanager
    def recording_refusal(self, attempt: Attempt, target: Target) -> Iterator[None]:
        """For the start of a live call, which has a record of its own only if it is refused."""
        stats = self._stats(RequestStats, attempt, target)
        try:
            yield
        except RequestError as error:
            stats.close(error.code)
            raise

    def pass_stats(self, attempt: Attempt, target: Target) -> RequestStats:
        """For one pass of a live call."""
        return self._stats(PassStats, attempt, target)

    def _stats(self, kind: type[RequestStats], attempt: Attempt, target: Target) -> RequestStats:
        return kind(attempt, self._usage_log, self._metrics.requests[target.adapter_name], self._tracer)

    @contextlib.contextmanager
    def _place(self, tenant: str, stats: RequestStats) -> Iterator[None]:
        if self._is_full_for(tenant):
            raise QueueFull(f"{self._max_waiting} requests are waiting already (--max-num-queued-reqs).")
        own = self._open.setdefault(tenant, set())
        own.add(stats)
        self._num_open += 1
        try:
            yield
        finally:
            self._num_open -= 1
            own.remove(stats)
            if not own:
                del self._open[tenant]

    def _is_full_for(self, tenant: str) -> bool:
        """The limit is for each tenant. Beside others' requests, its own count as waiting until they have a token."""
        if self._num_waiting() < self._max_waiting:
            return False
        own = self._open.get(tenant, ())
        return len(own) == self._num_open or sum(not each.usage.completion_tokens for each in own) >= self._max_waiting

    def _num_waiting(self) -> int:
        """Those in the scheduler's queue. Those still being prepared count too, if they will find no place."""
        load = self._engine.load()
        return max(load.num_waiting, self._num_open - max(load.num_running, self._engine.config.num_places))

    def _kv_cache_usage(self) -> float:
        return self._engine.load().cache_usage
