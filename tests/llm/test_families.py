"""Every chat family against transformers, over real gRPC."""

import asyncio
import random
import re

import pytest
import torch
from PIL import Image

from support import checkpoints, media, oracle, pictures, rest
from support.calls import File, read_choices, request
from support.decoders import cache_spec
from support.families import TABLE, every, names
from support.guessers import guess_answers
from support.stack import Lockstep, preempt_each, record_logits, record_logits_by_tag, refusal, running_llm
from triptych.v1 import llm_pb2
from triptych_cli.tiny import FAMILY_NAMES
from triptych_common import errors
from triptych_common.models.families import FAMILIES


def expected_ids(folder, parts, **options):
    return oracle.inputs(folder, media.decoded(parts), **options)["input_ids"][0].tolist()


def check_answer(folder, parts, reply, logits):
    expected = oracle.logits(folder, oracle.inputs(folder, media.decoded(parts)), reply.tokens)
    torch.testing.assert_close(torch.stack(logits), expected, atol=1e-3, rtol=0)
    assert reply.tokens == expected.argmax(1).tolist()


async def generate_and_check(llm, folder, parts, logits, seed=0):
    """`logits` is from `record_logits_by_tag`."""
    assert list((await llm.count(request(*parts))).token_ids) == expected_ids(folder, parts)
    reply = await llm.generate(request(*parts, sampling={"temperature": 0, "seed": seed}))
    check_answer(folder, parts, reply, logits[seed])
    return reply


def num_placeholders(folder, parts):
    return sum(map(oracle.placeholder_ids(folder).__contains__, expected_ids(folder, parts)))


def test_every_architecture_has_a_tiny_checkpoint_and_a_row():
    assert set(FAMILY_NAMES) == set(TABLE)
    tested = [FAMILIES[row.architecture] for row in TABLE.values()]  # Several names may stand for equal records.
    assert not [architecture for architecture, family in FAMILIES.items() if family not in tested]


def test_the_manuals_table_has_each_architecture_and_tiny_checkpoint_once():
    table = (pictures.ROOT / "docs" / "models.md").read_text().split("\n\n")[1]
    assert not [name for name in (*FAMILIES, *FAMILY_NAMES) if table.count(f"`{name}`") != 1]


@pytest.mark.parametrize("family", names())
async def test_chunked_prefill_and_a_prefix_hit(tiny, family, monkeypatch):
    """The one check that `make test` gives every family."""
    folder, row, parts = tiny(family), TABLE[family], media.prompt(family)
    assert oracle.model(folder).config.architectures == [row.architecture]
    longer = [*parts[:-1], parts[-1] + " And why?"]
    forked = [*parts[:-2], media.items(family, seed=7)[-1], parts[-1]] if row.media else [parts[0][:70] + "Or not?"]
    async with running_llm(folder, max_num_batched_tokens=23) as llm:
        logits, replies = record_logits_by_tag(monkeypatch), []
        for seed, each in enumerate((parts, longer, forked)):
            replies.append(await generate_and_check(llm, folder, each, logits, seed))
    first, hit, partial = (reply.finished.usage.prompt_tokens_details for reply in replies)
    assert (
        0 == first.cached_tokens <= partial.cached_tokens < hit.cached_tokens < replies[1].finished.usage.prompt_tokens
    )
    assert partial.cached_tokens or row.recurrent
    assert hit.cached_tokens > hit.encoder_tokens == first.encoder_tokens
    if row.media:
        assert {item.cache for item in replies[1].finished.media} == {llm_pb2.CACHE_OUTCOME_KV}
        assert replies[2].finished.media[-1].cache == llm_pb2.CACHE_OUTCOME_MISS


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("family", every())
async def test_a_mixed_batch_with_preemption(tiny, family, caching, monkeypatch):
    """With caching, a preempted sequence goes on from what it had computed. Without, it starts again."""
    folder = tiny(family)
    prompts = [["Only text."], media.prompt(family), [*media.items(family, seed=3)[:1], "And this?"]]
    async with running_llm(folder, enable_prefix_caching=caching, max_num_batched_tokens=2048) as llm:
        logits = record_logits_by_tag(monkeypatch)
        preempt_each(monkeypatch, 3, 28)
        lockstep = Lockstep(monkeypatch, len(prompts))  # Last, so that it sees those preemptions.
        calls = [request(*p, sampling={"temperature": 0, "seed": i}, max_tokens=36) for i, p in enumerate(prompts)]
        replies = await asyncio.gather(*map(llm.generate, calls))
        assert await llm.is_idle()
    assert lockstep.widest == 3 and lockstep.preemptions >= 6
    for seed, (parts, reply) in enumerate(zip(prompts, replies, strict=True)):
        check_answer(folder, parts, reply, logits[seed])


