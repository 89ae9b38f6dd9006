"""What a checkpoint's config says about its quantized weights, and whether they can be served."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from triptych_common.errors import StartupError
from triptych_common.models.checkpoint import Checkpoint

_SUPPORTED = "float weights, FP8, compressed-tensors (W4A16, W8A16, W8A8, FP8, NVFP4), AWQ, and GPTQ of 4 or 8 bits"

Layout = Literal["fp8", "int8", "packed", "nvfp4", "awq", "gptq", "gptq_v2"]
"""Which tensors hold a matrix, and in what order. triptych_kernels.formats has a reader for each."""

_CONFIG_KEYS = ("quantization_config", "compression_config")
_CONFIG_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_FLAG_SYNONYMS = {  # vLLM's names for its kernels.
    **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
    **dict.fromkeys(("gptq_marlin", "gptq_bitblas", "auto_gptq"), "gptq"),
    "fbgemm_fp8": "fp8",
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
}

# transformers has named the same module in each of these ways, and a config need not use its tensors' way.
_DECODER_PREFIXES = ("model.language_model.", "language_model.model.", "model.text_model.", "model.")
_HEAD = r"(language_model\.)?lm_head$|proj_out$"
_DECODER_LAYERS = r"model\.(decoder\.)?layers\."


@dataclass(frozen=True)
class Scheme:
    """How one matrix is stored. A scale covers a block of outputs and a group of inputs; None stands for all."""

    layout: Layout
    bits: int
    group_size: int | None
    block_outputs: int | None = 1
    has_zero_points: bool = False
    act_order: bool = False  # Whether a tensor must say which inputs are in which group.

    def __post_init__(self) -> None:
        for size in (self.group_size, self.block_outputs):
            if size is not None and not (isinstance(size, int) and size > 0):
                raise ValueError(f"{size!r} is not the size of a group")

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        """About what a loaded matrix takes: its codes, and each output's scales and zero points."""
        groups = math.ceil(inputs / (self.group_size or inputs))
        scale_bytes = 4 if self.layout == "fp8" else 2  # NVFP4's are widened to 16 bits.
        return outputs * (math.ceil(inputs * self.bits / 8) + groups * (scale_bytes + 2 * self.has_zero_points))


class _Rule(NamedTuple):
    pattern: re.Pattern[str]  # It matches the start of a module's name.
    scheme: Scheme | None  # None leaves the module float.


@dataclass(frozen=True)
class Quantization:
    """A quantized checkpoint's format."""

    method: str  # As --quantization names it.
    rules: Sequence[_Rule]  # The first that matches a module decides.

    def scheme_of(self, module: str) -> Scheme | None:
        """That of a linear module or an embedding table, under any of its names. None if it is left float."""
        names = _spellings(module)
        return next((scheme for pattern, scheme in self.rules if any(map(pattern.match, names))), None)

    def possible_schemes(self, module: str) -> list[Scheme]:
        """For a module whose tensors are quantized. Configs often fail to say that it is, and then any may be its."""
        named = self.scheme_of(module)
        return [named] if named else list(dict.fromkeys(scheme for _, scheme in self.rules if scheme))


class _Unsupported(Exception):
    """Its text names the format."""


def quantization_of(checkpoint: Checkpoint) -> Quantization | None:
    """None for a float checkpoint. Raises StartupError for a format that cannot be served."""
    try:
        if not (config := _find_config(checkpoint)):
            return None
        method = _method_of(config)
        if method not in _PARSERS:
            raise _Unsupported(method)
        return Quantization(method, _PARSERS[method](config))
    except _Unsupported as what:
        raise _refusal(checkpoint.name, str(what)) from None
    except KeyError as key:
        raise StartupError(f"the quantization_config of {checkpoint.name} has no {key}") from None
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise StartupError(f"cannot use the quantization_config of {checkpoint.name}: {error}") from None


def check_quantization(checkpoint: Checkpoint, flag: str | None) -> None:
    """Raises StartupError unless the format can be served and --quantization, if it is given, agrees with it."""
    stored = quantization_of(checkpoint)
    if flag is None:
        return
    wanted = _FLAG_SYNONYMS.get(flag, flag)
    if wanted != "int8" and wanted not in _PARSERS:
        raise StartupError(f"--quantization must be one of int8, {', '.join(_PARSERS)}, not {flag!r}")
    if stored is None and wanted != "int8":
        raise StartupError(
            f"--quantization {flag} is for a checkpoint in that format, and {checkpoint.name} has float weights; "
            "only --quantization int8 rounds them as they load"
        )
    if stored and stored.method != wanted:
        raise StartupError(
            f"{checkpoint.name} is already quantized with {stored.method}, so --quantization {flag} cannot apply; "
            "leave the flag out"
        )


