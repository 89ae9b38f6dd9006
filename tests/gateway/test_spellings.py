"""Bodies as other servers take them, and bodies with faults that their senders cannot see."""

import json

import pytest

from support.translations import chat, completion, refusal, response, said
from triptych_gateway.openai.chat.schema import ChatRequest
from triptych_gateway.openai.parsing import parse

SCHEMA = {"type": "object", "properties": {"x": {"const": 1}}}
SHAPED = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}
ANY_OBJECT = {"response_format": {"type": "json_object"}}
URL = "data:;base64,QUJD"
TEXT = {"type": "text", "text": "a"}


@pytest.mark.parametrize("translate", [chat, completion])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, SHAPED),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, SHAPED),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}}, SHAPED),
        ({"response_format": {"type": "json_object", "schema": {}}}, ANY_OBJECT),
        ({"json_schema": SCHEMA}, SHAPED),
        ({"json_schema": json.dumps(SCHEMA, separators=(",", ":"))}, SHAPED),
        ({"format": SCHEMA}, SHAPED),
        ({"format": SCHEMA} | SHAPED, SHAPED),
        ({"format": "json"}, ANY_OBJECT),
        ({"regex": "a+"}, {"guided_regex": "a+"}),
    ],
)
def test_a_format_is_obeyed(translate, theirs, ours):
    assert translate(theirs) == translate(ours) != translate({})


@pytest.mark.parametrize("translate", [chat, completion, response])
@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "max_output_tokens"])
def test_each_api_obeys_the_length_of_the_others(translate, name):
    assert translate({name: 5}).stopping.max_tokens == 5


def test_an_apis_own_length_wins():
    both = {"max_tokens": 5, "max_output_tokens": 7}
    assert [translate(both).stopping.max_tokens for translate in (chat, completion, response)] == [5, 5, 7]


def test_a_schema_beside_json_object_is_obeyed_in_responses():
    assert response({"text": {"format": {"type": "json_object", "schema": SCHEMA}}}) == chat(SHAPED)


@pytest.mark.parametrize("translate", [chat, completion, response])
def test_empty_and_harmless_fields_are_ignored(translate):
    empty = {"grammar": "", "json_schema": {}, "format": "", "regex": None, "images": [], "n_predict": -1}
    harmless = {"keep_alive": "5m", "cache_prompt": True, "options": {"num_ctx": 9}, "extra_body": 5}
    assert translate(empty | harmless) == translate({})
    assert translate({"stop": "b", "stop_sequences": ["b"]}) == translate({"stop": "b"})


def test_what_clients_send_beside_the_real_field_is_ignored():
    assert chat({"max_tokens": 5, "max_new_tokens": 5, "options": {"num_predict": 5}}) == chat({"max_tokens": 5})
    assert chat(said([TEXT | {"image_url": {"url": ""}, "cache_control": {"type": "a"}}], images=None)) == chat({})


@pytest.mark.parametrize("translate", [chat, completion, response])
@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"grammar": {"type": "json", "value": SCHEMA}}, "grammar", "grammar"),
        ({"output_config": {"format": {"schema": SCHEMA}}}, "output_config.format", "json_schema"),
        ({"extra_body": {"guided_json": SCHEMA}}, "extra_body.guided_json", "json_schema"),
        ({"nvext": {"guided_choice": ["a"]}}, "nvext.guided_choice", "json_schema"),
        ({"json_schema": {"name": "a", "schema": SCHEMA}}, "json_schema", "json_schema"),
        ({"format": "yaml"}, "format", "json"),
        ({"images": ["QUJD"]}, "images", "send media"),
        ({"image_data": [{"data": "QUJD", "id": 1}]}, "image_data", "send media"),
        ({"system": "Be brief."}, "system", "; "),
        ({"options": {"num_predict": 5}}, "options.num_predict", "use `max_"),
        ({"stop_sequences": ["b"]}, "stop_sequences", "use `stop`"),
    ],
)
def test_every_api_refuses_with_advice(translate, fields, param, advice):
    error = refusal(translate, fields)
    assert error.param == param and advice in error.message


