"""Byte-level tokenizers that know the words of one sentence."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from triptych_cli.tiny.files import write_json

_CORPUS = ["User: Describe this image in detail. What does the tag mean? Assistant: the cat sat on the mat.\n\n"]
PADDING_ROWS = 5  # Real embeddings have more rows than their tokenizers have tokens.


def byte_tokenizer(leading_controls: Sequence[str] = ()) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=list(leading_controls), initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def write_tokenizer(folder: Path, tokenizer: Tokenizer, **config: Any) -> dict[str, int]:
    """Returns every token's id."""
    stored = json.loads(tokenizer.to_str())
    added = {token["id"]: {key: token[key] for key in token if key != "id"} for token in stored["added_tokens"]}
    config |= {"added_tokens_decoder": added, "clean_up_tokenization_spaces": False}
    write_json(folder, tokenizer=stored, tokenizer_config=config)
    return tokenizer.get_vocab()


def write_qwen_tokenizer(folder: Path, media_controls: Sequence[str], **config: Any) -> dict[str, int]:
    """Splits text as Qwen2Tokenizer does, which imposes its own rules on whatever file it loads."""
    tokenizer, rules = byte_tokenizer(), transformers.Qwen2Tokenizer().backend_tokenizer
    tokenizer.normalizer, tokenizer.pre_tokenizer = rules.normalizer, rules.pre_tokenizer
    controls = ["<|im_start|>", "<|im_end|>", *media_controls]
    tokenizer.add_special_tokens(["<|endoftext|>", *controls])
    return write_tokenizer(
        folder,
        tokenizer,
        tokenizer_class="Qwen2Tokenizer",
        additional_special_tokens=controls,
        bos_token=None,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        unk_token=None,
        **config,
    )
