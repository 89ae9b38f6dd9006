"""Turns the MODEL of a command line into a folder, downloading what is missing."""

import contextlib
import errno
import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from triptych_common.errors import StartupError
from triptych_common.models.checkpoint import WEIGHTS, Checkpoint, usual_or_only
from triptych_common.models.families import FAMILIES, family_of
from triptych_common.models.families.names import with_head
from triptych_common.models.hub_samples import download_samples
from triptych_common.models.quantization import check_not_gguf, check_quantization, quantization_of
from triptych_common.settings import ModelSettings

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_DISK_ERRORS = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST}


def open_checkpoint(model: str, revision: str | None = None, weights: bool = True) -> Checkpoint:
    """Does what `checkpoint_of` does, with every other setting at its default."""
    return checkpoint_of(ModelSettings(model=model, revision=revision), weights)


def checkpoint_of(settings: ModelSettings, weights: bool = True, tower_only: bool = False) -> Checkpoint:
    """Opens a local folder or a hub model, downloading the weights only if `weights` is true.

    An unsupported architecture or format is refused before any weights are downloaded. Failures are StartupErrors.
    """
    checkpoint = checkpoint_in(settings, folder_of(settings))
    if weights:
        download_weights(settings, checkpoint, tower_only)
    return checkpoint


def folder_of(settings: ModelSettings, *more_files: str) -> Path:
    """MODEL's own folder, or a snapshot from the hub with its small files and those of `more_files` that it has."""
    return _fetched(settings, functools.partial(_snapshot, settings, [*_SMALL_FILES, *more_files]))


def download_weights(settings: ModelSettings, checkpoint: Checkpoint, tower_only: bool = False) -> None:
    """Completes a checkpoint that was opened without its weights, at the same commit.

    With `tower_only`, it downloads the files that hold the tower, and only samples of the others.
    """
    family = family_of(checkpoint)
    names = checkpoint.weight_file_names(family.is_tower_tensor) if tower_only else checkpoint.weight_file_names()

    def download(access: dict[str, Any]) -> Path:
        for name in _as_named_on_hub(settings, checkpoint, names):
            # On this thread, so that Ctrl-C stops it and removes the partial file. The folder's name is its commit.
            hf_hub_download(settings.model, name, revision=checkpoint.folder.name, **access)
        if tower_only and family.tower:
            _try_samples(settings, checkpoint)
        return checkpoint.folder

    _fetched(settings, download)


def _as_named_on_hub(settings: ModelSettings, checkpoint: Checkpoint, names: list[str]) -> list[str]:
    """Only the hub's list of files tells the name of a quantized checkpoint that has no index."""
    if names != [WEIGHTS] or (checkpoint.folder / WEIGHTS).is_file() or not quantization_of(checkpoint):
        return names
    files = HfApi().list_repo_files(settings.model, revision=checkpoint.folder.name, token=settings.hf_token)
    return [usual_or_only(WEIGHTS, files)]


def _try_samples(settings: ModelSettings, checkpoint: Checkpoint) -> None:
    try:
        download_samples(settings.model, checkpoint, settings.hf_token)
    except Exception as error:  # The encoder works without them, and says whom it then cannot serve.
        logger.warning("cannot sample the decoder's files of %s: %s", settings.model, _first_line(error))


def _fetched(settings: ModelSettings, download: Callable[[dict[str, Any]], Path]) -> Path:
    """MODEL's own folder, or else what `download` gives, which is called with the hub client's options."""
    model = settings.model
    folder = Path(model).expanduser()
    check_not_gguf(model, folder)
    if folder.is_dir():
        return folder
    if model.startswith(("/", ".", "~")) or folder.exists():
        raise StartupError(f"{model} is not a folder")
    access: dict[str, Any] = {"cache_dir": settings.download_dir, "token": settings.hf_token}
    try:
        return download(access)
    except StartupError:
        raise
    except Exception as error:  # The hub's client passes on its HTTP library's errors, and the disk's.
        cause = _cause(error, settings)
        if _is_from_disk(error):
            with contextlib.suppress(OSError):
                folder = download(access | {"local_files_only": True})
                logger.warning("using the cached copy of %s: %s", model, cause)
                return folder
        raise StartupError(f"cannot load {model}: {cause}") from None