@pytest.mark.parametrize("family", every(quick=["qwen3.5"]))
async def test_drafts_change_no_bit_of_an_answer(tiny, family, monkeypatch):
    """Two requests that are partly guessed share their steps, and are preempted once."""
    prompts = [["Only text."], media.prompt(family)]
    calls = [
        request(*parts, sampling={"temperature": 0, "seed": seed}, max_tokens=40, top_logprobs=2)
        for seed, parts in enumerate(prompts)
    ]
    async with running_llm(tiny(family), max_num_batched_tokens=64) as llm:
        expected = [(await read_choices(llm.stub.Generate(call))).choices for call in calls]
        drafters = guess_answers(monkeypatch, lambda request: [expected[request.sampling.seed][0].token_ids])
        preempt_each(monkeypatch, 5)
        Lockstep(monkeypatch, len(calls))
        replies = await asyncio.gather(*(read_choices(llm.stub.Generate(call)) for call in calls))
        assert await llm.is_idle()
    for reply, (plain,) in zip(replies, expected, strict=True):
        assert (reply.choices[0].token_ids, reply.choices[0].logprobs) == (plain.token_ids, plain.logprobs)
    assert all(each.num_accepted > 5 and each.num_rejected for each in drafters)


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(
    "family", ["smolvlm", *(pytest.param(each, marks=pytest.mark.slow) for each in ("qwen3-vl", "mllama"))]
)
async def test_preemption_by_a_full_cache(tiny, family, caching, monkeypatch):
    """The cache holds the three prompts, but not their answers."""
    folder, spec = tiny(family), cache_spec(tiny(family))
    prompts = [["Only text."], media.prompt(family), [media.items(family, seed=3)[0], "And this?"]]
    blocks = 0
    for parts in prompts:
        inputs = oracle.inputs(folder, media.decoded(parts))
        cross_embeddings = 17 * int(inputs.get("aspect_ratio_mask", torch.zeros(1)).sum())
        blocks += -(-cross_embeddings // (32 * spec.cross_packing)) + -(-inputs["input_ids"].numel() // 32)
    sizes = {"kv_cache_memory": (blocks + 1) * 32 * spec.token_bytes(4), "block_size": 32}
    async with running_llm(folder, enable_prefix_caching=caching, **sizes) as llm:
        logits, lockstep = record_logits_by_tag(monkeypatch), Lockstep(monkeypatch, len(prompts))
        calls = [request(*p, sampling={"temperature": 0, "seed": i}, max_tokens=70) for i, p in enumerate(prompts)]
        replies = await asyncio.gather(*map(llm.generate, calls))
        assert await llm.is_idle()
    assert lockstep.widest == 3 and lockstep.preemptions
    for seed, (parts, reply) in enumerate(zip(prompts, replies, strict=True)):
        check_answer(folder, parts, reply, logits[seed])


@pytest.mark.parametrize("family", every(quick=["qwen3-vl"]))
async def test_a_checkpoint_that_transformers_saved_at_other_sizes(tiny, family, tmp_path, monkeypatch):
    folder = checkpoints.other_sizes(family, tiny(family), tmp_path)
    async with running_llm(folder) as llm:
        await generate_and_check(llm, folder, media.prompt(family), record_logits_by_tag(monkeypatch))


@pytest.mark.parametrize("family", every())
async def test_usage_is_the_same_on_every_path(tiny, family):
    folder, parts = tiny(family), media.prompt(family)
    async with running_llm(folder, enable_prefix_caching=False) as llm, rest.running_gateway(llm.address) as http:
        direct = await llm.generate(request(*parts, split_reasoning=True))
        whole = (await http.post(rest.CHAT, json=rest.body(*parts))).json()
        streamed = await http.post(
            rest.CHAT, json=rest.body(*parts, stream=True, stream_options={"include_usage": True})
        )
        counted = (await http.post("/tokenize", json=rest.body(*parts))).json()
    assert (
        llm_pb2.Usage(**whole["usage"]) == direct.finished.usage
        and whole["usage"] == rest.events(streamed)[-2]["usage"]
    )
    assert whole["choices"][0]["message"]["content"] == direct.text

    inputs, details = oracle.inputs(folder, media.decoded(parts)), whole["usage"]["prompt_tokens_details"]
    ids, items = inputs["input_ids"][0].tolist(), [part for part in parts if not isinstance(part, str)]
    of_kind = {kind: [item for item in items if media.modality(item) == kind] for kind in ("image", "audio", "video")}
    rows = {kind: num_placeholders(folder, own) if own else 0 for kind, own in of_kind.items()}
    text = len(ids) - sum(rows.values())
    if family == "mllama":
        text, rows["image"] = len(ids), 17 * int(inputs["aspect_ratio_mask"].sum())
    assert details["text_tokens"] == text and all(details[f"{kind}_tokens"] == count for kind, count in rows.items())
    assert (
        counted["count"]
        == whole["usage"]["prompt_tokens"]
        == text + sum(item["tokens"] for item in whole.get("media", ()))
    )


@pytest.mark.parametrize("family", every())
async def test_typed_placeholders_stay_text_and_a_system_message_is_kept(tiny, family):
    folder = tiny(family)
    tokenizer = oracle.tokenizer(folder)
    markers = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    marks_media = re.compile("image|img|video|vision|audio", re.IGNORECASE).search
    placeholders = tokenizer.convert_ids_to_tokens(sorted(oracle.placeholder_ids(folder)))
    typed = " ".join(["<image><video>", *placeholders, *filter(marks_media, markers)])
    async with running_llm(folder) as llm:
        for parts in ([typed], [*media.items(family)[:1], typed]):
            call = request(*parts, system="Be brief.", sampling={"repetition_penalty": 1.2})
            counted, reply = await llm.count(call), await llm.generate(call)
            text = tokenizer.decode(list(counted.token_ids), skip_special_tokens=True)
            assert typed in text and "Be brief." in text and "'type'" not in text
            assert len(reply.finished.media) == len(parts) - 1 and len(reply.tokens) == 8
        ids = (await llm.count(request("Hello", system="Be brief."))).token_ids
    assert list(ids) == expected_ids(folder, ["Hello"], system="Be brief.")


@pytest.mark.parametrize("family", every("image"))
async def test_counts_equal_the_processors_at_any_size(tiny, family):
    folder, rng = tiny(family), random.Random(0)
    sizes = [(4, 4), (4, 700), (42, 70), (225, 112), *((rng.randint(4, 900), rng.randint(4, 600)) for _ in range(25))]
    async with running_llm(folder) as llm:
        for size in sizes:
            image = pictures.saved(Image.new("RGB", size))
            inputs, counted = oracle.inputs(folder, [image]), await llm.count(request(image))
            assert list(counted.token_ids) == inputs["input_ids"][0].tolist(), size
            if family == "mllama":
                assert counted.media[0].tokens == counted.media[0].stored_rows == 17 * inputs["aspect_ratio_mask"].sum()
        for size in ((1, 1), (100_000, 1)):  # The processors refuse the second, or take it for something else.
            assert len((await llm.generate(request(pictures.saved(Image.new("RGB", size))))).tokens) == 8


@pytest.mark.parametrize("family", every("audio"))
async def test_counts_equal_the_processors_at_any_length(tiny, family):
    folder, rng = tiny(family), random.Random(0)
    async with running_llm(folder) as llm:
        for seconds in (0.1, 1, 8, 30, 30.5, *(rng.uniform(0.1, 12) for _ in range(5))):
            parts = [media.audio(0, seconds)]
            assert list((await llm.count(request(*parts))).token_ids) == expected_ids(folder, parts), seconds


@pytest.mark.parametrize("family", every("video"))
async def test_videos_of_other_lengths_and_rates(tiny, family, monkeypatch):
    folder = tiny(family)
    async with running_llm(folder) as llm:
        logits = record_logits_by_tag(monkeypatch)
        for seed, (frames, fps) in enumerate([(2, 30), (3, 1), (7, 1), (75, 30), (130, 24)]):
            await generate_and_check(llm, folder, ["See:", media.video(seed, 40, 90, frames, fps)], logits, seed)
        assert (await llm.generate(request(media.video(0, frames=1)))).finished.media[0].size.frames == 1


@pytest.mark.parametrize("family", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl"])
async def test_processor_overrides(tiny, family):
    folder, overrides = tiny(family), {"min_pixels": 12_000, "max_pixels": 30_000, "fps": 1}
    parts = [pictures.noise(0, 400, 300), pictures.noise(1, 30, 30)]
    expected = expected_ids(folder, parts, size={"shortest_edge": 12_000, "longest_edge": 30_000})
    async with running_llm(folder, {"mm_processor_kwargs": overrides}, mm_processor_kwargs=overrides) as llm:
        assert list((await llm.count(request(*parts))).token_ids) == expected != expected_ids(folder, parts)
        (report,) = (await llm.generate(request(media.video(0, 320, 240, frames=24)))).finished.media
    assert report.size.frames == 6 and 12_000 < report.size.width * report.size.height <= 30_000


async def test_audio_beyond_thirty_seconds_is_heard_whole(tiny, monkeypatch):
    folder, parts = tiny("qwen2-audio"), [media.audio(0, 64.99), "What is it?"]
    async with running_llm(folder) as llm:
        logits = record_logits(monkeypatch)
        reply = await llm.generate(request(*parts))
        assert reply.finished.usage.prompt_tokens_details.audio_tokens == 750 + 750 + 125
        check_answer(folder, parts, reply, logits)
        error = await refusal(llm.generate(request(*parts, max_mm_tokens=1000)))
        assert isinstance(error, errors.MediaBudgetExceeded) and "at least 1625" in error.message
        assert isinstance(await refusal(llm.generate(request(media.audio(0, 170)))), errors.ContextLengthExceeded)
        error = await refusal(llm.generate(request("a", media.audio(0, 0.02))))
        assert "too short" in error.message and error.param == "messages[0].content[1]"


async def test_real_tiles_count_against_the_kv_cache(tiny):
    """A block holds 32 embeddings, and a tile gives 17."""
    folder, small, large = tiny("mllama"), pictures.noise(0, 50, 50), pictures.noise(1, 100, 100)
    async with running_llm(folder, kv_cache_memory=12 * 16 * cache_spec(folder).token_bytes(4)) as llm:
        for image, blocks in ((small, 1), (large, 3)):
            usage = (await llm.generate(request(image, max_tokens=None))).finished.usage
            assert usage.prompt_tokens_details.text_tokens + usage.completion_tokens == (12 - blocks) * 16
        for count, tiles in ((4, 4), (5, 1)):  # The text leaves ten blocks.
            crowded = (await llm.generate(request(*[large] * count))).finished
            assert [item.tokens for item in crowded.media] == [tiles * 17] * count
        error = await refusal(llm.generate(request(*[small] * 20)))
        assert isinstance(error, errors.ContextLengthExceeded) and "--kv-cache-memory" in error.message


async def test_media_goes_wherever_it_was_put_even_if_the_template_would_drop_it(tiny):
    call = request("Hello")
    call.messages.add(role=llm_pb2.ROLE_ASSISTANT, content=request(pictures.noise(0)).messages[0].content)
    async with running_llm(tiny("qwen3-vl")) as llm:
        assert (await llm.generate(call)).finished.usage.prompt_tokens_details.image_tokens == 6


@pytest.mark.parametrize(
    ("family", "part", "kind", "cause"),
    [
        ("qwen2-vl", File("audio", b"RIFF"), errors.Unsupported, "takes text, image and video input, not audio"),
        ("qwen2-vl", File("video", b"<html>"), errors.InvalidMedia, "web page"),
        ("qwen2-audio", pictures.CAT, errors.Unsupported, "takes text and audio input, not image"),
        ("qwen2-audio", File("audio", b""), errors.InvalidMedia, "empty"),
        ("mllama", File("video", b"RIFF"), errors.Unsupported, "takes text and image input, not video"),
    ],
    ids=range(5),
)
async def test_media_that_the_model_cannot_take(tiny, family, part, kind, cause):
    async with running_llm(tiny(family)) as llm:
        error = await refusal(llm.generate(request("a", part)))
    assert (type(error), error.param) == (kind, "messages[0].content[1]") and cause in error.message
