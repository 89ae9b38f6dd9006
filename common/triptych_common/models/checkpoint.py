"""A checkpoint on disk, and what can be read from it without torch."""

import copy
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from triptych_common.errors import StartupError
from triptych_common.models import samples
from triptych_common.models.config_layouts import in_transformers_layout
from triptych_common.models.overrides import overridden

WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"

TensorFilter = Callable[[str], bool]
"""Says by a tensor's name whether it is wanted."""


def _every_tensor(name: str) -> bool:
    return True


def usual_or_only(usual: str, names: Iterable[str]) -> str:
    """A file's usual name, unless another is the only one of its kind: AutoGPTQ names weights after its settings."""
    kind = usual.removeprefix("model")
    others = [name for name in names if name.endswith(kind) and not re.search(r"^adapter_|-of-\d+\.|/", name)]
    return others[0] if len(others) == 1 else usual


@dataclass(frozen=True)
class Checkpoint:
    """A folder in transformers' layout. `name` is the hub name or path that the user gave."""

    name: str
    folder: Path
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)  # Of its config: --hf-overrides.

    def read_json(self, file: str) -> dict[str, Any]:
        """The contents of one of its JSON files, or an empty dict if there is no such file."""
        path = self.folder / file
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError, OSError) as error:
            raise StartupError(f"cannot read {path}: {error}") from None

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """Its config.json with the overrides. Nothing else may read that file."""
        if not (config := self.read_json("config.json")):
            raise StartupError(f"{self.name} has no config.json, so it is not a transformers checkpoint")
        try:
            return overridden(in_transformers_layout(config), self.overrides)
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise StartupError(f"--hf-overrides has a bad value ({error})") from None

    def parsed_config(self, parse: Callable[..., Any]) -> Any:
        """The config as an object. `parse` is transformers' `AutoConfig.for_model`, which cannot be imported here."""
        try:
            return parse(**copy.deepcopy(self.config))
        except Exception as error:  # Its validators raise errors of many kinds.
            source = f"the config.json of {self.name}" + (" with --hf-overrides" if self.overrides else "")
            raise StartupError(f"cannot use {source}: {' '.join(str(error).split())[:300]}") from None

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or ["(none)"])[0])

    def weight_file_names(self, wanted: TensorFilter = _every_tensor) -> list[str]:
        """The names of the safetensors files that hold these tensors, whether or not they have been downloaded."""
        present = [path.name for path in self.folder.glob("*.safetensors*")]
        if not (files := self.read_json(usual_or_only(_INDEX, present)).get("weight_map")):
            return [usual_or_only(WEIGHTS, present)]
        return sorted({file for tensor, file in files.items() if wanted(tensor)})

    def weight_files(self, wanted: TensorFilter = _every_tensor) -> list[Path]:
        """The paths of the safetensors files that hold these tensors. Raises StartupError if one is missing."""
        return [self._weight_file(name) for name in self.weight_file_names(wanted)]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the config and of a sample of every tensor, which tells fine-tunes apart cheaply.

        It needs each file, or the samples that were downloaded in its place. Otherwise it raises StartupError.
        """
        return self._digest(b"".join(map(self._joined_samples, self.weight_file_names())))

    def fingerprint_of(self, wanted: TensorFilter) -> str:
        """A hash of the config and of a sample of these tensors alone. It needs only the files that hold them."""
        by_file = map(samples.sample_file, self.weight_files(wanted))
        return self._digest(samples.joined({name: file[name] for file in by_file for name in filter(wanted, file)}))

    def _weight_file(self, name: str) -> Path:
        if not (path := self.folder / name).is_file():
            raise StartupError(f"{self.name} has no {path.name}; only safetensors weights are loaded")
        return path

    def _joined_samples(self, name: str) -> bytes:
        path = self.folder / name
        if not path.is_file() and samples.stand_in(path).is_file():
            return samples.stand_in(path).read_bytes()
        return samples.joined(samples.sample_file(self._weight_file(name)))

    def _digest(self, joined_samples: bytes) -> str:
        return hashlib.sha256(json.dumps(self.config, sort_keys=True).encode() + joined_samples).hexdigest()[:32]
