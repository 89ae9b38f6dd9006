"""The decoders, one file for each architecture. A family's record in triptych_common names its own."""

import pkgutil
from typing import Any

import torch

from triptych_common.models.families import Family
from triptych_kernels import CannotLoad
from triptych_llm.layers.kv_scales import read_kv_scales
from triptych_llm.layers.scope import Scope
from triptych_llm.models.base import Decoder

__all__ = ["Decoder", "decoder_class", "load_decoder"]


def decoder_class(family: Family, config: Any) -> type[Decoder]:
    """`config` is the checkpoint's whole transformers config."""
    model_type = type(config.get_text_config()).model_type
    if model_type not in family.decoders:
        known = ", ".join(family.decoders)
        raise CannotLoad(f"the text model is {model_type}, but this architecture is served only with {known}")
    return pkgutil.resolve_name(f"{__name__}.{family.decoders[model_type]}")


def load_decoder(family: Family, config: Any, scope: Scope) -> Decoder:
    """`scope` is that of the whole checkpoint."""
    decoder = decoder_class(family, config)(config, scope)
    names = list(filter(family.is_decoder_tensor, scope.weights.names))
    if scope.kernels.kv_dtype == torch.float8_e4m3fn:
        decoder.kv_scales = read_kv_scales(scope.weights, names, decoder.cache_spec)
    scope.weights.check_all_read(names)
    decoder.adapters.finish()
    return decoder
