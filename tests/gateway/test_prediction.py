"""`prediction`, n-grams and a grammar's drafts, from the request to its usage. The answers are scripted."""

from types import SimpleNamespace

import pytest
from google.protobuf.json_format import MessageToDict
from tokenizers import Tokenizer

from support import calls, checkpoints
from support.rest import CHAT, body, error_of, events, running_gateway
from support.scripts import Script
from support.stack import refusal, running_llm
from support.thinkers import THINKERS
from triptych_llm.api.translate import requests
from triptych_llm.speculation.sources import CombinedDrafter

KEPT = "The keeper climbed the tower every night, and"
ANSWER = f"{KEPT} lit the lamp for the ships."
GUESS = f"{KEPT} ZZZZ lit the lamp for the ships."


@pytest.fixture(scope="module")
async def model(tmp_path_factory):
    """It thinks, unless a request turns that off."""
    plain = checkpoints.write_text_model(tmp_path_factory.mktemp("plain"), "llama", max_position_embeddings=512)
    folder = THINKERS["qwen"].write(plain, tmp_path_factory.mktemp("thinker") / "copy")
    encode = Tokenizer.from_file(str(folder / "tokenizer.json")).encode
    ngrams = {"method": "ngram", "prompt_lookup_min": 8}
    async with running_llm(folder, speculative_config=ngrams) as llm, running_gateway(llm.address) as http:
        yield SimpleNamespace(
            http=http, llm=llm, folder=folder, count=lambda text: len(encode(text, add_special_tokens=False))
        )


@pytest.fixture
def script(model, monkeypatch):
    script = Script(monkeypatch, model.folder)
    script.text = ANSWER
    return script


def chat(question="Go.", prediction=None, **fields):
    guess = {} if prediction is None else {"prediction": {"type": "content", "content": prediction}}
    return body(question, **{"max_tokens": 300, "ignore_eos": False, "reasoning_effort": "none"} | guess | fields)


async def reply_to(model, request):
    return (await model.http.post(CHAT, json=request)).raise_for_status().json()


def details(accepted, rejected, reasoning=0):
    return {
        "reasoning_tokens": reasoning,
        "accepted_prediction_tokens": accepted,
        "rejected_prediction_tokens": rejected,
    }


async def test_every_path_counts_a_prediction_alike(model, script, usage_log):
    expected = details(2 * model.count(ANSWER), 2 * model.count(" ZZZZ"))
    plain = await reply_to(model, chat(n=2))
    assert plain["usage"]["completion_tokens_details"] == {"reasoning_tokens": 0}

    whole = await reply_to(model, chat(prediction=GUESS, n=2))
    assert whole["choices"] == plain["choices"] and whole["choices"][0]["message"]["content"] == ANSWER
    assert whole["usage"]["completion_tokens_details"] == expected
    assert whole["usage"]["total_tokens"] == plain["usage"]["total_tokens"]
    assert usage_log()[-1]["usage"] == whole["usage"]

    parts = [{"type": "text", "text": text} for text in (GUESS[:7], GUESS[7:])]
    streamed = chat(prediction=parts, n=2, stream=True, stream_options={"continuous_usage_stats": True})
    *chunks, _ = events(await model.http.post(CHAT, json=streamed))
    so_far = [chunk["usage"]["completion_tokens_details"] for chunk in chunks]
    assert so_far[0] == details(0, 0) and so_far[-2:] == [expected] * 2 and chunks[-1]["usage"] == whole["usage"]

    quiet = {"split_reasoning": True, "chat_template_kwargs": '{"enable_thinking": false}'}
    reply = await model.llm.generate(
        calls.request("Go.", max_tokens=300, ignore_eos=False, n=2, prediction=GUESS, **quiet)
    )
    counted = reply.finished.usage.completion_tokens_details
    assert MessageToDict(counted, True, preserving_proto_field_name=True) == expected


async def test_the_counts_do_not_depend_on_what_was_drafted(model, script, monkeypatch):
    drafted = await reply_to(model, chat(prediction=GUESS))
    monkeypatch.setattr(CombinedDrafter, "propose", lambda *_: [])
    undrafted = await reply_to(model, chat(prediction=GUESS))
    assert undrafted["usage"]["completion_tokens_details"] == drafted["usage"]["completion_tokens_details"]


async def test_a_prediction_is_of_the_answer_after_the_thinking(model, script):
    script.text = THINKERS["qwen"].says(ANSWER, KEPT)
    usage = (await reply_to(model, chat(prediction=ANSWER, reasoning_effort="low")))["usage"]
    counted = usage["completion_tokens_details"]
    assert counted == details(model.count(KEPT), model.count(ANSWER) - model.count(KEPT), counted["reasoning_tokens"])
    assert counted["reasoning_tokens"] > model.count(ANSWER)


@pytest.mark.parametrize(
    ("prediction", "param"),
    [
        ("text", "prediction"),
        ({"type": "file", "content": "a"}, "prediction.type"),
        ({"type": "content"}, "prediction.content"),
        ({"type": "content", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}, "prediction.content"),
        ({"type": "content", "content": "é" * (1 << 19) + "a"}, "prediction"),
    ],
    ids=["no object", "type", "no content", "image", "too long"],
)
async def test_a_bad_prediction_is_refused(model, prediction, param):
    assert error_of(await model.http.post(CHAT, json=body("Go.", prediction=prediction)), 400)["param"] == param


async def test_grpc_has_the_same_limit_and_takes_an_empty_prediction(model):
    error = await refusal(model.llm.generate(calls.request("Go.", prediction="a" * (1 << 20) + "a")))
    assert error.param == "prediction" and "1 MiB" in str(error)
    reply = await model.llm.generate(calls.request("Go.", prediction=""))
    assert reply.finished.usage.completion_tokens_details.HasField("accepted_prediction_tokens")


async def test_a_service_that_knows_no_predictions_still_answers(model, script, monkeypatch):
    real = requests.Request
    monkeypatch.setattr(requests, "Request", lambda prediction, **fields: real(**fields))
    reply = await reply_to(model, chat(prediction=GUESS))
    assert reply["choices"][0]["message"]["content"] == ANSWER
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 0}
