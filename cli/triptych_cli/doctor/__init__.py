"""`triptych doctor`: what this machine has, and whether the kernels are right on it."""

import argparse

from triptych_cli import flags, lineup, plan
from triptych_cli.doctor.report import Report
from triptych_cli.plan.settings import server_fields
from triptych_cli.process import configure_process
from triptych_common.errors import StartupError
from triptych_common.settings import LlmSettings
from triptych_llm.ranks.placement import check_placement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help="Check only its kernels, and whether it fits.")
    flags.add_flags(parser, server_fields(), plan.ALL_LAUNCH_FIELDS)


def run(arguments: argparse.Namespace) -> None:
    """It prints the whole report, and then raises StartupError if anything is wrong."""
    launch = flags.read_launch(arguments)
    settings = flags.build(LlmSettings, launch.texts)
    check_placement(settings)
    encoder_device = flags.build(lineup.StackSettings, launch.texts).encoder_device
    configure_process("doctor", "warning")
    launch.log_warnings()
    report = Report(secrets=[settings.hf_token or ""])
    with report.noting_errors("doctor"):  # Even importing torch may fail.
        from triptych_cli.doctor.diagnosis import diagnose

        diagnose(report, settings, encoder_device or settings.device, has_model="model" in launch.texts)
    if report.num_problems:
        raise StartupError(f"found {report.num_problems} {'problem' if report.num_problems == 1 else 'problems'}")
    report.fact("result", "no problems found")
