"""Who may say which tenant a gRPC call is for: the service's side of that, and the gateway's.

A trusted peer names the tenant in a call's metadata. The trailers of Info tell a caller whether it is one.
"""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

from triptych_common.errors import InvalidApiKey, InvalidRequest, Unavailable
from triptych_common.rpc import tenants
from triptych_common.rpc.keys import KeyRing, digest_of, offered_digest
from triptych_common.rpc.tenants import Caller, current_caller
from triptych_common.settings import GatewaySettings, ModelSettings

Metadata = tuple[tuple[str, str], ...]

_TENANT = "triptych-tenant"  # Percent-encoded UTF-8.
_CLIENT_KEY = "triptych-client-key-sha256"
_TRUSTED = ("triptych-trusted", "true")
_REMEDY = "Give both the same --trusted-peer-key and no --peer-api-key; upgrade it if it has no such flag."


class Gate:
    """Finds the caller of each call to a gRPC service. One with no keys cannot tell callers apart, and trusts all."""

    def __init__(self, settings: ModelSettings) -> None:
        self.keys = KeyRing(settings)
        self._trusted = set(map(digest_of, settings.trusted_peer_key))
        self._is_open = self.keys.is_empty and not self._trusted

    def caller(self, metadata: Mapping[str, str]) -> Caller:
        """Raises a RequestError for a wrong key, and for a tenant that the caller may not name."""
        authorization = metadata.get("authorization", "")
        named = unquote(metadata.get(_TENANT, ""))
        if self._is_open or offered_digest(authorization) in self._trusted:
            if named and not tenants.is_name(named):
                raise InvalidRequest(f"`{_TENANT}` must be at most {tenants.MAX_NAME_CHARS} printable characters.")
            return Caller(named, is_trusted=True)
        own = self.keys.client(authorization).tenant
        if named not in ("", own):
            raise InvalidApiKey(f"Only a caller with a --trusted-peer-key may name another tenant in `{_TENANT}`.")
        return Caller(self.keys.tenant_of(metadata.get(_CLIENT_KEY, "")) or own)


def info_trailers() -> Metadata:
    """For the current call, which is to Info."""
    return (_TRUSTED,) if current_caller.get().is_trusted else ()


def says_trusted(trailers: Iterable[Any]) -> bool:
    return _TRUSTED in map(tuple, trailers)


class Delegation:
    """How the gateway speaks for its clients, to replicas that trust it and to those that do not."""

    def __init__(self, settings: GatewaySettings) -> None:
        has_own_key = bool(settings.peer_api_key or settings.trusted_peer_key)
        self._needs_trust = bool(settings.api_key_file)
        self._has_keys = has_own_key or bool(settings.api_key)
        self._shares_client_keys = not has_own_key

    def metadata(self, is_trusted: bool) -> Metadata:
        """For a call on behalf of the current caller.

        A replica that merely has the same --api-key list is shown the client's key, which takes no trust.
        """
        client = current_caller.get()
        if not client.tenant:
            return ()
        if is_trusted:
            return ((_TENANT, quote(client.tenant)),)
        return ((_CLIENT_KEY, client.key_digest),) if self._shares_client_keys else ()

    def without_trust(self, title: str) -> str:
        """Any warning about a replica that does not trust the gateway. Raises Unavailable if it cannot be used."""
        if self._needs_trust:
            raise Unavailable(f"{title} does not trust this gateway, and would mix its tenants. {_REMEDY}")
        if not self._has_keys:
            return ""
        whose = "" if self._shares_client_keys else "it bills all to the gateway's key, and "
        return f"{title} does not trust this gateway, so {whose}a retried request may be billed twice. {_REMEDY}"
