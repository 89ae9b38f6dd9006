"""The loudness of a recording, by which the LLM service finds its silences."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from triptych_common.media import LOUDNESS_SAMPLES

_QUIETEST_POWER = 1e-25  # -250 dB, which still fits in a byte.


def measure_loudness(samples: NDArray[np.float32]) -> bytes:
    """One byte for each LOUDNESS_SAMPLES: the decibels by which their RMS is below full scale.

    The RMS is taken about their mean, since a constant offset makes no sound.
    Samples left over at the end get a byte of their own.
    """
    whole, rest = np.split(samples, [len(samples) - len(samples) % LOUDNESS_SAMPLES])
    return _decibels(whole, LOUDNESS_SAMPLES) + _decibels(rest, len(rest))


@functools.cache
def import_rms() -> Callable[..., NDArray[np.float32]]:
    """Imports `librosa.feature.rms`. That takes a second or two, so an audio model calls this while it loads.

    librosa compiles its numba ufuncs as it is imported, which takes half a minute wherever numba's cache is empty, as
    in every new pod. `rms` uses none of them, so they are left to compile if they are ever called.
    """
    import numba
    from numba.core.compiler_lock import global_compiler_lock

    with (
        global_compiler_lock,  # The import registers with numba, which may be compiling kernels on another thread.
        mock.patch.multiple(numba, vectorize=_deferred(numba.vectorize), guvectorize=_deferred(numba.guvectorize)),
        mock.patch("numba.core.dispatcher.Dispatcher.enable_caching"),  # It raises where no folder is writable.
    ):
        from librosa.feature import rms
    return rms


def _deferred(numba_decorator: Callable[..., Any]) -> Callable[..., Any]:
    """The same decorator, but applied only at the decorated function's first call."""

    def with_options(*signatures: Any, **options: Any) -> Callable[..., Any]:
        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            compiled = functools.cache(lambda: numba_decorator(*signatures, **options)(function))
            return lambda *arguments, **keywords: compiled()(*arguments, **keywords)

        return decorate

    return with_options


def _decibels(samples: NDArray[np.float32], frame_length: int) -> bytes:
    if not len(samples):
        return b""
    frames = samples.reshape(-1, frame_length)
    centred = (frames - frames.mean(axis=1, dtype=np.float64, keepdims=True).astype(np.float32)).ravel()
    (rms,) = import_rms()(y=centred, frame_length=frame_length, hop_length=frame_length, center=False)
    power = np.square(rms).clip(_QUIETEST_POWER, 1)
    return bytes((-10 * np.log10(power)).round().astype(np.uint8))
