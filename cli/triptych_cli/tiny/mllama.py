"""A tiny Llama 3.2 Vision."""

from pathlib import Path

from tokenizers import processors
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from triptych_cli.tiny.files import NESTED_DECODER, random_tensors, write_json, write_shards
from triptych_cli.tiny.templates import MLLAMA_TEMPLATE
from triptych_cli.tiny.text import DECODER_SIZES
from triptych_cli.tiny.vocabulary import byte_tokenizer, write_tokenizer

_TILE = 56
_MAX_TILES = 4
_VISION_WIDTH = 48
_INTERMEDIATE_LAYERS = [0, 2]
_BEGIN = "<|begin_of_text|>"
_PAD = "<|finetune_right_pad_id|>"
_IMAGE = "<|image|>"
_ENDS = ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]


def write_mllama(folder: Path, seed: int) -> None:
    ids = _write_tokenizer(folder)
    generation = {"bos_token_id": ids[_BEGIN], "eos_token_id": [ids[end] for end in _ENDS], "pad_token_id": ids[_PAD]}
    text = {
        "model_type": "mllama_text_model",
        "vocab_size": ids[_IMAGE],  # The image token is embedded, but lies beyond the head.
        "num_hidden_layers": 6,
        "cross_attention_layers": [1, 4],
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    counts = range(1, _MAX_TILES + 1)
    vision = {
        "model_type": "mllama_vision_model",
        "attention_heads": 2,
        "hidden_act": "gelu",
        "hidden_size": _VISION_WIDTH,
        "intermediate_size": 72,
        "num_hidden_layers": 4,
        "num_global_layers": 2,
        "intermediate_layers_indices": _INTERMEDIATE_LAYERS,
        "vision_output_dim": _VISION_WIDTH * (1 + len(_INTERMEDIATE_LAYERS)),
        "image_size": _TILE,
        "patch_size": 14,
        "num_channels": 3,
        "norm_eps": 1e-5,
        "max_num_tiles": _MAX_TILES,
        "supported_aspect_ratios": [[down, across] for down in counts for across in counts if down * across in counts],
        "torch_dtype": "bfloat16",
    }
    config = {
        "architectures": ["MllamaForConditionalGeneration"],
        "model_type": "mllama",
        "image_token_index": ids[_IMAGE],
        "text_config": DECODER_SIZES | text | generation,
        "vision_config": vision,
        "torch_dtype": "bfloat16",
    }
    images = {
        "image_processor_type": "MllamaImageProcessor",
        **dict.fromkeys(["do_convert_rgb", "do_normalize", "do_pad", "do_rescale", "do_resize"], True),
        "image_mean": OPENAI_CLIP_MEAN,
        "image_std": OPENAI_CLIP_STD,
        "max_image_tiles": _MAX_TILES,
        "resample": 2,
        "rescale_factor": 1 / 255,
        "size": {"height": _TILE, "width": _TILE},
    }
    template = {"chat_template": MLLAMA_TEMPLATE}
    write_json(folder, config=config, generation_config=generation, preprocessor_config=images, chat_template=template)
    write_shards(folder, random_tensors(folder, seed, NESTED_DECODER))


def _write_tokenizer(folder: Path) -> dict[str, int]:
    """Writes a tokenizer that, like the release's, adds a BOS token although the template writes one too."""
    tokenizer = byte_tokenizer()
    headers = ["<|start_header_id|>", "<|end_header_id|>"]
    tokenizer.add_special_tokens([_BEGIN, _PAD, *headers, *_ENDS, "<|python_tag|>", _IMAGE])
    begin = [(_BEGIN, tokenizer.token_to_id(_BEGIN))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{_BEGIN} $A", special_tokens=begin)
    return write_tokenizer(
        folder,
        tokenizer,
        tokenizer_class="PreTrainedTokenizerFast",
        model_input_names=["input_ids", "attention_mask"],
        bos_token=_BEGIN,
        eos_token="<|eot_id|>",
        pad_token=_PAD,
    )
