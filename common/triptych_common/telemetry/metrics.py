"""Prometheus metrics. A service keeps them under bare names, and the prefix is added where they are shown."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import prometheus_client as prometheus
from prometheus_client.parser import text_string_to_metric_families

from triptych_common.errors import StartupError

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640)
TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))

prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    """One service's Prometheus registry. Every metric made here carries the constructor's labels.

    `counter` and `histogram` take at most one more label, as a keyword with all of its values. They then return a dict
    from each value to its metric.
    """

    def __init__(self, **labels: str) -> None:
        self.registry = prometheus.CollectorRegistry()
        self._private = prometheus.CollectorRegistry()  # Only --metrics-port shows these.
        self._labels = labels
        self._families: dict[str, Any] = {}

    def labelled(self, **labels: str) -> "Metrics":
        """A view of the same registry whose metrics carry these labels too. Several views may make the same metric."""
        view = copy.copy(self)
        view._labels = self._labels | labels
        return view

    def gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        """Adds a gauge. `read` is called at each scrape, possibly from another thread."""
        self._make(prometheus.Gauge, name, description).set_function(read)

    def counter(self, name: str, description: str, **label: Sequence[str]) -> Any:
        return self._make(prometheus.Counter, name, description, label)

    def histogram(self, name: str, description: str, buckets: Sequence[float] = SECONDS, **label: Sequence[str]) -> Any:
        return self._make(prometheus.Histogram, name, description, label, buckets=buckets)

    def private_counter(self, name: str, description: str, *label_names: str) -> Callable[..., prometheus.Counter]:
        """Adds a counter that `text` leaves out, and gives a function from the values of its own labels to it."""
        if name not in self._families:
            all_names = [*self._labels, *label_names]
            self._families[name] = prometheus.Counter(name, description, all_names, registry=self._private)
        return functools.partial(self._families[name].labels, *self._labels.values())

    def text(self) -> str:
        """The metrics in Prometheus' text format, without the prefix. Anybody may get to see them."""
        return prometheus.generate_latest(self.registry).decode()

    def served(self, host: str, port: int | None, prefix: str) -> contextlib.AbstractContextManager[None]:
        """Serves all the metrics, the private ones too, as `serving` does."""
        return serving(
            host, port, prefix, lambda: {"": self.text() + prometheus.generate_latest(self._private).decode()}
        )

    def _make(self, kind: Any, name: str, description: str, label: Mapping[str, Any] | None = None, **more: Any) -> Any:
        if name not in self._families:
            label_names = [*self._labels, *(label or ())]
            self._families[name] = kind(name, description, label_names, registry=self.registry, **more)
        metric = self._families[name]
        for values in (label or {}).values():
            return {value: metric.labels(*self._labels.values(), value) for value in values}
        return metric.labels(*self._labels.values()) if self._labels else metric


@dataclass(frozen=True)
class _Families:
    """A function that collects metrics, with the interface of a registry that prometheus_client needs."""

    collect: Callable[[], Iterable[prometheus.Metric]]

    def restricted_registry(self, names: Iterable[str]) -> "_Families":
        return self


def _merged(prefix: str, by_replica: Mapping[str, str]) -> Iterable[prometheus.Metric]:
    families: dict[str, prometheus.Metric] = {}
    start = f"{prefix}:" if prefix else ""
    for replica, text in by_replica.items():
        label = {"replica": replica} if replica else {}
        for found in text_string_to_metric_families(text):
            name = start + found.name
            family = families.setdefault(name, prometheus.Metric(name, found.documentation, found.type))
            for sample in found.samples:
                family.add_sample(start + sample.name, sample.labels | label, sample.value)
    return families.values()


def merge(prefix: str, by_replica: Mapping[str, str]) -> bytes:
    """Merges several services' `text` into one page, and adds the prefix to every name.

    Samples get their key in `by_replica` as the label `replica`, unless that key is empty.
    """
    shown: Any = _Families(lambda: _merged(prefix, by_replica))
    return prometheus.generate_latest(shown)


@contextlib.contextmanager
def serving(host: str, port: int | None, prefix: str, read: Callable[[], Mapping[str, str]]) -> Iterator[None]:
    """Serves the `merge` of what `read` gives over HTTP, for the length of the block. With no port it does nothing."""
    with contextlib.ExitStack() as stack:
        if port is not None:
            shown: Any = _Families(lambda: _merged(prefix, read()))
            try:
                server, _ = prometheus.start_http_server(port, host, shown)
            except OSError as error:
                raise StartupError(f"cannot listen on --metrics-port {port}: {error.strerror}") from None
            stack.callback(server.server_close)
            stack.callback(server.shutdown)
        yield
