"""Each family's markup for calls: what is read from it, and what its grammar lets a model write."""

import json
import random

import jsonschema
import numpy as np
import pytest

from support.call_grammars import CallGrammar, parsed
from triptych_common.errors import InvalidRequest
from triptych_llm.structured_output.calls import FORMATS
from triptych_llm.structured_output.calls.gemma import GEMMA
from triptych_llm.structured_output.calls.key_values import GLM, GLM_ON_LINES, QWEN_XML
from triptych_llm.structured_output.calls.mistral import MISTRAL_LIST, MISTRAL_NAMED, MISTRAL_NAMED_WITH_ID
from triptych_llm.structured_output.calls.parameter_types import ParameterTypes
from triptych_llm.structured_output.calls.parser import CallParser
from triptych_llm.structured_output.calls.stream import CallStream
from triptych_llm.structured_output.schema.equivalents import FORMATS as STRING_FORMATS

TYPED = {
    "text": {"type": "string"},
    "count": {"$ref": "#/$defs/count"},
    "flag": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "rows": {"type": "array"},
    "code": {"enum": ["1", "2"]},
}
TOOLS = {"f": {"properties": TYPED, "$defs": {"count": {"type": "integer"}}}, "g": {}}
ARGUMENTS = {
    "text": '\n a "quoted" \\ {é} <b>\n\n',
    "count": 12345678901234567890,
    "flag": False,
    "note": None,
    "rows": [{"a b": [], "c:d": {"e": "</parameter></arg_value>]}"}}, -1.5, True],
    "code": "1",
}
Q = '<|"|>'


def name_of(form):
    return f"{form.parser_names[0]}{FORMATS.index(form)}"


def xml(*members, end="</function>\n</tool_call>", name="f"):
    return (
        f"<tool_call>\n<function={name}>\n" + "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in members) + end
    )


