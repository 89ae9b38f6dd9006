"""Keeps compiled code between starts. Whatever is wrong with the folder costs compile time, and nothing else."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching

logger = logging.getLogger(__name__)


class CacheFolder:
    """The folder for one version of the kernels. If it is read-only, what it holds is still used."""

    def __init__(self, variant: str) -> None:
        """`variant` is all that changes the code and is not in this package's files."""
        # numba notices edits only to a function's own file, so the folder is named after all of them.
        digest = hashlib.sha256(variant.encode())
        for source in sorted(Path(__file__).parent.glob("*.py")):
            digest.update(source.read_bytes())
        root = _root()
        self.path = root / digest.hexdigest()[:16] if root else None
        self._has_warned = False

    def cache_of(self, function: Callable[..., Any]) -> Any:
        """What numba calls a function's cache."""
        if self.path is None:
            self.warn("there is no home folder")
            return caching.NullCache()
        return _FunctionCache(function, self)

    def warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            variable = "NUMBA_CACHE_DIR" if numba.config.CACHE_DIR else "XDG_CACHE_HOME"
            message = "cannot keep compiled kernels (%s), so every start compiles them; set %s to a writable folder"
            logger.warning(message, cause, variable)


def _root() -> Path | None:
    if numba.config.CACHE_DIR:
        return Path(numba.config.CACHE_DIR)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "triptych" / "kernels"
    except RuntimeError:  # HOME is unset, and the user has no entry in /etc/passwd.
        return None


class _FunctionCache(caching.FunctionCache):  # type: ignore[misc]
    """numba's own would move to a folder that outlives an edit if ours is unwritable, and raise if a write fails."""

    def __init__(self, function: Callable[..., Any], folder: CacheFolder) -> None:
        class Locator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
            def get_cache_path(self) -> str:
                return str(folder.path)

            @classmethod
            def from_function(cls, function: Callable[..., Any], file: str) -> "Locator":
                return cls(function, file)

        class Implementation(caching.CompileResultCacheImpl):  # type: ignore[misc]
            _locator_classes = (Locator,)

        self._impl_class = Implementation
        self._folder = folder
        super().__init__(function)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # A file is unreadable or damaged, and a pickle may then raise anything.
            with contextlib.suppress(OSError):
                for file in Path(self.cache_path).glob(f"{self._impl.filename_base}.*"):
                    file.unlink()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:  # It reads the index first, which may be a damaged one that cannot be replaced.
            self._folder.warn(f"{self._folder.path}: {getattr(error, 'strerror', None) or error}")
