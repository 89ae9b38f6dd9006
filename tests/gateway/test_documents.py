"""PDFs and TIFFs in requests, from REST to the encoder."""

import asyncio
import base64
import re
from collections import deque

import pytest

from support import documents
from support.calls import eventually
from support.pictures import data_url, noise, saved
from support.rest import CHAT, answer, body, error_of, events, image, running_gateway
from support.stack import TowerGate, running_llm
from triptych_encoder import batcher
from triptych_encoder.turns import Turns
from triptych_llm.scheduler.scheduler import Scheduler

WORDS = ["one", "two", "three"]
TIFF = documents.tiff(*WORDS)


def file(data, **fields):
    return {"type": "file", "file": {"file_data": data_url(data), "filename": "a.pdf", **fields}}


@pytest.fixture(scope="module")
async def http(tiny_vlm):
    async with running_llm(tiny_vlm) as llm, running_gateway(llm.address) as client:
        yield client


@pytest.mark.parametrize(("pages", "seen"), [(None, WORDS), ("3, 1", ["three", "one"]), ("2", ["two"])])
async def test_pages_are_seen_and_billed_as_the_same_images(http, pages, seen):
    reply = await answer(http, "Read", file(TIFF, pages=pages), noise(0), cache_salt=f"file {pages}")
    sheets = [saved(documents.sheet(word)) for word in seen]
    expected = await answer(http, "Read", *sheets, noise(0), cache_salt=f"images {pages}")
    assert reply["choices"] == expected["choices"]
    assert reply["usage"] == expected["usage"]
    entry, photo = reply["media"]
    assert (entry["type"], entry["pages"], entry.get("omitted_pages", 0)) == ("document", len(seen), 3 - len(seen))
    assert entry["tokens"] == sum(each["tokens"] for each in expected["media"][:-1])
    assert photo == expected["media"][-1]


async def test_the_prefix_cache_tells_pages_apart(http):
    pdf = documents.pdf(*WORDS)
    replies = [
        await answer(http, file(pdf, pages=pages), "Read it. " * 8, cache_salt="pages")
        for pages in ("1", "2", "2-3", "2")
    ]
    assert [each["media"][0]["cache"] for each in replies] == ["miss", "miss", "miss", "kv"]
    assert replies[0]["choices"] != replies[1]["choices"]
    assert replies[2]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


async def test_every_path_has_the_same_count_and_a_count_encodes_nothing(http, monkeypatch):
    pdf = documents.pdf("every", "path")
    gate = TowerGate(monkeypatch, is_open=True)
    counted = await answer(http, file(pdf), route="/tokenize")
    assert not gate.started and counted["media"][0]["pages"] == 2
    options = {"stream": True, "stream_options": {"include_usage": True}}
    streamed = events(await http.post(CHAT, json=body(file(pdf), "Well?", **options)))[-2]
    content = [
        {"type": "input_file", "file_data": base64.b64encode(pdf).decode()},
        {"type": "input_text", "text": "Well?"},
    ]
    responded = await http.post(
        "/v1/responses", json={"input": [{"role": "user", "content": content}], "max_output_tokens": 1}
    )
    assert counted["count"] == streamed["usage"]["prompt_tokens"] == responded.json()["usage"]["input_tokens"]