def however_cut(form, answer):
    rng = random.Random(0)
    result = parsed(form, [answer], TOOLS)
    cuts = sorted(rng.choices(range(len(answer) + 1), k=5))
    pieces = [answer[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parsed(form, [*answer, ""], TOOLS) == parsed(form, pieces, TOOLS) == result
    return result


@pytest.mark.parametrize("form", FORMATS, ids=name_of)
def test_what_a_format_writes_is_read_back(form):
    lead = "On it." if form.opener else ""
    answer = lead + form.separator.join([form.write("f", json.dumps(ARGUMENTS)), form.write("g", "{}")])
    text, calls, are_whole = however_cut(form, answer)
    assert (text, are_whole) == (lead, True)
    assert [(name, json.loads(arguments)) for name, arguments in calls] == [("f", ARGUMENTS), ("g", {})]


@pytest.mark.parametrize(
    ("form", "answer", "arguments"),
    [
        (QWEN_XML, xml(("text", "12"), ("count", "12")), '{"text": "12", "count": 12}'),
        (QWEN_XML, xml(("flag", "True"), ("note", "None")), '{"flag": true, "note": null}'),
        (QWEN_XML, xml(("note", "nil"), ("count", "many")), '{"note": "nil", "count": "many"}'),
        (
            QWEN_XML,
            xml(("other", "[1]"), ("more", '"a"'), ("text", "")),
            r'{"other": [1], "more": "\"a\"", "text": ""}',
        ),
        (QWEN_XML, "<tool_call><function=f><parameter=text>a</parameter></function>", '{"text": "a"}'),
        (QWEN_XML, xml(("text", "a\n<parameter=count>\n1"), end="</tool_call>"), '{"text": "a", "count": 1}'),
        (QWEN_XML, xml(end="<parameter=text>\na\n</function>\n</tool_call>"), '{"text": "a"}'),
        (GLM, "<tool_call>f\n<arg_key>text</arg_key>\n<arg_value>\n1</arg_value>\n</tool_call>", r'{"text": "\n1"}'),
        (
            GEMMA,
            f"<|tool_call>call:f{{ a : {Q}1{Q}, {Q}b{Q}:[1e3,None,],c:word }}",
            '{"a": "1", "b": [1e3, null], "c": "word"}',
        ),
        (MISTRAL_LIST, '[TOOL_CALLS] [{"arguments": {"a": 1}, "name": "f"}]', '{"a": 1}'),
        (MISTRAL_LIST, '[TOOL_CALLS]f[ARGS]{"a": 1}', '{"a": 1}'),
        (MISTRAL_NAMED, '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}', '{"a": 1}'),
    ],
)
def test_a_model_may_stray_a_little(form, answer, arguments):
    assert however_cut(form, answer) == ("", [("f", arguments)], True)


@pytest.mark.parametrize(
    ("form", "answer"),
    [
        (QWEN_XML, xml(("text", "a"), name="unknown")),
        (QWEN_XML, xml(end="text = a\n</function>\n</tool_call>")),
        (QWEN_XML, '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parame"),
        (GLM, "<tool_call>f(text=1)</tool_call>"),
        (GLM, "<tool_call>f<arg_key>text</arg_key>a</tool_call>"),
        (GEMMA, "<|tool_call>call:unknown{}<tool_call|>"),
        (GEMMA, "<|tool_call>call:f{no colon}<tool_call|>"),
        (GEMMA, "<|tool_call>f{}<tool_call|>"),
        (MISTRAL_LIST, '[TOOL_CALLS][{"name": "unknown", "arguments": {}}]'),
        (MISTRAL_NAMED, "[TOOL_CALLS]f[ARGS]a=1"),
        (MISTRAL_NAMED, "a [TOOL list"),
    ],
)
def test_what_is_no_call_stays_text(form, answer):
    assert however_cut(form, answer) == (answer, [], False)


@pytest.mark.parametrize(
    ("form", "answer", "text", "arguments"),
    [
        (QWEN_XML, xml(("count", "1"), end="oops\n</function>"), "oops\n</function>", '{"count": 1'),
        (QWEN_XML, xml(end="<parameter=text>\ncut o"), "", '{"text": "cut o'),
        (QWEN_XML, xml(end="<parameter=rows>\n[1, "), "", '{"rows": [1, '),
        (GEMMA, "<|tool_call>call:f{a:1]b}<tool_call|>", "]b}<tool_call|>", '{"a": 1'),
        (GEMMA, "<|tool_call>call:f{a:tru", "tru", '{"a": '),
        (GEMMA, "<|tool_call>call:f{a:" + "[" * 2000, "[" * 1937, '{"a": ' + "[" * 63),
    ],
    ids=range(6),
)
def test_a_call_that_goes_wrong_stays_unfinished_and_loses_nothing(form, answer, text, arguments):
    assert however_cut(form, answer) == (text, [("f", arguments)], False)


def test_the_rest_of_a_list_that_goes_wrong_is_text():
    rest = '{"name": "unknown", "arguments": {}}]'
    answer = '[TOOL_CALLS][{"name": "g", "arguments": {}}, ' + rest
    assert however_cut(MISTRAL_LIST, answer) == (rest, [("g", "{}")], True)


@pytest.mark.parametrize("form", [QWEN_XML, GLM, GEMMA, MISTRAL_LIST, MISTRAL_NAMED], ids=name_of)
@pytest.mark.parametrize("key", ["text", "note"])
def test_a_string_is_passed_on_before_it_ends(form, key):
    start = form.write("f", json.dumps({key: "some words@"})).partition("@")[0]
    _, (delta,) = CallParser(form, {"f": ParameterTypes.of(TOOLS["f"])}).add(start, last=False)
    assert (delta.name, delta.arguments) == ("f", f'{{"{key}": "some words')


@pytest.mark.slow
@pytest.mark.parametrize("form", [QWEN_XML, GLM, GEMMA, MISTRAL_LIST, MISTRAL_NAMED], ids=name_of)
def test_random_markup_parses_alike_however_cut_and_in_linear_time(form, monkeypatch):
    call = form.write("f", '{"rows": [{"a": "b"}], "text": "c"}')
    rng = random.Random(0)
    for _ in range(60):
        answer = "".join(call[rng.choice([0, rng.randrange(len(call))]) : rng.randrange(len(call) + 9)] for _ in "abc")
        text, calls, are_whole = however_cut(form, answer)
        assert calls or text == answer
        assert (
            not are_whole or form.parser_names == ("mistral",) or all(json.loads(each) is not None for _, each in calls)
        )
    reads = []
    real_peek = CallStream.peek
    monkeypatch.setattr(CallStream, "peek", lambda stream: reads.append(None) or real_peek(stream))
    for end in range(1, len(call), 3):
        reads.clear()
        parsed(form, [call[:end] * 40], TOOLS)
        assert len(reads) <= 8 * end * 40, call[:end]


def test_mistral_gets_ids_of_nine_letters_and_digits():
    ids = [MISTRAL_NAMED.new_id(), *map(MISTRAL_NAMED.template_id, ["call_1", "call_2", "", "abc-defgh"])]
    assert all(len(each) == 9 and each.isalnum() for each in ids) and len(set(ids)) == 5
    assert MISTRAL_NAMED.template_id(ids[0]) == ids[0]


def one(schema, **more):
    return {"properties": {"a": schema}, "required": ["a"], **more}


TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/t"}, "maxItems": 2}}}
PETS = [
    {"type": "object", "properties": {"kind": {"const": kind}, "n": {"type": "integer", "maximum": most}}}
    | {"required": ["kind", "n"]}
    for kind, most in (("cat", 9), ("dog", 99))
]
# A schema, arguments that it takes, and arguments that it does not.
SCHEMAS = [
    ({}, [{}], [{"a": 1}]),
    ({"additionalProperties": True}, [{}, {"b": "x", "a": [1, {"c": None}]}], []),
    (
        {
            "properties": {"a": {"type": "string"}, "b": {"type": "integer"}, "c": {"type": "boolean"}},
            "required": ["b"],
        },
        [{"b": 1}, {"a": '<é>\n"\\\n', "b": -1, "c": True}, {"a": "", "b": 0}],
        [{"a": "x"}, {"b": "x"}, {"b": 1.5}],
    ),
    (one({"type": "number", "minimum": 1.5, "maximum": 20}), [{"a": 1.5}, {"a": 20}], [{"a": 1}, {"a": 21}]),
    (one({"type": "string", "minLength": 2, "maxLength": 3}), [{"a": "éé"}], [{"a": "é"}, {"a": "abcd"}]),
    (one({"type": "string", "pattern": r"^a\d|b/$"}), [{"a": "a1x"}, {"a": "xb/"}], [{"a": "xa1"}, {"a": "b/x"}]),
    (one({"type": "string", "pattern": r"^(?!\.)(?=.*c)[a-c.]+$"}), [{"a": "a.c"}], [{"a": ".c"}, {"a": "ab"}]),
    (one({"enum": ["a", "ab", 1, 12, None, [1, "x"]]}), [{"a": v} for v in ("a", "ab", 1, 12, None)], [{"a": 2}]),
    (one({"type": "string", "enum": ["1", "true", 2], "minLength": 2}), [{"a": "true"}], [{"a": "1"}, {"a": 2}]),
    (one({"type": ["string", "null"]}), [{"a": None}, {"a": "nullify"}, {"a": "1"}], []),
    (one({"type": ["string", "integer", "boolean"]}), [{"a": 12}, {"a": "12 Main"}, {"a": False}], []),
    (one({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 50}]}), [{"a": 50}, {"a": "x"}], [{"a": 5}]),
    (
        one({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]}),
        [{"a": [1, 2]}, {"a": "x"}],
        [{"a": ["x"]}],
    ),
    (
        one({"type": "array", "prefixItems": [{"const": 1}, {"type": "string"}], "items": {"type": "null"}})
        | {"allOf": [one({"minItems": 1, "maxItems": 3})]},
        [{"a": [1]}, {"a": [1, "x", None]}],
        [{"a": []}, {"a": [1, 1]}, {"a": [1, "x", None, None]}],
    ),
    (one({"$ref": "#/$defs/t"}, **{"$defs": {"t": TREE}}), [{"a": {"kids": [{}, {"kids": []}]}}], [{"a": {"kids": 1}}]),
    (one({"oneOf": PETS}), [{"a": {"kind": "dog", "n": 50}}], [{"a": {"kind": "cat", "n": 50}}]),
    ({"oneOf": PETS}, [{"kind": "dog", "n": 50}], [{"kind": "cat", "n": 50}]),
    (
        {"properties": {"a": {"type": "null"}, "b": False}, "additionalProperties": {"type": "integer"}},
        [{"a": None, "ab": 1}, {"c": 1}],
        [{"a": 1}, {"b": 1}, {"c": "x"}],
    ),
    (
        {"patternProperties": {"^a": {"type": "boolean"}}, "additionalProperties": False, "minProperties": 1},
        [{"ab": True}],
        [{}, {"b": True}, {"a": 1}],
    ),
    (
        {"properties": {"a": {"const": 1}, "b": {"const": 2}}, "additionalProperties": False, "maxProperties": 1},
        [{}, {"b": 2}],
        [{"a": 1, "b": 2}],
    ),
    ({"const": {"a": "x", "b": [1]}}, [{"a": "x", "b": [1]}], [{"a": "x"}]),
]


