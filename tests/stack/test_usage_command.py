"""`triptych usage`: each request is billed once, damage is reported, and callers' text stays text."""

import codecs
import csv
import gzip
import io
import json
import random
import re
import shlex
import sys
import tempfile
import tracemalloc
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from rich.cells import cell_len

from support.pictures import ROOT
from support.processes import TRIPTYCH, run
from triptych_cli import main
from triptych_cli.usage import billing
from triptych_cli.usage.line import parse_line
from triptych_common.media import Modality
from triptych_common.telemetry.usage import Attempt, Timings, Usage, UsageRecord

# As commit 2e600a3 wrote it: an image twice under one request id, a refusal, an abort, a list of two prompts and a
# transcription. Users have stored such lines, so this file never changes.
FORMAT_1 = Path(__file__).with_name("usage_format_1.jsonl")
RECORD = UsageRecord(Attempt("Generate", "r"), "llm", "m", "stop", Usage(), Timings())


def line(id, tokens=1, **fields):
    usage = Usage(text_tokens=10, media_tokens={Modality.IMAGE: 5}, cached_tokens=3, completion_tokens=tokens)
    usual = {"time": "2027-01-15T12:00:00.000+00:00", "id": str(id), "usage": usage.as_dict()}
    return json.dumps(json.loads(RECORD.as_line()) | usual | fields).encode() + b"\n"


class Result(NamedTuple):
    status: int | str
    output: str
    messages: list[str]

    def column(self, name):
        return [row[name] for row in json.loads(self.output)]


@pytest.fixture
def usage(tmp_path, monkeypatch, capfdbinary):
    """Runs the command in `tmp_path`. An argument in bytes becomes a log there, named by its place: log0, log1."""
    monkeypatch.chdir(tmp_path)

    def usage(*arguments):
        words = [f"log{place}" if isinstance(each, bytes) else str(each) for place, each in enumerate(arguments)]
        for word, each in zip(words, arguments, strict=True):
            if isinstance(each, bytes):
                Path(word).write_bytes(each)
        monkeypatch.setattr(sys, "argv", ["triptych", "usage", *words])
        status = 0
        try:
            main.main()
        except SystemExit as exit:
            status = exit.code
        output, messages = capfdbinary.readouterr()
        return Result(status, output.decode(), messages.decode().splitlines())

    return usage


@pytest.fixture
def little_memory(monkeypatch):
    """A few hundred requests then go through several depths of temporary files."""
    for name, value in {"_MAX_HELD": 20, "_DEALT_AT_ONCE": 16, "_PART_BITS": 2, "_NUM_PARTS": 4}.items():
        monkeypatch.setattr(billing, name, value)


def test_format_1_opens(usage):
    result = usage(FORMAT_1, "--by", "tenant,user,model,day", "--json")
    keys = {"tenant": "", "user": "", "day": "2027-01-02", "audio_seconds": 0}
    names = ("model", "requests", "prompt_tokens", "completion_tokens", "encoder_tokens", "cached_tokens")
    rows = [("tiny-smolvlm", 6, 308, 26, 224, 144), ("tiny-whisper", 1, 1500, 439, 1500, 0)]
    assert json.loads(result.output) == [keys | dict(zip(names, row, strict=True)) for row in rows]
    assert (result.status, result.messages) == (0, [])


def test_the_table_has_a_total(usage):
    log = line(1, tenant="b", audio_seconds=1.5) + line(2, 2000, tenant="a") + line(3, tenant="b") + line(4)
    assert usage(log).output.splitlines() == [
        "tenant  requests  prompt  completion  encoder  cached  audio (s)",
        "------  --------  ------  ----------  -------  ------  ---------",
        "(none)         1      15           1        5       3        0.0",
        "a              1      15       2,000        5       3        0.0",
        "b              2      30           2       10       6        1.5",
        "------  --------  ------  ----------  -------  ------  ---------",
        "total          4      60       2,003       20      12        1.5",
    ]


@pytest.mark.parametrize("spills", [False, True])
def test_each_request_is_billed_once_wherever_its_lines_are(usage, request, spills):
    if spills:
        request.getfixturevalue("little_memory")
    rng = random.Random(0)
    tries = [(1, "llm"), (1, "gateway"), (2, "llm"), (2, "gateway"), (10, "llm")]  # The last that it has is billed.
    lines = []
    expected = Counter()
    for number in range(300):
        for tenant in ("a", "b"):  # With the same id.
            for attempt, source in sorted(rng.sample(tries, rng.randint(1, 4)), key=tries.index):
                tokens = rng.randrange(1000)
                lines += [line(number, tokens, tenant=tenant, attempt=attempt, source=source)] * rng.randint(1, 2)
            expected[tenant] += tokens
    rng.shuffle(lines)
    result = usage(b"".join(lines[::2]), gzip.compress(b"".join(lines[1::2])), "--json")
    assert result.column("requests") == [300, 300]
    assert result.column("completion_tokens") == [expected["a"], expected["b"]]


