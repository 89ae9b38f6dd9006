"""OpenAI's older `functions`, through the SDK."""

import openai
import pytest

from support.rest import CHAT, body, error_of, running_gateway
from support.scripts import Script
from support.stack import running_llm
from support.translations import chat
from triptych_llm.structured_output.calls import TAGGED

PAINT = {
    "name": "paint",
    "parameters": {"type": "object", "properties": {"hue": {"const": "red"}}, "required": ["hue"]},
}
REST = {"name": "rest"}
QUESTION = {"role": "user", "content": "a"}
CALL = {"name": "paint", "arguments": '{"hue": "red"}'}


@pytest.fixture(scope="module")
async def gateway(tiny_vlm):
    async with running_llm(tiny_vlm) as llm, running_gateway(llm.address) as client:
        yield client


@pytest.fixture(scope="module")
async def ask(gateway):
    """A function that gives an answer's text, call and finish reason, which must be the same whole and streamed."""

    def gist(reply):
        (choice,) = reply.choices
        call = choice.message.function_call
        assert choice.message.tool_calls is None
        return choice.message.content or "", call and call.model_dump(), choice.finish_reason

    async def answer(messages=(QUESTION,), **fields):
        fields |= {"model": "tiny", "messages": messages, "functions": [PAINT, REST], "temperature": 0}
        whole = await sdk.chat.completions.create(**fields)
        async with sdk.chat.completions.stream(**fields) as stream:
            assert gist(await stream.get_final_completion()) == gist(whole)
        return gist(whole)

    async with openai.AsyncOpenAI(base_url=str(gateway.base_url.join("/v1")), api_key="-", max_retries=0) as sdk:
        yield answer


async def test_one_call_comes_back_and_its_result_goes_in(ask, tiny_vlm, monkeypatch):
    script = Script(monkeypatch, tiny_vlm)
    script.text = "On it." + TAGGED.separator.join([TAGGED.write(*CALL.values()), TAGGED.write("rest", "{}")])
    assert await ask() == ("On it.", CALL, "function_call")
    script.text = "Done."
    history = [
        QUESTION,
        {"role": "assistant", "content": None, "function_call": CALL},
        {"role": "function", "name": "paint", "content": "painted"},
    ]
    assert await ask(history) == ("Done.", None, "stop")


@pytest.mark.slow
async def test_function_call_chooses(ask, tiny_vlm, monkeypatch):
    Script(monkeypatch, tiny_vlm).text = TAGGED.write(*CALL.values())
    assert await ask(function_call=REST) == ("", {"name": "rest", "arguments": "{}"}, "function_call")
    assert (await ask(function_call="none"))[1:] == (None, "stop")


def test_the_model_sees_what_it_would_with_tools():
    def older():
        return [{"role": "assistant", "function_call": CALL}, {"role": "function", "name": "paint", "content": "b"}]

    def newer(call_id):
        result = {"role": "tool", "name": "paint", "tool_call_id": call_id, "content": "b"}
        return [{"role": "assistant", "tool_calls": [{"id": call_id, "function": CALL}]}, result]

    request = chat({"messages": [QUESTION, *older(), *older()], "functions": [PAINT]})
    first, second = (call.id for message in request.messages for call in message.tool_calls)
    tools = {"tools": [{"function": PAINT}], "parallel_tool_calls": False}
    assert request == chat({"messages": [QUESTION, *newer(first), *newer(second)]} | tools) and first != second


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"functions": [PAINT, {"name": "a b"}]}, "functions[1].name"),
        ({"functions": [PAINT, PAINT]}, "functions"),
        ({"functions": [PAINT], "tools": [{"function": REST}]}, "functions"),
        ({"functions": [PAINT], "function_call": REST}, "function_call"),
        ({"functions": [PAINT], "function_call": "always"}, "function_call"),
        ({"functions": [PAINT], "function_call": "none", "tool_choice": "required"}, "function_call"),
        ({"function_call": REST}, "function_call"),
        ({"messages": [QUESTION | {"function_call": CALL}]}, "messages[0].function_call"),
    ],
)
async def test_an_error_is_in_the_older_terms(gateway, fields, param):
    assert error_of(await gateway.post(CHAT, json=body("a") | fields), 400)["param"] == param
