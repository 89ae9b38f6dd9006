"""The gateway in front of the real services, on a tiny model."""

import asyncio
import base64
import json
import threading

import openai
import pytest
from google.protobuf.json_format import MessageToDict
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.calls import eventually, request
from support.pictures import data_url, noise
from support.rest import CHAT, body, error_of, events, image, running_gateway
from support.stack import TowerGate, before_sampling, running_encoder, running_llm
from triptych_gateway.openai.chat.translate import chat_request
from triptych_gateway.routes import bodies


@pytest.fixture(scope="module")
async def llm(tiny_vlm):
    async with running_llm(tiny_vlm, {"encoder_batch_memory": 1}, enable_prefix_caching=False) as service:
        yield service


@pytest.fixture(scope="module")
async def gateway(llm):
    async with running_gateway(llm.address) as client:
        yield client


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"temperature": 0.9, "seed": 3, "top_k": 30, "min_p": 0.01, "presence_penalty": 1}]
)
async def test_grpc_and_rest_callers_get_the_same_text_and_usage(llm, gateway, sampling):
    direct = await llm.generate(request("A ", noise(0), noise(1), "?", max_tokens=40, sampling=sampling))
    usage = MessageToDict(
        direct.finished.usage, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    chat = body("A ", image(noise(0)), image(noise(1)), "?", max_tokens=40, **sampling)
    whole = (await gateway.post(CHAT, json=chat)).json()
    *chunks, done = events(
        await gateway.post(CHAT, json=chat | {"stream": True, "stream_options": {"include_usage": True}})
    )
    streamed = "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])

    assert whole["choices"][0]["message"]["content"] == streamed == direct.text != ""
    assert whole["usage"] == chunks[-1]["usage"] == usage
    assert (await gateway.post("/tokenize", json=chat)).json()["count"] == usage["prompt_tokens"]
    assert usage["prompt_tokens_details"]["image_tokens"] == 224
    report = {"type": "image", "tokens": 112, "width": 96, "height": 64, "downsized": False, "cache": "embedding"}
    report |= {"tiles": 7, "reused_tiles": 7}
    assert whole["media"] == chunks[-1]["media"] == [report] * 2
    assert 0 < whole["timings"]["first_token_ms"] < whole["timings"]["total_ms"]
    assert done == "[DONE]" and chunks[-2]["choices"][0]["finish_reason"] == "length"
    ChatCompletion.model_validate(whole, strict=True)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk, strict=True)


async def test_usage_is_streamed_only_on_request(gateway):
    *chunks, _ = events(await gateway.post(CHAT, json=body("a", stream=True)))
    assert not any("usage" in chunk for chunk in chunks) and "timings" in chunks[-1]


async def test_equivalent_spellings(gateway):
    async def tokens(*messages, encoding="utf-8"):
        response = await gateway.post("/tokenize", content=json.dumps({"messages": messages}).encode(encoding))
        return response.json()["tokens"]

    user = {"role": "user", "content": "a"}
    assert await tokens(user) == await tokens(*body("a")["messages"]) == await tokens(user, encoding="utf-8-sig")
    assert await tokens(user | {"role": "developer"}) == await tokens(user | {"role": "system"}) != await tokens(user)
    assert await tokens(user, {"role": "assistant"}) == await tokens(user, {"role": "assistant", "content": []})
    neutral = {"n": 1, "tools": [], "logprobs": None, "response_format": {"type": "text"}, "user": "u", "stop": ""}
    reply = await gateway.post(CHAT, json=body("a", max_completion_tokens=3, **neutral))
    assert reply.json()["usage"]["completion_tokens"] == 3


async def test_a_messages_images_stand_before_its_content(gateway):
    async def counted(*images, content):
        return await gateway.post(
            "/tokenize", json={"messages": [{"role": "user", "content": content, "images": images}]}
        )

    bare = base64.b64encode(noise(0)).decode()
    expected = (await gateway.post("/tokenize", json=body(noise(0), noise(1), "a"))).json()
    assert (await counted(bare, data_url(noise(1)), content="a")).json() == expected
    for images, content, param in (
        ([bare, "photo.jpg"], "a", "images[1]"),
        ([bare, "QUJD"], None, "images[1]"),
        ([bare], [image(b"no image")], "content[0]"),
    ):
        assert error_of(await counted(*images, content=content), 400)["param"] == f"messages[0].{param}"


