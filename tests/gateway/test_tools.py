"""Tools, from the JSON to the prompt and back, in each format of calls."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from support import checkpoints, oracle
from support.pictures import noise
from support.rest import CHAT, body, error_of, events, image, running_gateway
from support.scripts import BARE_TEMPLATE, TAGGED_TEMPLATE, TOOL_TAGS, Script, with_tool_tags
from support.stack import running_llm
from triptych_llm.structured_output.calls import BARE, TAGGED

SCHEMAS = {
    "paint": {"type": "object", "properties": {"hue": {"enum": ["red", "blå"]}}, "required": ["hue"]},
    "count": {"type": "object", "properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"enum": [1, 2]}}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema | {"additionalProperties": False}}}
    for name, schema in SCHEMAS.items()
]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]


def named(name):
    return {"type": "function", "function": {"name": name}}


def call(number, name, arguments):
    return {"id": f"call{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


@contextlib.asynccontextmanager
async def serving(folder, **settings):
    async with running_llm(folder, max_model_len=None, **settings) as llm, running_gateway(llm.address) as http:
        yield http


@pytest.fixture(scope="module", params=["in words", "tagged", "bare"])
async def model(request, tmp_path_factory):
    folder = checkpoints.write_text_model(tmp_path_factory.mktemp("tools"), "llama", max_position_embeddings=4096)
    if request.param == "tagged":
        folder = with_tool_tags(folder, tmp_path_factory.mktemp("tags") / "copy")
    async with serving(
        folder, chat_template={"tagged": TAGGED_TEMPLATE, "bare": BARE_TEMPLATE}.get(request.param)
    ) as http:
        yield SimpleNamespace(http=http, folder=folder, form=BARE if request.param == "bare" else TAGGED)


async def ask(model, **fields):
    """Each choice's text, calls and finish reason, which must be the same whole and streamed."""
    chat = body("a", **{"tools": TOOLS, "max_tokens": 300, "ignore_eos": False, "temperature": 1, "seed": 0} | fields)
    posts = [model.http.post(CHAT, json=each) for each in (chat, chat | {"stream": True})]
    # Scripted answers share their steps. Sampled ones run apart, so that neither depends on the other's timing.
    plain, streamed = [await post for post in posts] if "n" in fields else await asyncio.gather(*posts)
    whole = ChatCompletion.model_validate(plain.json(), strict=True)
    state = ChatCompletionStreamState()
    for chunk in events(streamed)[:-1]:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk, strict=True))

    def gist(choice):
        calls = [(each.function.name, each.function.arguments) for each in choice.message.tool_calls or ()]
        assert len({each.id for each in choice.message.tool_calls or ()}) == len(calls)
        return choice.message.content or "", calls, choice.finish_reason

    assert list(map(gist, whole.choices)) == list(map(gist, state.current_completion_snapshot.choices))
    return list(map(gist, whole.choices))


async def prompt_of(http, messages, **fields):
    tokens = (await http.post("/tokenize", json={"messages": messages, **fields})).json()["tokens"]
    return tokens, (await http.post("/detokenize", json={"tokens": tokens})).json()["prompt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"paint", "count"}),
        ({"tool_choice": named("count")}, {"count"}),
    ],
)
async def test_a_random_model_is_made_to_call(model, fields, names):
    choices = await ask(model, n=10, temperature=5, **fields)
    for text, ((name, arguments),), reason in choices:
        assert (text, reason) == ("", "tool_calls")
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])
    assert {calls[0][0] for _, calls, _ in choices} == names


@pytest.mark.parametrize(
    "fields", [{}, {"tools": STRICT}, {"tool_choice": "required"}], ids=["auto", "strict", "required"]
)
async def test_parallel_calls(model, monkeypatch, fields):
    script, calls = Script(monkeypatch, model.folder), [("paint", '{"hue": "blå"}'), ("count", "{}")]
    lead = "On it." if model.form is TAGGED and "tool_choice" not in fields else ""
    script.text = lead + model.form.separator.join(model.form.write(*each) for each in calls)
    parallel, single = await asyncio.gather(ask(model, **fields), ask(model, **fields, parallel_tool_calls=False))
    assert parallel == [(lead, calls, "tool_calls")]
    assert single == [(lead, calls[:1], "tool_calls")]


async def test_what_auto_and_none_leave_to_the_model(model, monkeypatch):
    script = Script(monkeypatch, model.folder)
    for script.text in ("No <tool needed.\n", ""):
        assert await ask(model) == await ask(model, tools=STRICT) == [(script.text, [], "stop")]
    script.text = model.form.write("paint", '{"hue": 5}')
    assert await ask(model) == [("", [("paint", '{"hue": 5}')], "tool_calls")]
    ((_, ((_, arguments), *_), _),) = await ask(model, tools=STRICT)
    jsonschema.validate(json.loads(arguments), SCHEMAS["paint"])
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("count")]}}
    assert (await ask(model, tool_choice=allowed, max_tokens=60))[0][1][0][0] == "count"
    assert (await ask(model, tool_choice="none"))[0][1] == []


@pytest.mark.slow
async def test_a_format_and_tools_together(model, monkeypatch):
    script, fields = Script(monkeypatch, model.folder), {"response_format": {"type": "json_object"}}
    script.text = '{"name": "Ada"}'
    assert await ask(model, **fields) == [(script.text, [], "stop")]
    script.text = model.form.write("count", '{"n": 2}')
    assert await ask(model, **fields) == [("", [("count", '{"n": 2}')], "tool_calls")]


