"""`allowed_token_ids` and `bad_words`, alone and with each other, `min_tokens` and formats."""

import itertools
import random

import pytest
import torch
from transformers import AutoTokenizer, NoBadWordsLogitsProcessor

from support import oracle
from support.calls import request
from support.sampling import sample
from support.stack import refusal, running_llm
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidRequest
from triptych_llm.request import SamplingParams
from triptych_llm.worker.sampler import SamplerConfig, SamplerState
from triptych_llm.worker.token_limits import (
    AllowedTokensLogitsProcessor,
    BadWords,
    BadWordsLogitsProcessor,
    TokenSpellings,
)

VOCABULARY = [b"a", b"b", b" ", b"ab", b" a", b"ba", b"bab", b" ab", b"a", b"", b"\xc3", b"\xa9"]
SPELLINGS = TokenSpellings(VOCABULARY.__getitem__, len(VOCABULARY))


def state_of(*processors, seed=0, **config):
    return SamplerState(SamplerConfig(SamplingParams(seed=seed, top_p=0.99), logits_processors=processors, **config))


def limited(sampling, *parts, temperature=0, **fields):
    return request(*parts or ["a"], sampling={"temperature": temperature} | sampling, **fields)


@pytest.mark.parametrize("seed", range(20))
def test_exactly_the_tokens_that_would_complete_a_bad_word_are_ruled_out(seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices("aabb é", k=rng.randint(1, 4))).strip() or "a b" for _ in range(4)]
    texts = {(space + word).encode() for word in words for space in ("", " ")}
    state = state_of(BadWordsLogitsProcessor(BadWords(words, SPELLINGS)), seed=seed)
    answer = []
    for _ in range(30):
        endings = {b"".join(answer[start:]) for start in range(len(answer) + 1)}
        expected = [bool(token) and any(ending + token in texts for ending in endings) for token in VOCABULARY]
        (sampled,) = sample(logits := torch.zeros(1, len(VOCABULARY)), [state])
        assert logits[0].isinf().tolist() == expected
        answer.append(VOCABULARY[sampled.token_id])


def test_each_sequence_of_a_batch_has_its_own_limits():
    words = BadWords(["a"], SPELLINGS)
    states = [
        state_of(AllowedTokensLogitsProcessor([1, 4, 5]), BadWordsLogitsProcessor(words)),
        state_of(),
        state_of(AllowedTokensLogitsProcessor([0, 9]), min_tokens=1, stop_token_ids=[9]),
        state_of(AllowedTokensLogitsProcessor([9]), min_tokens=1, stop_token_ids=[9]),
        state_of(AllowedTokensLogitsProcessor([0, 4]), BadWordsLogitsProcessor(words)),
    ]
    logits = torch.zeros(len(states), len(VOCABULARY))
    *sampled, stuck = sample(logits, states)
    allowed = [row.isfinite().nonzero().flatten().tolist() for row in logits]
    assert allowed == [[1, 5], list(range(len(VOCABULARY))), [0], [9], []]
    assert all(each.token_id in own for each, own in zip(sampled, allowed, strict=False))
    assert isinstance(stuck, InvalidRequest) and stuck.param == "allowed_token_ids"


