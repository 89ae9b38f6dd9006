import json
import random

import pytest

from support import call_grammars
from triptych_llm.structured_output.calls import BARE, TAGGED
from triptych_llm.structured_output.calls.parameter_types import ParameterTypes
from triptych_llm.structured_output.calls.parser import CallParser
from triptych_llm.structured_output.calls.stream import CallStream

TRICKY = json.dumps({"text": 'a "}" \\', "tag": "</tool_call>", "inner": {"list": [{}, "{"]}})
F, G = TAGGED.write("f", TRICKY), TAGGED.write("g", "{}")
TOOLS = dict.fromkeys("fg", ParameterTypes())


def parsed(form, pieces):
    return call_grammars.parsed(form, pieces, {"f": {}, "g": {}})[:2]


@pytest.mark.parametrize(
    ("form", "answer", "text", "calls"),
    [
        (TAGGED, F, "", [("f", TRICKY)]),
        (TAGGED, f"Let me see.\n\n{F}\n{G}\n", "Let me see.", [("f", TRICKY), ("g", "{}")]),
        (TAGGED, f"{G}Done.", "Done.", [("g", "{}")]),
        (TAGGED, '<tool_call>{"arguments":{"a":"é"},"name":"f"}</tool_call>', "", [("f", '{"a": "é"}')]),
        (TAGGED, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("f", '{"a": 1}')]),
        (TAGGED, '<tool_call>{"name": "g"}', "", [("g", "{}")]),
        (TAGGED, f'<tool_call>{{"name": "f", "arguments": {{}}\n</tool_call>{G}', "", [("f", "{}"), ("g", "{}")]),
        (TAGGED, '<tool_call>\n{"name": "f", "arguments": {"a": "cut', "", [("f", '{"a": "cut')]),
        (TAGGED, TAGGED.write("unknown", "{}"), None, []),
        (TAGGED, 'a <tool_call> tag, <tool_call>{"name": 5} and <tool_', None, []),
        (TAGGED, '<tool_call>\n{"name": "f", "argu', None, []),
        (TAGGED, '{"name": "f", "arguments": {}} \n', None, []),
        (BARE, BARE.write("f", TRICKY), "", [("f", TRICKY)]),
        (BARE, f" {BARE.write('g', '{}')}; {BARE.write('f', TRICKY)}\n", "", [("g", "{}"), ("f", TRICKY)]),
        (BARE, '{"type": "function", "name": "f", "parameters": {"a": 1}}', "", [("f", '{"a": 1}')]),
        (BARE, '{"name": "Ada", "born": 1815}', None, []),
        (BARE, '{"name": "f", "born": 1815}', None, []),
        (BARE, f"Write {BARE.write('f', '{}')}", None, []),
        (BARE, " \n", None, []),
        *(
            (TAGGED, f'<tool_call>{{"name": "g", "arguments": {none}}}</tool_call>', "", [("g", "{}")])
            for none in ("null", '""', "[]")
        ),
        (TAGGED, f"{G}</tool_", "", [("g", "{}")]),
        (TAGGED, f"{G}</b> <{G}", "</b> <", [("g", "{}"), ("g", "{}")]),
        (TAGGED, f'<tool_call>{{"name": "f", {G}', '<tool_call>{"name": "f",', [("g", "{}")]),
        (TAGGED, f'<tool_call>{{"name": "f", "arguments": {{}}, "id": 1{G}', "", [("f", "{}"), ("g", "{}")]),
        (TAGGED, f'<tool_call>{{"name": "f", "arguments": {{}}{{}}\n{G}', "", [("f", "{}"), ("g", "{}")]),
        (TAGGED, '<tool_call>{"arguments": {"a": 1e999}, "name": "f"}', None, []),
        pytest.param(TAGGED, f"<tool_call>{' ' * 300}a{G}", f"<tool_call>{' ' * 300}a", [("g", "{}")], id="spaces"),
    ],
)
def test_any_cut_of_an_answer_parses_alike(form, answer, text, calls):
    rng, expected = random.Random(0), (answer if text is None else text, calls)
    assert parsed(form, [answer]) == parsed(form, list(answer)) == expected
    for _ in range(30):
        cuts = sorted(rng.choices(range(len(answer) + 1), k=5))
        assert parsed(form, [answer[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == expected


def test_text_and_arguments_are_not_held_back():
    assert CallParser(TAGGED, TOOLS).add("a < b <tool", False) == ("a < b", [])
    assert CallParser(BARE, TOOLS).add('{"city": "Os', False) == ('{"city": "Os', [])
    _, (delta,) = CallParser(BARE, TOOLS).add('{"name": "f", "parameters": {"ci', False)
    assert (delta.name, delta.arguments) == ("f", '{"ci')


@pytest.mark.parametrize("form", [TAGGED, BARE], ids=["tagged", "bare"])
def test_any_cut_of_random_markup_parses_alike_and_loses_no_text(form):
    words = [
        "<tool_call>",
        "</tool_call>",
        form.head("f"),
        form.write("g", "{}"),
        '{"name": "f"',
        *'{}"\\<, \n;a',
    ]
    rng = random.Random(0)
    for _ in range(300):
        answer = "".join(rng.choices(words, k=10))
        text, calls = parsed(form, [answer])
        assert parsed(form, [*answer, ""]) == (text, calls)
        assert calls or text == answer


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", " "),
        ("<tool_call>", " "),
        ('<tool_call>{"name": "', "a"),
        ("", '<tool_call>{"name": '),
        ("", '<tool_call>{"name""'),
        ("", '<tool_call>{"name"\\"'),
        ("", G),
    ],
)
def test_no_character_is_read_more_than_a_few_times(monkeypatch, start, repeated):
    reads, real_peek = [], CallStream.peek
    monkeypatch.setattr(CallStream, "peek", lambda stream: reads.append(None) or real_peek(stream))
    answer = start + repeated * 200 + "}" * 200
    parsed(TAGGED, list(answer))
    assert len(answer) <= len(reads) <= 5 * len(answer)
