"""A tiny InternVL."""

from pathlib import Path

from triptych_cli.tiny.general import ENCODER_SIZES, PIXEL_LEVELS, text_config, write_model
from triptych_cli.tiny.vocabulary import write_qwen_tokenizer

_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ {'image': '<IMG_CONTEXT>\n', 'video': '<video>\n'}.get(part.type, part.text) }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def write_internvl(folder: Path, seed: int) -> None:
    ids = write_qwen_tokenizer(folder, list(_TOKENS.values()), extra_special_tokens=_TOKENS)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    vision = {"image_size": [48, 48], "patch_size": [8, 8], "attention_bias": True, "use_qk_norm": True}
    config = {
        "model_type": "internvl",
        "text_config": text_config("qwen2", ids, "<|im_end|>"),
        "vision_config": ENCODER_SIZES | vision,
        "image_token_id": ids["<IMG_CONTEXT>"],
        "image_seq_length": 9,
        "tie_word_embeddings": False,
    }
    pixels = PIXEL_LEVELS | {"size": {"height": 48, "width": 48}}
    write_model(
        folder,
        seed,
        "InternVLForConditionalGeneration",
        config,
        preprocessor_config=pixels | {"image_processor_type": "GotOcr2ImageProcessorFast", "max_patches": 6},
        video_preprocessor_config=pixels,
        processor_config={"processor_class": "InternVLProcessor", "image_seq_length": 9},
    )