def check_not_gguf(model: str, path: Path) -> None:
    """GGUF needs no config.json, so only names tell: those of a folder's files, or that of a file or a hub model."""
    if path.is_dir():
        is_gguf = any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))
    else:
        is_gguf = bool(re.search(r"[-_.]gguf(:[^/]+)?$", model.lower()))
    if is_gguf:
        raise _refusal(model, "GGUF")


def _refusal(model: str, stored_as: str) -> StartupError:
    return StartupError(f"{model} is quantized with {stored_as}; supported: {_SUPPORTED}")


def _find_config(checkpoint: Checkpoint) -> Mapping[str, Any] | None:
    """It is in config.json, at the top or with the text model, or in a file that older libraries wrote beside it."""
    config = checkpoint.config
    if isinstance(config.get("quantization"), dict) and "quant_method" not in config["quantization"]:
        raise _Unsupported("MLX")
    for holder in (config, config.get("text_config") or {}):
        for key in _CONFIG_KEYS:
            if holder.get(key):
                return holder[key]
    for file, method in _CONFIG_FILES.items():
        if found := checkpoint.read_json(file):
            return {"quant_method": method} | found
    return None


def _method_of(config: Mapping[str, Any]) -> str:
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    if "config_groups" in config and "quant_method" not in config:
        return "compressed-tensors"
    method = config["quant_method"].lower()
    return _FLAG_SYNONYMS.get(method, method)


def _spellings(module: str) -> list[str]:
    if module.endswith("lm_head"):
        return ["lm_head", "language_model.lm_head"]
    for prefix in _DECODER_PREFIXES:
        if module.startswith((f"{prefix}layers.", f"{prefix}embed_tokens")):
            return [other + module.removeprefix(prefix) for other in _DECODER_PREFIXES]
    bare = module.removeprefix("model.")
    return [bare, f"model.{bare}"]


def _rule(pattern: str, scheme: Scheme | None) -> _Rule:
    return _Rule(re.compile(pattern), scheme)


def _left_float(config: Mapping[str, Any]) -> list[_Rule]:
    """These lists hold whole names, or any run of a name's parts."""
    names = [*(config.get("ignored_layers") or ()), *(config.get("modules_to_not_convert") or ())]
    parts = (re.escape(name.strip(".")).replace(r"\*", ".*") for name in names)
    return [_rule(rf"(.*\.)?{part}(\.|$)", None) for part in parts]


def _group_size(size: int | None) -> int | None:
    return None if size == -1 else size


def _fp8(config: Mapping[str, Any]) -> list[_Rule]:
    if (number := config.get("fmt") or "e4m3") not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise _Unsupported(f"FP8 in {number}")
    if "weight_scale_semantics" in config:  # Its tensors have the usual names, but its scales divide.
        raise _Unsupported("GPTQModel's own FP8")
    block_outputs, group_size = config.get("weight_block_size") or (1, None)
    scheme = Scheme("fp8", 8, group_size, block_outputs)
    return [*_left_float(config), _rule(rf"{_HEAD}|.*embed", None), _rule("", scheme)]


def _awq(config: Mapping[str, Any]) -> list[_Rule]:
    bits = config.get("w_bit") or config["bits"]
    version = (config.get("version") or config.get("checkpoint_format") or config.get("format") or "gemm").lower()
    if config.get("backend") == "llm-awq":
        version = "llm-awq"
    if bits != 4 or version != "gemm":
        raise _Unsupported(f"{bits}-bit AWQ in the {version} layout")
    group_size = _group_size(config.get("q_group_size") or config["group_size"])
    scheme = Scheme("awq", bits, group_size, has_zero_points=config.get("zero_point", True))
    return [*_left_float(config), *_decoder_rules(config, scheme)]


def _gptq(config: Mapping[str, Any]) -> list[_Rule]:
    """GPTQModel's `dynamic` maps a pattern to other settings, or leaves its modules float if it starts with `-:`.

    Qwen's releases also list their head and embeddings there, with no settings, and leave both float.
    """
    rules = [
        _rule(pattern[2:], None)
        if pattern.startswith("-:")
        else _rule(pattern.removeprefix("+:"), _gptq_scheme({**config, **changes}))
        for pattern, changes in (config.get("dynamic") or {}).items()
        if changes or not re.search("lm_head|embed_tokens", pattern) or pattern.startswith("-:")
    ]
    return [*rules, *_left_float(config), *_decoder_rules(config, _gptq_scheme(config))]