async def test_only_a_large_body_is_translated_off_the_event_loop(gateway, monkeypatch):
    threads = []

    def noting_thread(*arguments):
        threads.append(threading.current_thread())
        return chat_request(*arguments)

    monkeypatch.setattr(bodies, "chat_request", noting_thread)
    for unknown in (0, [0] * 3000, "a" * 2**20):
        assert (await gateway.post("/tokenize", json=body("a", unknown=unknown))).status_code == 200
    assert [thread is threading.current_thread() for thread in threads] == [True, False, False]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("chat", "status", "param"),
    [
        ({}, 400, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, 400, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, 400, "messages[0].content"),
        ({"messages": [{"role": "user", "content": 5}]}, 400, "messages[0].content"),
        ({"messages": [{"role": "function", "content": "a"}]}, 400, "messages[0].name"),
        (body({"type": "sheet"}), 400, "messages[0].content[0].type"),
        (body("a", {"type": "image_url"}), 400, "messages[0].content[1].image_url"),
        (body(image(noise(0), "ultra")), 400, "messages[0].content[0].image_url.detail"),
        (body("a", image("photo.jpg")), 400, "messages[0].content[1].image_url.url"),
        (body("a", image(b"no image")), 400, "messages[0].content[1]"),
        (body({"type": "input_audio", "input_audio": {"data": "UklGRg=="}}), 400, "messages[0].content[0]"),
        (body(*[image("")] * 20_000), 400, "messages"),
        (body("a", max_tokens=-1), 400, "max_tokens"),
        (body("a", seed=2**70), 400, "seed"),
        (body("a", top_p=2), 400, "top_p"),
        (body("a", n=0), 400, "n"),
        (body("a", n=129), 400, "n"),
        (body("a", top_logprobs=2), 400, "top_logprobs"),
        (body("a", logprobs=True, top_logprobs=21), 400, "top_logprobs"),
        (body("a", logit_bias={"cat": 1}), 400, "logit_bias"),
        (body("a", logit_bias={"5": 101}), 400, "logit_bias"),
        (body("a", logit_bias={"100000": 1}), 400, "logit_bias"),
        (body("a", use_beam_search=True), 400, "use_beam_search"),
        (body("a", model="x" * 100_000), 404, "model"),
    ],
)
async def test_a_bad_request_is_located_before_any_stream(gateway, chat, status, param, stream):
    assert error_of(await gateway.post(CHAT, json=chat | {"stream": stream}), status)["param"] == param


@pytest.mark.parametrize(
    "raw",
    [b"", b"[]", b"{", b"\xff", b"[" * 100_000, json.dumps(body("\ud800")), json.dumps(body("a", top_p=float("nan")))],
    ids=range(7),
)
async def test_broken_json(gateway, raw):
    assert error_of(await gateway.post(CHAT, content=raw), 400)["code"] == "invalid_request"


async def test_how_deep_a_body_may_nest(gateway):
    def nested(depth):
        return json.dumps(body("a", unknown="X")).replace('"X"', "[" * (depth - 1) + "]" * (depth - 1))

    assert (await gateway.post(CHAT, content=nested(200))).status_code == 200
    for depth in (202, 50_000):
        assert "recursion limit" in error_of(await gateway.post(CHAT, content=nested(depth)), 400)["message"]


async def test_the_small_routes(gateway):
    (model,) = (await gateway.get("/v1/models")).json()["data"]
    assert (model["id"], model["max_model_len"]) == ("tiny", 1024)
    assert (await gateway.get("/v1/models/tiny")).json() == model
    assert error_of(await gateway.get("/v1/models/a/b"), 404)["code"] == "model_not_found"
    assert error_of(await gateway.get("/nowhere"), 404)["code"] == "not_found"
    assert error_of(await gateway.get(CHAT), 405)
    assert (await gateway.get("/health")).json()["status"] == "ok"
    assert "messages" in (await gateway.get("/openapi.json")).json()["components"]["schemas"]["ChatRequest"]["required"]


