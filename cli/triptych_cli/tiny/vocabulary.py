"""Byte-level tokenizers that know the words of one sentence."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from triptych_cli.tiny.files import write_json

_CORPUS = ["User: Describe this image in detail. What does the tag mean? Assistant: the cat sat on the mat.\n\n"]
VOCAB_PADDING = 5  # As in real models, `vocab_size` is larger than the tokenizer's number of tokens.


def byte_tokenizer(leading_controls: Sequence[str] = ()) -> Tokenizer:
    """A byte-level BPE tokenizer, with `leading_controls` as its first ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=list(leading_controls), initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def write_tokenizer(folder: Path, tokenizer: Tokenizer, **config: Any) -> dict[str, int]:
    """Writes the tokenizer and its config, and returns every token's id."""
    stored = json.loads(tokenizer.to_str())
    added = {token["id"]: {key: token[key] for key in token if key != "id"} for token in stored["added_tokens"]}
    config |= {"added_tokens_decoder": added, "clean_up_tokenization_spaces": False}
    write_json(folder, tokenizer=stored, tokenizer_config=config)
    return tokenizer.get_vocab()


def write_qwen_tokenizer(
    folder: Path, media_controls: Sequence[str], markup: Sequence[str] = (), **config: Any
) -> dict[str, int]:
    """Writes a tokenizer for a Qwen model, and returns every token's id. `markup` are tokens that are not special.

    It splits text as Qwen2Tokenizer does, since that class imposes its own rules on whatever file it loads.
    """
    tokenizer = byte_tokenizer()
    rules = transformers.Qwen2Tokenizer().backend_tokenizer
    tokenizer.normalizer = rules.normalizer
    tokenizer.pre_tokenizer = rules.pre_tokenizer
    controls = ["<|im_start|>", "<|im_end|>", *media_controls]
    tokenizer.add_special_tokens(["<|endoftext|>", *controls])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in markup])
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


def write_llama_tokenizer(folder: Path, controls: Sequence[str]) -> dict[str, int]:
    """Writes a tokenizer of Llama 2's kind, which marks spaces and falls back on bytes. Returns every token's id."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_CORPUS, trainers.BpeTrainer(show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = transformers.LlamaTokenizer(
        ids, list(map(tuple, learned["merges"])), add_bos_token=True
    ).backend_tokenizer
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", ids["<s>"])])
    tokenizer.add_special_tokens(list(controls))
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return write_tokenizer(
        folder, tokenizer, tokenizer_class="LlamaTokenizer", add_bos_token=True, legacy=False, **names
    )
