"""Models that think, and each family's calls, from the JSON to the prompt and back. The answers are scripted."""

import asyncio
import json
from types import SimpleNamespace

import jsonschema
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from tokenizers import Tokenizer

from support import calls, checkpoints, oracle
from support.rest import CHAT, body, error_of, events, running_gateway
from support.scripts import Script
from support.stack import running_llm
from support.thinkers import THINKERS
from triptych_cli import chat as chat_command
from triptych_cli import flags, main
from triptych_common.errors import StartupError
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.settings import LlmSettings
from triptych_gateway.upstream.meter import Meter
from triptych_llm.text_formats import read_text_formats

RESPONSES = "/v1/responses"
SCHEMA = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}, "required": ["city", "days"]}
TOOLS = [{"type": "function", "function": {"name": "trip", "parameters": SCHEMA}}]
ARGUMENTS = '{"city": "12", "days": 3}'
JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": [1]}}}}
only = lambda name: pytest.mark.parametrize("model", [name], indirect=True)  # noqa: E731


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return checkpoints.write_text_model(tmp_path_factory.mktemp("plain"), "llama", max_position_embeddings=2048)


@pytest.fixture(
    scope="module", params=["qwen", *(pytest.param(name, marks=pytest.mark.slow) for name in list(THINKERS)[1:])]
)
async def model(request, plain, tmp_path_factory):
    thinker = THINKERS[request.param]
    folder = thinker.write(plain, tmp_path_factory.mktemp("thinker") / "copy")
    async with running_llm(folder, max_model_len=None) as llm, running_gateway(llm.address) as http:
        encode = Tokenizer.from_file(str(folder / "tokenizer.json")).encode
        yield SimpleNamespace(http=http, llm=llm, folder=folder, thinker=thinker, ids=lambda text: encode(text).ids)


@pytest.fixture
def script(model, monkeypatch):
    return Script(monkeypatch, model.folder)


def gist(choice, pieces):
    made = [call["function"] for piece in pieces for call in piece.get("tool_calls", ())]
    texts = ("".join(piece.get(field) or "" for piece in pieces) for field in ("reasoning", "content"))
    return *texts, "".join(each.get("name", "") + each["arguments"] for each in made), choice["finish_reason"]


async def ask(model, **fields):
    """The thinking, text, calls and finish reason, and the whole reply. A stream must say the same."""
    chat = body("a", **{"max_tokens": 200, "ignore_eos": False} | fields)
    streaming = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    whole, streamed = await asyncio.gather(*(model.http.post(CHAT, json=each) for each in (chat, chat | streaming)))
    assert whole.status_code == 200, whole.text
    reply = whole.json()
    *chunks, last, _ = events(streamed)
    assert reply["usage"]["completion_tokens_details"] == last["usage"]["completion_tokens_details"]
    assert chunks[-1]["usage"] == last["usage"]
    assert "reasoning" not in reply["choices"][0]["message"] or thought(chunks[0]) == 0
    for choice in reply["choices"]:
        own = [each for chunk in chunks for each in chunk["choices"] if each["index"] == choice["index"]]
        assert gist(own[-1], [each["delta"] for each in own]) == gist(choice, [choice["message"]])
    (result,) = {gist(choice, [choice["message"]]) for choice in reply["choices"]}
    return result, reply


async def prompt_of(model, *messages, **fields):
    reply = await model.http.post(
        "/tokenize", json={"messages": [{"role": "user", "content": "a"}, *messages], **fields}
    )
    tokens = reply.json()["tokens"]
    return tokens, (await model.http.post("/detokenize", json={"tokens": tokens})).json()["prompt"]


def thought(reply):
    return reply["usage"]["completion_tokens_details"]["reasoning_tokens"]


async def test_thinking_comes_apart_and_a_stop_string_sees_only_the_answer(model, script):
    script.text = model.thinker.says("Hé. Hm", "Yes. No")
    result, reply = await ask(model, n=2, stop=".")
    assert result == ("Hé. Hm", "Yes", "", "stop")
    assert thought(reply) == 2 * len(model.ids(model.thinker.says("Hé. Hm", "").rstrip("\n")))


async def test_an_answer_may_be_cut_off_while_it_thinks(model, script):
    script.text = model.thinker.says("12345", "")
    num_tokens = len(model.ids(model.thinker.opening)) + 3
    result, reply = await ask(model, max_tokens=num_tokens)
    assert (result, thought(reply)) == (("123", "", "", "length"), num_tokens)


