"""Tiny GLM-OCR. It lacks the release's last layer, which only guesses further tokens."""

from pathlib import Path

from triptych_cli.tiny.general import PIXEL_LEVELS, text_config, write_model
from triptych_cli.tiny.vocabulary import byte_tokenizer, write_tokenizer

_TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n"
    "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ '<|begin_of_image|><|image|><|end_of_image|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endfor %}{{ '<|assistant|>\n' if add_generation_prompt }}"
)
_MARKERS = {
    f"{kind}{role}_token_id": f"<|{spelling}{kind}|>"
    for kind in ("image", "video")
    for role, spelling in {"": "", "_start": "begin_of_", "_end": "end_of_"}.items()
}


def write_glm_ocr(folder: Path, seed: int) -> None:
    tokenizer = byte_tokenizer()
    roles = ["<|system|>", "<|user|>", "<|assistant|>"]
    tokenizer.add_special_tokens(["<|endoftext|>", "[gMASK]", "<sop>", *roles, *_MARKERS.values()])
    names = dict.fromkeys(["eos_token", "pad_token"], "<|endoftext|>")
    ids = write_tokenizer(folder, tokenizer, tokenizer_class="PreTrainedTokenizerFast", **names)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    ends = {"eos_token_id": [ids["<|endoftext|>"], ids["<|user|>"]], "pad_token_id": ids["<|endoftext|>"]}
    rope = {"rope_type": "default", "rope_theta": 100, "mrope_section": [4, 6, 6], "partial_rotary_factor": 1.0}
    text = text_config("glm_ocr_text", ids, "<|user|>") | ends | {"head_dim": 32, "rope_parameters": rope}
    vision = {
        "model_type": "glm_ocr_vision",
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_heads": 2,
        "out_hidden_size": text["hidden_size"],
        "patch_size": 14,
        "spatial_merge_size": 2,
    }
    config = {"model_type": "glm_ocr", "text_config": text | {"num_nextn_predict_layers": 1}, "vision_config": vision}
    images = {
        "processor_class": "Glm46VProcessor",
        "image_processor_type": "Glm46VImageProcessor",
        "size": {"shortest_edge": 112 * 112, "longest_edge": 2 * 28 * 28 * 400},
    }
    write_model(
        folder,
        seed,
        "GlmOcrForConditionalGeneration",
        config | {name: ids[marker] for name, marker in _MARKERS.items()},
        hub_prefixes={},
        generation_config=ends,
        preprocessor_config=images | PIXEL_LEVELS,
    )
