"""Response formats, on a random model that would never keep to one by itself."""

import asyncio
import json
import re

import jsonschema
import pytest
from llguidance import LLParserLimits

from support.pictures import noise
from support.rest import CHAT, body, error_of, events, running_gateway
from support.scripts import Script
from support.stack import running_llm
from triptych_llm.structured_output import lark

SCHEMA = {
    "type": "object",
    "properties": {
        "animal": {"enum": ["dog", "猫", "<|im_end|>"]},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["animal", "legs", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"type": "string", "minLength": 1, "maxLength": 4}},
}


def shaped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth > 1 else {"type": "null"}


@pytest.fixture(scope="module")
async def llm(tiny_vlm):
    async with running_llm(tiny_vlm) as service:
        yield service


@pytest.fixture(scope="module")
async def gateway(llm):
    async with running_gateway(llm.address) as client:
        yield client


async def answers(gateway, *parts, **fields):
    chat = body(*parts or ("a",), **{"temperature": 1, "seed": 0, "max_tokens": 600} | fields)
    choices = (await gateway.post(CHAT, json=chat)).json()["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


@pytest.mark.parametrize("options", [{"ignore_eos": False}, {"min_tokens": 500, "top_p": 0.9}])
async def test_every_choice_matches_the_schema_beside_a_free_request(gateway, options):
    alone = (await gateway.post(CHAT, json=body("b", max_tokens=40))).json()["choices"]
    texts, beside = await asyncio.gather(
        answers(gateway, noise(0), n=12, **shaped(SCHEMA), **options), gateway.post(CHAT, json=body("b", max_tokens=40))
    )
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts)) > 6 and beside.json()["choices"] == alone


async def test_a_matching_answer_is_left_alone_and_white_space_is_bounded(gateway, tiny_vlm, monkeypatch):
    script = Script(monkeypatch, tiny_vlm)
    for script.text in ('{"a":[1,{"b":null}]}', json.dumps({"a": [1, {"b": "é"}]}, indent=4, ensure_ascii=False)):
        assert await answers(gateway, response_format={"type": "json_object"}) == [script.text]
    script.text = "{" + "\n" * 100
    (text,) = await answers(gateway, **shaped(SCHEMA | {"x-guidance": {"key_separator": "="}}))
    assert "\n\n" not in text and json.loads(text)


@pytest.mark.slow
async def test_vllms_spellings(gateway):
    options = ["a.b", "(c", "d|e\\", '"é\n\x00🐈', ""]
    assert set(await answers(gateway, n=80, temperature=50, structured_outputs={"choice": options})) == set(options)
    assert all(
        re.fullmatch(r"[0-9]{2}/[a-c]", each) for each in await answers(gateway, n=4, guided_regex=r"\d\d/[a-c]")
    )
    assert await answers(gateway, guided_json='{"const": 7}') == ["7"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (shaped({"type": "cat"}), "response_format", "cat"),
        (shaped({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (shaped({"$ref": "other.json"}), "response_format", "other.json"),
        (shaped({"enum": []}), "response_format", "Unsatisfiable"),
        (shaped(nested(65)), "response_format", "64 deep"),
        (shaped({"description": "a" * 2**20}), "response_format", "1 MiB"),
        (
            shaped({"$ref": "#/0", "9000": {}} | {f"{i}": {"$ref": f"#/{i + 1}"} for i in range(9000)}),
            "response_format",
            "too complex",
        ),
        ({"response_format": {"type": "json_schema"}}, "response_format", "`schema`"),
        (shaped({"items": [{"pattern": "a?" * 5000}]}), "response_format", "8192"),
        ({"guided_regex": ".?" * 4000}, "guided_regex", "1000 optional parts"),
        ({"guided_json": "[" * 100_000}, "guided_json", "64 deep"),
        ({"structured_outputs": {"regex": "(?=a)"}}, "structured_outputs.regex", "look"),
        ({"structured_outputs": {"ebnf": "a"}}, "structured_outputs", "grammar"),
        ({"guided_regex": "a", **shaped({})}, "guided_regex", "only one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_cannot_be_compiled_is_refused_before_any_stream(gateway, fields, param, cause):
    error = error_of(await gateway.post(CHAT, json=body("a", stream=True, **fields)), 400)
    assert error["param"] == param and cause in error["message"]
    assert len(error["message"]) < 200 and "start:" not in error["message"]


async def test_the_deepest_schema_compiles(gateway):
    assert await answers(gateway, **shaped(nested(64) | {"maxItems": 0}))


async def test_a_grammar_that_fails_midway_ends_only_its_own_request(llm, gateway, monkeypatch):
    monkeypatch.setattr(lark, "_LIMITS", LLParserLimits(max_items_in_row=40, verbose_errors=False))
    wide = {"type": "object", "properties": {f"key{i}": {"type": "null"} for i in range(100)}}
    schema = {"type": "array", "prefixItems": [{"type": "boolean"}, wide], "minItems": 2}
    failed, free = await asyncio.gather(
        gateway.post(CHAT, json=body("a", max_tokens=200, stream=True, **shaped(schema))),
        gateway.post(CHAT, json=body("b", max_tokens=100)),
    )
    error = events(failed)[-1]["error"]
    assert error["param"] == "response_format"
    assert re.fullmatch(
        r"The format is too complex to follow, after .*`properties` at #/prefixItems/1\.", error["message"]
    )
    assert free.json()["usage"]["completion_tokens"] == 100 and await llm.is_idle()
