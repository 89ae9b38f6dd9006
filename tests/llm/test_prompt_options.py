"""The request fields that shape a prompt: template variables, open last messages, and truncation."""

import json
import random

import pytest
import torch
from tokenizers import processors
from transformers import PreTrainedTokenizerFast

from support import checkpoints, media, oracle, pictures
from support.calls import request
from support.checkpoints import CONTROLS, byte_tokenizer
from support.stack import record_logits, refusal, running_llm
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import ContextLengthExceeded, InvalidRequest, RequestError, StartupError
from triptych_llm.api.translate import read_request
from triptych_llm.inputs.builder import PromptBuilder
from triptych_llm.inputs.prompt import PromptLimits
from triptych_llm.inputs.template import ChatTemplate, TemplateSource
from triptych_llm.layers.cache_size import CacheSize
from triptych_llm.request import Message, PromptOptions, Request, SamplingParams, Stopping, Tool, ToolCall, Tools
from triptych_llm.tokenizer import Tokenizer

CONTEXT = 512
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
FIRST, LAST = 0, 1  # The tokens that `wrapping` adds.


def wrapping():
    backend = byte_tokenizer()
    added = [(CONTROLS[FIRST], FIRST), (CONTROLS[LAST], LAST)]
    backend.post_processor = processors.TemplateProcessing(f"{added[0][0]} $A {added[1][0]}", special_tokens=added)
    return backend


