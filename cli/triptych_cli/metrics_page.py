"""--metrics-port of `triptych serve`: one page with those of all its services."""

import contextlib
import http.client

from triptych_common import network
from triptych_common.settings import GatewaySettings
from triptych_common.telemetry import metrics

_TIMEOUT_S = 2.0


class MetricsPage(contextlib.ExitStack):
    """Gives each service a metrics port on `host`, and merges their pages. Without --metrics-port it does nothing."""

    def __init__(self, settings: GatewaySettings, host: str) -> None:
        super().__init__()
        self._is_wanted = settings.metrics_port is not None
        self._host = host
        self._ports: dict[str, int] = {}  # By the `replica` label of their samples.
        self.enter_context(metrics.serving(settings.host, settings.metrics_port, "", self._read))

    def texts_for(self, replica: str) -> dict[str, str]:
        """The settings with which a service joins the page."""
        if not self._is_wanted:
            return {}
        self._ports[replica] = self.enter_context(network.reserved(self._host, 0))
        return {"metrics_port": str(self._ports[replica])}

    def _read(self) -> dict[str, str]:
        """A service that does not answer is left out, as on the gateway's page."""
        pages = {}
        for replica, port in self._ports.copy().items():
            connection = http.client.HTTPConnection(self._host, port, timeout=_TIMEOUT_S)
            with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
                connection.request("GET", "/metrics")
                pages[replica] = connection.getresponse().read().decode()
        return pages
