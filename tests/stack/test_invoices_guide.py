"""The commands of docs/invoices.md, with the default model, print what the guide shows."""

import contextlib
import os
import re
import sys

import pytest

from support.pictures import ROOT
from support.processes import free_ports, is_healthy, run, started, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.real_weights]


def guide_steps():
    """Each command of the guide, with its output."""
    blocks = re.findall(r"```console\n(.*?)```", (ROOT / "docs" / "invoices.md").read_text(encoding="utf-8"), re.DOTALL)
    return re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks), re.MULTILINE)


def test_the_guide_leads_from_invoices_to_a_bill(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (port,) = free_ports(1)
    variables = {
        "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
        "TRIPTYCH_PORT": str(port),
        "TRIPTYCH_URL": f"http://127.0.0.1:{port}",
    }
    options = {"cwd": tmp_path, "env": os.environ | variables}
    steps = guide_steps()
    assert [command.split()[1] for command, _ in steps if command.startswith("triptych")] == ["serve", "batch", "usage"]
    with contextlib.ExitStack() as stack:
        for command, shown in steps:
            if command.startswith("triptych serve"):
                server = stack.enter_context(started(["sh", "-c", command], **options))
                wait_for(lambda: is_healthy(port), server)
                continue
            if command.startswith("triptych usage"):  # A line may reach the log just after its reply.
                wait_for(lambda: (tmp_path / "usage.jsonl").read_text().count("\n") >= 3, server)
            done = run(["sh", "-c", command], **options)
            assert (done.returncode, done.stdout) == (0, shown), done.stderr
