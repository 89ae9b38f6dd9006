"""A tiny Mistral 3."""

from pathlib import Path

from triptych_cli.tiny.general import ENCODER_SIZES, PIXEL_LEVELS, write_model
from triptych_cli.tiny.mistral import CONTROLS, MINISTRAL3_TEMPLATE, NEWER_CONTROLS, write_mistral_tokenizer


def write_mistral3(folder: Path, seed: int) -> None:
    config = {
        "model_type": "mistral3",
        "text_config": write_mistral_tokenizer(folder, MINISTRAL3_TEMPLATE, NEWER_CONTROLS) | {"model_type": "mistral"},
        "vision_config": ENCODER_SIZES | {"model_type": "pixtral", "image_size": 192, "patch_size": 8, "head_dim": 32},
        "image_token_index": CONTROLS.index("[IMG]"),
        "spatial_merge_size": 2,
        "tie_word_embeddings": False,
    }
    pixels = {"image_processor_type": "PixtralImageProcessorFast", "patch_size": 8, "size": {"longest_edge": 192}}
    write_model(
        folder,
        seed,
        "Mistral3ForConditionalGeneration",
        config,
        preprocessor_config=PIXEL_LEVELS | pixels,
        processor_config={"processor_class": "PixtralProcessor", "patch_size": 8, "spatial_merge_size": 2},
        chat_template={"chat_template": MINISTRAL3_TEMPLATE},
    )
