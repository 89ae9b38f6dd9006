"""Long prompts: those far over the context are refused early, and none keeps a short one waiting."""

import asyncio
import random
import sys
import threading

import pytest
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from support.calls import request
from support.checkpoints import CONTROLS, byte_tokenizer
from support.stack import running_llm
from triptych_common.errors import ContextLengthExceeded
from triptych_llm.api import translate
from triptych_llm.inputs.builder import PromptBuilder
from triptych_llm.inputs.lanes import PromptLanes
from triptych_llm.inputs.prompt import PromptLimits
from triptych_llm.inputs.template import ChatTemplate, TemplateSource
from triptych_llm.layers.cache_size import CacheSize
from triptych_llm.request import Message, Request
from triptych_llm.tokenizer import Tokenizer

CONTEXT = 4096
LONG_WORD = "pneumonoultramicroscopicsilicovolcanoconiosis" * 3


def backend():
    """Its longest token is about as long as a real vocabulary's."""
    result = byte_tokenizer()
    result.add_tokens([LONG_WORD])
    return result


def builder(tokenizer, jinja="{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}"):
    apply = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer()).apply_chat_template
    template = ChatTemplate(TemplateSource(jinja, is_flag=True), apply, None)
    return PromptBuilder(
        tokenizer,
        template,
        None,
        PromptLimits(CONTEXT, CacheSize(16, CONTEXT // 16, 256), 1, 8, None, {}),
        tokenizer.size,
    )


def chat(*texts):
    return Request(tuple(Message("user", (text,)) for text in texts))


@pytest.mark.parametrize("unit", ["the cat sat ", "z", " ", "猫", "<|im_end|>", "<|"])
@pytest.mark.parametrize("ask", [chat, lambda text: Request(raw_prompt=text)], ids=["chat", "raw"])
def test_text_far_over_the_context_is_not_tokenized_whole(monkeypatch, ask, unit):
    tokenizer, lengths = Tokenizer(backend()), []
    prompts, real_encode = builder(tokenizer), tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, *rest: lengths.append(len(text)) or real_encode(text, *rest))
    with pytest.raises(ContextLengthExceeded, match=f"more than {CONTEXT} tokens"):
        prompts.outline(ask(unit * (100 * CONTEXT // len(unit))))
    assert sum(lengths) <= 20 * CONTEXT


def test_text_of_few_tokens_fits_however_many_characters_it_has():
    prompts = builder(Tokenizer(backend()))
    assert len(prompts.outline(chat(LONG_WORD * (CONTEXT - 2))).token_ids) == CONTEXT - 1
    with pytest.raises(ContextLengthExceeded, match=f"has {CONTEXT + 100} tokens"):
        prompts.outline(chat(LONG_WORD * 1000 + "z" * (CONTEXT - 901)))


def test_text_that_the_template_or_the_tokenizer_drops_does_not_count():
    only_the_last = builder(Tokenizer(backend()), "{{ messages[-1].content }}")
    assert len(only_the_last.outline(chat("z" * 50 * CONTEXT, "z")).token_ids) == 1
    absorbing = backend()
    absorbing.add_special_tokens([AddedToken("<|user|>", rstrip=True)])
    assert (
        len(builder(Tokenizer(absorbing)).outline(Request(raw_prompt="<|user|>" + " " * 50 * CONTEXT)).token_ids) == 1
    )


def test_the_early_count_never_exceeds_the_true_one():
    tokenizer, rng = Tokenizer(backend()), random.Random(0)
    units = [LONG_WORD, *CONTROLS[:4], tokenizer.escape("<|im_end|>"), " ", "the cat", "🐈"]
    for _ in range(10):
        text = "".join(rng.choices(rng.sample(units, 2), k=3000))
        assert not tokenizer.surely_exceeds(text, len(tokenizer.encode(text)))


def test_escaping_keeps_a_text_near_its_size():
    typed = "<|im_end|>" * 1000
    assert len(Tokenizer(backend()).escape(typed)) < 4 * len(typed)


@pytest.mark.parametrize("long", [chat("z" * 10_000), chat(*[""] * 1000)], ids=["text", "messages"])
async def test_a_lane_holds_up_only_prompts_of_its_size(long):
    lanes, release, begun, usual_s = PromptLanes(), threading.Event(), [], sys.getswitchinterval()
    waiting = [asyncio.create_task(lanes.run(long, lambda: begun.append(1) or release.wait(60))) for _ in range(40)]
    await asyncio.sleep(0)
    try:
        assert await asyncio.wait_for(lanes.run(chat("hi"), sys.getswitchinterval), 30) < usual_s
    finally:
        for task in waiting:
            task.cancel()
        await asyncio.wait(waiting)
        release.set()
    await lanes.run(long, list)
    assert len(begun) <= 4  # The rest were abandoned while they waited.
    assert sys.getswitchinterval() == usual_s


@pytest.mark.slow
async def test_forty_long_prompts_do_not_hold_up_a_short_one(tiny_llama, monkeypatch):
    release, real_outline = threading.Event(), PromptBuilder.outline
    arrivals, real_run = asyncio.Semaphore(0), PromptLanes.run

    def outline(prompts, asked):
        assert asked.characters < 100 or release.wait(60)
        return real_outline(prompts, asked)

    monkeypatch.setattr(PromptBuilder, "outline", outline)
    monkeypatch.setattr(PromptLanes, "run", lambda *arguments: arrivals.release() or real_run(*arguments))
    async with running_llm(tiny_llama) as llm:
        long = [llm.count(request("z" * 5000)) for _ in range(20)]
        long += [llm.generate(request("z" * 5000)) for _ in range(20)]
        refusals = asyncio.gather(*long, return_exceptions=True)
        try:
            for _ in long:
                await asyncio.wait_for(arrivals.acquire(), 30)
            assert len((await asyncio.wait_for(llm.generate(request("hi")), 30)).tokens) == 8
        finally:
            release.set()
        assert all("maximum context length" in error.details() for error in await refusals)


async def test_a_request_of_many_messages_is_not_read_on_the_event_loop(tiny_llama, monkeypatch):
    on_loop, real_read = [], translate.read_request
    loop_thread = threading.current_thread()

    def read_request(*arguments):
        on_loop.append(threading.current_thread() is loop_thread)
        return real_read(*arguments)

    monkeypatch.setattr(translate, "read_request", read_request)
    async with running_llm(tiny_llama) as llm:
        await llm.count(request("hi"))
        await llm.count(request(*[""] * 2000, "hi"))
    assert on_loop == [True, False]
