"""Tiny LLaVA and LLaVA-OneVision. Their templates take only lists of parts, and put a message's media first."""

from pathlib import Path

from triptych_cli.tiny.general import ENCODER_SIZES, NESTED_TOWER, PIXEL_LEVELS, text_config, write_model
from triptych_cli.tiny.vocabulary import write_llama_tokenizer, write_qwen_tokenizer


def _each(kind: str, text: str) -> str:
    return "{% for part in m.content if part.type == '" + kind + "' %}{{ " + text + " }}{% endfor %}"


_LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper + ': ' if m.role != 'system' }}"
    + _each("image", "'<image>\n'")
    + _each("text", "part.text + ' '")
    + "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)
_ONEVISION_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} "
    + _each("image", "'<image>'")
    + _each("video", "'<video>'")
    + _each("text", "'\n' + part.text")
    + "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def write_llava(folder: Path, seed: int) -> None:
    ids = write_llama_tokenizer(folder, ["<image>", "<pad>"])
    config = {
        "model_type": "llava",
        "text_config": text_config("llama", ids, "</s>"),
        "vision_config": ENCODER_SIZES | {"model_type": "clip_vision_model", "image_size": 40, "patch_size": 8},
        "image_token_index": ids["<image>"],
    }
    sizes = {"size": {"shortest_edge": 40}, "crop_size": {"height": 40, "width": 40}}
    counts = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    write_model(
        folder,
        seed,
        "LlavaForConditionalGeneration",
        config,
        NESTED_TOWER,
        preprocessor_config=PIXEL_LEVELS | sizes | {"image_processor_type": "CLIPImageProcessor"},
        processor_config=counts | {"processor_class": "LlavaProcessor"},
        chat_template={"chat_template": _LLAVA_TEMPLATE},
    )


def write_onevision(folder: Path, seed: int) -> None:
    ids = write_qwen_tokenizer(folder, ["<image>", "<video>"])
    vision = {"model_type": "siglip_vision_model", "image_size": 42, "patch_size": 8, "vision_use_head": False}
    grids = {"image_grid_pinpoints": [[42 * rows, 42 * columns] for rows in (1, 2, 3) for columns in (1, 2, 3)]}
    features = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_4"}
    config = {
        "model_type": "llava_onevision",
        "text_config": text_config("qwen2", ids, "<|im_end|>"),
        "vision_config": ENCODER_SIZES | vision,
        "image_token_index": ids["<image>"],
        "video_token_index": ids["<video>"],
    }
    pixels = PIXEL_LEVELS | {"size": {"height": 42, "width": 42}}
    write_model(
        folder,
        seed,
        "LlavaOnevisionForConditionalGeneration",
        config | grids | features,
        NESTED_TOWER,
        preprocessor_config=pixels | grids | {"image_processor_type": "LlavaOnevisionImageProcessor"},
        video_preprocessor_config=pixels,
        processor_config=features | {"processor_class": "LlavaOnevisionProcessor", "num_image_tokens": 25},
        chat_template={"chat_template": _ONEVISION_TEMPLATE},
    )
