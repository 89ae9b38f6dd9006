"""The `triptych` command's entry point and its table of subcommands, which import heavy libraries only when run."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

from triptych_cli import bench, chat, flags, plan, services, supervisor, tiny
from triptych_common import VERSION
from triptych_common.errors import StartupError
from triptych_common.settings import EncoderSettings, GatewaySettings, LlmSettings

_Command = tuple[str, list[flags.Field], Callable[[Mapping[str, str]], None]]  # Its help, settings and function.

SERVERS: dict[str, _Command] = {
    "serve": (
        "Start all three services, as processes joined by gRPC.",
        supervisor.FIELDS,
        supervisor.serve,
    ),
    "encoder": ("Start the encoder service.", flags.fields_of(EncoderSettings), services.encoder),
    "llm": ("Start the LLM service.", flags.fields_of(LlmSettings), services.llm),
    "gateway": ("Start the REST gateway.", flags.fields_of(GatewaySettings), services.gateway),
}
TOOLS: dict[str, tuple[str, ModuleType]] = {
    "chat": ("Ask a running server, and stream its answer.", chat),
    "plan": ("Say how many requests fit, from the model's config alone.", plan),
    "bench": ("Load-test any OpenAI-compatible server.", bench),
    "tiny": ("Write a tiny random checkpoint, to try a family without its weights.", tiny),
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parses a command line. A positional MODEL ends up in `model`, like --model."""
    epilog = "A flag such as --max-model-len may also be spelled --max_model_len, or set as TRIPTYCH_MAX_MODEL_LEN."
    parser = flags.Parser(prog="triptych", description="A multimodal inference server.", epilog=epilog)
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (description, fields, _) in SERVERS.items():
        command = commands.add_parser(name, help=description, description=description, epilog=epilog)
        if name != "gateway":
            command.add_argument("positional_model", nargs="?", metavar="MODEL", help="The same as --model.")
        flags.add_flags(command, fields)
    for name, (description, tool) in TOOLS.items():
        tool.add_arguments(commands.add_parser(name, help=description, description=description))
    arguments = parser.parse_args(flags.with_dashes(argv))
    if (model := getattr(arguments, "positional_model", None)) is not None:
        if arguments.model not in (None, model):
            parser.error("MODEL and --model differ")
        arguments.model = model
    return arguments


def main() -> None:
    arguments = parse(sys.argv[1:])
    try:
        if arguments.command in TOOLS:
            _, tool = TOOLS[arguments.command]
            tool.run(arguments)
        else:
            _, fields, run = SERVERS[arguments.command]
            run(flags.chosen(arguments, fields))
    except StartupError as error:
        sys.exit(f"triptych: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
