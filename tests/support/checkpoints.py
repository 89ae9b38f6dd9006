"""The tiny random checkpoints of `triptych tiny`, and what tests need to know about them."""

import functools
import os
import shutil
from pathlib import Path

from triptych_cli.tiny import vocabulary, write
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
    "real_file",
    "tiny",
    "write_idefics3",
    "write_text_model",
]

_RELEASES = {
    "qwen2-vl": "Qwen2-VL-*",
    "qwen2.5-vl": "Qwen2.5-VL-*",
    "qwen3-vl": "Qwen3-VL-*",
    "qwen2-audio": "Qwen2-Audio-*",
    "mllama": "Llama-3.2-*-Vision*",
}

byte_tokenizer = functools.partial(vocabulary.byte_tokenizer, CONTROLS)


def real_file(family, name):
    """That file of the family's last release that has it, or None.

    REAL_MODEL_FILES names a folder of releases, each named as on the hub. They need no weights.
    """
    root = os.environ.get("REAL_MODEL_FILES")
    return max(Path(root).glob(f"{_RELEASES[family]}/{name}"), default=None) if root and family in _RELEASES else None


def tiny(family, folder, seed=0):
    """With the release's own chat template, where there is one."""
    write(family, folder, seed)
    if template := real_file(family, "chat_template.json"):
        shutil.copyfile(template, folder / template.name)
    return folder
