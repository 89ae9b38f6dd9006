"""`triptych batch`: sends a file of requests to a server, and can be resumed. Its libraries load only when it runs."""

import argparse
import os

from triptych_cli import flags
from triptych_cli.batch.settings import BatchSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i", "--input-file", required=True, metavar="IN", type=os.path.expanduser,
        help="Requests in OpenAI's batch format, one on each line.",
    )  # fmt: skip
    parser.add_argument(
        "-o", "--output-file", required=True, metavar="OUT", type=os.path.expanduser,
        help="Where results are appended. Requests that have one there are not sent again.",
    )  # fmt: skip
    # Not a setting: TRIPTYCH_MODEL says what a server loads, which need not be the name that it serves.
    parser.add_argument("--model", metavar="NAME", help="The model to ask, in place of the one that each line names.")
    flags.add_flags(parser, flags.fields_of(BatchSettings))


def run(arguments: argparse.Namespace) -> None:
    settings = flags.build(BatchSettings, flags.read_launch(arguments).texts)

    from triptych_cli.batch.command import batch

    batch(settings, arguments.input_file, arguments.output_file, arguments.model)