def _snapshot(settings: ModelSettings, files: list[str], access: dict[str, Any]) -> Path:
    with disable_progress_bars():
        folder = snapshot_download(
            settings.model, revision=settings.revision, allow_patterns=files, ignore_patterns="*/*", **access
        )
    return Path(folder)


def checkpoint_in(settings: ModelSettings, folder: Path) -> Checkpoint:
    """Opens what `folder_of` gave, and refuses an unsupported architecture or format."""
    checkpoint = Checkpoint(settings.model, folder, settings.hf_overrides or {})
    if whole := with_head(checkpoint.architecture, FAMILIES):  # The decoder refuses it if its head is lost.
        checkpoint = replace(checkpoint, overrides={**checkpoint.overrides, "architectures": [whole]})
    family_of(checkpoint)
    check_quantization(checkpoint, settings.quantization)
    return checkpoint


def _is_from_disk(error: BaseException) -> bool:
    if not isinstance(error, OSError):
        return False
    return error.errno in _DISK_ERRORS or error.filename is not None


def _cause(error: BaseException, settings: ModelSettings) -> str:
    """One line on why the hub's client failed, and on what would help."""
    if isinstance(error, errors.LocalEntryNotFoundError):  # It stands for any failure after which it tried the cache.
        error = error.__cause__ or error
        if not isinstance(error, errors.HfHubHTTPError):
            return _why_unreachable(error)
    if isinstance(error, errors.HfHubHTTPError):
        return _why_refused(error, settings.model, settings.revision)
    if isinstance(error, errors.HFValidationError):
        return "no folder or hub model has that name"
    if isinstance(error, OSError) and _is_from_disk(error):
        folder = settings.download_dir or constants.HF_HUB_CACHE
        setting = "--download-dir" if settings.download_dir else "HF_HUB_CACHE"
        return f"cannot write the model cache ({folder}: {error.strerror}); set {setting} to a writable folder"
    return _first_line(error)


def _why_unreachable(error: BaseException) -> str:
    absent = "it is not a folder or in the local cache"
    if constants.HF_HUB_OFFLINE:
        return f"{absent}, and HF_HUB_OFFLINE is set"
    return f"{absent}, and the hub at {constants.ENDPOINT} cannot be reached ({_first_line(error)}); check the network"


def _why_refused(error: errors.HfHubHTTPError, model: str, revision: str | None) -> str:
    status = error.response.status_code
    has_token = "authorization" in error.response.request.headers
    said = " ".join((error.server_message or "").split())[:200].rstrip(".")
    page = f"{constants.ENDPOINT}/{model}"
    if status == 401 and has_token:
        return "the hub rejects the token; set HF_TOKEN to a valid one, or run `hf auth login`"
    if isinstance(error, errors.GatedRepoError):
        if has_token:
            return f"it is gated, and the token's account has no access yet; ask for it at {page}"
        return f"it is gated; accept its licence at {page} and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision or 'main'}"
    if isinstance(error, errors.RepositoryNotFoundError) or status == 401:  # It hides private models from strangers.
        return "no folder or hub model has that name (a private model needs HF_TOKEN, of an account that may read it)"
    if isinstance(error, errors.EntryNotFoundError):
        return "it has no safetensors weights"
    answer = f"{status}: {said}" if said else str(status)
    if status == 403:
        return f"the hub denies access ({answer}); if it is gated or private, HF_TOKEN must be allowed to read it"
    advice = "try again later" if status == 429 or status >= 500 else "check HF_ENDPOINT"
    return f"the hub at {constants.ENDPOINT} answers with an error ({answer}); {advice}"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
