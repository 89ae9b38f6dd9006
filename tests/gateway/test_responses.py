"""The Responses API, through the SDK."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.pictures import data_url, noise
from support.rest import CHAT, error_of, image, running_gateway
from support.scripts import Script
from support.stack import before_sampling, running_llm
from triptych_llm.structured_output.calls import TAGGED

PATH = "/v1/responses"
PHOTO = {"type": "input_image", "image_url": data_url(noise(0)), "detail": "low"}
TOOL = {"type": "function", "name": "look", "parameters": {"type": "object"}}
CALL = {"type": "function_call", "name": "look"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
async def gateway(tiny_vlm):
    async with running_llm(tiny_vlm, enable_prefix_caching=False) as llm, running_gateway(llm.address) as client:
        yield client


@pytest.fixture(scope="module")
async def sdk(gateway):
    async with openai.AsyncOpenAI(base_url=str(gateway.base_url.join("/v1")), api_key="-", max_retries=0) as client:
        yield client


async def streamed(gateway, request):
    blocks = (await gateway.post(PATH, json=request | {"stream": True})).text.removesuffix("\n\n").split("\n\n")
    events = [EVENT.validate_json(block.partition("\ndata: ")[2], strict=True) for block in blocks]
    assert [block.partition("\n")[0] for block in blocks] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


async def test_it_answers_and_counts_as_chat_does(gateway, sdk):
    items = [
        {"role": "user", "content": [PHOTO, {"type": "input_text", "text": "What?"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [PHOTO]},
    ]
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [image(noise(0), "low"), "What?"]},
        {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [image(noise(0), "low")]},
    ]
    prompt, options = (
        {"input": items, "instructions": "Be brief.", "tools": [TOOL]},
        {"temperature": 0, "ignore_eos": True},
    )
    fields = {"messages": messages, "tools": [{"function": TOOL}], "max_tokens": 9, "logprobs": True, "top_logprobs": 1}
    chat = (await gateway.post(CHAT, json=fields | options)).json()
    request = prompt | options | {"max_output_tokens": 9, "top_logprobs": 1, "metadata": {"a": "b"}}
    whole = Response.model_validate_json((await gateway.post(PATH, json=request)).text, strict=True)
    last = (await streamed(gateway, request))[-1]

    assert whole.output_text == last.response.output_text == chat["choices"][0]["message"]["content"]
    assert whole.usage == last.response.usage and (whole.usage.output_tokens, whole.metadata) == (9, {"a": "b"})
    assert whole.usage.input_tokens_details.to_dict().items() >= chat["usage"]["prompt_tokens_details"].items()
    counted = await sdk.responses.input_tokens.count(**prompt)
    assert counted.input_tokens == whole.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert (last.type, whole.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert whole.output[0].content[0].logprobs[0].to_dict() == chat["choices"][0]["logprobs"]["content"][0]


async def test_auto_truncation_cuts_only_an_input_that_does_not_fit(gateway):
    context = (await gateway.get("/v1/models")).json()["data"][0]["max_model_len"]

    async def input_tokens(text, **fields):
        request = {"input": text, "structured_outputs": {"choice": ["a"]}} | fields
        counted = (await gateway.post(f"{PATH}/input_tokens", json=request)).json()["input_tokens"]
        assert (await gateway.post(PATH, json=request)).json()["usage"]["input_tokens"] == counted
        return counted

    for limit in (context - 2, 2 * context):
        assert await input_tokens("Hello", truncation="auto", max_output_tokens=limit) == await input_tokens("Hello")
    assert await input_tokens("a b " * context, truncation="auto", max_output_tokens=9) == context - 9
    too_long = {"input": [{"role": "user", "content": [PHOTO, {"type": "input_text", "text": "a b " * context}]}]}
    assert error_of(await gateway.post(PATH, json=too_long | {"truncation": "auto"}), 400)["param"] == "truncation"


async def test_text_and_calls_stream_as_items_that_can_be_sent_back(gateway, sdk, tiny_vlm, monkeypatch):
    arguments = ['{"at": "left"}', '{"at": "right"}']
    Script(monkeypatch, tiny_vlm).text = "Wait.\n" + "\n".join(TAGGED.write("look", each) for each in arguments)
    request = {"model": "tiny", "input": "Go.", "tools": [TOOL]}
    events = await streamed(gateway, request)
    message = ["content_part.added", "output_text.done", "content_part.done"]
    items = [
        ["output_item.added", *inner, "output_item.done"]
        for inner in (message, *[["function_call_arguments.done"]] * 2)
    ]
    kinds = [event.type.removeprefix("response.") for event in events if not event.type.endswith("delta")]
    assert kinds == ["created", "in_progress", *items[0], *items[1], *items[2], "completed"]
    deltas = [event for event in events if event.type.endswith("delta")]
    assert ["".join(each.delta for each in deltas if each.output_index == i) for i in range(3)] == ["Wait.", *arguments]

    async with sdk.responses.stream(**request) as stream:
        final = await stream.get_final_response()
    assert (final.output_text, [item.arguments for item in final.output[1:]]) == ("Wait.", arguments)
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "ok"} for item in final.output[1:]]
    history = [{"role": "user", "content": "Go."}, *final.output, *results]
    forced = await sdk.responses.create(
        **request | {"input": history}, tool_choice={"type": "function", "name": "look"}
    )
    assert [item.type for item in forced.output] == ["function_call"] and forced.tool_choice.name == "look"


async def test_the_sdk_parses_structured_output(sdk):
    class Tag(pydantic.BaseModel):
        animal: Literal["cat", "dog"]
        indoors: bool

    reply = await sdk.responses.parse(model="tiny", input=[{"role": "user", "content": [PHOTO]}], text_format=Tag)
    assert reply.output_parsed == Tag(**json.loads(reply.output_text)) and reply.text.format.name == "Tag"


async def test_what_a_reply_repeats_is_limited(gateway):
    response = await gateway.post(PATH, json={"input": "a", "metadata": {"a": "b" * 2**23}})
    assert error_of(response, 413)["param"] == "metadata"


async def test_a_failure_in_mid_stream(gateway, sdk, monkeypatch):
    before_sampling(monkeypatch, lambda *_: 1 / 0)
    assert [event.type for event in await streamed(gateway, {"input": "a"})][-2:] == ["error", "response.failed"]
    with pytest.raises(openai.APIError, match="The decoder failed"):
        async for _ in await sdk.responses.create(model="tiny", input="a", stream=True):
            pass


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"reasoning": {"effort": "utmost"}}, "reasoning.effort"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [TOOL | {"name": ""}]}, "tools[0].name"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "cat"}}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"input": []}, "input"),
        ({"input": "a" * 2000}, "input"),
        ({"input": [{"content": "a"}]}, "input[0].role"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "1"}]}]},
            "input[0].content[0].file_id",
        ),
        (
            {"input": [{"role": "user", "content": [PHOTO | {"image_url": "a"}]}], "instructions": "b"},
            "input[0].content[0].image_url",
        ),
        (
            {"input": [{"type": "function_call_output", "output": [PHOTO | {"image_url": "data:,a"}]}]},
            "input[0].output[0]",
        ),
        (
            {"input": [CALL, CALL, {"role": "user", "content": [PHOTO | {"image_url": "a"}]}], "instructions": "b"},
            "input[2].content[0].image_url",
        ),
    ],
)
async def test_a_bad_request_is_located_in_its_own_terms(gateway, fields, param):
    assert error_of(await gateway.post(PATH, json={"input": "a", "stream": True} | fields), 400)["param"] == param
