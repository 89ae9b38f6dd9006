"""The tiny random checkpoints of `triptych tiny`, and what tests need to know about them."""

import functools
import os
import shutil
from pathlib import Path

import pytest
import transformers

from support import oracle
from support.families import TABLE
from triptych_cli.tiny import vocabulary, write
from triptych_cli.tiny.files import random_model
from triptych_cli.tiny.smolvlm import TILE, TOKENS_PER_TILE
from triptych_cli.tiny.smolvlm import write_smolvlm as write_idefics3
from triptych_cli.tiny.templates import PARTS_TEMPLATE, STRING_TEMPLATE
from triptych_cli.tiny.text import CONTROLS, write_text_model

__all__ = [
    "CONTROLS",
    "PARTS_TEMPLATE",
    "STRING_TEMPLATE",
    "TILE",
    "TOKENS_PER_TILE",
    "byte_tokenizer",
    "other_sizes",
    "real_file",
    "require_real_file",
    "tiny",
    "write_idefics3",
    "write_text_model",
]

# A folder of releases, each named as on the hub. They need only their small files, not their weights.
_REAL_MODEL_FILES = Path(os.environ.get("REAL_MODEL_FILES") or Path(__file__).resolve().parents[3] / "shared/models")
_RELEASES = {
    "qwen2-vl": "Qwen2-VL-*",
    "qwen2.5-vl": "Qwen2.5-VL-*",
    "qwen3-vl": "Qwen3-VL-*",
    "qwen2-audio": "Qwen2-Audio-*",
    "mllama": "Llama-3.2-*-Vision*",
}

byte_tokenizer = functools.partial(vocabulary.byte_tokenizer, CONTROLS)


def real_file(family, name):
    """The path of that file in the family's last release that has it, or None."""
    if family not in _RELEASES:
        return None
    return max(_REAL_MODEL_FILES.glob(f"{_RELEASES[family]}/{name}"), default=None)


def require_real_file(family, name):
    """The path that `real_file` gives. Where there is none, the calling test is skipped, and says why."""
    __tracebackhide__ = True  # The skip is reported at the test's line.
    path = real_file(family, name)
    if path is None:
        pytest.skip(f"no {name} of a real {family} in {_REAL_MODEL_FILES}; set REAL_MODEL_FILES")
    return path


def tiny(family, folder, seed=0):
    """Writes a family's tiny checkpoint, with the release's own chat template where there is one."""
    write(family, folder, seed)
    if template := real_file(family, "chat_template.json"):
        shutil.copyfile(template, folder / template.name)
    return folder


def other_sizes(family, source, folder):
    """A model like the tiny one in `source`, but wider. transformers itself saves it and its processor.

    The heads keep their width, since rotary sections must add up to it.
    """
    config = transformers.AutoConfig.from_pretrained(source)
    text = config.get_text_config()
    width = text.hidden_size
    for tower in (getattr(config, name) for name in config.sub_configs if getattr(config, name) not in (text, None)):
        outputs = ("out_hidden_size", "output_dim", *(["hidden_size"] if hasattr(tower, "embed_dim") else []))
        tower.update({name: 2 * width for name in outputs if getattr(tower, name, None) == width})
    text.hidden_size *= 2
    text.num_attention_heads *= 2
    for name in ("intermediate_size", "moe_intermediate_size", "vocab_size"):
        if isinstance(getattr(text, name, None), int):
            setattr(text, name, getattr(text, name) + 24)
    for path, value in TABLE[family].other_sizes.items():
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, config), name, value)
    model = random_model(getattr(transformers, config.architectures[0]), config, seed=1)
    model.generation_config = oracle.model(source).generation_config
    model.save_pretrained(folder)
    oracle.processor(source).save_pretrained(folder)
    return folder