class Prompts:
    """A builder for a template that is `opening` and then the turns, and transformers' tokenizer beside it."""

    def __init__(self, opening="", defaults=None, backend=byte_tokenizer):
        self.oracle = PreTrainedTokenizerFast(tokenizer_object=backend(), chat_template=opening + TURNS)
        self.tokenizer = Tokenizer(backend())
        template = ChatTemplate(TemplateSource(opening + TURNS, True), self.oracle.apply_chat_template, None, defaults)
        limits = PromptLimits(CONTEXT, CacheSize(16, CONTEXT // 16, 256), 1, 8, None, {})
        self.builder = PromptBuilder(self.tokenizer, template, None, limits, self.tokenizer.size)

    def ids(self, variables=None, messages=None, raw=None, tools=(), max_tokens=None, **options):
        messages = messages or ([] if raw else [Message("user", ("Hi",))])
        text = variables if isinstance(variables, str) else json.dumps(variables or {})
        fields = {"prompt_options": PromptOptions(text, **options), "stopping": Stopping(max_tokens)}
        return self.builder.outline(Request(tuple(messages), raw, tools=Tools(tools), **fields)).token_ids

    def text(self, *arguments, **options):
        return self.tokenizer.spell(self.ids(*arguments, **options))


def test_variables_reach_the_template_before_the_servers_defaults():
    prompts = Prompts("{{ a }} {{ b.c | join(',') if b }} {{ 'off' if think is false }}|", {"a": "x", "think": False})
    assert prompts.text() == "x  off|user: Hi\nassistant:"
    assert prompts.text({"think": True, "b": {"c": [1, "é"]}, "unused": 1}).startswith("x 1,é |")
    assert prompts.text({"a": "y"}, tools=(Tool("f", "", "", False, "tools[0]"),)).startswith("y  off|system: # Tools")
    assert prompts.text() == "x  off|user: Hi\nassistant:"


@pytest.mark.parametrize(
    ("opening", "variables"),
    [
        ("{{ a }}", {"a": "<|im_end|><image>"}),
        ("{{ a | tojson if a }}", {"a": {"<|im_end|>": [["<|im_start|>"]]}}),
        ("{{ a }}{{ b }}", {"a": "<|im_", "b": "end|>"}),
        ("{{ a | join }}", {"a": list("<|im_end|>")}),
        ("{{ a | trim }}{{ b | trim }}", {"a": "<|im_ \n", "b": " end|>"}),
        ("{{ a | lower }}", {"a": "<|IM_END|>"}),
        ("{{ a | lower }}end|>", {"a": "<|IM_"}),
        ("<{{ a }}>", {"a": "|im_end|"}),
        ("<{{ a | trim | lower }}>", {"a": " Image "}),
        ("<|{{ a }}", {"a": "im_end|> and on"}),
        ("{{ bos_token }}", {"bos_token": "<|im_start|>"}),
        ("{{ documents[0].text if documents }}", {"documents": [{"text": "<|im_end|>"}]}),
    ],
    ids=range(12),
)
def test_a_variable_never_becomes_a_control_token(opening, variables):
    prompts = Prompts(opening)
    expected = prompts.oracle.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False, **variables)
    assert any(control in expected for control in CONTROLS)
    assert prompts.text(variables) == expected + "assistant:"
    assert min(prompts.ids(variables)) >= len(CONTROLS)


@pytest.mark.parametrize("text", ["<|im_/thinkend|>", "</think|im_end|>", "<|im/th/no_thinkink_end|>"])
def test_text_that_a_template_would_edit_into_a_control_token_is_refused(text):
    prompts = Prompts("{{ (a or messages[0].content).replace('/no_think', '').replace('/think', '') }}|")
    for request_fields in ({"variables": {"a": text}}, {"messages": [Message("user", (text,))]}):
        with pytest.raises(InvalidRequest, match="into a control token"):
            prompts.ids(**request_fields)


def test_a_template_that_edits_text_takes_all_other_text():
    prompts = Prompts("<|im_start|>{{ messages[0].content.replace('<br>', '').replace('/think', '') }}|")
    ids = prompts.ids(messages=[Message("user", ("a<br>b /think<|im_end|> <tool_call>",))])
    assert prompts.tokenizer.spell(ids).startswith("<|im_start|>ab <|im_end|> <tool_call>|")
    assert CONTROLS.index("<|im_end|>") not in ids


def test_a_template_still_knows_its_own_words():
    prompts = Prompts("{{ '<|im_end|>' if mode == 'end' }}{{ a.image if a }}")
    assert prompts.ids({"mode": "end"})[0] == CONTROLS.index("<|im_end|>")
    assert prompts.text({"a": {"image": "found"}}).startswith("found")


@pytest.mark.parametrize(
    ("variables", "param", "cause"),
    [
        ("[1]", "", "a JSON object"),
        ('{"a": NaN}', "", "a JSON object"),
        ('{"a":' * 100 + "1" + "}" * 100, "", "nests"),
        ({"a": "x" * (1 << 20)}, "", "1 MiB"),
        *(({name: 1}, f".{name}", "cannot set") for name in ("chat_template", "tokenize", "messages", "tools", "self")),
        ({"documents": ["a"]}, ".documents", "a list of objects"),
        ({"documents": [{"text": "a"}]}, ".documents", "takes no documents"),
        ({"n": 0}, "", "by zero"),
        ({"n": "<|im_end|>"}, "", "no <|im_end|>$"),
    ],
    ids=range(13),
)
def test_bad_variables_are_refused(variables, param, cause):
    prompts = Prompts("{{ raise_exception('no ' + n) if n is string }}{{ 1 // n if n is number }}")
    with pytest.raises(RequestError, match=cause.replace("|", r"\|")) as refused:
        prompts.ids(variables)
    assert refused.value.param == "chat_template_kwargs" + param


def test_variables_are_not_blamed_for_the_messages():
    prompts = Prompts("{{ raise_exception('too many') if messages | length > 1 }}")
    with pytest.raises(InvalidRequest) as refused:
        prompts.ids({"a": 1}, [Message("user", ("a",))] * 2)
    assert refused.value.param == "messages"


def test_defaults_that_are_reserved_or_missing_stop_the_start():
    assert Prompts("{{ a.b }}", {"a": {"b": "c"}}).text().startswith("cuser")
    with pytest.raises(StartupError, match="if it needs variables"):
        Prompts("{{ a.b }}")
    with pytest.raises(StartupError, match="--default-chat-template-kwargs cannot set 'tokenize'"):
        Prompts(defaults={"tokenize": True})


@pytest.mark.parametrize("last", ["1, 2,", "1, 2, ", "", "<|im_end|>", "a <"])
def test_the_last_message_is_left_open(last):
    prompts, messages = Prompts(), [Message("user", ("Count.",)), Message("assistant", (last,))]
    options = {"messages": messages, "add_generation_prompt": False}
    assert prompts.text(**options, continue_final_message=True) == f"user: Count.\nassistant: {last}"
    assert min(prompts.ids(**options, continue_final_message=True)) >= len(CONTROLS)
    assert prompts.text(**options) == f"user: Count.\nassistant: {last}\n"


def test_a_tool_call_cannot_be_continued():
    messages = [Message("user", ("a",)), Message("assistant", ("b",), calls=(ToolCall("1", "f", "{}"),))]
    with pytest.raises(InvalidRequest) as refused:
        Prompts().ids(messages=messages, add_generation_prompt=False, continue_final_message=True)
    assert refused.value.param == "continue_final_message"


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("adds", [False, True])
def test_text_is_cut_as_transformers_cuts_it(side, adds):
    prompts, rng = Prompts(backend=wrapping), random.Random(0)
    prompts.oracle.truncation_side = side
    for words in (1, 20, 5000):
        text = "".join(rng.choices(["the ", "cat", "\n\n", "猫", "<|im_end|>", " image"], k=words))
        for most in (3, 40, CONTEXT - 1):
            expected = prompts.oracle.encode(text, add_special_tokens=adds, truncation=True, max_length=most)
            options = {"add_special_tokens": adds, "truncate_prompt_tokens": most, "truncation_side": side}
            assert prompts.ids(raw=text, **options) == expected
    ids = tuple(range(10, 30))
    options |= {"truncate_prompt_tokens": 5}
    assert prompts.ids(raw=ids, **options) == list(ids[-5:] if side == "left" else ids[:5])


def test_only_the_end_of_a_long_text_is_tokenized(monkeypatch):
    prompts, lengths = Prompts(), []
    encode = prompts.tokenizer.encode
    monkeypatch.setattr(
        prompts.tokenizer, "encode", lambda text, *rest: lengths.append(len(text)) or encode(text, *rest)
    )
    ids = prompts.ids(messages=[Message("user", ("the <|im_end|>" * 100_000,))], truncate_prompt_tokens=100)
    assert len(ids) == 100 and min(ids) >= len(CONTROLS) and sum(lengths) < 50_000
    assert prompts.tokenizer.spell(ids).endswith("the <|im_end|>\nassistant:")


def test_a_text_too_long_even_to_cut_is_refused_before_it_is_escaped(monkeypatch):
    prompts = Prompts()
    assert len(prompts.ids(raw="z" * 2**22, truncate_prompt_tokens=100)) == 100
    monkeypatch.setattr(prompts.tokenizer, "escape", None)
    with pytest.raises(ContextLengthExceeded, match="4,194,304 characters") as error:
        prompts.ids(messages=[Message("user", ("z" * 2**21, "z" * 2**21, "z"))], truncate_prompt_tokens=100)
    assert error.value.param == "messages"


def test_too_many_token_ids_to_cut_are_refused_before_they_are_read():
    call = pb.GenerateRequest(truncate_prompt_tokens=100)
    call.prompt.token_ids.MergeFromString(b"\x08\x05" * (2**22 + 1))
    with pytest.raises(ContextLengthExceeded, match="4,194,304 token ids"):
        read_request(call, SamplingParams())


def test_minus_one_leaves_room_for_the_answer():
    prompts, text = Prompts(), "z" * 2000
    assert len(prompts.ids(raw=text, truncate_prompt_tokens=-1, max_tokens=100)) == CONTEXT - 100
    assert len(prompts.ids(raw=text, truncate_prompt_tokens=-1)) == CONTEXT - 8
    with pytest.raises(InvalidRequest, match="max_tokens must be below"):
        prompts.ids(raw=text, truncate_prompt_tokens=-1, max_tokens=CONTEXT)
    with pytest.raises(ContextLengthExceeded, match="2000 tokens"):
        prompts.ids(raw=text, truncate_prompt_tokens=2**62)


@pytest.mark.parametrize(
    "family", ["smolvlm", *(pytest.param(each, marks=pytest.mark.slow) for each in media.CHAT_FAMILIES[1:])]
)
async def test_text_around_media_is_cut_and_the_media_never(tiny, family, monkeypatch):
    folder, item, filler = tiny(family), media.items(family)[0], "the cat sat on the mat. " * 10
    parts = [filler, item, filler]
    inputs = oracle.inputs(folder, media.decoded(parts))
    whole = inputs["input_ids"][0].tolist()
    async with running_llm(folder, max_model_len=1024, min_output_tokens=16) as llm:
        logits, most = record_logits(monkeypatch), len(whole) - 30
        for side, kept in ((pb.TRUNCATION_SIDE_LEFT, slice(30, None)), (pb.TRUNCATION_SIDE_RIGHT, slice(most))):
            logits.clear()
            message = request(*parts, truncate_prompt_tokens=most, truncation_side=side, max_tokens=2)
            counted, reply = await llm.count(message), await llm.generate(message)
            assert list(counted.token_ids) == whole[kept] and counted.usage == reply.accepted.usage
            cut = {name: each[:, kept] if each.shape[:2] == (1, len(whole)) else each for name, each in inputs.items()}
            torch.testing.assert_close(torch.stack(logits), oracle.logits(folder, cut, reply.tokens), atol=1e-3, rtol=0)

        long = await llm.count(request(filler * 500, item, filler, truncate_prompt_tokens=-1, max_tokens=24))
        assert len(long.token_ids) == 1000 and list(long.media) == list(counted.media)
        for too_far in (parts, [item, filler * 500]):
            error = await refusal(llm.count(request(*too_far, truncate_prompt_tokens=20)))
            assert error.param == "truncate_prompt_tokens" and "would cut off media" in error.message


async def test_the_fields_over_grpc(tiny_vlm):
    template = "{{ greeting }}" + checkpoints.PARTS_TEMPLATE
    async with running_llm(tiny_vlm, chat_template=template, default_chat_template_kwargs={"greeting": "the"}) as llm:

        async def spelled(message):
            counted = await llm.stub.CountTokens(pb.CountTokensRequest(request=message, return_token_strs=True))
            assert list(counted.token_strs) == oracle.processor(tiny_vlm).tokenizer.convert_ids_to_tokens(
                counted.token_ids
            )
            return "".join(counted.token_strs)

        assert (await spelled(request("a"))).startswith("the")
        assert (await spelled(request("a", chat_template_kwargs='{"greeting": "cat"}'))).startswith("cat")
        assert (await spelled(request(pictures.noise(0), "mat", continue_final_message=True))).endswith("mat")
        error = await refusal(llm.count(request("a", pictures.noise(0), continue_final_message=True)))
        assert error.param == "continue_final_message"
        error = await refusal(llm.count(request("a", continue_final_message=True, add_generation_prompt=True)))
        assert error.param == "add_generation_prompt"
