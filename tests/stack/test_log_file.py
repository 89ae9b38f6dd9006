"""--usage-log: lines stay whole and none is lost, through rotation, deletion, a full disk and killed writers."""

import json
import os
import stat
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import httpx
import pytest

from support.processes import TRIPTYCH, free_ports, is_healthy, run, started, wait_for
from support.rest import CHAT, body
from triptych_common.errors import StartupError
from triptych_common.telemetry import log_file, streams
from triptych_common.telemetry.line_writer import LineWriter
from triptych_common.telemetry.log_file import LogFile
from triptych_common.telemetry.usage import Attempt, Timings, Usage, UsageRecord

LINE = UsageRecord(Attempt("Generate", "r"), "llm", "m", "stop", Usage(), Timings()).as_line().encode() + b"\n"
PRELUDE = """
import os, resource, sys, time
from triptych_cli.process import configure_process
from triptych_common.telemetry import streams
path = sys.argv[1]
configure_process("gateway", "info", path)
writer = streams.usage_writer
"""


def service(script, *arguments):
    """The command of a process whose usage log is its first argument."""
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(script), *arguments]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "usage.log"


def test_lines_are_appended_to_the_file_and_not_printed(path):
    for text in ("one", "two"):
        result = run(service(f"print('noise'); writer.put(b'{text}\\n')", path), umask=0)
        assert (result.stdout, result.stderr) == ("", "noise\n")
    assert path.read_text() == "one\ntwo\n" and stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.slow
@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_standard_output_may_be_named(path, name):
    with path.open("w") as output:
        subprocess.run(service(r"writer.put(b'one\n')", name), stdout=output, cwd=path.parent, check=True, timeout=60)
    assert path.read_text() == "one\n"


@pytest.mark.slow
def test_the_log_may_be_a_pipe(path):
    os.mkfifo(path)
    streams.check_usage_log(str(path))
    assert run(service("", path)).stderr.endswith("a pipe with no reader\n")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        run(service(r"writer.put(b'one\n')", path), check=True)
        assert reader.read() == b"one\n"


@pytest.mark.parametrize("role", ["gateway", "llm", "serve"])
def test_a_path_that_cannot_be_opened_stops_the_start(path, role):
    result = run([*TRIPTYCH, role, "--usage-log", path / "x"])
    assert result.stderr == f"triptych: --usage-log '{path}/x' cannot be opened: its folder does not exist\n"
    assert result.returncode == 1


def test_a_folder_is_no_log(tmp_path):
    with pytest.raises(StartupError, match="Is a directory"):
        streams.check_usage_log(str(tmp_path))


@pytest.mark.parametrize("creates", [True, False])
def test_the_next_line_after_a_rename_goes_to_a_new_file(path, creates):
    file = LogFile(str(path))
    file.append(b"one\n")
    rotated = path.rename(f"{path}.1")
    if creates:
        path.touch()
    file.append(b"two\n")
    assert (rotated.read_text(), path.read_text()) == ("one\n", "two\n")


@pytest.mark.parametrize("clear", [os.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "truncated"])
def test_a_cleared_log_starts_again(path, clear):
    file = LogFile(str(path))
    file.append(b"one\n")
    clear(path)
    file.append(b"two\n")
    assert path.read_bytes() == b"two\n"


def test_a_line_whose_file_is_deleted_while_it_waits_its_turn_is_not_lost(path, monkeypatch):
    file = LogFile(str(path))
    steps = [path.unlink]
    monkeypatch.setattr(log_file.fcntl, "lockf", lambda *_: steps and steps.pop()())
    file.append(b"one\n")
    assert not steps and path.read_text() == "one\n"


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_line_that_meets_a_rename_is_written_again_only_if_its_file_goes(path, monkeypatch, is_compressed):
    file = LogFile(str(path))
    rotated = path.with_suffix(".1")
    steps = [lambda: path.rename(rotated)]
    monkeypatch.setattr(log_file.fcntl, "lockf", lambda *_: steps and steps.pop()())
    monkeypatch.setattr(log_file, "time", SimpleNamespace(sleep=lambda _: is_compressed and rotated.unlink(True)))
    file.append(b"one\n")
    assert {log: log.read_text() for log in path.parent.iterdir()} == {path if is_compressed else rotated: "one\n"}


