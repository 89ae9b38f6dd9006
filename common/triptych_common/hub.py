"""Turns the MODEL of a command line into a folder, downloading what is missing."""

import contextlib
from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from triptych_common.checkpoint import Checkpoint
from triptych_common.errors import StartupError
from triptych_common.families import family_of

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def open_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """Refuses an unsupported architecture before it downloads any weights."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        checkpoint = Checkpoint(model, folder)
    elif model.startswith(("/", ".", "~")) or folder.exists():
        raise StartupError(f"{model} is not a folder")
    else:
        checkpoint = Checkpoint(model, _download(model, revision, _SMALL_FILES))
        family_of(checkpoint)
        if missing := [name for name in checkpoint.weight_file_names() if not (checkpoint.folder / name).exists()]:
            _download(model, checkpoint.folder.name, missing, progress=True)  # The folder is named by its commit.
    family_of(checkpoint)
    return checkpoint


def _download(model: str, revision: str | None, patterns: list[str], progress: bool = False) -> Path:
    try:
        with contextlib.nullcontext() if progress else disable_progress_bars():
            return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
    except errors.GatedRepoError:
        cause = "it is gated; accept its licence on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "no folder or hub model has that name (a private model needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError:
        cause = "it is not a folder, is not in the local cache, and the hub did not provide it; check the name"
    except Exception as error:  # The hub's client passes on its HTTP library's errors, and the disk's.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
    raise StartupError(f"cannot load {model}: {cause}")
