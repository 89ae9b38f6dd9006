"""The OpenAPI document: that its examples work, and that real replies and errors are as it says."""

import contextlib
import json

import pytest
from jsonschema import ValidationError

from support import checkpoints, documents
from support.openapi import SAMPLE, contract_of
from support.pictures import data_url, noise
from support.processes import free_ports
from support.rest import CHAT, body, image, running_gateway
from support.stack import running_llm
from support.thinkers import THINKERS
from triptych_common.errors import RequestError
from triptych_common.settings import GatewaySettings
from triptych_common.telemetry.tracing import Tracer
from triptych_common.telemetry.usage_log import UsageLog
from triptych_gateway.app import create_app
from triptych_gateway.upstream.meter import Meter

KEY = {"Authorization": "Bearer secret"}
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
SPEECH_PATHS = {TRANSCRIPTIONS, "/v1/audio/translations"}
FUNCTION = {"name": "ring", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}


@pytest.fixture(scope="module")
async def text(tmp_path_factory):
    folder = checkpoints.write_text_model(tmp_path_factory.mktemp("text"), "llama", max_position_embeddings=4096)
    async with running_llm(folder, served_model_name=("team/text", "alias")) as llm:
        yield llm.address


@pytest.fixture(scope="module")
async def others(tiny, brief_whisper, tmp_path_factory):
    """The addresses of a model of each other kind, by its name."""
    folders = {"speech": brief_whisper} | {name: tiny(name) for name in ("smolvlm", "qwen2-vl", "qwen2-audio")}
    plain = checkpoints.write_text_model(tmp_path_factory.mktemp("plain"), "llama")
    folders["thinker"] = THINKERS["qwen"].write(plain, tmp_path_factory.mktemp("thinker") / "copy")
    async with contextlib.AsyncExitStack() as stack:
        services = {name: running_llm(folder, served_model_name=(name,)) for name, folder in folders.items()}
        yield {name: (await stack.enter_async_context(service)).address for name, service in services.items()}


@pytest.fixture(scope="module")
async def alone():
    """A gateway with a key, and no LLM service."""
    nobody = f"127.0.0.1:{free_ports(1)[0]}"
    async with running_gateway(nobody, api_key=("secret",), max_request_size=10_000) as http:
        yield http, await contract_of(http)


async def run_examples(http, contract):
    """Returns the titles of the examples by path, all of which must succeed."""
    titles = {}
    for path, title, request in contract.examples():
        response = await http.request(**request)
        assert response.status_code == 200 and '"error":{' not in response.text, (path, title, response.text)
        contract.check(path, response)
        titles.setdefault(path, []).append(title)
    return titles


async def test_every_route_is_described(alone):
    _, contract = alone
    outline = create_app(GatewaySettings(), Tracer()).openapi()
    assert contract.document["paths"].keys() == outline["paths"].keys()


@pytest.mark.slow
async def test_the_document_is_valid_openapi(alone, text):
    from openapi_spec_validator import validate

    validate(alone[1].document)
    assert not [name for name in alone[1].document["components"]["schemas"] if "__" in name]  # Two types of one name.
    async with running_gateway(text) as http:
        validate((await contract_of(http)).document)


async def test_the_routes_that_are_said_to_need_a_key_do(alone):
    http, contract = alone
    for path, _, request in contract.examples():
        response = await http.request(**request)
        contract.check(path, response)
        assert (response.status_code == 401) == ("security" in contract.document["paths"][path][request["method"]])


async def test_refusals_are_as_described(alone, tmp_path):
    http, contract = alone
    for path, request, status in [
        (CHAT, {"json": {}}, 400),
        (CHAT, {"json": body("a" * 10_000)}, 413),
        (CHAT, {"json": body(image((tmp_path / "picture.png").as_uri()))}, 403),
        (TRANSCRIPTIONS, {"json": {}}, 400),
        ("/v1/capacity", {}, 400),
        ("/v1/models", {}, 503),
    ]:
        response = await http.request("POST" if request else "GET", path, headers=KEY, **request)
        assert response.status_code == status, response.text
        contract.check(path, response)
    described = json.dumps(contract.document["components"]["responses"])
    assert all(f"`{code}`" in described for code in (RequestError.code, *RequestError.by_code))


async def test_a_reply_that_differs_fails_these_tests(alone):
    _, contract = alone
    for wrong in ({}, {"version": 1}, {"version": "1", "more": 2}):
        with pytest.raises(ValidationError):
            contract.validate(wrong, {"$ref": "#/components/schemas/Version"})


