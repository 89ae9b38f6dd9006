"""Makes sure that Triton can build its launcher, which is a Python extension in C, before a kernel needs it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from triton import knobs
from triton.backends.nvidia.driver import CudaUtils, libcuda_dirs

from triptych_kernels.cuda.disk_cache import ensure_writable_cache
from triptych_kernels.interface import CannotLoad

_Packages = tuple[str, str]  # Debian's and Red Hat's names.


def check_toolchain() -> None:
    """Raises CannotLoad. It has Triton try, and so refuses nothing that works, such as a launcher in the cache."""
    ensure_writable_cache()
    try:
        libcuda_dirs()
    except (AssertionError, OSError, subprocess.CalledProcessError):
        raise CannotLoad(
            "Triton cannot find the driver's libcuda.so.1; run ldconfig, or set TRITON_LIBCUDA_PATH to its folder"
        ) from None
    try:
        CudaUtils()
    except ImportError as error:
        raise CannotLoad(
            f"Triton cannot load the launcher that it built ({error}); "
            f"if {knobs.cache.dir} is mounted noexec, set TRITON_CACHE_DIR to a folder that is not"
        ) from None
    except (RuntimeError, OSError, subprocess.CalledProcessError):
        raise CannotLoad(_why_no_build()) from None


def _why_no_build() -> str:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # As Triton chooses.
    if compiler and not shutil.which(compiler):
        return f"Triton needs a C compiler, and CC is {compiler!r}, which is no program; unset CC, or correct it"
    missing: dict[str, _Packages] = {}
    if not compiler:
        missing["a C compiler"] = "gcc libc6-dev", "gcc"
    if not (header := _python_header()).is_file():
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        missing[str(header)] = f"{python}-dev", f"{python}-devel"
    if missing:
        return f"Triton needs {' and '.join(missing)} to run kernels on this card; {_how_to_install(*missing.values())}"
    advice = _how_to_install(("libc6-dev", "glibc-devel"))
    return f"{compiler} cannot build Triton's launcher; if it lacks the C library's headers, {advice}"


def _python_header() -> Path:
    """Debian's own scheme, `posix_local`, names a folder that Triton does not use."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    return Path(sysconfig.get_path("include", scheme), "Python.h")


def _how_to_install(*packages: _Packages) -> str:
    debian, red_hat = map(" ".join, zip(*packages, strict=True))
    return f"run `apt install {debian}` or `dnf install {red_hat}`"
