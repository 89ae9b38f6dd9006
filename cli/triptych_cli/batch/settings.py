"""The flags of `triptych batch`."""

from dataclasses import dataclass

from triptych_cli.rest import base_url, first_key
from triptych_common.settings import positive, setting, whole


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """The server, and how hard and how long to try it."""

    url: str = setting("http://127.0.0.1:8000", base_url, "URL", "The server, with or without /v1.")
    api_key: str | None = setting(None, first_key, "KEY", "The server's key, if it has one.")
    concurrency: int | None = setting(
        None, whole(1), "N", "Most requests in flight. Default: a few more than the server runs at once."
    )
    max_downtime: float = setting(600, positive(86_400), "SECONDS", "How long to wait for a server that has gone down.")
