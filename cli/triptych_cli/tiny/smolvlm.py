"""A tiny SmolVLM, whose architecture is Idefics3."""

from pathlib import Path

import transformers

from triptych_cli.tiny.files import random_model, write_json
from triptych_cli.tiny.templates import PARTS_TEMPLATE
from triptych_cli.tiny.text import CONTROLS, save_model, write_decoder_tokenizer

TILE = 32
TOKENS_PER_TILE = 16


def write_smolvlm(folder: Path, seed: int = 0) -> Path:
    vision = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        "idefics3",
        text_config=write_decoder_tokenizer(folder, PARTS_TEMPLATE) | {"model_type": "llama"},
        vision_config=vision | {"image_size": TILE, "patch_size": 4},
        image_token_id=CONTROLS.index("<image>"),
        scale_factor=2,
        pad_token_id=1,
    )
    image_processor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "size": {"longest_edge": 3 * TILE},
        "max_image_size": {"longest_edge": TILE},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.5, 0.4],
    }
    write_json(folder, preprocessor_config=image_processor, processor_config={"image_seq_len": TOKENS_PER_TILE})
    return save_model(folder, random_model(transformers.Idefics3ForConditionalGeneration, config, seed))