@pytest.mark.parametrize(
    ("translate", "fields", "param"),
    [
        (chat, {"response_format": {"type": "json_object", "value": SCHEMA}}, "response_format.value"),
        (chat, {"response_format": {"type": "regex", "value": "a"}}, "response_format.value"),
        (chat, {"response_format": {"type": "json_object", "json_schema": SCHEMA}}, "response_format.json_schema"),
        (chat, {"response_format": {"type": "text", "schema": SCHEMA}}, "response_format"),
        (chat, {"response_format": SHAPED["response_format"] | {"schema": {}}}, "response_format"),
        (chat, {"regex": "a"} | SHAPED, "regex"),
        (chat, {"text": {"format": {"type": "json_object"}}}, "text.format"),
        (chat, {"tools": [{"name": "a", "input_schema": SCHEMA}]}, "tools[0].input_schema"),
        (chat, {"tools": [{"function": {"name": "a", "inputSchema": SCHEMA}}]}, "tools[0].function.inputSchema"),
        (chat, said(image_url=URL), "messages[0].image_url"),
        (chat, said(images=URL), "messages[0].images"),
        (chat, said(images=[""] * 20_000), "messages"),
        (chat, said([{"type": "image", "source": {"data": "QUJD"}}]), "messages[0].content[0].type"),
        (chat, said([TEXT | {"image_url": URL}]), "messages[0].content[0].image_url"),
        (chat, said([TEXT | {"image": URL}]), "messages[0].content[0].image"),
        (chat, said([{"type": "image_url", "image_url": URL, "max_pixels": 9}]), "messages[0].content[0].max_pixels"),
        (
            chat,
            said([{"type": "video_url", "video_url": {"url": URL, "fps": 1}}]),
            "messages[0].content[0].video_url.fps",
        ),
        (response, {"guided_choice": ["a"]}, "guided_choice"),
        (response, {"text": {"format": {"type": "json_object", "json_schema": SCHEMA}}}, "text.format.json_schema"),
        (response, {"tools": [{"type": "function", "name": "a", "input_schema": SCHEMA}]}, "tools[0].input_schema"),
        (response, {"input": [{"role": "user", "content": "a", "images": ["QUJD"]}]}, "input[0].images"),
        (
            response,
            {"input": [{"role": "user", "content": [{"type": "input_text", "text": "a", "image_url": URL}]}]},
            "input[0].content[0].image_url",
        ),
    ],
)
def test_a_spelling_that_is_not_obeyed_is_located(translate, fields, param):
    assert refusal(translate, fields).param == param


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("text", ["\ud83d", "猫 \ud83d b", '"\ude00"', '\ud83d"', "\ud83d\n", "🐈\ud83d🐈", "\\\udc80"])
def test_a_lone_surrogate_is_named_and_located(text, indent):
    fields = said(["🐈", TEXT | {"text": text}, "b"]) | {"stop": "c"}
    error = refusal(parse, ChatRequest, json.dumps(fields, indent=indent).encode())
    assert error.param == "messages[0].content[1].text" and "lone surrogate" in error.message


@pytest.mark.parametrize(
    ("raw", "param", "cause"),
    [
        (json.dumps(said("café"), ensure_ascii=False).encode("cp1252"), "messages[0].content", "UTF-8"),
        (b'{"stop": ["a", "\xed\xa0\xbd"]}', "stop[1]", "UTF-8"),
        (rb'{"model": "a", "\ud83d": 1}', None, "lone surrogate"),
        (rb'{"stop": ["\uffff"], "\ud83d": 1}', None, "lone surrogate"),
        (b'{"model": ', None, "Invalid JSON"),
    ],
)
def test_other_faults_in_the_text(raw, param, cause):
    error = refusal(parse, ChatRequest, raw)
    assert error.param == param and cause in error.message and "line 1 column" in error.message