@pytest.mark.slow
async def test_the_examples_work_on_a_text_model(text):
    async with running_gateway(text) as http:
        contract = await contract_of(http)
        titles = await run_examples(http, contract)
    assert contract.document["paths"].keys() - titles.keys() == SPEECH_PATHS
    assert titles[CHAT] == ["Text", "Streamed", "JSON answer", "Tool call"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "media"),
    [("smolvlm", {"Image"}), ("qwen2-vl", {"Image", "Video"}), ("qwen2-audio", {"Audio"}), ("speech", set())],
)
async def test_the_examples_work_on_a_model_with_media(others, name, media):
    async with running_gateway(others[name]) as http:
        titles = await run_examples(http, await contract_of(http))
    assert {"Image", "Audio", "Video"}.intersection(titles.get(CHAT, ())) == media
    assert (CHAT not in titles) == (titles.keys() >= SPEECH_PATHS) == (name == "speech")


def requests_with_every_field():
    """Paths and bodies that bring out the fields which the examples do not."""
    vllms = {"return_token_ids": True, "return_prompt_text": True, "prompt_logprobs": 1}
    chat = body("a", model="alias", ignore_eos=False, max_tokens=40)
    response = {"model": "alias", "input": "a", "max_output_tokens": 40}
    echoed = {"instructions": "b", "metadata": {"c": "d"}, "temperature": 0, "top_p": 1, "top_logprobs": 1}
    page = {"type": "file", "file": {"file_data": data_url(documents.tiff("a", "b")), "pages": "2", "detail": "low"}}
    return [
        (CHAT, chat | vllms | {"logprobs": True, "top_logprobs": 1, "max_tokens": 2}),
        (
            CHAT,
            chat | {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required", "max_tokens": 99},
        ),
        (CHAT, chat | {"functions": [FUNCTION], "function_call": {"name": "ring"}, "max_tokens": 99}),
        (CHAT, chat | {"allowed_token_ids": [97], "stop_token_ids": [97]}),
        (CHAT, body("a", model="thinker")),
        (RESPONSES, {"model": "thinker", "input": "a", "max_output_tokens": 8, "temperature": 0}),
        (CHAT, body(image(noise(0), "low"), page, model="smolvlm", max_tokens=1)),
        (COMPLETIONS, vllms | {"model": "alias", "prompt": ["ab", "cd"], "max_tokens": 2, "echo": True, "logprobs": 1}),
        (RESPONSES, response | echoed | {"reasoning": {"effort": None}, "truncation": "auto"}),
        (
            RESPONSES,
            response | {"tools": [FUNCTION | {"type": "function"}], "tool_choice": "required", "max_output_tokens": 99},
        ),
    ]


@pytest.mark.slow
async def test_several_models_send_every_described_field_and_no_other(tiny, text, others, monkeypatch):
    async with running_gateway(*others.values(), text) as http:
        contract = await contract_of(http)

        async def check(path, status=200, **request):
            response = await http.request("POST" if request else "GET", path, **request)
            assert response.status_code == status, response.text
            contract.check(path, response)
            return response

        assert (await run_examples(http, contract)).keys() == contract.document["paths"].keys()
        for path, fields in requests_with_every_field():
            for stream in (False, True):
                await check(path, json=fields | {"stream": stream})
        streamed = {"stream": True, "stream_continuous_usage_stats": True}
        timed = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
        for form in (timed, timed | streamed, streamed | {"response_format": "srt"}):
            await check(TRANSCRIPTIONS, files={"file": SAMPLE}, data=form)
        for form in (streamed, *({"response_format": each} for each in ("verbose_json", "text", "srt", "vtt"))):
            await check(TRANSCRIPTIONS, files={"file": SAMPLE}, data=form)
        async with running_llm(tiny("qwen3-asr")) as endless, running_gateway(endless.address) as other:
            for form in ({}, {"stream": True}, {"response_format": "verbose_json"}):  # Its transcripts are cut off.
                contract.check(TRANSCRIPTIONS, await other.post(TRANSCRIPTIONS, files={"file": SAMPLE}, data=form))
        await check(CHAT, 404, json=body("a", model="none"))

        def break_off(meter, event):
            if not event.HasField("accepted"):
                raise RequestError("It broke.")

        monkeypatch.setattr(Meter, "count", break_off)
        for path, fields in dict(requests_with_every_field()).items():
            await check(path, 500, json=fields)
            assert "It broke." in (await check(path, json=fields | {"stream": True})).text
        assert "It broke." in (await check(TRANSCRIPTIONS, files={"file": SAMPLE}, data={"stream": True})).text

        real_state = UsageLog.state
        monkeypatch.setattr(UsageLog, "state", lambda log: real_state(log)._replace(problem="No room.", full=True))
        await check("/health", 503)
    assert contract.unseen_fields() == set()
