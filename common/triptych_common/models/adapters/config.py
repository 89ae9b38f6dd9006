"""A PEFT folder's adapter_config.json: what it says of each module, and what in it cannot be applied."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic

CONFIG_FILE = "adapter_config.json"

_Rank = Annotated[int, pydantic.Field(gt=0)]

# What each field asks for when it is set. A plain low-rank term computes none of these.
_VARIANTS = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules that were trained",
    "lora_bias": "trained biases",
    "trainable_token_indices": "trainable tokens",
    "alora_invocation_tokens": "activated LoRA (aLoRA)",
    "layer_replication": "replicated layers",
    "target_parameters": "adapted parameters outside linear layers, such as fused experts",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "velora_config": "VeLoRA",
}
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_TASKS_WITH_ANOTHER_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


class CannotApply(Exception):
    """An adapter cannot be applied. The message goes on from "the adapter NAME"."""


class AdapterConfig(pydantic.BaseModel):
    """The fields of peft's LoraConfig that bear on the answers, with peft's defaults.

    The others are for training, or like `fan_in_fan_out` have no effect on a linear layer.
    """

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: _Rank = 8
    lora_alpha: pydantic.FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, pydantic.FiniteFloat] = {}
    target_modules: list[str] | str = "all-linear"
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    ensure_weight_tying: bool = False  # A tied head then has its table's factors, and is not among the targets.

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises CannotApply."""
        try:
            fields = {key: value for key, value in _read_fields(folder).items() if value is not None}
            _check_plain_lora(fields)
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise CannotApply(f"has a bad {fault['loc'][0]} in its {CONFIG_FILE}: {fault['msg']}") from None

    def rank(self, *spellings: str) -> int:
        """The rank of the module that has these names."""
        return _matching(self.rank_pattern, spellings, self.r)

    def scaling(self, *spellings: str) -> float:
        rank = self.rank(*spellings)
        alpha = _matching(self.alpha_pattern, spellings, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, name: str) -> bool:
        """Whether peft would adapt the module of this name."""
        if _selects(self.exclude_modules, name):
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules.lower() == "all-linear" or _selects(self.target_modules, name)
        return name in self.target_modules or (_selects(self.target_modules, name) and self._transforms_layer(name))

    def _transforms_layer(self, name: str) -> bool:
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        patterns = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        stems = [rf"(?:^|.*?\.){pattern}" for pattern in patterns if pattern] or [r".*?\.[^.]*"]
        found = next(filter(None, (re.match(rf"{stem}\.(?P<layer>\d+)\.", name) for stem in stems)), None)
        return not layers or (found is not None and int(found["layer"]) in layers)


def _read_fields(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    except FileNotFoundError:
        inner = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG_FILE}"))
        advice = f"; name a folder within it, such as {inner[-1]}" if inner else ", so it is not a PEFT adapter"
        raise CannotApply(f"has no {CONFIG_FILE} in {folder}{advice}") from None
    except (ValueError, TypeError, OSError, RecursionError) as error:
        raise CannotApply(f"has an {CONFIG_FILE} that cannot be read: {error}") from None


def _check_plain_lora(fields: dict[str, Any]) -> None:
    if (kind := fields.get("peft_type")) != "LORA":
        raise CannotApply(f"has the peft_type {kind}, and only LORA can be applied")
    if (task := fields.get("task_type")) in _TASKS_WITH_ANOTHER_HEAD:
        raise CannotApply(f"has the task_type {task}, and models here only generate")
    for name, feature in _VARIANTS.items():
        if fields.get(name):
            raise unsupported(f"{feature} ({name}: {json.dumps(fields[name])[:80]})")
    if (bias := fields.get("bias", "none")) != "none":
        raise unsupported(f"trained biases (bias: {bias})")
    if str(init := fields.get("init_lora_weights", True)).lower() not in _INITS_THAT_KEEP_THE_BASE:
        raise unsupported(f"an initialization that changes the base's weights (init_lora_weights: {init})")


def unsupported(feature: str) -> CannotApply:
    return CannotApply(f"has {feature}, which cannot be applied; merge it into its base with peft, and serve that")


def _matching(patterns: dict[str, Any], spellings: tuple[str, ...], default: Any) -> Any:
    """The value of the first pattern that matches the end of a name, from a dot or from its start."""
    matches = (value for name in spellings for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", name))
    return next(matches, default)


def _selects(selector: list[str] | str, name: str) -> bool:
    """A string is a pattern of whole names, and a list has their ends."""
    if isinstance(selector, str):
        return re.fullmatch(selector, name) is not None
    return any(f".{name}".endswith(f".{end}") for end in selector)
