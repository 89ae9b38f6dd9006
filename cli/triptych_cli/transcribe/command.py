"""One run of `triptych transcribe`: each recording in turn, whatever became of the one before."""

import asyncio
import json
import stat
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from triptych_cli.rest import SOME_FAILED, printable
from triptych_cli.session import patient_session
from triptych_cli.transcribe.client import Client
from triptych_cli.transcribe.errors import RecordingFailed
from triptych_cli.transcribe.outputs import Output, OutputFile
from triptych_cli.transcribe.progress import progress_bar
from triptych_cli.transcribe.settings import TranscribeSettings


def transcribe(settings: TranscribeSettings, model: str, outputs: Mapping[Path, Output]) -> None:
    if num_failed := asyncio.run(_transcribe_each(settings, model, outputs)):
        if len(outputs) > 1:
            _say(f"triptych: {num_failed:,} of {len(outputs):,} recordings failed")
        sys.exit(SOME_FAILED)


async def _transcribe_each(settings: TranscribeSettings, model: str, outputs: Mapping[Path, Output]) -> int:
    """Returns how many failed."""
    num_failed = 0
    async with patient_session(settings) as session:
        client = Client(session, settings, model)
        await client.check_server()
        for number, (path, output) in enumerate(outputs.items(), 1):
            label = printable(f"{number}/{len(outputs)} {path.name}" if len(outputs) > 1 else path.name)
            try:
                with _opened(path) as recording:
                    output.prepare()
                    with progress_bar(label) as on_progress:
                        transcript = await client.transcribe(recording, on_progress)
                output.write(_contents(transcript, settings.format))
            except RecordingFailed as failure:
                _say(f"triptych: {path}: {failure}")
                num_failed += 1
            else:
                _report(path, output, transcript)
    return num_failed


def _opened(path: Path) -> BinaryIO:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise RecordingFailed("it is not a regular file")
        return path.open("rb")
    except OSError as error:
        raise RecordingFailed(f"cannot read it: {error.strerror}") from None


def _contents(transcript: dict[str, Any], file_format: str) -> str:
    if file_format == "json":
        return json.dumps(transcript, ensure_ascii=False) + "\n"
    return transcript["text"] + "\n" * (file_format == "txt")


def _report(path: Path, output: Output, transcript: dict[str, Any]) -> None:
    if isinstance(output, OutputFile):
        _say(f"wrote {output.path}")
    if transcript.get("truncated"):
        _say(f"warning: {path}: some text was cut off for being longer than any speech, as when the model loops")
    if not transcript["text"].removeprefix("WEBVTT").strip():
        _say(f"warning: {path}: no speech was found")


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)
