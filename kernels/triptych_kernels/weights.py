"""Reads tensors from safetensors files, one at a time."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from triptych_kernels.interface import CannotLoad


class Weights:
    """Each tensor maps its file only while it lives, so a service's memory never holds the whole file."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[str, Path] = {}
        for path in files:
            with safe_open(path, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self.names, self.read = self._files.keys(), set[str]()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._files:
            raise CannotLoad(f"the checkpoint has no tensor {name}")
        self.read.add(name)
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def stacked(self, *modules: str) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of one product that gives the outputs of all these linear modules."""
        weight = torch.cat([self[f"{module}.weight"] for module in modules])
        if not any(f"{module}.bias" in self for module in modules):
            return weight, None
        biases = [self[f"{m}.bias"] if f"{m}.bias" in self else torch.zeros(len(self[f"{m}.weight"])) for m in modules]
        return weight, torch.cat(biases)

    def find(self, *spellings: str) -> str:
        """The first prefix that some tensor has. transformers has saved one model under several."""
        return next((prefix for prefix in spellings if any(n.startswith(prefix) for n in self._files)), spellings[0])
