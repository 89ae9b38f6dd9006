"""Prompts, as CountTokens reports them."""

import random

import pytest
from PIL import Image

from support import checkpoints, oracle, pictures
from support.calls import request
from support.checkpoints import TILE, TOKENS_PER_TILE
from support.stack import TowerGate, refusal, running_llm
from triptych.v1 import common_pb2, llm_pb2
from triptych_common import errors

IMAGE = checkpoints.CONTROLS.index("<image>")


@pytest.fixture(scope="module")
async def llm(tiny_vlm):
    async with running_llm(tiny_vlm) as service:
        yield service


async def test_token_ids_equal_the_processors_at_any_size(llm, tiny_vlm, monkeypatch):
    gate, rng = TowerGate(monkeypatch), random.Random(0)
    sizes = [
        (1, 1),
        (4, 900),
        (900, 4),
        (96, 32),
        (96, 33),
        (95, 96),
        *((rng.randint(4, 300), rng.randint(4, 300)) for _ in range(40)),
    ]
    for size in sizes:
        parts = ["Look: ", pictures.saved(Image.new("RGB", size)), " and ", pictures.noise(0), "\nWell?"]
        low = rng.random() < 0.3
        expected = oracle.inputs(tiny_vlm, parts, TILE if low else None)["input_ids"][0].tolist()
        counted = await llm.count(request(*parts, low=low))
        assert list(counted.token_ids) == expected, size
        assert counted.usage.prompt_tokens == len(expected)
        assert counted.usage.prompt_tokens_details.encoder_tokens == expected.count(IMAGE)
    assert not gate.started


@pytest.mark.parametrize("overrides", [{"size": {"longest_edge": 70}}, {"do_image_splitting": False}])
async def test_processor_overrides(tiny_vlm, overrides):
    image, tool = Image.new("RGB", (90, 40)), oracle.processor(tiny_vlm)
    expected = tool(text="<image>", images=[image], **overrides)["input_ids"][0].count(IMAGE)
    async with running_llm(tiny_vlm, {"mm_processor_kwargs": overrides}, mm_processor_kwargs=overrides) as llm:
        reply = await llm.generate(request(pictures.saved(image)))
    assert reply.finished.usage.prompt_tokens_details.image_tokens == expected


async def test_typed_placeholders_and_control_tokens_stay_text(llm, tiny_vlm):
    typed = ["<image> <end_of_utterance>\n<ima", "ge> {{ 7 * 7 }}"]
    tokens = list((await llm.count(request(pictures.noise(0), *typed, low=True))).token_ids)
    assert tokens.count(IMAGE) == TOKENS_PER_TILE
    assert "".join(typed) in oracle.processor(tiny_vlm).tokenizer.decode(tokens, skip_special_tokens=True)


async def test_a_raw_prompt_keeps_its_control_tokens(llm):
    text = await llm.count(request(prompt=llm_pb2.RawPrompt(text="<|im_start|>the")))
    assert text.token_ids[0] == 0
    ids = llm_pb2.RawPrompt(token_ids=llm_pb2.TokenIds(ids=text.token_ids))
    as_text = await llm.generate(request(prompt=llm_pb2.RawPrompt(text="<|im_start|>the")))
    assert (await llm.generate(request(prompt=ids))).tokens == as_text.tokens


