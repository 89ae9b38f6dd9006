"""What the tiny checkpoints of the families on the general tower have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triptych_cli.tiny.files import NESTED_DECODER, random_tensors, write_json, write_shards
from triptych_cli.tiny.text import DECODER_SIZES
from triptych_cli.tiny.vocabulary import VOCAB_PADDING

ENCODER_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
PIXEL_LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}

# The hub's names where the tower is CLIP or SigLIP.
NESTED_TOWER = {"model.vision_tower.": "vision_tower.vision_model."} | NESTED_DECODER


def text_config(model_type: str, ids: Mapping[str, int], end: str) -> dict[str, Any]:
    """The config of a decoder for the tokenizer with these ids, whose answers finish with the token `end`."""
    tokens = {"vocab_size": len(ids) + VOCAB_PADDING, "bos_token_id": None, "eos_token_id": ids[end]}
    return DECODER_SIZES | tokens | {"model_type": model_type}


def write_model(
    folder: Path,
    seed: int,
    architecture: str,
    config: Mapping[str, Any],
    hub_prefixes: Mapping[str, str] = NESTED_DECODER,
    **files: Mapping[str, Any],
) -> None:
    """Writes the config, each further keyword as a JSON file, and random weights under the hub's names."""
    write_json(folder, config={"architectures": [architecture], "torch_dtype": "bfloat16", **config}, **files)
    write_shards(folder, random_tensors(folder, seed, hub_prefixes))
