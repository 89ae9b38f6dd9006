"""A tiny SmolVLM, whose architecture is Idefics3, and a tiny SmolVLM2."""

from pathlib import Path
from typing import Any

import transformers

from triptych_cli.tiny.files import random_model, write_json
from triptych_cli.tiny.templates import PARTS_TEMPLATE
from triptych_cli.tiny.text import CONTROLS, save_model, write_decoder_tokenizer

TILE = 32
TOKENS_PER_TILE = 16

# Like the releases', it knows no video, and writes no space before a turn that starts with an image.
_SMOLVLM2_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:{{ ' ' if m.content[0].type != 'image' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


def write_smolvlm(folder: Path, seed: int = 0) -> Path:
    return _write(folder, seed, "Idefics3", PARTS_TEMPLATE)


def write_smolvlm2(folder: Path, seed: int = 0) -> Path:
    sampling = {"fps": 1, "max_frames": 12, "video_size": {"longest_edge": TILE}}
    return _write(folder, seed, "SmolVLM", _SMOLVLM2_TEMPLATE, video_sampling=sampling)


def _write(folder: Path, seed: int, name: str, template: str, **processor_settings: Any) -> Path:
    """`name` is what the family's classes in transformers start with."""
    vision = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        name.lower(),
        text_config=write_decoder_tokenizer(folder, template) | {"model_type": "llama"},
        vision_config=vision | {"image_size": TILE, "patch_size": 4},
        image_token_id=CONTROLS.index("<image>"),
        scale_factor=2,
        pad_token_id=1,
    )
    image_processor = {
        "image_processor_type": f"{name}ImageProcessor",
        "processor_class": f"{name}Processor",
        "size": {"longest_edge": 3 * TILE},
        "max_image_size": {"longest_edge": TILE},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.5, 0.4],
        **processor_settings,
    }
    write_json(folder, preprocessor_config=image_processor, processor_config={"image_seq_len": TOKENS_PER_TILE})
    return save_model(folder, random_model(getattr(transformers, f"{name}ForConditionalGeneration"), config, seed))
