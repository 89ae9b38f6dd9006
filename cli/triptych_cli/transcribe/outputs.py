"""Where each transcript goes. It is written whole or not at all."""

import contextlib
import os
import secrets
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from triptych_cli.files import writing
from triptych_cli.flags import UsageError
from triptych_cli.rest import without_controls
from triptych_cli.transcribe.errors import RecordingFailed
from triptych_cli.transcribe.settings import TranscribeSettings


class StandardOutput:
    """The output of a lone recording. It gets UTF-8, as a file would."""

    def prepare(self) -> None:
        pass

    def write(self, text: str) -> None:
        data = (without_controls(text) if sys.stdout.isatty() else text).encode()
        with writing("standard output"):
            try:
                with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
                    stream.write(data)
            except BrokenPipeError:  # As under `head`.
                sys.exit(128 + signal.SIGPIPE)


@dataclass(frozen=True)
class OutputFile:
    """A transcript's file. Both methods raise RecordingFailed if it cannot be written."""

    path: Path
    overwrite: bool

    def prepare(self) -> None:
        """Makes its folder, and finds what would stop `write` before the recording is transcribed."""
        with self._target() as target:
            target.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=target.parent).close()

    def write(self, text: str) -> None:
        with self._target() as target:
            draft = target.with_name(f".triptych-{secrets.token_hex(8)}")
            try:
                draft.write_bytes(text.encode())
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _target(self) -> Iterator[Path]:
        """The file behind any links, if it may be replaced, for a block that writes there."""
        try:
            if self.path.exists() and not self.path.is_file():
                raise RecordingFailed(f"{self.path} is not a regular file")
            if self.path.exists() and not self.overwrite:
                raise RecordingFailed(f"{self.path} exists; --overwrite replaces it")
            yield _real(self.path)
        except OSError as error:
            raise RecordingFailed(f"cannot write {self.path}: {error.strerror}") from None


Output = StandardOutput | OutputFile


def plan_outputs(
    recordings: Sequence[Path], settings: TranscribeSettings, output_file: Path | None, output_dir: Path | None
) -> Mapping[Path, Output]:
    """The output of each recording, however often it is named. Raises UsageError if two files would be one."""
    if output_file and len(recordings) > 1:
        raise UsageError("--output-file takes one recording's transcript; for several, give --output-dir")
    if len(recordings) == 1 and not output_dir and output_file in (None, Path("-")):
        return {recordings[0]: StandardOutput()}
    paths = {recordings[0]: output_file} if output_file else _paths(recordings, settings.format, output_dir)
    uses = {_real(recording): "a recording" for recording in paths}
    for recording, path in paths.items():
        if use := uses.get(_real(path)):
            raise UsageError(f"the transcript of {recording} cannot go to {path}, which is {use}")
        uses[_real(path)] = f"that of {recording}"
    return {recording: OutputFile(path, settings.overwrite) for recording, path in paths.items()}


def _paths(recordings: Sequence[Path], extension: str, folder: Path | None) -> dict[Path, Path]:
    """talk.mp3 gives talk.txt, or talk.mp3.txt if there is also a talk.wav."""

    def path(recording: Path, name: str) -> Path:
        return (folder or recording.parent) / f"{name}.{extension}"

    distinct = {_real(each.parent) / each.name: each for each in recordings}.values()
    by_stem = {each: path(each, each.stem) for each in distinct}
    counts = Counter(map(_real, by_stem.values()))
    return {each: short if counts[_real(short)] == 1 else path(each, each.name) for each, short in by_stem.items()}


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a loop of links.
