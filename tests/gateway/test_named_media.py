"""Media that is sent once, and named by a uuid after that."""

import base64

import pytest

from support import documents
from support.pictures import noise
from support.rest import CHAT, answer, body, error_of, image, running_gateway
from support.stack import running_encoder, running_llm
from triptych_common.errors import MediaNotCached, TooLarge
from triptych_common.media import Detail, Modality
from triptych_gateway.openai.chat.schema import ChatRequest
from triptych_gateway.openai.chat.translate import chat_request
from triptych_llm.api.media_store import MediaStore
from triptych_llm.request import MediaPart, Message, Request


def named(uuid, data=None):
    return (image(data) if data else {"type": "image_url", "image_url": None}) | {"uuid": uuid}


@pytest.fixture(scope="module")
async def replicas(tiny_vlm):
    async with (
        running_encoder(tiny_vlm) as encoder,
        running_llm(tiny_vlm, encoder=(encoder,)) as one,
        running_llm(tiny_vlm, encoder=(encoder,)) as other,
    ):
        yield one.address, other.address


@pytest.fixture(scope="module")
async def http(replicas):
    async with running_gateway(replicas[0]) as client:
        yield client


async def test_a_name_gives_the_answer_and_count_of_its_latest_file(http):
    for seed in 0, 1:
        sent = await answer(http, named("photo", noise(seed)))
        again = await answer(http, named("photo"))
        assert again["choices"] == sent["choices"]
        assert again["usage"]["prompt_tokens"] == sent["usage"]["prompt_tokens"]
    assert sent["choices"] != (await answer(http, noise(0)))["choices"]


async def test_a_count_names_a_document_whose_pages_are_chosen_later(http):
    def file(**fields):
        return {"type": "file", "file": fields, "uuid": "scan"}

    data = base64.b64encode(documents.tiff("one", "two")).decode()
    await answer(http, file(file_data=data), route="/tokenize")
    reused, sent = [await answer(http, file(pages="2", **fields)) for fields in ({}, {"file_data": data})]
    assert reused["choices"] == sent["choices"] and reused["media"][0]["pages"] == 1


@pytest.mark.parametrize("uuid", [7, "https://example.com/a.png?signature=" + "x" * 5000], ids=["number", "url"])
async def test_any_text_or_number_is_a_name(http, uuid):
    sent, again = [await answer(http, named(uuid, data), route="/tokenize") for data in (noise(0), None)]
    assert again == sent


async def test_a_name_does_not_cross_salts(http):
    await answer(http, named("salted", noise(0)), cache_salt="one")
    for salt in "other", "":
        error = error_of(await http.post(CHAT, json=body("See", named("salted"), cache_salt=salt, stream=True)), 400)
        assert (error["code"], error["param"]) == ("media_not_cached", "messages[0].content[1]")


async def test_responses_takes_a_name(http):
    await answer(http, named("for responses", noise(0)))
    content = [{"type": "input_image", "uuid": "for responses"}]
    counted = await http.post("/v1/responses/input_tokens", json={"input": [{"role": "user", "content": content}]})
    assert counted.json()["input_tokens"] > 16


async def test_the_gateway_finds_the_replica_that_holds_it(http, replicas):
    await answer(http, named("on one", noise(0)))
    async with running_gateway(*replicas) as both:
        for number in range(12):  # Each opening has its own route.
            await answer(both, f"Question {number}", named("on one"), route=CHAT if number % 2 else "/tokenize")
        assert error_of(await both.post(CHAT, json=body(named("on none"))), 400)["code"] == "media_not_cached"


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url"},
        {"image_url": None},
        {"type": "image_url", "image_url": {"url": None, "detail": "low"}},
        {"type": "video_url", "video_url": {}},
        {"type": "audio_url", "audio_url": {"url": ""}},
        {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}},
        {"type": "file", "file": {"filename": "a.pdf"}},
    ],
)
def test_each_way_to_leave_the_media_out(part):
    request, sources = chat_request(ChatRequest.model_validate(body(part | {"uuid": "a"})), "")
    media = request.messages[0].content[0].media
    assert media.uuid == "a" and media.modality and not media.WhichOneof("source") and not sources


def through(store, *pairs):
    """The data of a request's parts, each given as its uuid and its data or None."""
    parts = (
        MediaPart(Modality.IMAGE, data or b"", Detail.LOW, "", "file" if data else "uuid", uuid) for uuid, data in pairs
    )
    return [part.data for part in store.complete(Request((Message("user", tuple(parts)),))).media()]


def test_the_least_recently_used_go_but_none_that_the_request_needs():
    a, b, c, d = (bytes([number]) * 400_000 for number in range(4))
    store = MediaStore(1_000_000, 2_000_000)
    through(store, ("a", a), ("b", b))
    through(store, ("a", None))
    through(store, ("c", c))
    with pytest.raises(MediaNotCached):
        through(store, ("b", None))
    assert through(store, ("b", None), ("b", b), ("d", d), ("a", None), ("c", None)) == [b, b, d, a, c]


def test_a_file_too_large_to_keep_does_not_leave_its_names_old_meaning():
    store = MediaStore(100_000, 2_000_000)
    through(store, ("a", b"old"))
    through(store, ("a", bytes(200_000)))
    with pytest.raises(MediaNotCached):
        through(store, ("a", None))


def test_names_do_not_get_round_the_limit_on_a_request():
    store = MediaStore(1_000_000, 1000)
    through(store, ("a", bytes(600)))
    with pytest.raises(TooLarge):
        through(store, ("a", None), ("a", None))
