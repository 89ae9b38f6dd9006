"""Kernels compile and run whatever is wrong with the folder that should keep them."""

import errno
import os
import tempfile
from pathlib import Path

import numba
import pytest
from numba.core import caching

from triptych_kernels import CannotLoad
from triptych_kernels.cpu import target
from triptych_kernels.cpu.disk_cache import CacheFolder


def nothing(number):
    pass


def refusing(code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Compiles a function as a new process would, and says whether it came from the cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def start():
        monkeypatch.setattr(target, "_CACHE", CacheFolder("test"))
        return bool(target.native.__wrapped__(nothing, numba.int64).cache_hits)

    return start


def test_a_read_only_cache_is_still_read(start, monkeypatch, caplog):
    assert not start()
    monkeypatch.setattr(tempfile, "TemporaryFile", refusing(errno.EROFS))
    assert start() and not caplog.records


@pytest.mark.parametrize("fault", ["a file in its place", "read-only", "a full disk", "no home"])
def test_an_unwritable_cache_costs_one_warning(start, tmp_path, monkeypatch, caplog, fault):
    if fault == "a file in its place":
        (tmp_path / "cache").touch()
    elif fault == "read-only":
        monkeypatch.setattr(os, "mkdir", refusing(errno.EROFS))
    elif fault == "a full disk":
        monkeypatch.setattr(caching.IndexDataCacheFile, "_save_data", refusing(errno.ENOSPC))
    else:
        monkeypatch.delenv("XDG_CACHE_HOME")
        monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert not start()
    target.native.__wrapped__(nothing, numba.int32)
    (record,) = caplog.records
    assert "XDG_CACHE_HOME" in record.getMessage()
    assert not list(Path(__file__).parent.glob("__pycache__/*nothing*"))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_replaced(start, tmp_path, suffix):
    start()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(b"")
    assert [start(), start()] == [False, True]


@pytest.mark.slow
def test_triton_gets_a_temporary_folder_or_the_start_stops(tmp_path, monkeypatch, caplog):
    knobs = pytest.importorskip("triton").knobs
    from triptych_kernels.cuda.disk_cache import ensure_writable_cache

    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file"))
    with knobs.cache.scope():
        ensure_writable_cache()
        ensure_writable_cache()
        assert Path(knobs.cache.dir).is_dir() and len(caplog.records) == 1
        monkeypatch.setattr(tempfile, "TemporaryFile", refusing(errno.ENOSPC))
        with pytest.raises(CannotLoad, match=r"No space left.*TRITON_CACHE_DIR"):
            ensure_writable_cache()