async def test_a_model_may_answer_without_thinking(model, script):
    script.text = "[1]"
    for fields in ({}, JSON):
        result, reply = await ask(model, reasoning_effort="none", **fields)
        assert (result, thought(reply)) == (("", "[1]", "", "stop"), 0)
        assert reply["choices"][0]["message"]["reasoning"] is None


@pytest.mark.slow
@pytest.mark.parametrize(("family", "off"), [("gemma4", {}), ("ministral3", {"reasoning_effort": "none"})])
async def test_a_format_leads_no_model_into_thinking_that_is_off(tiny, family, off):
    vocabulary = oracle.tokenizer(tiny(family)).get_vocab()
    bias = {vocabulary[opener]: 50 for opener in ("<|channel>", "[THINK]") if opener in vocabulary}
    async with running_llm(tiny(family)) as llm, running_gateway(llm.address) as http:
        chats = (body("a", logit_bias=bias, **JSON, **fields) for fields in (off, {"reasoning_effort": "high"}))
        assert [thought((await http.post(CHAT, json=chat)).json()) for chat in chats] == [0, 8]


async def test_a_format_begins_after_the_thinking_which_cannot_end_the_answer(model, script):
    script.text = model.thinker.says("{a<end_of_utterance>b", "wrong")
    ((thinking, text, _, reason), _) = await ask(model, **JSON)
    assert thinking.startswith("{a") and thinking.endswith("b")
    assert (json.loads(text), reason) == ([1], "stop")


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}], ids=["auto", "required"])
async def test_calls_begin_after_the_thinking(model, script, fields):
    form = model.thinker.form
    draft = form.write("trip", "{}")
    script.text = model.thinker.says(draft, form.write("trip", ARGUMENTS))
    (thinking, *rest), _ = await ask(model, tools=TOOLS, max_tokens=300, **fields)
    assert (thinking, rest) == (draft, ["", "trip" + ARGUMENTS, "tool_calls"])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "gemma4", "mistral", "mistral3"])
