"""The door of the service. It bounds what waits, and sees that every request is recorded however it ends."""

import contextlib
from collections.abc import Iterator

from triptych_common.byte_budget import ByteBudget
from triptych_common.errors import QueueFull, RequestError
from triptych_common.rpc import status
from triptych_common.settings import LlmSettings
from triptych_common.telemetry.tracing import Tracer
from triptych_llm.scheduler.scheduler import Scheduler
from triptych_llm.telemetry.metrics import LlmMetrics
from triptych_llm.telemetry.request_stats import Account


class Ledger:
    """It reads only the scheduler's lengths, which is safe from any thread."""

    def __init__(self, settings: LlmSettings, model_name: str, scheduler: Scheduler, tracer: Tracer) -> None:
        self.tracer, self.bytes, self.metrics = tracer, ByteBudget(settings.max_queued_bytes), LlmMetrics(model_name)
        self._model_name, self._scheduler, self._max_queued = model_name, scheduler, settings.max_num_queued_reqs
        self._open_requests, pool = 0, scheduler.pool
        self.metrics.gauge("num_requests_running", "Requests that hold KV blocks.", lambda: len(scheduler.running))
        self.metrics.gauge("num_requests_waiting", "Requests that wait for their turn.", self.waiting)
        self.metrics.gauge(
            "kv_cache_usage_perc", "The share of blocks held, 0 to 1.", lambda: 1 - pool.free / pool.total
        )
        self.metrics.gauge("queued_bytes", "Bytes that open requests hold.", lambda: self.bytes.used_bytes)

    def waiting(self) -> int:
        """Those that are still being prepared count too, if they will find no place."""
        scheduler = self._scheduler
        return max(len(scheduler.waiting), self._open_requests - max(len(scheduler.running), scheduler.limits.max_seqs))

    @contextlib.contextmanager
    def open(self, call: str, context: status.Context, request_id: str) -> Iterator[Account]:
        with self.tracer.serving(call, context.invocation_metadata(), request_id), self.bytes.claim() as hold_bytes:
            account = Account(request_id, call, self._model_name, self.metrics, self.tracer, hold_bytes)
            full = self.waiting() >= self._max_queued
            self._open_requests += 1
            try:
                if full:
                    raise QueueFull(f"{self._max_queued} requests are waiting already (--max-num-queued-reqs).")
                yield account
            except RequestError as error:
                account.close(error.code)
                raise
            except Exception:
                account.close("abort" if context.done() else RequestError.code)
                raise
            finally:
                self._open_requests -= 1
                account.close("abort")
