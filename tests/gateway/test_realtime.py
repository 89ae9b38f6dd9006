"""The protocol of /v1/realtime, against a scripted LLM service."""

import asyncio
import base64
import json

import openai
import pytest
from openai.types.realtime import RealtimeTranscriptionSessionCreateResponse

from support.calls import eventually
from support.realtime import BY_HAND, TRANSCRIPTION, scripted_llm, session_with, spoken
from support.rest import running_gateway
from triptych.v1 import llm_pb2 as pb

INPUT = "session.audio.input"


@pytest.fixture(scope="module")
async def llm():
    async with scripted_llm() as service:
        yield service


@pytest.fixture(scope="module")
async def http(llm):
    async with running_gateway(llm.address) as client:
        yield client


@pytest.fixture
async def client(http):
    async with session_with(http) as session:
        yield session


async def test_turns_are_found_and_their_events_come_as_openai_sends_them(client):
    RealtimeTranscriptionSessionCreateResponse.model_validate(client.seen[0]["session"], strict=True)
    await client.say("  heLlo ")
    completed = await client.until("completed")
    assert [event["type"] for event in client.seen[1:]] == [
        "input_audio_buffer.speech_started",
        f"{TRANSCRIPTION}.delta",
        "input_audio_buffer.speech_stopped",
        "input_audio_buffer.committed",
        "conversation.item.added",
        "conversation.item.done",
        f"{TRANSCRIPTION}.delta",
        f"{TRANSCRIPTION}.completed",
    ]
    assert client.story() == [
        "1 speech_started 200",
        "1 delta heL",
        "1 speech_stopped 800",
        "1 committed",
        "1 delta lo",
        "1 completed heLlo",
    ]
    assert completed["languages"] == [{"code": "en"}] and completed["usage"] == {
        "type": "tokens",
        "input_tokens": 1500,
        "output_tokens": 5,
        "total_tokens": 1505,
        "input_token_details": {"audio_tokens": 1500, "text_tokens": 0},
    }
    await client.say("again ")
    added = await client.until("item.added")
    assert added["previous_item_id"] == completed["item_id"] != added["item"]["id"]
    assert len({event["event_id"] for event in client.seen}) == len(client.seen)


async def test_without_turn_detection_the_client_commits_and_clears(client):
    await client.update(**BY_HAND)
    await client.say("oops")
    await client.send("input_audio_buffer.clear")
    await client.until("cleared")
    await client.send("input_audio_buffer.commit", event_id="empty")
    error = (await client.until("error"))["error"]
    assert (error["code"], error["event_id"]) == ("input_audio_buffer_commit_empty", "empty")
    await client.say("a b", commit=True)
    await client.until("completed")
    assert client.story() == ["2 committed", "2 delta ab", "2 completed ab"]


async def test_updates_are_merged_and_reach_the_service(client, llm):
    wanted = {"language": "de", "prompt": "Hallo", "keywords": ["Triptych", "gRPC"]}
    own = {"cache_salt": "pepper", "user": "ann"}
    await client.update(own, transcription=wanted, format={"type": "audio/pcmu"})
    await client.update(turn_detection={"type": "server_vad", "threshold": 0.8, "create_response": False})
    later = {"prompt": None, "language": None, "languages": ["fr"]}
    session = (await client.update(transcription=later, turn_detection={"silence_duration_ms": 200}))["session"]
    assert session["audio"]["input"]["transcription"]["model"] == "scribe"
    assert (await client.update(session))["session"] == session
    first, *_, last = llm.calls[-1].options
    assert (first.transcription.language, first.transcription.prompt) == ("de", "Hallo")
    last.transcription.ClearField("attempt")
    request_id = client.websocket.response.headers["x-request-id"]
    assert last == pb.LiveOptions(
        transcription=pb.TranscribeOptions(
            model="scribe", language="fr", hotwords="Triptych, gRPC", request_id=request_id, partial_text=True, **own
        ),
        encoding=pb.AUDIO_ENCODING_G711_ULAW,
        sample_rate=8000,
        turn_detection=pb.TurnDetection(threshold=0.8, prefix_padding_ms=300, silence_duration_ms=200),
    )
    await client.update(format={"type": "audio/pcm"})
    assert llm.calls[-1].options[-1].sample_rate == 24_000
    await eventually(lambda: not llm.calls[-2].is_open)


