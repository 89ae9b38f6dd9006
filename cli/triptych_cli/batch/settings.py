"""The flags of `triptych batch`."""

from dataclasses import dataclass

from triptych_cli.rest import ServerSettings
from triptych_common.settings import positive, setting, whole


@dataclass(frozen=True, kw_only=True)
class BatchSettings(ServerSettings):
    """The server, and how hard and how long to try it."""

    concurrency: int | None = setting(
        None, whole(1), "N", "Most requests in flight. Default: a few more than the server runs at once."
    )
    max_downtime: float = setting(600, positive(86_400), "SECONDS", "How long to wait for a server that has gone down.")
