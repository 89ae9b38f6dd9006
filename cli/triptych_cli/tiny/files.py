"""Random weights, and writing them under the names that the hub's releases use."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

_SHARDS = 3
# From names in memory to the hub's, for the releases that hold a whole causal model beside their encoder.
NESTED_DECODER = {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head.", "model.": ""}


def write_json(folder: Path, **files: Mapping[str, Any]) -> None:
    """Writes each keyword's value to the file of that name, with .json added."""
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")


def random_model(build: Callable[[Any], Any], config: Any, seed: int) -> Any:
    """Builds a model with every parameter random, since the usual ones and zeros would hide mistakes."""
    torch.manual_seed(seed)
    model = build(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.numel() == 1:  # A gate, which hides its branch near zero.
                parameter.uniform_(0.4, 1.2)
            elif ".experts." in name:  # A stack of matrices.
                parameter.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
            elif parameter.dim() > 1:
                parameter.normal_(0, 1.5 / parameter[0].numel() ** 0.5)
            else:
                parameter.normal_(1 if name.endswith("weight") else 0, 0.2)
    return model


def random_tensors(folder: Path, seed: int, hub_prefixes: Mapping[str, str]) -> dict[str, torch.Tensor]:
    """Random weights for the folder's config.json, under the hub's names and without a tied head.

    In each name, the first key of `hub_prefixes` that it starts with is replaced by that key's value.
    """
    config = transformers.AutoConfig.from_pretrained(folder)
    model = random_model(getattr(transformers, config.architectures[0]), config, seed)
    tensors = {}
    for name, parameter in model.named_parameters():
        prefix = next(filter(name.startswith, hub_prefixes), "")
        tensors[hub_prefixes.get(prefix, "") + name.removeprefix(prefix)] = parameter.detach()
    return tensors


def write_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    path.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))


def write_shards(folder: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Writes the tensors in bfloat16, as several safetensors files and their index."""
    files = {
        name: f"model-{place * _SHARDS // len(tensors) + 1:05}-of-{_SHARDS:05}.safetensors"
        for place, name in enumerate(tensors)
    }
    for file in set(files.values()):
        write_tensors(folder / file, {name: tensors[name].bfloat16() for name in tensors if files[name] == file})
    index = {"metadata": {"total_size": 2 * sum(map(torch.numel, tensors.values()))}, "weight_map": files}
    write_json(folder, **{"model.safetensors.index": index})
