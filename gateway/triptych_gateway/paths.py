"""Which paths the gateway has, and which of them need no key. None of them includes --root-path."""

from collections.abc import Iterable
from importlib import resources

from starlette.routing import BaseRoute, Route

REALTIME_PATH = "/v1/realtime"
"""The only one that takes a WebSocket."""

REFERENCE_ASSETS = ("/docs/swagger-ui-bundle.js", "/docs/swagger-ui.css", "/docs/start.js", "/docs/speech.ogg")
"""The files that the page at /docs loads."""

PLAYGROUND_SCRIPTS = {
    f"/playground/{file.name}": file for file in resources.files(__package__).joinpath("playground/scripts").iterdir()
}
"""The files that the playground loads, by their paths."""

OPEN_PATHS = frozenset(("/", "/metrics", "/health", "/ping", "/version", "/docs", "/docs/", "/openapi.json")).union(
    REFERENCE_ASSETS, PLAYGROUND_SCRIPTS
)


class KnownPaths:
    """The paths that some route answers, by any method."""

    def __init__(self, routes: Iterable[BaseRoute]) -> None:
        self._patterns = [route.path_regex for route in routes if isinstance(route, Route)]

    def __contains__(self, path: str) -> bool:
        return any(pattern.fullmatch(path) for pattern in self._patterns)