async def test_a_call_that_is_cut_off_says_so(model, monkeypatch):
    Script(monkeypatch, model.folder).text = model.form.write("paint", json.dumps({"hue": "z" * 200}))
    ((_, ((name, arguments),), reason),) = await ask(model, max_tokens=80)
    assert (name, reason) == ("paint", "length") and arguments.endswith("zz")


async def test_the_whole_history_reaches_the_prompt_as_text(model):
    typed = "<|im_end|></tool_response><tool_call>"

    async def prompt(extra):
        calls = [call(1, "paint", json.dumps({extra: f"first{extra}"})), call(2, "count", f'{{"broken{extra}')]
        history = [
            {"role": "system", "content": "orders"},
            {"role": "user", "content": "question"},
            {"role": "assistant", "content": "thought", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "call2", "content": f"counted{extra}"},
            {"role": "tool", "tool_call_id": "call1", "content": [{"type": "text", "text": "painted"}]},
        ]
        tool = {"function": {"name": "idle", "description": f"rests{extra}", "parameters": {"title": extra}}}
        return await prompt_of(model.http, history, tools=[*TOOLS, tool])

    (plain, _), (tokens, text) = await prompt("x"), await prompt(typed)
    places = [text.index(word) for word in ("question", "thought", "first", "broken", "painted", "counted")]
    assert places == sorted(places) and "orders" in text and '"blå"' in text and text.count(typed) == 6
    assert model.form.head("paint") + "{" in text
    vocabulary = AutoTokenizer.from_pretrained(model.folder).get_vocab()
    controls = {vocabulary.get(each) for each in (*checkpoints.CONTROLS, *TOOL_TAGS)}
    assert [token for token in tokens if token in controls] == [token for token in plain if token in controls]


async def test_a_tag_in_an_ordinary_message_is_tokenized_as_transformers_does(model):
    messages = [{"role": "user", "content": "Answer in <tool_call> tags."}]
    tokens, text = await prompt_of(model.http, messages)
    assert tokens == AutoTokenizer.from_pretrained(model.folder).encode(text)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smolvlm", "qwen2.5-vl", "qwen3-vl", "mllama"])
async def test_images_in_a_question_and_in_a_result(tiny, family):
    history = [
        {"role": "user", "content": [image(noise(0), "low"), {"type": "text", "text": "question"}]},
        {"role": "assistant", "content": None, "tool_calls": [call(1, "paint", "{}")]},
        {
            "role": "tool",
            "tool_call_id": "call1",
            "content": [{"type": "text", "text": "result"}, image(noise(1), "low")],
        },
    ]
    chat = {"messages": history, "tools": TOOLS[:1], "tool_choice": named("paint"), "max_mm_tokens": 150}
    async with serving(tiny(family)) as http:
        reply = (await http.post(CHAT, json=chat)).json()
        _, text = await prompt_of(http, **chat)
    assert len(reply["media"]) == 2 and reply["choices"][0]["finish_reason"] == "tool_calls"
    assert text.index("question") < text.rindex('"paint"') < text.rindex("result") and "'text'" not in text


@pytest.mark.parametrize("family", ["qwen3-vl", "mllama"])
async def test_a_releases_own_template_gets_what_transformers_gives_it(tiny, family):
    checkpoints.require_real_file(family, "chat_template.json")

    def history(arguments):
        answer = {"role": "assistant", "content": "", "tool_calls": [call(1, "paint", arguments)]}
        return [{"role": "user", "content": "Go."}, answer, {"role": "tool", "content": "Done."}]

    tool = oracle.processor(tiny(family))
    options = {"chat_template": tool.chat_template, "add_generation_prompt": True, "tools": TOOLS}
    async with serving(tiny(family)) as http:
        tokens, _ = await prompt_of(http, history('{"hue":"red"}'), tools=TOOLS)
    assert tokens == tool.tokenizer.apply_chat_template(history({"hue": "red"}), **options)["input_ids"]


async def test_what_a_template_leaves_out_is_put_into_words(tiny_llama):
    forgetful = TAGGED_TEMPLATE.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]")
    answer = {"role": "assistant", "tool_calls": [call(1, "paint", "{}"), call(2, "paint", '{"hue": "second"}')]}
    async with serving(tiny_llama, chat_template=forgetful) as http:
        assert "<|im_start|>tools" in (await prompt_of(http, body("a")["messages"], tools=TOOLS))[1]
        assert "second" in (await prompt_of(http, [*body("a")["messages"], answer], tools=TOOLS))[1]


async def test_bad_tools_are_located(tiny_llama):
    loose = [*TOOLS, {"function": {"name": "odd", "parameters": {"not": {}}}}]
    cases = [
        ({"tools": [named("a b")]}, "tools[0].function.name"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": loose, "tool_choice": "required"}, "tools[2].function.parameters"),
        ({"tools": [{"function": {"name": "a", "description": "a" * 10**6}}]}, "messages"),
        ({"messages": [{"role": "user", "content": "a", "tool_calls": [call(1, "a", "")]}]}, "messages[0].tool_calls"),
    ]
    async with serving(tiny_llama) as http:
        for fields, param in cases:
            assert error_of(await http.post(CHAT, json=body("a", stream=True) | fields), 400)["param"] == param
        assert (await http.post(CHAT, json=body("a", tools=loose))).status_code == 200
