"""Words, languages, hotwords and streamed formats on the audio routes, with a scripted LLM service."""

import openai
import pytest
from openai.types.audio import TranscriptionVerbose

from support.rest import error_of, events, running_gateway
from support.transcripts import DURATION_S, scripted_llm, segment_of, spoken
from triptych.v1 import llm_pb2 as pb

ENGLISH = segment_of([(" Good", 1, 1.25), (" morning.", 1.25, 2.0004)])
GERMAN = spoken("Guten Morgen.", 40, 0.5, "de")
TIMED = {"response_format": "verbose_json", "timestamp_granularities[]": ["word", "segment"]}


@pytest.fixture(scope="module")
async def llm():
    async with scripted_llm() as service:
        yield service


@pytest.fixture(scope="module")
async def http(llm):
    async with running_gateway(llm.address) as client:
        yield client


@pytest.fixture
def script(llm):
    return llm.play(ENGLISH, GERMAN)


async def post(http, **fields):
    return await http.post("/v1/audio/transcriptions", files={"file": b"a"}, data=fields)


async def test_the_sdk_gets_words_and_gives_keywords(http, script):
    client = openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http)
    reply = await client.audio.transcriptions.with_raw_response.create(
        model="scripted",
        file=b"a",
        response_format="verbose_json",
        timestamp_granularities=["word", "segment"],
        keywords=["Anna Berg", "gRPC"],
        extra_body={"hotwords": "Triptych"},
    )
    verbose = TranscriptionVerbose.model_validate_json(reply.text, strict=True)
    assert [(each.word, each.start, each.end) for each in verbose.words] == [
        ("Good", 1, 1.25),
        ("morning.", 1.25, 2),
        ("Guten", 40, 40.5),
        ("Morgen.", 40.5, 41),
    ]
    assert [each.language for each in verbose.segments] == ["english", "german"]
    ((options, _),) = script.requests
    assert (options.hotwords, options.word_times) == ("Triptych, Anna Berg, gRPC", pb.WORD_TIMES_ALIGNED)


async def test_words_are_asked_for_only_where_they_are_used(http, script):
    assert "words" not in (await post(http, **TIMED | {"timestamp_granularities[]": "segment"})).json()
    for response_format in ("json", "srt", "vtt"):
        await post(http, response_format=response_format, timestamp_granularities="segment")
    asked = [options.word_times for options, _ in script.requests]
    assert asked == [pb.WORD_TIMES_UNSPECIFIED] * 2 + [pb.WORD_TIMES_ALIGNED_OR_ESTIMATED] * 2


async def test_bad_granularities(http, script):
    for response_format in ("json", "text", "srt"):
        error = error_of(await post(http, **TIMED | {"response_format": response_format}), 400)
        assert error["param"] == "timestamp_granularities" and "verbose_json" in error["message"]
    unknown = TIMED | {"timestamp_granularities[]": ["word", "letter"]}
    assert error_of(await post(http, **unknown), 400)["param"] == "timestamp_granularities[1]"
    assert not script.requests


async def test_an_older_replica_gives_subtitles_but_no_word_times(http, script):
    script.play(pb.Segment(start_s=1, end_s=2, text=" Good morning."))
    assert "earlier release" in error_of(await post(http, **TIMED), 400)["message"]
    assert "earlier release" in events(await post(http, **TIMED, stream=True))[-1]["error"]["message"]
    assert (await post(http, response_format="srt")).text == "1\n00:00:01,000 --> 00:00:02,000\nGood morning.\n\n"
    script.play()
    assert (await post(http, **TIMED)).json()["words"] == []


@pytest.mark.parametrize("response_format", ["srt", "vtt"])
async def test_streamed_subtitles_add_up_to_the_file(http, script, response_format):
    whole = (await post(http, response_format=response_format)).text
    *deltas, done, end = events(await post(http, response_format=response_format, stream=True))
    assert "".join(each["delta"] for each in deltas) == done["text"] == whole and end == "[DONE]"
    assert [(each["position"], "Good morning." in each["delta"]) for each in deltas] == [
        (2, False),
        (41, True),
        (41, False),
    ]


async def test_a_streamed_verbose_transcript_ends_with_its_details(http, script):
    whole = (await post(http, **TIMED)).json()
    *deltas, done, _ = events(await post(http, **TIMED, stream=True))
    assert [(each["delta"], each["position"], each["duration"]) for each in deltas] == [
        ("Good morning.", 2, DURATION_S),
        (" Guten Morgen.", 41, DURATION_S),
    ]
    assert all(done[name] == whole[name] for name in whole.keys() - {"timings", "usage"})
    assert done["usage"]["type"] == "tokens"