def test_the_order_of_the_logs_changes_nothing(usage):
    logs = [line(1, 5, user="x") + line(2, audio_seconds=0.1), line(1, 7, user="y") + line(3, audio_seconds=0.2)]
    result = usage(*logs, "--by", "user", "--json")
    assert result == usage(*reversed(logs), "--by", "user", "--json")
    assert result.column("user") == ["", "y"] and result.column("audio_seconds") == [0.3, 0]


def test_memory_does_not_grow_with_the_log(monkeypatch):
    for name, value in {"_MAX_HELD": 1000, "_DEALT_AT_ONCE": 500, "_PART_BITS": 3, "_NUM_PARTS": 8}.items():
        monkeypatch.setattr(billing, name, value)
    text = line("NUMBER")

    def peak_bytes(num_lines):
        tracemalloc.start()
        try:
            charges = (parse_line(text.replace(b"NUMBER", b"%d" % number)) for number in range(num_lines))
            assert sum(1 for _ in billing.billed(charges)) == num_lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(20_000) < 2 * peak_bytes(2000)


def test_temporary_files_have_no_names_and_their_failure_is_explained(usage, little_memory, tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    lines = [line(number) for number in range(50)]
    with monkeypatch.context() as patch:  # pytest needs temporary files of its own for the teardown.
        patch.setattr(tempfile, "tempdir", str(folder))
        assert [list(folder.iterdir()) for _ in billing.billed(map(parse_line, lines))] == [[]] * 50
        folder.rmdir()
        result = usage(b"".join(lines))
    assert "TMPDIR" in result.status and not result.output


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(lambda log: codecs.BOM_UTF8 + log.replace(b"\n", b"\r\n"), id="on Windows"),
        pytest.param(lambda log: b"\n" + log.replace(b"\n", b"\n \n") + b"\t", id="blank lines"),
        pytest.param(lambda log: log.rstrip(), id="no last newline"),
        pytest.param(lambda log: log + codecs.BOM_UTF8 + log, id="twice"),
        pytest.param(lambda log: gzip.compress(log[:99]) + gzip.compress(log[99:]), id="gzip in two members"),
    ],
)
def test_a_log_counts_the_same_however_it_is_saved_or_often_given(usage, saved):
    log = FORMAT_1.read_bytes() + line(1, tenant="a") + line(2, tenant="a")
    assert usage(saved(log)) == usage(log) == usage(log, saved(log), "log0")


def test_later_fields_are_ignored_and_counts_may_be_spelled_otherwise(usage):
    counts = {"prompt_tokens": 81.0, "completion_tokens": "12", "cost": {"cents": [1]}}
    result = usage(line(1, usage=counts, region={"name": "x"}), "--json")
    assert (result.status, result.column("prompt_tokens"), result.column("completion_tokens")) == (0, [81], [12])


