"""Tiny text-only decoders, and the sizes that the other families' decoders start from."""

from pathlib import Path
from typing import Any

import torch
import transformers

from triptych_cli.tiny.files import random_model
from triptych_cli.tiny.templates import STRING_TEMPLATE
from triptych_cli.tiny.vocabulary import VOCAB_PADDING, byte_tokenizer

CONTROLS = ["<|im_start|>", "<|im_end|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
CONTROLS += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]

DECODER_SIZES: dict[str, Any] = {
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


def write_decoder_tokenizer(folder: Path, template: str) -> dict[str, Any]:
    """Writes a tokenizer with this chat template, and returns the config of a decoder that fits it."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(CONTROLS), eos_token="<end_of_utterance>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    return DECODER_SIZES | ids | {"max_position_embeddings": 1024, "vocab_size": len(tokenizer) + VOCAB_PADDING}


def save_model(folder: Path, model: Any, dtype: torch.dtype = torch.bfloat16) -> Path:
    """Saves a model with `save_pretrained`, which suits the families that it still writes in the hub's layout."""
    transformers.utils.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder, max_shard_size="200KB")
    return folder


def write_text_model(
    folder: Path, model_type: str, dtype: torch.dtype = torch.bfloat16, seed: int = 0, **overrides: Any
) -> Path:
    settings = write_decoder_tokenizer(folder, STRING_TEMPLATE) | overrides
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return save_model(folder, random_model(transformers.AutoModelForCausalLM.from_config, config, seed), dtype)


def write_llama(folder: Path, seed: int) -> None:
    write_text_model(folder, "llama", seed=seed)


def write_qwen2(folder: Path, seed: int) -> None:
    write_text_model(folder, "qwen2", seed=seed)
