"""Whatever a request asks for, drafts change neither its answer nor its usage. Over real gRPC."""

import json

import pytest

from support import checkpoints
from support.adapters import lora_modules, write_adapter
from support.calls import read_choices, request
from support.guessers import guess_answers
from support.stack import running_llm
from support.thinkers import THINKERS

pytestmark = pytest.mark.slow

SEEDED = {"seed": 5, "temperature": 0.9}
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 20}
CASES = {
    "greedy": {},
    "choices": {"sampling": SEEDED | {"top_k": 20, "top_p": 0.9}, "n": 3},
    "penalties": {"sampling": SEEDED | {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5}},
    "logprobs": {"sampling": SEEDED, "top_logprobs": 3, "prompt_logprobs": 1},
    "min_tokens": {"sampling": SEEDED, "stopping": {"min_tokens": 25, "stop_token_ids": range(100, 200)}},
    "bad words": {"sampling": SEEDED | {"bad_words": ["a", "the"], "allowed_token_ids": range(30, 300)}},
    "grammar": {"sampling": SEEDED, "response_format": {"json_schema": json.dumps(SCHEMA)}, "n": 2},
    "adapter": {"sampling": SEEDED, "model": "tuned", "top_logprobs": 1},
}


@pytest.fixture(scope="module")
async def llm(tmp_path_factory):
    """Its prompts open the thinking, unless a request turns that off."""
    plain = checkpoints.write_text_model(tmp_path_factory.mktemp("plain"), "llama")
    folder = THINKERS["qwen"].write(plain, tmp_path_factory.mktemp("thinker") / "copy")
    adapters = lora_modules(tuned=write_adapter(folder, tmp_path_factory.mktemp("tuned")))
    async with running_llm(folder, lora_modules=adapters, enable_prefix_caching=False) as service:
        yield service


async def ask(llm, thinks=False, **fields):
    variables = json.dumps({"enable_thinking": thinks})
    call = request("Go.", max_tokens=50, chat_template_kwargs=variables, split_reasoning=True, **fields)
    return await read_choices(llm.stub.Generate(call))


async def check_same(llm, monkeypatch, expected, answers, accuracy=0.85, **fields):
    with monkeypatch.context() as patch:
        drafters = guess_answers(patch, lambda _: answers, accuracy)
        reply = await ask(llm, **fields)
    assert (reply.choices, reply.prompt_logprobs) == (expected.choices, expected.prompt_logprobs)
    assert reply.finished.usage == expected.finished.usage and await llm.is_idle()
    assert all(each.num_accepted > 5 for each in drafters)


@pytest.mark.parametrize("fields", CASES.values(), ids=CASES)
async def test_a_requests_options(llm, monkeypatch, fields):
    expected = await ask(llm, **fields)
    await check_same(llm, monkeypatch, expected, [each.token_ids for each in expected.choices], **fields)


async def test_a_grammar_that_starts_when_the_thinking_ends(llm, monkeypatch):
    (closer,) = (await llm.count(request(prompt={"text": "</think>"}, add_special_tokens=False))).token_ids
    sampling = SEEDED | {"logit_bias": {closer: 4}}
    fields = {"thinks": True, "sampling": sampling, "response_format": {"regex": "[0-9]{60}"}}
    expected = await ask(llm, **fields)
    (choice,) = expected.choices
    assert choice.reasoning_tokens > 2 and choice.text.isdigit()
    await check_same(llm, monkeypatch, expected, [choice.token_ids], accuracy=1, **fields)


async def test_a_stop_string_within_a_draft(llm, monkeypatch):
    fields = {"sampling": SEEDED | {"allowed_token_ids": range(40, 80)}, "top_logprobs": 0}
    (endless,) = (await ask(llm, **fields)).choices
    for end in range(20, 24):
        stopping = {"stop": [endless.text[end - 4 : end]]}
        expected = await ask(llm, stopping=stopping, **fields)
        assert len(expected.choices[0].token_ids) == end
        await check_same(llm, monkeypatch, expected, [endless.token_ids], accuracy=1, stopping=stopping, **fields)
