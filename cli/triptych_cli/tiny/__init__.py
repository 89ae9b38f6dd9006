"""`triptych tiny`: tiny random checkpoints in the hub's layout. They need no download, and they answer nonsense."""

import argparse
import contextlib
import importlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from triptych_cli.process import configure_process, unwind_on_signals
from triptych_common.errors import StartupError, quoted

# Named, not imported, so that listing the families needs no torch.
_WRITERS = {
    "smolvlm": ("smolvlm", "write_smolvlm"),
    "smolvlm2": ("smolvlm", "write_smolvlm2"),
    "qwen2-vl": ("qwen_vl", "write_qwen2_vl"),
    "qwen2.5-vl": ("qwen_vl", "write_qwen2_5_vl"),
    "qwen3-vl": ("qwen_vl", "write_qwen3_vl"),
    "qwen3-vl-moe": ("qwen3", "write_qwen3_vl_moe"),
    "qwen3.5": ("qwen3_5", "write_qwen3_5"),
    "qwen3.5-moe": ("qwen3_5", "write_qwen3_5_moe"),
    "qwen2-audio": ("audio", "write_qwen2_audio"),
    "qwen3-asr": ("qwen3_asr", "write_qwen3_asr"),
    "voxtral": ("voxtral", "write_voxtral"),
    "glm-ocr": ("glm_ocr", "write_glm_ocr"),
    "gemma3": ("gemma", "write_gemma3"),
    "gemma4": ("gemma", "write_gemma4"),
    "gemma4-moe": ("gemma", "write_gemma4_moe"),
    "mllama": ("mllama", "write_mllama"),
    "internvl": ("internvl", "write_internvl"),
    "llava": ("llava", "write_llava"),
    "llava-onevision": ("llava", "write_onevision"),
    "mistral3": ("mistral3", "write_mistral3"),
    "whisper": ("audio", "write_whisper"),
    "llama": ("text", "write_llama"),
    "qwen2": ("text", "write_qwen2"),
    "qwen3": ("qwen3", "write_qwen3"),
    "qwen3-moe": ("qwen3", "write_qwen3_moe"),
    "qwen3.5-text": ("qwen3_5", "write_qwen3_5_text"),
    "qwen3.5-moe-text": ("qwen3_5", "write_qwen3_5_moe_text"),
    "gemma3-text": ("gemma", "write_gemma3_text"),
    "gemma4-text": ("gemma", "write_gemma4_text"),
    "mistral": ("mistral", "write_mistral"),
    "ministral": ("mistral", "write_ministral"),
    "ministral3": ("mistral", "write_ministral3"),
}
FAMILY_NAMES = tuple(_WRITERS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("family", choices=FAMILY_NAMES, metavar="FAMILY", help=", ".join(FAMILY_NAMES))
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="A new or empty folder.")


def run(arguments: argparse.Namespace) -> None:
    configure_process("tiny", "warning")
    unwind_on_signals()
    folder = write(arguments.family, arguments.folder.expanduser())
    print(f"Its answers are nonsense. Serve it with: triptych serve {shlex.quote(str(folder))}")


def write(family: str, folder: Path, seed: int = 0) -> Path:
    """Writes a family's checkpoint into a new or empty folder. The same seed gives the same weights."""
    if family not in _WRITERS:
        raise StartupError(f"there is no family {quoted(family)}; choose from {', '.join(FAMILY_NAMES)}")
    module, function = _WRITERS[family]
    try:
        with _whole_or_nothing(folder):
            getattr(importlib.import_module(f"{__name__}.{module}"), function)(folder, seed)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot write {folder}: {getattr(error, 'strerror', None) or error}") from None
    return folder


@contextlib.contextmanager
def _whole_or_nothing(folder: Path) -> Iterator[None]:
    """Creates the folder. If the block fails, removes what it wrote and the folders that were created."""
    with contextlib.ExitStack() as undo:
        for path in reversed([folder, *folder.parents]):
            if not path.exists():
                path.mkdir()
                undo.callback(path.rmdir)
        if not folder.is_dir() or any(folder.iterdir()):
            raise StartupError(f"{folder} exists and is not an empty folder")
        undo.callback(_empty, folder)
        yield
        undo.pop_all()


def _empty(folder: Path) -> None:
    for file in folder.iterdir():
        file.unlink()