async def test_an_update_that_cannot_be_obeyed_names_its_field_and_changes_nothing(client):
    def audio_input(**fields):
        return {"audio": {"input": fields}}

    refused = {
        "session.type": {"type": "realtime"},
        "session.model": {"model": "scribe"},
        "session.instructions": {"instructions": "Be brief."},
        "session.input_audio_format": {"input_audio_format": "g711_ulaw"},
        "session.include": {"include": ["item.input_audio_transcription.logprobs"]},
        "session.audio.output": {"audio": {"output": {"voice": "ash"}}},
        f"{INPUT}.noise_reduction": audio_input(noise_reduction={"type": "far_field"}),
        f"{INPUT}.format.type": audio_input(format={"type": "audio/opus"}),
        f"{INPUT}.format.rate": audio_input(format={"rate": 100}),
        f"{INPUT}.turn_detection.type": audio_input(turn_detection={"type": "semantic_vad"}),
        f"{INPUT}.turn_detection.threshold": audio_input(turn_detection={"threshold": 2}),
        f"{INPUT}.turn_detection.idle_timeout_ms": audio_input(turn_detection={"idle_timeout_ms": 6000}),
        f"{INPUT}.transcription": audio_input(transcription=None),
        f"{INPUT}.transcription.delay": audio_input(transcription={"delay": "low"}),
        f"{INPUT}.transcription.languages": audio_input(transcription={"languages": ["en", "de"]}),
        f"{INPUT}.transcription.language": audio_input(transcription={"language": "klingon"}),
        f"{INPUT}.transcription.model": audio_input(transcription={"model": "whisper-1"}),
    }
    for text in ("before", "after"):  # A replica is called.
        for param, session in refused.items():
            error = (await client.update(session))["error"]
            assert (error["param"], error["event_id"]) == (param, "update")
        session = (await client.update({"include": []}, noise_reduction=None))["session"]
        assert session["audio"]["input"]["transcription"]["language"] == ""
        await client.say(f"{text} ")
        assert await client.transcript() == text
    assert (await client.update(format={"type": "audio/pcma"}))["error"]["param"] == f"{INPUT}.format"


async def test_a_bad_event_gets_an_error_and_the_session_goes_on(client):
    append = {"type": "input_audio_buffer.append", "event_id": "mine"}
    bad = [
        ("{", "invalid_request", None, "Invalid JSON"),
        ("[]", "invalid_request", None, "object"),
        ("[" * 5000, "invalid_request", None, "recursion"),
        (b"\0\0", "invalid_request", None, "base64"),
        (append, "invalid_request", "audio", "needs `audio`"),
        (append | {"audio": "AAA"}, "invalid_request", "audio", "not base64"),
        (append | {"audio": "AA é"}, "invalid_request", "audio", "not base64"),
        ({"type": "session.update", "event_id": "mine"}, "invalid_request", "session", "needs `session`"),
        ({"type": "response.create", "event_id": "mine"}, "unsupported", "type", "'response.create'"),
        ({"type": "transcription_session.update", "event_id": "mine"}, "unsupported", "type", "`session.update`"),
        (json.dumps(append | {"audio": "", "more": [0] * 100_000}), "too_large", None, "262,144"),
        (json.dumps({"type": "session.update", "session": {"user": "a" * 300_000}}), "too_large", None, "262,144"),
    ]
    for message, code, param, cause in bad:
        await client.websocket.send(json.dumps(message) if isinstance(message, dict) else message)
        error = (await client.next())["error"]
        assert (error["code"], error["param"]) == (code, param) and cause in error["message"]
        assert error["event_id"] == ("mine" if isinstance(message, dict) else None)
    await client.say("fine ")
    assert await client.transcript() == "fine"


async def test_an_item_that_fails_leaves_the_session_open(client, llm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(llm, "item_failure", pb.LiveError(code="queue_full", message="Busy."))
        await client.say("lost ")
        error = (await client.until("failed"))["error"]
    assert error == {"message": "Busy.", "type": "rate_limit_error", "param": None, "code": "queue_full"}
    await client.say("fine ")
    assert await client.transcript() == "fine"


async def test_of_several_models_one_is_chosen_before_the_audio(llm):
    async with scripted_llm("other") as other, running_gateway(llm.address, other.address) as http:
        async with session_with(http) as client:
            await client.say("a")
            assert (await client.until("error"))["error"]["param"] == f"{INPUT}.transcription.model"
            await client.update(transcription={"model": "scribe"})
            await client.update(transcription={"model": "other"})
            await client.say("hi ")
            assert await client.transcript() == "hi" and other.calls[0].num_bytes
            assert "cannot change" in (await client.update(transcription={"model": "scribe"}))["error"]["message"]
        async with session_with(http, "model=other") as client:
            await client.say("hi ")
            assert await client.transcript() == "hi" and len(other.calls) == 2


async def test_both_clients_of_the_sdk_work(http):
    options = {"base_url": str(http.base_url.join("/v1")), "api_key": "none"}
    audio = base64.b64encode(spoken("hi ")).decode()

    def transcribe():
        with openai.OpenAI(**options) as sdk, sdk.realtime.connect(model="scribe") as session:
            session.input_audio_buffer.append(audio=audio)
            return next(event for event in session if event.type.endswith("completed")).transcript

    assert await asyncio.to_thread(transcribe) == "hi"
    async with (
        openai.AsyncOpenAI(**options) as sdk,
        sdk.realtime.connect(extra_query={"intent": "transcription"}) as session,
    ):
        await session.session.update(session={"type": "transcription", "audio": {"input": BY_HAND}})
        await session.input_audio_buffer.append(audio=audio)
        await session.input_audio_buffer.commit()
        completed = await anext(event async for event in session if event.type.endswith("completed"))
    assert (completed.transcript, completed.usage.input_tokens) == ("hi", 1500)