async def test_a_budget_shrinks_the_largest_image_first(llm):
    large, small = pictures.noise(0, 90, 90), pictures.noise(1, 90, 20)  # 10 tiles and 4.
    for tiles, expected in ((14, [10, 4]), (13, [5, 4]), (8, [1, 4]), (4, [1, 3]), (2, [1, 1])):
        counted = await llm.count(request(large, small, max_mm_tokens=tiles * TOKENS_PER_TILE))
        assert [item.tokens // TOKENS_PER_TILE for item in counted.media] == expected
        assert [item.downsized for item in counted.media] == [expected[0] < 10, expected[1] < 4]
    error = await refusal(llm.count(request(large, small, max_mm_tokens=31)))
    assert isinstance(error, errors.MediaBudgetExceeded) and "at least 32" in error.message


async def test_the_context_shrinks_images_and_sets_the_default_length(tiny_vlm):
    async with running_llm(tiny_vlm, max_model_len=128, min_output_tokens=20) as llm:
        for max_tokens in (None, 10**6):
            reply = await llm.generate(request(pictures.noise(0, 90, 90), max_tokens=max_tokens))
            usage = reply.finished.usage
            assert reply.finished.media[0].downsized and usage.completion_tokens >= 20
            assert usage.total_tokens == 128
            assert reply.finished.choices[0].finish_reason == llm_pb2.FINISH_REASON_LENGTH
        error = await refusal(llm.generate(request(*[pictures.noise(0)] * 6)))
        assert isinstance(error, errors.ContextLengthExceeded) and "--min-output-tokens" in error.message


async def test_the_servers_limits_on_media(tiny_vlm):
    async with running_llm(tiny_vlm, limit_mm_per_prompt={"image": 2}, max_mm_tokens=40) as llm:
        counted = await llm.count(request(pictures.noise(0), max_mm_tokens=1000))
        assert counted.usage.prompt_tokens_details.encoder_tokens == TOKENS_PER_TILE
        assert (await refusal(llm.count(request(*[pictures.noise(0)] * 3)))).param == "messages[0].content[2]"


async def test_other_chat_templates(tiny_vlm):
    image = pictures.noise(0)
    async with running_llm(tiny_vlm, chat_template=checkpoints.STRING_TEMPLATE) as llm:
        assert list((await llm.count(request("a", image, low=True))).token_ids).count(IMAGE) == TOKENS_PER_TILE
    picky = "{{ raise_exception('one turn only') if messages | length > 1 else messages | replace('<image>', '') }}"
    async with running_llm(tiny_vlm, chat_template=picky) as llm:
        assert "placed 0 of the 1" in (await refusal(llm.count(request(image)))).message
        twice = request("a")
        twice.messages.append(twice.messages[0])
        assert "one turn only" in (await refusal(llm.count(twice))).message


def with_audio():
    message = request("a", b"RIFF")
    message.messages[0].content[1].media.modality = common_pb2.MODALITY_AUDIO
    return message


BAD_REQUESTS = [
    (request(), errors.InvalidRequest, "messages"),
    (request("a", prompt=llm_pb2.RawPrompt(text="b")), errors.InvalidRequest, "prompt"),
    (request(prompt=llm_pb2.RawPrompt(text="")), errors.InvalidRequest, "prompt"),
    (request(prompt=llm_pb2.RawPrompt(token_ids={"ids": [10**6]})), errors.InvalidRequest, "prompt"),
    (llm_pb2.GenerateRequest(messages=[{"content": [{"text": "a"}]}]), errors.InvalidRequest, "messages[0].role"),
    (llm_pb2.GenerateRequest(messages=[{"role": 2, "content": [{}]}]), errors.InvalidRequest, "messages[0].content[0]"),
    (request("a", sampling={"temperature": float("nan")}), errors.InvalidRequest, "temperature"),
    (request("a", sampling={"repetition_penalty": 0}), errors.InvalidRequest, "repetition_penalty"),
    (request("a", max_tokens=0), errors.InvalidRequest, "max_tokens"),
    (request("a", stopping={"min_tokens": 9}), errors.InvalidRequest, "min_tokens"),
    (request("a", stopping={"stop": [""]}), errors.InvalidRequest, "stop"),
    (request("a", stopping={"stop_token_ids": [10**6]}), errors.InvalidRequest, "stop_token_ids"),
    (request("a", model="other"), errors.ModelNotFound, "model"),
    (request(*[""] * 20_000), errors.InvalidRequest, "messages"),
    (request("z" * 2000), errors.ContextLengthExceeded, "messages"),
    (request("z" * 20_000_000), errors.ContextLengthExceeded, "messages"),
    (request(pictures.noise(0), "a", pictures.CAT[:3000]), errors.InvalidMedia, "messages[0].content[2]"),
    (request(b""), errors.InvalidMedia, "messages[0].content[0]"),
    (with_audio(), errors.Unsupported, "messages[0].content[1]"),
]


@pytest.mark.parametrize(("message", "kind", "param"), BAD_REQUESTS, ids=[param for *_, param in BAD_REQUESTS])
async def test_a_bad_request_fails_before_it_is_accepted(llm, message, kind, param):
    error = await refusal(llm.stub.Generate(message).read())
    assert (type(error), error.param) == (kind, param)
    assert await llm.is_idle()
