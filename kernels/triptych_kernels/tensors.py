"""Reads tensors from safetensors files, one at a time."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor

from triptych_kernels.interface import CannotLoad

Index = tuple[slice, ...]

FLOATS = ("F32", "F16", "BF16", "F64")


def first_and_count(names: Collection[str]) -> str:
    """For a message about any number of tensors or modules: `a`, or `a and 2 more`."""
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class _Entry(NamedTuple):
    file: Path
    shape: list[int]
    dtype: str


class Tensors:
    """The tensors of some files. Each maps its file only while it lives, so a service never holds the whole file."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._entries: dict[str, _Entry] = {}
        for path in files:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118  # It is no dict.
                    header = file.get_slice(name)
                    self._entries[name] = _Entry(path, header.get_shape(), header.get_dtype())
        self._open_files: dict[Path, Any] | None = None
        self.read: set[str] = set()
        self.names = self._entries.keys()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Tensor:
        return self.part(name, ())

    def shape(self, name: str) -> list[int]:
        return list(self._entry(name).shape)

    def dtype(self, name: str) -> str:
        """As safetensors names it, such as BF16 or I32."""
        return self._entry(name).dtype

    def part(self, name: str, index: Index) -> Tensor:
        """Reads only `tensor[index]` from the file."""
        path = self._entry(name).file
        files = {} if self._open_files is None else self._open_files
        if path not in files:
            files[path] = safe_open(path, "pt")
        tensor: Tensor = files[path].get_slice(name)[index] if index else files[path].get_tensor(name)
        self.read.add(name)
        return tensor

    @contextlib.contextmanager
    def held_open(self) -> Iterator[None]:
        """For reading many tensors. Opening a file parses its header, which with experts has thousands of entries."""
        self._open_files = {}
        try:
            yield
        finally:
            self._open_files = None

    def find(self, *spellings: str) -> str:
        """The first prefix that some tensor has. transformers has saved one model under several."""
        return next((prefix for prefix in spellings if any(n.startswith(prefix) for n in self.names)), spellings[0])

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise CannotLoad(f"the checkpoint has no tensor {name}")
        return self._entries[name]
