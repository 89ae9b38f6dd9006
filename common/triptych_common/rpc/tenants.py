"""Tenants: whose call is being served, and the cache salts that keep their entries apart.

A tenant is its name. That is from --api-key-file, or `key-N` for the Nth --api-key, or empty where no key is needed.
"""

import contextvars
import hashlib
import re
from dataclasses import dataclass, field

MAX_NAME_CHARS = 256

_NUMBERED = re.compile(r"key-[0-9]+")
_SCOPED = "tenant:"  # Starts each salt that `scoped_salt` has changed.


@dataclass(frozen=True)
class Caller:
    """What a call's key has shown."""

    tenant: str = ""
    is_trusted: bool = False  # Whether it may say which tenant a call is for, and which request it is a try of.
    key_digest: str = field(default="", repr=False)  # It stands in for the key, so it is as secret.


current_caller: contextvars.ContextVar[Caller] = contextvars.ContextVar("caller", default=Caller())  # noqa: B039
"""Of the call being served. Whatever checks the key sets it, before the handler runs."""


def numbered(number: int) -> str:
    """The tenant of an --api-key, counted from 1."""
    return f"key-{number}"


def is_name(text: str) -> bool:
    return 0 < len(text) <= MAX_NAME_CHARS and text.isprintable()


def cache_scope(tenant: str) -> str:
    """Tenants share caches only if this is equal. It is empty for all that --api-key-file did not name."""
    return "" if _NUMBERED.fullmatch(tenant) else tenant


def scoped_salt(tenant: str, cache_salt: str) -> str:
    """The salt that stands for a tenant's own. Two are equal only if both the scopes and the tenants' salts are."""
    scope = cache_scope(tenant)
    if not (scope or cache_salt.startswith(_SCOPED)):
        return cache_salt
    return _SCOPED + hashlib.sha256(f"{scope}\0{cache_salt}".encode()).hexdigest()


def encoder_salt(cache_salt: str) -> str:
    """The same for the current call to an encoder. An LLM service, which names no tenant, has scoped its salt."""
    caller = current_caller.get()
    return cache_salt if caller.is_trusted and not caller.tenant else scoped_salt(caller.tenant, cache_salt)
