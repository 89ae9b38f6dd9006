"""Loads the encoder of a transformers model, and nothing else of it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from triptych_encoder.towers.general.attention import avoid_masks
from triptych_encoder.towers.general.layers import load_with_kernels
from triptych_encoder.towers.scope import Scope
from triptych_kernels import CannotLoad

IsTowerTensor = Callable[[str], bool]


def load_encoder(config: Any, scope: Scope, is_tower_tensor: IsTowerTensor, own_renamings: Mapping[str, str]) -> Any:
    """The model that has `get_image_features` or `get_audio_features`, with only the tower's modules left in it.

    It is built on the meta device, so the language model never takes memory. Raises CannotLoad if a tensor is missing.
    """
    model = _build_on_meta(config)
    stored_names = _stored_names(model, [name for name in scope.weights.names if is_tower_tensor(name)], own_renamings)
    _keep_only(model, is_tower_tensor)
    for module, owner in _with_owners(model, model):
        _compute_buffers(module, owner, scope.kernels.device)
    stored_modules = {name.rpartition(".")[0]: stored.rpartition(".")[0] for name, stored in stored_names.items()}
    for name, module in model.named_modules():
        name = _unwrapped(name)
        if not load_with_kernels(module, scope / stored_modules.get(name, name)):
            _load_tensors(module, name, stored_names, scope)
    avoid_masks(model)
    return model.base_model.eval()


def _build_on_meta(config: Any) -> Any:
    config = copy.deepcopy(config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = None  # Otherwise transformers would change torch's default, for every thread.
    try:
        with torch.device("meta"):
            return getattr(transformers, config.architectures[0])(config)
    except Exception as error:  # Its modules raise errors of many kinds.
        cause = " ".join(str(error).split())[:300]
        raise CannotLoad(f"transformers {transformers.__version__} cannot build this model: {cause}") from None


def _unwrapped(name: str) -> str:
    return "" if name == "model" else name.removeprefix("model.")


def _stored_names(model: Any, names: list[str], own_renamings: Mapping[str, str]) -> dict[str, str]:
    """The checkpoint's name for each tensor, by its name in memory."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    stored_names = {}
    for name in sorted(names):
        prefix = next(filter(name.startswith, own_renamings), "")
        known = own_renamings.get(prefix, "") + name.removeprefix(prefix)
        renamed, converter = rename_source_key(known, renamings, converters)
        if converter:
            raise CannotLoad(f"transformers would split or join {name} as it loads, which is not supported")
        stored_names[_unwrapped(renamed)] = name
    return stored_names


def _keep_only(model: Any, is_tower_tensor: IsTowerTensor) -> None:
    """Removes the decoder, so that the model's `dtype` and `device` are the tower's."""
    for holder in (model, model.base_model):
        for name, part in [*holder.named_children(), *holder.named_parameters(recurse=False)]:
            if part is not model.base_model and not is_tower_tensor(name):
                delattr(holder, name)


def _with_owners(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
    """Each module, with the nearest model that holds it."""
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    yield module, owner
    for child in module.children():
        yield from _with_owners(child, owner)


def _compute_buffers(module: nn.Module, owner: Any, device: torch.device) -> None:
    """Fills the buffers that no checkpoint stores, such as rotary frequencies, as `from_pretrained` does."""
    own = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    unstored = {name: buffer for name, buffer in own.items() if name in module._non_persistent_buffers_set}
    for name, buffer in unstored.items():
        setattr(module, name, torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device="cpu"))
    if unstored:
        owner._init_weights(module)
    for name in unstored:
        if (buffer := getattr(module, name)).isnan().any():
            raise CannotLoad(f"transformers does not compute {name} of {type(module).__name__}")
        setattr(module, name, buffer.to(device))


def _load_tensors(module: nn.Module, prefix: str, stored_names: Mapping[str, str], scope: Scope) -> None:
    """Loads the module's own parameters and stored buffers, in the type of the activations."""

    def load(name: str, like: Tensor) -> Tensor:
        name = f"{prefix}.{name}".lstrip(".")
        stored = scope.tensor(stored_names.get(name, name), *like.shape)
        return scope.kernels.place(stored) if like.is_floating_point() else stored.to(scope.kernels.device, copy=True)

    for name, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, name, nn.Parameter(load(name, parameter), requires_grad=False))
    for name, buffer in list(module.named_buffers(recurse=False)):
        if name not in module._non_persistent_buffers_set:
            setattr(module, name, load(name, buffer))
