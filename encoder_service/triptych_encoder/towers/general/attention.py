"""Attention without a mask, for encoders whose mask would have the square of an image's patches and hide none."""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

_NAME = "triptych_flash"  # For a name with "flash", a model says where each image starts, and builds no mask.
_MODEL_TYPES = ("pixtral",)


def avoid_masks(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and module.config.model_type in _MODEL_TYPES:
            module.config._attn_implementation = _NAME


def _attend_by_image(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """[1, heads, tokens, head_dim] each, to [1, tokens, heads, head_dim]."""
    starts = options.get("cu_seq_lens_q")
    later_starts = [] if starts is None or len(starts) == 2 else starts[1:-1].tolist()  # Which would wait for a card.
    images = zip(*(each.tensor_split(later_starts, dim=2) for each in (query, key, value)), strict=True)
    mixed = [functional.scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2) for q, k, v in images]
    return torch.cat(mixed, dim=1), None


transformers.AttentionInterface.register(_NAME, _attend_by_image)