def test_lines_wait_while_the_path_cannot_be_opened(path):
    writer = LineWriter(LogFile(str(path)))
    path.unlink()
    path.mkdir()
    writer.put(b"one\n")
    wait_for(lambda: writer.backlog().failure == f"{path}: Is a directory")
    path.rmdir()
    assert not writer.flush(60) and path.read_text() == "one\n"


@pytest.mark.parametrize(("cure", "expected"), [("pass", "first\nsecond\n"), ("os.unlink(path)", "second\n")])
def test_a_full_disk_leaves_no_half_line(path, cure, expected):
    script = f"""
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9, before[1]))
        writer.put(b"first\\nsecond\\n")
        while not writer.backlog().failure or os.path.getsize(path) != len("first\\n"):
            time.sleep(0.005)
        {cure}
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    """
    run(service(script, path), check=True)
    assert path.read_text() == expected


@pytest.mark.parametrize("length", [1, 5, 100, len(LINE) - 2])
def test_the_half_line_of_a_killed_writer_moves_to_standard_error(path, length, caplog):
    path.write_bytes(LINE + LINE[:length])
    LogFile(str(path)).append(LINE)
    assert path.read_bytes() == LINE * 2 and repr(LINE[:length]) in caplog.text


@pytest.mark.parametrize("unended", [LINE.rstrip(), b"a note", b"x" * 100_000], ids=["line", "note", "long"])
def test_other_text_with_no_newline_is_kept(path, unended):
    path.write_bytes(unended)
    LogFile(str(path)).append(LINE)
    assert path.read_bytes() == unended + b"\n" + LINE


@pytest.mark.slow
def test_processes_that_share_a_rotating_log_write_each_line_once(path):
    script = """
        for number in range(2000):
            writer.put(b"%s %d %s\\n" % (sys.argv[2].encode(), number, b"x" * (number * 997 % 5000)))
            if number % 400 == 200 and sys.argv[2] == "a":  # It rotates, while the threads of all three write.
                writer.flush(60)
                os.rename(path, f"{path}.{number}")
        writer.flush(60)
    """
    with started(service(script, path, "a")) as a, started(service(script, path, "b")) as b:
        run(service(script, path, "c"), check=True)
        assert a.wait(60) == b.wait(60) == 0
    logs = list(path.parent.iterdir())
    lines = [line for log in logs for line in log.read_text().splitlines()]
    expected = [f"{name} {number} {'x' * (number * 997 % 5000)}" for name in "abc" for number in range(2000)]
    assert len(logs) == 6 and sorted(lines) == sorted(expected)


@pytest.mark.slow
def test_a_stack_logs_through_a_rotation_and_the_command_bills_it(tiny_llama, path):
    (port,) = free_ports(1)
    command = [*TRIPTYCH, "serve", tiny_llama, "--port", port, "--usage-log", path.name]
    with (
        started(command, stdout=subprocess.PIPE, cwd=path.parent) as serve,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):
        wait_for(lambda: is_healthy(port), serve)
        used = [http.post(CHAT, json=body("a", max_tokens=3)).json()["usage"]]
        wait_for(path.read_text, serve)
        rotated = path.rename(f"{path}.1")
        used.append(http.post(CHAT, json=body("a b c", max_tokens=2)).json()["usage"])
        assert http.post(CHAT, content="{").status_code == 400
        serve.terminate()
        assert serve.communicate(timeout=60)[0] == b""
    assert sorted(json.loads(line)["source"] for line in path.read_text().splitlines()) == ["gateway", "llm"]
    rows = json.loads(run([*TRIPTYCH, "usage", path, rotated, "--json"], check=True).stdout)
    expected = {name: sum(each[name] for each in used) for name in ("prompt_tokens", "completion_tokens")}
    assert {name: sum(row[name] for row in rows) for name in (*expected, "requests")} == expected | {"requests": 3}
