"""`triptych transcribe`: recordings to text or subtitles, by a server. Its libraries load only when it runs."""

import argparse
import os
from pathlib import Path

from triptych_cli import flags
from triptych_cli.transcribe.outputs import plan_outputs
from triptych_cli.transcribe.settings import TranscribeSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "One recording's transcript goes to standard output. Those of several are written beside them."
    parser.add_argument("recordings", nargs="+", metavar="FILE", type=_path, help="Audio, or video with sound.")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-o", "--output-file", metavar="OUT", type=_path, help="Where one recording's transcript goes.")
    where.add_argument("-d", "--output-dir", metavar="DIR", type=_path, help="The folder for all the transcripts.")
    # Not a setting: TRIPTYCH_MODEL says what a server loads, which need not be the name that it serves.
    parser.add_argument("--model", default="", metavar="NAME", help="Default: the one served that transcribes.")
    flags.add_flags(parser, flags.fields_of(TranscribeSettings))


def run(arguments: argparse.Namespace) -> None:
    settings = flags.build(TranscribeSettings, flags.read_launch(arguments).texts).for_output(arguments.output_file)
    outputs = plan_outputs(arguments.recordings, settings, arguments.output_file, arguments.output_dir)

    from triptych_cli.transcribe.command import transcribe

    transcribe(settings, arguments.model, outputs)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))