@pytest.mark.parametrize(
    ("form", "has_tokens"),
    [
        (QWEN_XML, True),
        (GEMMA, True),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(GLM, True), (GLM_ON_LINES, False), (GEMMA, False), (MISTRAL_LIST, True)]
        ),
    ],
    ids=lambda each: each if isinstance(each, bool) else name_of(each),
)
def test_a_grammar_allows_what_the_schema_does(form, has_tokens):
    rng = np.random.default_rng(0)
    num_answers = 0
    for schema, good, bad in SCHEMAS:
        grammar = CallGrammar(form, schema, has_tokens)
        assert [each for each in good + bad if grammar.takes(each)] == good, schema
        answers = list(grammar.random_calls(rng, count=6))
        num_answers += len(answers)
        for answer in answers:
            text, ((_, arguments),), is_whole = parsed(form, [answer], {"f": schema})
            assert (text, is_whole) == ("", True), answer
            jsonschema.validate(json.loads(arguments), schema)
    assert num_answers > 4 * len(SCHEMAS)


@pytest.mark.parametrize("form", [MISTRAL_NAMED, MISTRAL_NAMED_WITH_ID], ids=name_of)
@pytest.mark.parametrize("has_tokens", [True, False])
def test_a_named_call_is_enforced(form, has_tokens):
    grammar = CallGrammar(form, one({"type": "integer"}), has_tokens)
    assert grammar.takes({"a": 1}) and not grammar.takes({"a": "x"})