async def test_api_keys(llm):
    async with running_gateway(llm.address, api_key=("one", "two")) as gateway:
        for header in (b"Bearer", b"Bearer three", b"Basic one", b"Bearer \xe9"):
            assert error_of(await gateway.get("/v1/models", headers={"Authorization": header}), 401)
        assert error_of(await gateway.post("/tokenize", json=body("a")), 401)
        assert [(await gateway.get(path)).status_code for path in ("/health", "/ping")] == [200, 200]
        async with openai.AsyncOpenAI(base_url=str(gateway.base_url.join("/v1")), api_key="two") as sdk:
            reply = await sdk.chat.completions.create(model="tiny", messages=body("a")["messages"], max_tokens=1)
        assert reply.usage.completion_tokens == 1


async def test_cors_is_off_until_origins_are_named(llm, gateway):
    page, asking = {"Origin": "https://app.test"}, {"Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in (await gateway.get("/v1/models", headers=page)).headers
    async with running_gateway(llm.address, allowed_origins=("https://app.test",), api_key=("one",)) as http:
        preflight = await http.options(
            CHAT, headers=page | asking | {"Access-Control-Request-Headers": "authorization"}
        )
        refused = await http.post(CHAT, json=body("a"), headers=page)
        stranger = await http.options(CHAT, headers={"Origin": "https://other.test"} | asking)
    assert [each.status_code for each in (preflight, refused, stranger)] == [200, 401, 400]
    assert {each.headers["access-control-allow-origin"] for each in (preflight, refused)} == {"https://app.test"}
    assert "X-Request-Id" in refused.headers["access-control-expose-headers"]
    assert "access-control-allow-origin" not in stranger.headers


async def test_size_limits(tiny_vlm):
    async def without_a_length():
        for _ in range(300):
            yield b" " * 1000

    async with (
        running_llm(tiny_vlm, {"max_image_pixels": 1000}, max_request_size=50_000) as llm,
        running_gateway(llm.address, max_request_size=200_000) as gateway,
    ):
        for content in (b" " * 5_000_000, without_a_length()):
            assert "--max-request-size" in error_of(await gateway.post(CHAT, content=content), 413)["message"]
        assert error_of(await gateway.post(CHAT, json=body("a" * 60_000)), 413)
        assert error_of(await gateway.post(CHAT, json=body(image(noise(0)))), 413)["param"] == "messages[0].content[0]"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_cancels_the_work_in_both_services(llm, gateway, monkeypatch, stream):
    gate = TowerGate(monkeypatch)
    posting = asyncio.ensure_future(gateway.post(CHAT, json=body(image(noise(50 + stream)), stream=stream)))
    await eventually(lambda: gate.started)
    assert not await llm.is_idle()
    posting.cancel()
    await eventually(llm.is_idle)
    await eventually(lambda: gate.abandoned)
    assert (gate.started, gate.finished) == ([1], [])


async def test_a_failure_in_mid_stream_is_an_error_event(llm, gateway, monkeypatch):
    steps = iter(range(3))
    before_sampling(monkeypatch, lambda *_: next(steps, None) is not None or 1 / 0)
    response = await gateway.post(CHAT, json=body("a", stream=True))
    assert response.status_code == 200 and events(response)[-1]["error"]["type"] == "server_error"
    assert await llm.is_idle()


async def test_lost_services(tiny_vlm):
    async with running_encoder(tiny_vlm) as gone:
        pass
    async with running_llm(tiny_vlm, encoder=(gone,)) as llm, running_gateway(gone, llm.address) as gateway:
        health = (await gateway.get("/health")).json()
        assert (health["status"], health["encoder"][0]["serving"]) == ("degraded", False)
        assert [(await gateway.post(CHAT, json=body("a"))).status_code for _ in range(2)] == [200, 200]
    async with running_gateway(gone) as gateway:
        assert error_of(await gateway.post(CHAT, json=body("a", stream=True)), 503)["code"] == "unavailable"
        assert [(await gateway.get(path)).status_code for path in ("/health", "/v1/models", "/ping")] == [503, 503, 200]