async def test_limited_answers_are_those_of_transformers(tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    letters = tokenizer.convert_tokens_to_ids(list("qxzjkvw"))  # No two of them are one token.
    async with running_llm(tiny_llama) as llm:
        free = await llm.generate(limited({"allowed_token_ids": letters * 2}, max_tokens=24))
        words = [free.text[0], free.text[3:5], free.text[8:11], " " + free.text[14:16]]
        reply = await llm.generate(limited({"allowed_token_ids": letters, "bad_words": words}, max_tokens=24))
        spaced = await llm.generate(limited({"logit_bias": {tokenizer.encode(" cat")[0]: 100}, "bad_words": ["cat"]}))
    assert not any(word.strip() in reply.text for word in words) and "cat" not in spaced.text
    ban = NoBadWordsLogitsProcessor([tokenizer.encode(word.strip()) for word in words])
    for answer, restrict in ((free.tokens, lambda _, row: row), (reply.tokens, ban)):
        for position, row in enumerate(oracle.logits(tiny_llama, oracle.inputs(tiny_llama, ["a"]), answer)):
            (row,) = restrict(torch.tensor([[0, 0, 0, *answer[:position]]]), row[None])
            assert answer[position] == letters[row[letters].argmax()]


@pytest.mark.slow
async def test_limits_hold_for_every_choice_and_within_a_format(tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    q, x = tokenizer.convert_tokens_to_ids(["q", "x"])
    eos = tokenizer.eos_token_id
    async with running_llm(tiny_llama) as llm:
        call = limited({"allowed_token_ids": [q, x], "bad_words": ["qq", "xx"], "seed": 0}, temperature=9, n=8)
        texts = [""] * 8
        async for event in llm.stub.Generate(call):
            texts[event.delta.index] += event.delta.text
        assert set(texts) == {"qx" * 4, "xq" * 4}

        colours = {"one_of": {"texts": ["cat", "q", "z"]}}
        for spared, banned in itertools.permutations("qz"):
            call = limited({"bad_words": ["c", "ca", "cat", banned]}, response_format=colours)
            assert (await llm.generate(call)).text == spared

        sampling = {"allowed_token_ids": [q, eos], "bad_words": ["qqq"], "logit_bias": {eos: 100}}
        early = await llm.generate(limited(sampling, ignore_eos=False, stopping={"min_tokens": 5}))
        assert early.tokens == [q, q, eos] and early.finished.choices[0].finish_reason == pb.FINISH_REASON_STOP

        for sampling, form, param in [
            ({"allowed_token_ids": [x]}, colours, "allowed_token_ids"),
            ({"bad_words": ["qz"]}, {"regex": "qz"}, "bad_words"),
            ({"allowed_token_ids": [q], "bad_words": ["qq"]}, None, "allowed_token_ids"),
        ]:
            error = await refusal(llm.generate(limited(sampling, response_format=form)))
            assert (type(error), error.param) == (InvalidRequest, param) and "no token is left" in error.message
        assert await llm.is_idle()


async def test_text_that_a_format_dictates_is_spelled_with_the_tokens_that_are_allowed(tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    letters = [tokenizer.encode(char)[0] for char in " cat"]
    assert len(tokenizer.encode(" cat")) == 1
    async with running_llm(tiny_llama) as llm:
        for form in ({"regex": " cat cat"}, {"grammar": 'start: " cat" again\nagain: " cat" | "(" again ")"'}):
            reply = await llm.generate(limited({"allowed_token_ids": letters}, response_format=form))
            assert reply.tokens == letters * 2


async def test_bad_limits_are_refused_before_the_request_is_accepted(tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    vocab_size = oracle.model(tiny_llama).config.vocab_size
    ending = {"ignore_eos": False, "stopping": {"min_tokens": 1, "stop_token_ids": [40]}}
    async with running_llm(tiny_llama) as llm:
        for call, param, cause in [
            (limited({"allowed_token_ids": [1, vocab_size]}), "allowed_token_ids", f"below {vocab_size}"),
            (limited({"allowed_token_ids": [1] * 600_000}), "allowed_token_ids", "at most 524288"),
            (limited({"allowed_token_ids": [tokenizer.eos_token_id, 40]}, **ending), "allowed_token_ids", "min_tokens"),
            (limited({"allowed_token_ids": [0], "bad_words": ["<|im_start|>"]}), "allowed_token_ids", "bad_words"),
            (limited({"bad_words": ["a", ""]}), "bad_words", "1 to 256"),
            (limited({"bad_words": ["a" * 257]}), "bad_words", "1 to 256"),
            (limited({"bad_words": ["a"] * 1025}), "bad_words", "at most 1024"),
            (limited({"bad_words": ["a" * 256] * 65}), "bad_words", "16384 in all"),
        ]:
            error = await refusal(llm.stub.Generate(call).read())
            assert (type(error), error.param) == (InvalidRequest, param) and cause in error.message
        most = {"allowed_token_ids": [vocab_size - 1], "bad_words": ["猫" * 256] * 64}
        assert (await llm.generate(limited(most))).tokens == [vocab_size - 1] * 8