EXAMPLES = {
    "date-time": ("2024-02-29T23:59:59.5+01:00", "2023-02-29T00:00:00Z"),
    "date": ("2000-02-29", "1900-02-29"),
    "time": ("08:30:00Z", "24:00:00Z"),
    "duration": ("P1DT12H", "PT"),
    "email": ("a.b+c@example.org", "a..b@example.org"),
    "hostname": ("a-b.example", "-a.example"),
    "ipv4": ("192.0.2.255", "192.0.2.256"),
    "ipv6": ("2001:db8::1", "1::2::3"),
    "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    "uri": ("https://example.org:8/a%20b?c=d#e", "no scheme"),
}


@pytest.mark.parametrize("name", STRING_FORMATS)
def test_a_format_of_strings_holds_outside_json(name):
    schema = one({"type": "string", "format": name})
    grammar = CallGrammar(GEMMA, schema, has_tokens=True)
    assert [grammar.takes({"a": each}) for each in EXAMPLES[name]] == [True, False]
    for answer in grammar.random_calls(np.random.default_rng(0), count=3):
        ((_, arguments),) = parsed(GEMMA, [answer], {"f": schema})[1]
        jsonschema.validate(
            json.loads(arguments), schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
        )


@pytest.mark.parametrize(
    ("form", "schema"),
    [(QWEN_XML, {"required": ["a>b"]}), (QWEN_XML, one({"const": "</parameter>"})), (GEMMA, one({"const": Q}))],
)
def test_what_a_markup_cannot_say_is_refused(form, schema):
    with pytest.raises(InvalidRequest, match="this model's markup") as refusal:
        CallGrammar(form, schema, has_tokens=True)
    assert refusal.value.param == "tools[0].parameters"