async def test_a_random_model_of_each_family_is_made_to_call(tiny, family):
    """It would like to write the markers of thinking everywhere, even within its call."""
    vocabulary = oracle.tokenizer(tiny(family)).get_vocab()
    markers = {marker for thinker in THINKERS.values() for marker in thinker.tokens[:2]}
    schema = {
        "properties": {"city": {"maxLength": 4, "type": "string"}, "days": {"enum": [1, 2]}},
        "required": ["city"],
    }
    chat = body("a", n=6, temperature=3, seed=0, max_tokens=250, ignore_eos=False, reasoning_effort="high")
    chat["logit_bias"] = {vocabulary[marker]: 12 for marker in markers & vocabulary.keys()}
    chat["tools"] = [{"function": {"name": "trip", "parameters": schema | {"additionalProperties": False}}}]
    async with running_llm(tiny(family), max_model_len=None) as llm, running_gateway(llm.address) as http:
        reply = await http.post(CHAT, json=chat | {"tool_choice": {"type": "function", "function": {"name": "trip"}}})
    assert family == "mistral" or thought(reply.json())
    for choice in reply.json()["choices"]:
        (call,) = choice["message"]["tool_calls"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


async def test_markup_that_is_no_call_is_content(model, script):
    markup = model.thinker.form.write("unknown", '{"a": "b"}')
    script.text = model.thinker.says("", markup)
    assert (await ask(model, tools=TOOLS))[0] == ("", markup, "", "stop")


async def test_earlier_turns_go_through_the_template_and_typed_markers_stay_text(model):
    async def prompt(typed, key):
        call = {"id": "call_1", "function": {"name": "trip", "arguments": json.dumps({"city": typed, "days": 3})}}
        answer = {"role": "assistant", key: f"THOUGHT{asked(typed)}", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": "call_1", "content": f"RESULT{typed}"}
        return await prompt_of(model, answer, result, {"role": "user", "content": asked(typed)}, tools=TOOLS)

    def asked(typed):
        return typed.replace("<tool_call>", "").replace("</tool_call>", "")  # Those are tokens in any message.

    tokens, text = await prompt("x", "reasoning")
    assert (tokens, text) == await prompt("x", "reasoning_content")
    assert model.thinker.form.write("trip", '{"city": "x", "days": 3}') in text and "tool:RESULTx" in text
    assert "THOUGHTx" + model.thinker.closing.strip() in text
    typed_tokens, _ = await prompt("".join(model.thinker.tokens), "reasoning")
    for (marker,) in map(model.ids, model.thinker.tokens):
        assert typed_tokens.count(marker) == tokens.count(marker)


async def test_a_final_message_is_continued_in_its_thinking_or_its_answer(model, script):
    async def continued(**message):
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", **message}]
        result, reply = await ask(model, messages=messages, continue_final_message=True, return_prompt_text=True)
        return result[:2], reply["prompt_text"]

    script.text = " on" + model.thinker.closing + "b"
    result, prompt = await continued(reasoning="Go")
    assert result == (" on", "b") and prompt.endswith((model.thinker.opening.lstrip() or "<think>\n") + "Go")
    script.text = " on"
    result, prompt = await continued(reasoning="Hm", content="Go")
    assert result == ("", " on") and prompt.endswith("Go")


async def test_thinking_can_be_left_out_with_its_logprobs(model, script):
    def spelled(reply):
        return "".join(each["token"] for each in reply["choices"][0]["logprobs"]["content"])

    script.text = model.thinker.says("Hm", "Yes")
    _, shown = await ask(model, logprobs=True)
    result, hidden = await ask(model, logprobs=True, include_reasoning=False)
    assert (result, spelled(shown)) == (("", "Yes", "", "stop"), script.text)
    assert spelled(hidden).endswith("Yes") and "Hm" not in spelled(hidden)
    assert thought(hidden) == thought(shown) > 0


@pytest.mark.slow
@only("qwen")
async def test_a_request_that_handles_the_markers_itself_gets_them_as_content(model, script):
    script.text = "a</think>b"
    result, _ = await ask(model, guided_grammar='root ::= [a-z]* "</think>" "b"')
    assert result == ("", script.text, "", "stop")
    assert (await ask(model, stop="</think>"))[0] == ("", "a", "", "stop")
    _, prompt = await prompt_of(model, {"role": "assistant", "content": "<think>OLD</think>NEW"})
    assert "OLD" not in prompt and "NEW" in prompt
    prefilled = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>Go"}]
    assert (await ask(model, messages=prefilled, continue_final_message=True))[0] == ("a", "b", "", "stop")


@only("qwen")
async def test_grpc_splits_only_if_asked_and_a_completion_never(model, script):
    script.text = "Hm</think>Yes"
    completion = (await model.http.post("/v1/completions", json={"prompt": "<think>", "temperature": 0})).json()
    assert completion["choices"][0]["text"] == script.text and "completion_tokens_details" not in completion["usage"]
    for splits, text in ((False, script.text), (True, "Yes")):
        request = calls.request("a", max_tokens=20, ignore_eos=False, split_reasoning=splits)
        reply = await calls.read_reply(model.llm.stub.Generate(request))
        assert (reply.text, reply.accepted.splits_reasoning) == (text, splits)
        assert reply.finished.usage.completion_tokens_details.reasoning_tokens == 3


@only("qwen")
async def test_responses_has_reasoning_items_and_takes_them_back(model, script):
    client = openai.AsyncOpenAI(base_url=f"{model.http.base_url}/v1", api_key="none", http_client=model.http)
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    fields = {"model": "", "input": "a", "temperature": 0, "tools": tools, "top_logprobs": 1}
    script.text = model.thinker.says("Hm", "So" + model.thinker.form.write("trip", ARGUMENTS))
    stream = await model.http.post(RESPONSES, json=fields | {"stream": True})
    sent = [json.loads(line[6:]) for line in stream.text.splitlines() if line.startswith("data: ")]
    typed = TypeAdapter(list[ResponseStreamEvent]).validate_python(sent[2:-1])
    of_thinking = [event.type.removeprefix("response.") for event in typed if event.output_index == 0]
    assert list(dict.fromkeys(of_thinking)) == [
        *("output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
    ]
    assert "".join(event.delta for event in typed if event.type == "response.reasoning_text.delta") == "Hm"

    response = await client.responses.create(**fields)
    thinking, message, call = response.output
    assert (thinking.content[0].text, response.output_text, call.arguments) == ("Hm", "So", ARGUMENTS)
    assert "".join(each.token for each in message.content[0].logprobs).startswith("So")
    assert response.usage.output_tokens_details.reasoning_tokens == 4

    items = [{"role": "user", "content": "a"}, *(item.model_dump() for item in response.output)]
    items += [{"type": "function_call_output", "call_id": call.call_id, "output": "b"}]
    count = await model.http.post(f"{RESPONSES}/input_tokens", json={"input": items})
    made = {"id": call.call_id, "function": {"name": "trip", "arguments": ARGUMENTS}}
    answer = {"role": "assistant", "reasoning": "Hm", "content": "So", "tool_calls": [made]}
    tokens, _ = await prompt_of(model, answer, {"role": "tool", "content": "b"})
    assert count.json()["input_tokens"] == len(tokens)


@only("qwen")
async def test_a_response_that_is_cut_off_while_thinking_can_be_continued(model, script):
    async def respond(**fields):
        return await model.http.post(RESPONSES, json={"input": "a", "temperature": 0} | fields)

    script.text = model.thinker.says("Hm", "So")
    (item,) = (await respond(max_output_tokens=1)).json()["output"]
    assert (item["type"], item["status"]) == ("reasoning", "incomplete")
    question = {"role": "user", "content": "a"}
    continued = (await respond(input=[question, item], include_reasoning=False)).json()
    assert [each["type"] for each in continued["output"]] == ["message"]
    assert continued["usage"]["input_tokens"] == len((await prompt_of(model))[0]) + 1
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
    assert error_of(await respond(input=[question, sealed]), 400)["param"] == "input[1].encrypted_content"


@only("qwen")
async def test_the_log_and_the_gateways_own_count_agree_with_the_reply(model, script, usage_log, monkeypatch):
    meters = set()
    real_count = Meter.count
    monkeypatch.setattr(Meter, "count", lambda meter, event: meters.add(meter) or real_count(meter, event))
    script.text = model.thinker.says("Hm", "So")
    reply = (await model.http.post(CHAT, json=body("a", n=2, max_tokens=7))).json()
    (meter,) = meters
    assert reply["usage"] == usage_log()[-1]["usage"] == meter.record().usage.as_dict() and thought(reply) == 8


@only("qwen")
async def test_the_chat_command_prints_the_thinking_beside_the_answer(model, script, capsys):
    script.text = model.thinker.says("Hm", "So")
    await asyncio.to_thread(chat_command.run, main.parse(["chat", "a", "--url", str(model.http.base_url)]))
    printed = capsys.readouterr()
    assert printed.out.endswith("So\n") and "Hm" not in printed.out
    assert "Thinking: Hm\n" in printed.err and "(4 thinking)" in printed.err


def test_vllms_parser_flags_are_checked_against_the_template(plain, tmp_path, caplog):
    folder = THINKERS["gemma"].write(plain, tmp_path / "copy")

    def read(**settings):
        (text,) = read_text_formats(LlmSettings(**settings), Checkpoint("", folder), None, [])
        return text.template.call_format

    assert flags.read_launch(main.parse(["gateway", "--tool-call-parser", "hermes"])).texts == {}
    caplog.clear()
    assert read(reasoning_parser="gemma4", tool_call_parser="gemma4") is THINKERS["gemma"].form and not caplog.text
    assert read(tool_call_parser="hermes") is THINKERS["gemma"].form and "--tool-call-parser hermes" in caplog.text
    with pytest.raises(StartupError, match="--reasoning-parser qwen3 does not fit"):
        read(reasoning_parser="qwen3")


def test_an_adapter_whose_template_thinks_has_markers_where_its_base_has_none(plain, tmp_path):
    folder = THINKERS["qwen"].write(plain, tmp_path / "base")
    (adapter := tmp_path / "adapter").mkdir()
    (folder / "chat_template.jinja").rename(adapter / "chat_template.jinja")
    (folder / "chat_template.jinja").write_text(checkpoints.STRING_TEMPLATE)
    adapters = [SimpleNamespace(name="thinks", folder=adapter)]
    base, own = read_text_formats(LlmSettings(), Checkpoint("", folder), None, adapters)
    assert base.reasoning is None and own.reasoning.token_ids == set(own.tokenizer.encode("<think></think>"))
    assert [len(each.tokenizer.encode(each.tokenizer.escape("<think>"))) == 1 for each in (base, own)] == [True, False]
