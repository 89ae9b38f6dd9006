"""A service's API keys, and whose each is."""

import contextlib
import hashlib
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from triptych_common.errors import InvalidApiKey, StartupError
from triptych_common.rpc import tenants
from triptych_common.rpc.key_file import read_key_file
from triptych_common.rpc.tenants import Caller
from triptych_common.settings import CallerSettings, ServerSettings

logger = logging.getLogger(__name__)

_POLL_S = 0.25


class KeyRing:
    """The clients' keys: those of --api-key and of --api-key-file. Making one raises StartupError for a bad file.

    Keys are found by their digests, in a time that depends neither on their number nor on how close a guess is.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self.is_empty = not (settings.api_key or settings.api_key_file)  # No later file changes that.
        self._path = settings.api_key_file
        peer_keys = settings.peer_api_key if isinstance(settings, CallerSettings) else ()
        self._taken = {*settings.api_key, *settings.trusted_peer_key, *peer_keys}
        if set(settings.api_key) & set(settings.trusted_peer_key):
            raise StartupError("--trusted-peer-key must differ from each --api-key, since no client may hold it")
        self._numbered: dict[str, str] = {}
        for number, key in enumerate(settings.api_key, 1):
            self._numbered.setdefault(digest_of(key), tenants.numbered(number))
        self._named: dict[str, str] = {}
        if self._path:
            self._version = _version_of(self._path)
            self._last_seen = self._version
            try:
                self._named = self._read()
            except ValueError as error:
                raise StartupError(f"--api-key-file {self._path}: {error}") from None

    def tenant_of(self, key_digest: str) -> str | None:
        return self._numbered.get(key_digest) or self._named.get(key_digest)

    def client(self, authorization: str) -> Caller:
        """The caller with this Authorization header. Raises InvalidApiKey unless it has one of the keys."""
        key_digest = offered_digest(authorization)
        if not (tenant := self.tenant_of(key_digest)):
            raise InvalidApiKey("The API key is missing or wrong; send it as `Authorization: Bearer KEY`.")
        return Caller(tenant, key_digest=key_digest)

    @contextlib.contextmanager
    def following_file(self) -> Iterator[None]:
        """Keeps up with the file for the length of the block, on a thread, so that no call waits for a disk."""
        ended = threading.Event()

        def follow() -> None:
            while not ended.wait(_POLL_S):
                self.poll()

        if self._path:
            threading.Thread(target=follow, name="key-file", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def poll(self) -> None:
        """Reads the file if it has changed, and then stood still since the last poll: half a key is a key too."""
        version = _version_of(self._path)
        stands_still = version == self._last_seen
        self._last_seen = version
        if version == self._version or not stands_still:
            return
        try:
            named = self._read()
        except ValueError as error:
            logger.error("--api-key-file %s: %s. The keys stay as they were.", self._path, error)
        else:
            if _version_of(self._path) != version:
                return
            self._named = named
            logger.info("--api-key-file %s has changed; tenants with a key: %d", self._path, len(set(named.values())))
        self._version = version

    def _read(self) -> dict[str, str]:
        try:
            content = Path(self._path).read_bytes()
        except OSError as error:
            raise ValueError(f"cannot be read: {error.strerror}") from None
        return {digest_of(key): name for key, name in read_key_file(content, self._taken).items()}


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def offered_digest(authorization: str) -> str:
    """The digest of the key in an Authorization header, or the empty string if it has none."""
    scheme, _, key = authorization.partition(" ")
    return digest_of(key.strip()) if scheme.lower() == "bearer" else ""


def _version_of(path: str) -> tuple[int, ...]:
    """It changes when the file is written, replaced or removed, or a link on its path leads elsewhere."""
    try:
        found = os.stat(path)
    except OSError:
        return ()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
