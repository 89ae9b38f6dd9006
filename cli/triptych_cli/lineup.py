"""The models of one `triptych serve`: which flags each of them gets."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from triptych_cli import flags
from triptych_common.errors import quoted
from triptych_common.settings import (
    DEFAULT_MODEL,
    EncoderSettings,
    GatewaySettings,
    LlmSettings,
    device_name,
    setting,
    whole,
)
from triptych_common.settings.lora import lora_modules
from triptych_common.settings.parsers import names

_FOR_SEPARATE_SERVICES = (
    *("encoder", "llm", "health_port", "peer_api_key", "trusted_peer_key", "resolve_interval"),
    *("grpc_tls_cert", "grpc_tls_key", "grpc_tls_ca", "grpc_mutual_tls", "gpu_memory_reserved", "kv_cache_share"),
    "idle_if_text_only",
)
_FOR_ONE_MODEL = ("revision", "hf_overrides", "lora_modules", "llm_port", "encoder_port")
_FOR_CHAT_MODELS = (
    *("max_model_len", "limit_mm_per_prompt", "max_mm_tokens", "mm_processor_kwargs", "media_io_kwargs"),
    *("chat_template", "default_chat_template_kwargs", "generation_config", "override_generation_config"),
)
_PATHS = ("chat_template", "ssl_certfile", "ssl_keyfile", "allowed_local_media_path")


@dataclass(frozen=True, kw_only=True)
class StackSettings:
    """The flags that only `triptych serve` has."""

    encoder_device: str | None = setting(None, device_name, "DEVICE", "The encoder's device. Default: --device.")
    encoder_port: int = setting(0, whole(0, 65535), "PORT", "The encoder's gRPC port. Default: any free one.")
    llm_port: int = setting(0, whole(0, 65535), "PORT", "The LLM service's gRPC port. Default: any free one.")


SERVER_FIELDS = flags.fields_of(GatewaySettings, LlmSettings, EncoderSettings, StackSettings)
SERVE_FIELDS = [field for field in SERVER_FIELDS if field.name not in _FOR_SEPARATE_SERVICES]


def faults(models: Sequence[flags.ModelFlags]) -> list[str]:
    """A sentence on each flag that parses but cannot work. A service would find out only after the download."""
    return [*(fault for model in models for fault in _missing_paths(model.texts)), *_conflicts(models)]


def _adapter_names(texts: flags.Texts) -> list[str]:
    return [module.name for module in lora_modules(texts.get("lora_modules", ""))]


def _missing_paths(texts: flags.Texts) -> list[str]:
    given = {name: texts[name] for name in _PATHS if texts.get(name, "") not in flags.UNSET}
    return [
        f"{flags.flag(name)} {quoted(path)}: no such file or folder"
        for name, path in given.items()
        if "{" not in path and not os.path.exists(os.path.expanduser(path))  # A template may be given as text.
    ]


def _conflicts(models: Sequence[flags.ModelFlags]) -> list[str]:
    common = {field.name for field in flags.fields_of(GatewaySettings)}
    found = [
        f"{flags.flag(name)} is the same for all models; move it to the top of the config file"
        for model in models
        for name in sorted(model.own & common)
    ]
    if len(models) == 1:
        return found
    found += [
        f"{flags.flag(name)} can only be for one model; set it in that model's entry under `models` in --config"
        for name in _FOR_ONE_MODEL
        if any(_is_shared(name, model) for model in models)
    ]
    shared_names = (model.texts["served_model_name"] for model in models if _is_shared("served_model_name", model))
    if any(len(names(text)) != len(models) for text in shared_names):
        return [*found, f"--served-model-name needs one name for each of the {len(models)} models, in their order"]
    counts = Counter(name for index in range(len(models)) for name in set(_served_names(models, index)))
    found += [f"two models are named {name}; use --served-model-name" for name, n in counts.items() if n > 1]
    adapters = [name for model in models if "lora_modules" in model.own for name in _adapter_names(model.texts)]
    counts.update(adapters)
    return found + [
        f"the adapter {name} has the name of another model or adapter" for name in adapters if counts[name] > 1
    ]


def texts_of(models: Sequence[flags.ModelFlags], index: int, transcribes: bool) -> flags.Texts:
    """One model's settings. Among several, a model that transcribes does not get those that are meant for chat."""
    model = models[index]
    if len(models) == 1:
        return model.texts
    unfit = set(_FOR_CHAT_MODELS) - model.own if transcribes else set()
    texts = {name: text for name, text in model.texts.items() if name not in unfit}
    if _is_shared("served_model_name", model):
        (texts["served_model_name"],) = _served_names(models, index)
    return texts


def _is_shared(name: str, model: flags.ModelFlags) -> bool:
    return name in model.texts and name not in model.own


def _served_names(models: Sequence[flags.ModelFlags], index: int) -> tuple[str, ...]:
    texts = models[index].texts
    given = names(texts.get("served_model_name", ""))
    if _is_shared("served_model_name", models[index]):
        return (given[index],)
    return given or (texts.get("model", DEFAULT_MODEL),)