def test_days_are_utc_and_a_request_is_in_one_period_only(usage):
    log = line(1, 1, time="2027-01-31T23:59:59.999+00:00") + line(2, 10, time="2027-02-01T00:30:00+01:00")
    log += line(3, 999, time="2027-01-31T23:59:59+00:00") + line(3, 100, time="2027-02-01T00:00:00Z", attempt=2)

    def by_day(*period):
        result = usage(log, "--by", "day", "--json", *period)
        return dict(zip(result.column("day"), result.column("completion_tokens"), strict=True))

    assert by_day() == {"2027-01-31": 11, "2027-02-01": 100}
    assert by_day("--until", "2027-02-01") == {"2027-01-31": 11}
    assert by_day("--since", "2027-02-01") == {"2027-02-01": 100}
    assert by_day("--since", "2027-02-01T00:45+01:00", "--until", "2027-02-01") == {"2027-01-31": 1}
    assert by_day("--since", "2028-01-01") == {}


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (line(9)[:100] + b"\n", "not a line of JSON"),
        (b"12:00:00 gateway INFO ready\n", "not a usage line"),
        (line(9, user="x").replace(b'"x"', b'"\xff"'), "in UTF-8"),
        (b'{"later": ' + b"[" * 100_000 + b"\n", "not a line of JSON"),
        (b"[1]\n", "not a usage line"),
        (line(9, usage={"prompt_tokens": 1}), "completion_tokens"),
        (line(9, tokens=-1), "completion_tokens"),
        (line(9, tokens=1 << 64), "completion_tokens"),
        (line(9, audio_seconds="nan"), "audio_seconds"),
        (line(9, time="2027-01-15T12:00:00"), "timezone"),
        (line(9, time="9999-12-31T23:00:00-05:00"), "out of range"),
        (b"\0" * (3 << 20) + line(9), "longer than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_line_is_reported_with_its_place_and_the_rest_count(usage, damaged, cause):
    result = usage(line(1), line(2) + b"\n" + damaged + line(3) + b"?\n", "--json")
    first, second, summary = result.messages
    assert first.startswith("triptych: log1:3: ") and cause in first and second.startswith("triptych: log1:5: ")
    assert (result.status, result.column("requests")) == (3, [3]) and "2 damaged lines" in summary


def test_a_file_that_is_no_log_does_not_flood_the_terminal(usage):
    result = usage(b"\x1b[2Jtext\n" * 5000)
    assert len(result.messages) == 102 and "5,000" in result.messages[-1] and all(map(str.isprintable, result.messages))


def test_a_line_that_is_being_written_is_not_damage(usage):
    for length in range(1, len(line(2)) - 1, 29):
        result = usage(line(1) + line(2)[:length], "--json")
        assert (result.status, result.column("requests")) == (0, [1])
        assert result.messages == ["triptych: log0:2: left out the last line, which is not finished"]
    assert usage(gzip.compress(line(1) + line(2)[:50])).status == 3  # An archive does not grow.
    assert usage((line(1) + line(2)).replace(b"\n", b"\r")).status == 3


def test_an_archive_that_is_cut_short_counts_up_to_there(usage):
    archive = gzip.compress(b"".join(line(number) for number in range(200)))
    result = usage(archive[: len(archive) // 2], line(1, tenant="next"), "--json")
    num_read, num_next = result.column("requests")
    assert 0 < num_read < 200 and (result.status, num_next) == (3, 1)
    assert result.messages[0].startswith(f"triptych: log0:{num_read + 1}: the gzip data is damaged")


def test_callers_text_stays_text(usage):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "＝1", "'=1+1"]
    others = ["a=1", 'a,"b"\n=1', "a\r=1", "[bold]x[/]:smile:", "\x1b[2J\x9b\u202e", "請求書"]
    log = b"".join(line(number, tenant=text, user=text) for number, text in enumerate(formulas + others))
    assert usage(log, "--by", "user", "--json").column("user") == sorted(formulas + others)

    _, *rows = csv.reader(io.StringIO(usage(log, "--by", "tenant,user", "--csv").output, newline=""))
    assert sorted(row[:2] for row in rows) == sorted([text, text] for text in others + [f"'{f}" for f in formulas])

    table = usage(log, "--by", "user").output
    *rows, _ = table.split("\n")
    assert len(rows) == len(formulas + others) + 4 and all(map(str.isprintable, rows))
    assert len(set(map(cell_len, rows))) == 1
    assert all(text in table for text in ("[bold]x[/]:smile:", r"\x1b[2J\x9b\u202e", "請求書"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.log"], "absent.log cannot be read: No such file"),
        (["."], "it is a folder"),
        (["--by", "tenant,key"], "'key' is not one of tenant, user, model, day"),
        (["--since", "01/02/2027"], "is not like 2027-01-31"),
        (["--since", "2027-01-01", "--until", "2027-01-01"], "give it the next day"),
        (["--json", "--csv"], "not allowed with"),
    ],
)
def test_a_bad_command_prints_no_totals(usage, arguments, message):
    result = usage(line(1), *arguments)
    assert result.status and not result.output and message in f"{result.status} {result.messages}"


def test_it_reads_standard_input_and_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", *TRIPTYCH[1:], "usage", "-", "--csv"]
    result = run(command, input=gzip.compress(line(1, tenant="a")).decode("latin-1"), encoding="latin-1")
    assert result.stdout.splitlines()[1:] == ["a,1,15,1,5,3,0.0"]
    assert "msgspec" in result.stderr and not re.search(r"\| +(torch|transformers|grpc)$", result.stderr, re.MULTILINE)


def test_the_commands_in_the_docs_parse():
    commands = re.findall(r"^triptych (usage [^>\n]+)", (ROOT / "docs" / "usage.md").read_text(), re.MULTILINE)
    assert commands and all(main.parse(shlex.split(command)).logs for command in commands)