@pytest.mark.parametrize("as_file", [True, False])
async def test_equal_pages_and_images_shrink_equally(http, as_file):
    parts = [file(TIFF)] if as_file else [noise(seed, *documents.PAGE_PIXELS) for seed in range(3)]
    whole = (await answer(http, *parts, route="/tokenize"))["media"]
    budget = sum(each["tokens"] for each in whole) - 1
    shrunk = (await answer(http, *parts, route="/tokenize", max_mm_tokens=budget))["media"]
    one = await answer(http, noise(0, *documents.PAGE_PIXELS), route="/tokenize", max_mm_tokens=budget // 3)
    assert all(each["downsized"] for each in shrunk)
    assert sum(each["tokens"] for each in shrunk) == 3 * one["media"][0]["tokens"]


@pytest.mark.parametrize(
    ("total", "fields", "code"),
    [(12, {"max_mm_tokens": 150}, "media_budget_exceeded"), (600, {}, "context_length_exceeded")],
)
async def test_a_refusal_says_how_many_pages_would_fit(http, total, fields, code):
    long = documents.pdf(*["word"] * total)

    async def count(pages):
        return await http.post("/tokenize", json=body(noise(0), file(long, pages=pages), "Well?", **fields))

    error = error_of(await count(None), 400)
    fitting = int(re.search(rf"Of the {total} pages, the first (\d+) would fit", error["message"])[1])
    assert error["code"] == code
    assert (await count(f"1-{fitting}")).status_code == 200
    assert error_of(await count(f"1-{fitting + 1}"), 400)["code"] == code


@pytest.mark.parametrize("data", [TIFF, documents.pdf(*WORDS)], ids=["tiff", "pdf"])
async def test_as_an_image_it_gives_its_first_page_and_says_so(http, data):
    reply = await answer(http, image(data))
    assert reply["choices"] == (await answer(http, file(data, pages="1")))["choices"]
    assert [(each["type"], each["omitted_pages"]) for each in reply["media"]] == [("image", 2)]


@pytest.mark.parametrize(
    ("part", "param", "cause"),
    [
        (file(documents.locked_pdf("secret")), "", "password"),
        (file(b"%PDF-1.7\nand no more"), "", "PDF"),
        (file(noise(0)), "", "image_url"),
        (file(TIFF, pages="4"), "", "ends at page 3"),
        (file(TIFF, pages="1," * 5000), ".pages", "8192"),
        ({"type": "file", "file": {"file_id": "file-1"}}, ".file.file_id", "file_data"),
        ({"type": "file", "file": {"filename": "a.pdf"}}, ".file.file_data", "file_data"),
        ({"type": "file", "file": {"file_data": "not base64!"}}, ".file.file_data", "base64"),
        ({"type": "image_url", "image_url": {"url": data_url(TIFF), "pages": "2"}}, ".image_url.pages", '"file"'),
    ],
)
async def test_a_bad_file_is_located_before_any_stream(http, part, param, cause):
    error = error_of(await http.post(CHAT, json=body("Read", part, stream=True)), 400)
    assert error["param"] == f"messages[0].content[1]{param}" and cause in error["message"]


async def test_an_error_in_responses_is_located_in_its_own_terms(http):
    content = [{"type": "input_file", "file_url": "data:;base64,!"}]
    error = error_of(await http.post("/v1/responses", json={"input": [{"role": "user", "content": content}]}), 400)
    assert error["param"] == "input[0].content[0].file_url"


async def test_one_tenants_pages_do_not_keep_anothers_from_the_encoder(tiny_vlm, monkeypatch):
    """The backlog fills the queue of tiles, and more of it waits for room than PDFs can be rendered at once."""
    monkeypatch.setattr(batcher, "_MAX_QUEUED_PIXEL_BYTES", 1)
    waiting, real_wait = [], batcher.TileBatcher.wait_for_room
    monkeypatch.setattr(batcher.TileBatcher, "wait_for_room", lambda *own: waiting.append(own[0]) or real_wait(*own))
    keys = {"api_key": ("one", "two"), "trusted_peer_key": ("peer",)}
    async with (
        running_llm(tiny_vlm, keys | {"encoder_batch_memory": 1}, **keys) as llm,
        running_gateway(llm.address, **keys) as http,
    ):

        def send(key, word, detail):
            chat = body(file(documents.pdf(word), detail=detail), max_tokens=1)
            return asyncio.create_task(http.post(CHAT, json=chat, headers={"authorization": f"Bearer {key}"}))

        gate = TowerGate(monkeypatch)
        backlog = [send("one", "first", "high")]
        await eventually(lambda: gate.started)
        backlog += [send("one", f"page {number}", "high") for number in range(6)]
        await eventually(lambda: len(waiting) == len(backlog))
        other = send("two", "urgent", "low")
        await eventually(lambda: len(waiting[0]._queued_bytes) == 2)
        gate.let(3)
        assert (await other).status_code == 200
        gate.let()
        assert {each.status_code for each in await asyncio.gather(*backlog)} == {200}


def test_a_tenant_gets_one_turn_at_the_encoder_however_many_items_it_has():
    turns = Turns()
    for tenant, jobs in [("a", "12"), ("a", "34"), ("a", "5"), ("b", "xy")]:
        turns.add(tenant, deque(jobs))
    assert "".join(turns.take(lambda job: job == "4", lambda job: True)) == "1x3y52"


async def test_prefill_starts_with_the_first_page(http, monkeypatch):
    computed, real_update = [], Scheduler.update
    monkeypatch.setattr(Scheduler, "update", lambda *own: computed.append(len(own[2].token_ids)) or real_update(*own))
    gate = TowerGate(monkeypatch)
    asking = asyncio.create_task(answer(http, file(documents.pdf("early", "late"), detail="low")))
    gate.let(1)
    await eventually(lambda: sum(computed) >= 16)  # A page's embeddings.
    assert len(gate.finished) == 1
    gate.let()
    assert (await asking)["media"][0]["tokens"] == 32
