"""Imports librosa, late and cheaply. Nothing else imports it, so the engine, the models and the kernels do without."""

import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

_PARTS = ("core.audio", "core.spectrum", "feature.spectral", "sequence")  # librosa loads each when it is first used.


@functools.cache
def import_librosa() -> Any:
    """The module, with the parts that are used here. The first call takes a second or two, so no event loop makes it.

    librosa compiles its numba ufuncs as it is imported, which takes half a minute wherever numba's cache is empty, as
    in every new pod. Few are used here, so each is left to compile if it is ever called.
    """
    import numba
    from numba.core.compiler_lock import global_compiler_lock

    with (
        global_compiler_lock,  # The import registers with numba, which may be compiling kernels on another thread.
        mock.patch.multiple(numba, vectorize=_deferred(numba.vectorize), guvectorize=_deferred(numba.guvectorize)),
        mock.patch("numba.core.dispatcher.Dispatcher.enable_caching"),  # It raises where no folder is writable.
    ):
        for part in _PARTS:
            importlib.import_module(f"librosa.{part}")
    return importlib.import_module("librosa")


def _deferred(numba_decorator: Callable[..., Any]) -> Callable[..., Any]:
    """The same decorator, but applied only at the decorated function's first call."""

    def with_options(*signatures: Any, **options: Any) -> Callable[..., Any]:
        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            compiled = functools.cache(lambda: numba_decorator(*signatures, **options)(function))
            return lambda *arguments, **keywords: compiled()(*arguments, **keywords)

        return decorate

    return with_options
