"""SmolVLM2's processor, for a prompt with both images and video too, of which it would keep only one kind's pixels."""

import torch

from support import oracle


def inputs(folder, parts, system, **processor_kwargs):
    found = oracle.processor_inputs(folder, parts, system, **processor_kwargs)
    if items := [part for part in parts if not isinstance(part, str)]:
        tiles = [oracle.processor_inputs(folder, [item], None, **processor_kwargs)["pixel_values"] for item in items]
        found["pixel_values"] = torch.cat(tiles, dim=1)
        del found["pixel_attention_mask"]  # No tile is padded.
    return found
