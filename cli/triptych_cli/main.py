"""The `triptych` command's entry point and its table of subcommands, which import heavy libraries only when run."""

import argparse
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from triptych_cli import batch, bench, chat, doctor, flags, lineup, plan, services, supervisor, tiny, transcribe, usage
from triptych_cli.process import model_prefix
from triptych_common import VERSION
from triptych_common.errors import StartupError
from triptych_common.settings import EncoderSettings, GatewaySettings, LlmSettings

_Command = tuple[str, list[flags.Field], Callable[[argparse.Namespace], None]]  # Its help, settings and function.

SERVERS: dict[str, _Command] = {
    "serve": ("Start all three services, as processes joined by gRPC.", lineup.SERVE_FIELDS, supervisor.serve),
    "encoder": ("Start the encoder service.", flags.fields_of(EncoderSettings), services.encoder),
    "llm": ("Start the LLM service.", flags.fields_of(LlmSettings), services.llm),
    "gateway": ("Start the REST gateway.", flags.fields_of(GatewaySettings), services.gateway),
}
TOOLS: dict[str, tuple[str, ModuleType]] = {
    "chat": ("Ask a running server, and stream its answer.", chat),
    "transcribe": ("Write the text or the subtitles of recordings, by a running server.", transcribe),
    "batch": ("Run a file of requests in OpenAI's batch format against a server.", batch),
    "usage": ("Add up usage logs, by tenant, user, model or day.", usage),
    "plan": ("Say how many requests fit, from the model's config alone.", plan),
    "doctor": ("Report this machine's device and memory, and check the kernels on it.", doctor),
    "bench": ("Load-test any OpenAI-compatible server.", bench),
    "tiny": ("Write a tiny random checkpoint, to try a family without its weights.", tiny),
}
_EPILOG = (
    "A flag such as --max-model-len may also be spelled --max_model_len, or set as TRIPTYCH_MAX_MODEL_LEN. "
    "The other flags of `vllm serve` are ignored with a warning if they change nothing here, and otherwise refused."
)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parses a command line. Its settings are judged later, by `flags.read_launch`."""
    parser = flags.Parser(prog="triptych", description="A multimodal inference server.", epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (description, fields, _) in SERVERS.items():
        command = commands.add_parser(name, help=description, description=description, epilog=_EPILOG)
        if name != "gateway":
            several = " Several are served behind one port." if name == "serve" else ""
            command.add_argument("models", nargs="*", metavar="MODEL", help=f"The same as --model.{several}")
        flags.add_flags(command, fields, plan.ALL_LAUNCH_FIELDS)
    for name, (description, tool) in TOOLS.items():
        tool.add_arguments(commands.add_parser(name, help=description, description=description))
    return parser.parse_args(argv)


def main() -> None:
    arguments = parse(sys.argv[1:])
    try:
        if arguments.command in TOOLS:
            _, tool = TOOLS[arguments.command]
            tool.run(arguments)
        else:
            _, _, run = SERVERS[arguments.command]
            run(arguments)
    except flags.UsageError as error:
        print(f"triptych: {error}", file=sys.stderr)
        sys.exit(2)
    except StartupError as error:
        sys.exit(f"triptych: {model_prefix()}{error}")
    except KeyboardInterrupt:
        sys.exit(130)
