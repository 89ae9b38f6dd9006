"""Turns the MODEL of a command line into a folder, downloading what is missing."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from triptych_common.errors import StartupError
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def open_checkpoint(model: str, revision: str | None = None, weights: bool = True) -> Checkpoint:
    """Opens a local folder or a hub model, downloading the weights only if `weights` is true.

    An unsupported architecture is refused before any weights are downloaded. Failures are StartupErrors.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        checkpoint = Checkpoint(model, folder)
        family_of(checkpoint)
        return checkpoint
    if model.startswith(("/", ".", "~")) or folder.exists():
        raise StartupError(f"{model} is not a folder")
    with _explaining_failures(model, revision), disable_progress_bars():
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns="*/*"))
    checkpoint = Checkpoint(model, folder)
    family_of(checkpoint)
    for name in checkpoint.weight_file_names() if weights else ():
        # On this thread, so that Ctrl-C stops it and removes the partial file. The folder's name is its commit.
        with _explaining_failures(model, revision):
            hf_hub_download(model, name, revision=folder.name)
    return checkpoint


@contextlib.contextmanager
def _explaining_failures(model: str, revision: str | None) -> Iterator[None]:
    """Turns an error of the hub's client into a StartupError with a one-line cause."""
    try:
        yield
        return
    except errors.GatedRepoError:
        cause = "it is gated; accept its licence on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "no folder or hub model has that name (a private model needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError:
        cause = "it is not a folder or in the local cache, and the hub did not provide it; check the name and network"
    except errors.EntryNotFoundError:
        cause = "it has no safetensors weights"
    except Exception as error:  # The hub's client passes on its HTTP library's errors, and the disk's.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
    raise StartupError(f"cannot load {model}: {cause}")
