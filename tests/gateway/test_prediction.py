"""`prediction`, n-grams and a grammar's drafts, from the request to its usage. The answers are scripted."""

import json
from types import SimpleNamespace

import pytest
from google.protobuf.json_format import MessageToDict
from tokenizers import Tokenizer

from support import calls, checkpoints
from support.pictures import noise
from support.rest import CHAT, body, error_of, events, running_gateway, scrape
from support.scripts import Script
from support.stack import refusal, running_llm
from support.thinkers import THINKERS
from triptych_llm.api.translate import requests
from triptych_llm.scheduler.drafts import DraftPlanner
from triptych_llm.speculation.sources import CombinedDrafter

KEPT = "The keeper climbed the tower every night, and"
ANSWER = f"{KEPT} lit the lamp for the ships."
GUESS = f"{KEPT} ZZZZ lit the lamp for the ships."
SOURCES = ("prediction", "ngram", "grammar")
ARGUMENTS = {"port_of_departure_in_full": "Hull", "number_of_nights_at_sea": 3}
PROPERTIES = {"port_of_departure_in_full": {"type": "string"}, "number_of_nights_at_sea": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(ARGUMENTS), "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "voyage", "schema": SCHEMA}}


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


@pytest.fixture
def free_rows(monkeypatch):
    """Every likely token is computed, whatever rows were measured to cost."""
    monkeypatch.setattr(DraftPlanner, "_best_count", lambda planner, chances, *_: len(chances))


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


async def drafted_in(model, request):
    """The reply's first message, and by source the tokens that were drafted and accepted for it."""
    before = await scrape(model.http)
    message = (await reply_to(model, request))["choices"][0]["message"]
    after = await scrape(model.http)

    def added(kind, source):
        name = f"spec_decode_num_{kind}_tokens_total"
        return after(name, source=source) - before(name, source=source)

    counts = {source: (added("draft", source), added("accepted", source)) for source in SOURCES}
    return message, {source: pair for source, pair in counts.items() if any(pair)}


@pytest.mark.parametrize(
    ("fields", "answer", "source"),
    [
        ({"prediction": GUESS}, ANSWER, "prediction"),
        ({"question": f"Say: {ANSWER}"}, ANSWER, "ngram"),
        ({"response_format": FORMAT}, json.dumps(ARGUMENTS, indent=1), "grammar"),
    ],
    ids=SOURCES,
)
@pytest.mark.parametrize(
    "thinks", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["at once", "after thinking"]
)
async def test_each_source_drafts_and_is_counted(model, script, free_rows, fields, answer, source, thinks):
    script.text = THINKERS["qwen"].says("Hm.", answer) if thinks else answer
    message, counts = await drafted_in(model, chat(**fields, reasoning_effort="low" if thinks else "none"))
    drafted, accepted = counts.pop(source)
    assert (message["content"], counts) == (answer, {})
    assert drafted >= accepted > model.count(answer) / 2


@pytest.mark.slow
async def test_a_required_call_is_drafted(model, script, free_rows):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
    script.text = f"<tool_call>\n<function=plan_a_voyage>\n{parameters}</function>\n</tool_call>"
    tools = [{"type": "function", "function": {"name": "plan_a_voyage", "parameters": SCHEMA}}]
    message, counts = await drafted_in(model, chat(tools=tools, tool_choice="required"))
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == ARGUMENTS
    assert counts["grammar"][1] > model.count(script.text) / 2


@pytest.mark.slow
async def test_ngrams_stop_before_an_images_placeholders(tiny_vlm, monkeypatch):
    proposals, real_propose = [], CombinedDrafter.propose
    monkeypatch.setattr(
        CombinedDrafter, "propose", lambda *args: proposals.append(real_propose(*args)) or proposals[-1]
    )
    Script(monkeypatch, tiny_vlm).text = KEPT * 2
    ngrams = {"method": "ngram", "num_speculative_tokens": 30}
    async with running_llm(tiny_vlm, speculative_config=ngrams) as llm:
        reply = await llm.generate(calls.request(KEPT, noise(0), low=True, max_tokens=200, ignore_eos=False))
    decode = Tokenizer.from_file(str(tiny_vlm / "tokenizer.json")).decode
    texts = [decode(each, skip_special_tokens=False) for each in proposals if each]
    assert reply.text.strip() == KEPT * 2 and any(text.endswith("and") for text in texts)
    assert not any("<" in text for text in texts)
