"""Makes sure that Triton has a folder to compile into, without which it cannot run a kernel."""

import atexit
import logging
import shutil
import tempfile
from pathlib import Path

from triton import knobs

from triptych_kernels.interface import CannotLoad

logger = logging.getLogger(__name__)

_ADVICE = "set TRITON_CACHE_DIR to a writable folder"
_PROBE_BYTES = 1 << 20  # A full disk still takes an empty file.


def ensure_writable_cache() -> None:
    """Moves Triton's cache to a temporary folder, with a warning, if its own cannot be written."""
    try:
        _probe(knobs.cache.dir)
        return
    except OSError as error:
        problem = f"cannot keep compiled kernels ({knobs.cache.dir}: {error.strerror})"
    try:
        folder = tempfile.mkdtemp(prefix="triptych-triton-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        _probe(folder)
    except OSError:
        raise CannotLoad(f"{problem}, and there is no temporary folder either; {_ADVICE}") from None
    knobs.cache.dir = folder
    logger.warning("%s, so every start compiles them; %s", problem, _ADVICE)


def _probe(folder: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(_PROBE_BYTES))
