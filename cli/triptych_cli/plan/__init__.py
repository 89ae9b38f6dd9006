"""`triptych plan`: how many requests fit, from the config alone."""

import argparse
import json

from triptych_cli import flags, lineup
from triptych_cli.plan.settings import PlanSettings, server_fields
from triptych_cli.process import configure_process
from triptych_common.errors import RequestError, StartupError
from triptych_common.settings import LlmSettings
from triptych_llm.ranks.placement import check_placement

ALL_LAUNCH_FIELDS = [*lineup.SERVER_FIELDS, *flags.fields_of(PlanSettings)]
"""The keys of a config file that `plan` and the servers share."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help="The same as --model.")
    parser.add_argument("--json", action="store_true", help="Print JSON, with the keys of /v1/capacity.")
    flags.add_flags(parser, [*flags.fields_of(PlanSettings), *server_fields()], ALL_LAUNCH_FIELDS)


def run(arguments: argparse.Namespace) -> None:
    """It prints the plan even if the weights do not fit, and then raises StartupError."""
    launch = flags.read_launch(arguments)
    wanted = flags.build(PlanSettings, launch.texts)
    server = flags.build(LlmSettings, launch.texts)
    check_placement(server)
    encoder_device = flags.build(lineup.StackSettings, launch.texts).encoder_device
    if wanted.gpu and server.device == "cpu" and encoder_device in (None, "cpu"):
        raise StartupError("--gpu names a card, but --device cpu uses none")
    configure_process("plan", "warning")
    launch.log_warnings()
    from triptych_common.models.adapters import adapters_of, resolve_model

    server, checkpoint = resolve_model(server)
    from triptych_cli.plan import inputs
    from triptych_cli.plan.table import table
    from triptych_llm.serving.capacity.planning.advice import shortage
    from triptych_llm.serving.capacity.planning.memory import MemoryPlan
    from triptych_llm.serving.capacity.planning.model import ModelOutline
    from triptych_llm.serving.capacity.planning.plan import plan

    model = ModelOutline(checkpoint, adapters_of(server, checkpoint))
    memory = MemoryPlan(model, server, inputs.hardware(wanted, encoder_device))
    try:
        result = plan(memory, wanted.gpu, inputs.processor(wanted, server, checkpoint), inputs.workload(wanted))
    except RequestError as error:
        raise StartupError(error.message) from None
    print(json.dumps(result, indent=2) if arguments.json else table(result, wanted, server.max_model_len), flush=True)
    if message := shortage(memory):
        raise StartupError(message)