def _gptq_scheme(config: Mapping[str, Any]) -> Scheme:
    layout: Any = config.get("checkpoint_format") or config.get("format") or "gptq"
    if config.get("is_marlin_format"):
        layout = "marlin"
    if (word := config.get("pack_dtype", "int32")) != "int32":
        raise _Unsupported(f"GPTQ packed into {word}")
    if config["bits"] not in (4, 8) or layout not in ("gptq", "gptq_v2"):
        raise _Unsupported(f"{config['bits']}-bit GPTQ" + ("" if layout == "gptq" else f" in the {layout} layout"))
    if config.get("adapter") or config.get("rotation"):
        raise _Unsupported("GPTQ with " + ("an EoRA adapter" if config.get("adapter") else "a rotation"))
    group_size = _group_size(config.get("group_size", -1))
    act_order = bool(group_size and config.get("desc_act") and not config.get("static_groups"))
    return Scheme(layout, config["bits"], group_size, has_zero_points=True, act_order=act_order)


def _decoder_rules(config: Mapping[str, Any], scheme: Scheme) -> list[_Rule]:
    """AWQ and GPTQ quantize the decoder's layers, and their configs do not say that an encoder is left out."""
    return [_rule(_DECODER_LAYERS, scheme), _rule(_HEAD, scheme if config.get("lm_head") else None)]


def _compressed_tensors(config: Mapping[str, Any]) -> list[_Rule]:
    """A target is a module's name, a pattern after `re:` or a class. The most exact one decides."""
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _Unsupported(f"compressed-tensors' {sparsity} sparsity")
    for transform in ((config.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(each["location"] not in ("weight_input", "weight_output") for each in transform["apply"]):
            raise _Unsupported(f"compressed-tensors' online {transform['type']} transforms")
    schemes = {
        target: _compressed_scheme(group["weights"], group.get("format") or config.get("format"))
        for group in (config.get("config_groups") or {}).values()
        if group.get("weights")
        for target in group["targets"]
    }
    targets = sorted(schemes, key=lambda target: (target in _CLASSES, target.startswith("re:"), target))
    ignored = [_rule(_target_pattern(target), None) for target in config.get("ignore") or ()]
    return ignored + [_rule(_target_pattern(target), schemes[target]) for target in targets]


def _target_pattern(target: str) -> str:
    return target[3:] if target.startswith("re:") else _CLASSES.get(target, f"{re.escape(target)}$")


def _compressed_scheme(weights: Mapping[str, Any], stored_as: str | None) -> Scheme:
    number = f"{weights.get('type', 'int').lower()}{weights['num_bits']}"
    layout = _COMPRESSED_LAYOUTS.get((stored_as, number))
    has_zero_points = not weights.get("symmetric", True)
    if layout is None or (has_zero_points and layout in ("fp8", "nvfp4")):
        kind = f"asymmetric {number}" if layout else number
        raise _Unsupported(f"compressed-tensors' {stored_as} format of {kind} weights")
    group_size = weights.get("group_size")
    inferred = "tensor" if group_size is None else "channel" if group_size == -1 else "group"
    block: Sequence[int | None]
    match strategy := weights.get("strategy") or inferred:
        case "tensor":
            block = [None, None]
        case "channel":
            block = [1, None]
        case "group" | "tensor_group":
            block = [1, weights["group_size"]]
        case "block":
            sizes = weights["block_structure"]
            block = [int(size) for size in sizes.split("x")] if isinstance(sizes, str) else sizes
        case _:
            raise _Unsupported(f"compressed-tensors' {strategy} strategy")
    block_outputs, group_size = block
    act_order = bool(group_size) and weights.get("actorder") in (True, "group", "dynamic")
    return Scheme(layout, weights["num_bits"], group_size, block_outputs, has_zero_points, act_order)


_CLASSES = {"Linear": r"(?!.*embed)", "Embedding": r".*embed_(tokens|positions)$"}
_COMPRESSED_LAYOUTS: dict[tuple[str | None, str], Layout] = {
    ("pack-quantized", "int4"): "packed",
    ("pack-quantized", "int8"): "packed",
    ("int-quantized", "int8"): "int8",
    ("naive-quantized", "int8"): "int8",
    ("float-quantized", "float8"): "fp8",
    ("naive-quantized", "float8"): "fp8",
    ("nvfp4-pack-quantized", "float4"): "nvfp4",
}
_PARSERS: dict[str, Callable[[Mapping[str, Any]], list[_Rule]]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}
