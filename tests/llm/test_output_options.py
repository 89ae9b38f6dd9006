"""What an answer shows: control tokens, its stop, and its prompt."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from support import media, oracle
from support.calls import read_choices, request
from support.scripts import BARE_TEMPLATE, TAGGED_TEMPLATE, Script, with_tool_tags
from support.stack import running_llm
from triptych.v1 import llm_pb2 as pb

END = "<end_of_utterance>"


async def answer(llm, stopping=None, ignore_eos=False, max_tokens=99, **fields):
    call = request("a", max_tokens=max_tokens, ignore_eos=ignore_eos, stopping=stopping, **fields)
    return (await read_choices(llm.stub.Generate(call))).choices[0]


def stop_reason(choice):
    kind = choice.WhichOneof("stop_reason")
    return getattr(choice, kind) if kind else None


async def test_control_tokens_and_stops_show_as_asked(tiny_llama, monkeypatch):
    script = Script(monkeypatch, tiny_llama)
    script.text = "<row_1_col_1>猫 the<|im_start|> cat<image>"
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    (cat,) = tokenizer.encode(" cat")
    include = {"include_stop_str_in_output": True}
    async with running_llm(tiny_llama) as llm:
        for skip, stopping, text, reason in [
            (None, {}, "猫 the cat", None),
            (True, include, "猫 the cat", None),
            (False, {}, script.text, None),
            (False, include, script.text + END, None),
            (True, {"stop": ["<|im_start|>"]}, "猫 the cat", None),
            (True, {"stop": ["!", "e c"]}, "猫 th", "e c"),
            (True, {"stop": ["!", "e c"]} | include, "猫 the c", "e c"),
            (False, {"stop": ["e c", "<|im_start|>"]}, "<row_1_col_1>猫 the", "<|im_start|>"),
            (True, {"stop_token_ids": [cat]}, "猫 the", cat),
            (True, {"stop_token_ids": [cat]} | include, "猫 the cat", cat),
            (False, {"stop_token_ids": [0]} | include, "<row_1_col_1>猫 the<|im_start|>", 0),
        ]:
            choice = await answer(llm, stopping, skip_special_tokens=skip)
            assert (choice.text, stop_reason(choice), choice.finish_reason) == (text, reason, pb.FINISH_REASON_STOP)
        cut = await answer(llm, {"stop": ["!"]}, ignore_eos=True, max_tokens=9, skip_special_tokens=False)
        assert cut.text == script.text + END and stop_reason(cut) is None
        for stopping in ({}, include):
            choice = await answer(llm, stopping, skip_special_tokens=False, top_logprobs=0)
            assert b"".join(each.chosen.text for each in choice.logprobs).decode() == choice.text


async def test_doctags_are_text_unless_the_request_skips_them(tiny_llama, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_llama, tmp_path / "docling")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<doctag>", "<text>", "</text>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    Script(monkeypatch, folder).text = "<doctag><text>the cat<image></text>"
    async with running_llm(folder) as llm:
        texts = [(await answer(llm, skip_special_tokens=skip)).text for skip in (None, True)]
        typed = (await llm.count(request("<text><image>"))).token_ids
    assert texts == ["<doctag><text>the cat</text>", "the cat"]
    assert [tokenizer.convert_tokens_to_ids(each) in typed for each in ("<text>", "<image>")] == [True, False]


@pytest.mark.slow
async def test_the_token_that_completes_a_format_is_no_part_of_it(tiny_llama, monkeypatch):
    Script(monkeypatch, tiny_llama).text = "12"
    async with running_llm(tiny_llama) as llm:
        choice = await answer(llm, ignore_eos=True, skip_special_tokens=False, response_format={"regex": "[0-9]+"})
    assert (choice.text, len(choice.token_ids)) == ("12", 3)


@pytest.mark.parametrize("form", ["tagged", pytest.param("bare", marks=pytest.mark.slow)])
async def test_calls_are_found_among_control_tokens(tiny, tiny_llama, tmp_path, monkeypatch, form):
    arguments = '{"at": "<|im_start|>"}'
    if form == "tagged":
        folder = with_tool_tags(tiny_llama, tmp_path / "copy")
        script = Script(monkeypatch, folder)
        script.text = f'<image><tool_call>\n{{"name": "look", "arguments": {arguments}}}\n</tool_call>'
    else:
        folder = tiny("mllama")
        script = Script(monkeypatch, folder, end="<|eot_id|>")
        script.text = f'<|python_tag|>{{"name": "look", "parameters": {arguments}}}'
    (tmp_path / "template").write_text(TAGGED_TEMPLATE if form == "tagged" else BARE_TEMPLATE)
    async with running_llm(folder, chat_template=str(tmp_path / "template")) as llm:
        choice = await answer(llm, max_tokens=200, skip_special_tokens=False, tools=[{"name": "look"}])
        assert (await answer(llm, max_tokens=200, skip_special_tokens=False)).text == script.text
    assert (choice.text, choice.finish_reason) == ("<image>" * (form == "tagged"), pb.FINISH_REASON_TOOL_CALLS)
    assert json.loads("".join(each.arguments for each in choice.tool_calls)) == {"at": "<|im_start|>"}


async def test_each_delta_can_carry_the_usage_so_far(tiny_vlm):
    call = request(*media.prompt("smolvlm"), n=2, continuous_usage=True)
    async with running_llm(tiny_vlm) as llm:
        await llm.generate(call)
        _, *events, last = [event async for event in llm.stub.Generate(call)]
    expected = last.finished.usage
    assert events[-1].delta.usage == expected and expected.prompt_tokens_details.cached_tokens
    expected.completion_tokens = 0
    for event in events:
        expected.completion_tokens += len(event.delta.token_ids)
        expected.total_tokens = expected.prompt_tokens + expected.completion_tokens
        assert event.delta.usage == expected


@pytest.mark.parametrize("family", ["smolvlm", pytest.param("mllama", marks=pytest.mark.slow)])
async def test_the_prompt_comes_back_if_asked(tiny, family):
    folder = tiny(family)
    parts = media.prompt(family)
    async with running_llm(folder) as llm:
        plain = await llm.generate(request(*parts))
        reply = await llm.generate(request(*parts, return_token_ids=True, return_prompt_text=True))
    token_ids = oracle.inputs(folder, media.decoded(parts))["input_ids"][0].tolist()
    usage = reply.finished.usage
    assert list(reply.accepted.prompt_token_ids) == token_ids
    assert reply.accepted.prompt_text == oracle.processor(folder).tokenizer.decode(token_ids)
    assert len(token_ids) == (usage.prompt_tokens_details.text_tokens if family == "mllama" else usage.prompt_tokens)
    assert len(reply.tokens) == usage.completion_tokens
    assert not plain.accepted.prompt_token_ids and not plain.accepted.prompt_text
