"""Tenants over REST and gRPC: who may speak for whom, what they share, and what each is billed."""

import asyncio
import contextlib
import json
import subprocess
from types import SimpleNamespace

import httpx
import pytest

from support import media
from support.calls import eventually, read_reply, read_transcript, request, speech_messages
from support.encoding import encode_pages, ranges_of
from support.pictures import data_url, noise
from support.processes import TRIPTYCH, free_ports, is_healthy, run, started, wait_for
from support.recordings import sound, wav
from support.rest import CHAT, body, error_of, running_gateway
from support.stack import refusal, running_encoder, running_llm
from triptych.v1 import common_pb2, encoder_pb2_grpc, llm_pb2, llm_pb2_grpc
from triptych_common.errors import InvalidApiKey
from triptych_common.rpc import channels, trust
from triptych_common.rpc.tenants import scoped_salt
from triptych_common.telemetry.usage import Attempt
from triptych_gateway.upstream.meter import Meter
from triptych_llm.scheduler.scheduler import Scheduler
from triptych_llm.structured_output import trial
from triptych_llm.worker.protocol import SchedulerOutput

KEY_FILE = "acme: [secret-a, secret-a2]\nMüller: secret-m\n"
FLAG_KEYS = ("secret-1", "secret-2")


def key(letter):
    return {"authorization": f"Bearer secret-{letter}"}


def metadata(letter, tenant=None):
    return (*key(letter).items(), *[("triptych-tenant", tenant)] * bool(tenant))


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """The settings that all three services get."""
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    path.write_text(KEY_FILE, encoding="utf-8")
    return {"api_key_file": str(path), "api_key": FLAG_KEYS, "trusted_peer_key": ("secret-t",)}


@pytest.fixture(scope="module")
async def stack(tiny_vlm, keys):
    (port,) = free_ports(1)
    async with (
        running_encoder(tiny_vlm, **keys) as encoder,
        running_llm(tiny_vlm, encoder=(encoder,), metrics_port=port, max_num_queued_reqs=2, **keys) as llm,
        running_gateway(llm.address, **keys) as http,
    ):

        def generate(call, *caller):
            return read_reply(llm.stub.Generate(call, metadata=metadata(*caller)))

        yield SimpleNamespace(encoder=encoder, llm=llm, http=http, generate=generate, metrics_port=port)


async def test_each_line_names_the_keys_tenant_and_the_end_user(stack, usage_log):
    posing = {"triptych-tenant": "acme", "X-Tenant": "acme"}
    cases = [
        (CHAT, body("a", user="u", safety_identifier="s"), key("a2"), ("llm", "acme", "s")),
        (CHAT, body("a", user=17), key("m") | posing, ("llm", "Müller", "17")),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1, "user": "u" * 999}, key(2), ("llm", "key-2", "u" * 256)),
        ("/v1/responses", {"input": "a", "max_tokens": 1, "safety_identifier": "s"}, key(1), ("llm", "key-1", "s")),
        (CHAT, body("a", model="absent", user="u"), key("a"), ("gateway", "acme", "u")),
        (CHAT, {}, key("m"), ("gateway", "Müller", "")),
        (CHAT, body("a", user="u"), key("t") | posing, ("gateway", "", "")),
    ]
    for path, sent, headers, _ in cases:
        await stack.http.post(path, json=sent, headers=headers)
    await stack.generate(request("a", user="g" * 999), "m")
    lines = usage_log()
    expected = [*(case[-1] for case in cases), ("llm", "Müller", "g" * 256)]
    assert [(line["source"], line["tenant"], line["user"]) for line in lines] == expected
    assert {line["audio_seconds"] for line in lines} == {0} and "secret" not in str(lines)


async def test_only_a_trusted_peer_names_a_tenant_or_a_retry(stack, usage_log):
    for letter in ("m", 1):
        assert isinstance(await refusal(stack.generate(request("a"), letter, "acme")), InvalidApiKey)
    assert "printable" in (await refusal(stack.generate(request("a"), "t", "a%0Ab"))).message
    retry = request("a", attempt={"id": "ab" * 16, "number": 2})
    for caller in (("t", "M%C3%BCller"), ("m",), ("m",), ("a", "acme")):
        await stack.generate(retry, *caller)
    lines = usage_log()
    assert [(line["tenant"], line["attempt"]) for line in lines] == [("Müller", 2), *[("Müller", 1)] * 2, ("acme", 1)]
    assert lines[0]["id"] == "ab" * 16 and len({line["id"] for line in lines}) == 4


async def test_named_tenants_share_no_blocks_and_no_embeddings(stack):
    async def outcome(letter, salt=""):
        reply = await stack.generate(request(noise(1), "a" * 40, cache_salt=salt), letter)
        return bool(reply.finished.usage.prompt_tokens_details.cached_tokens or reply.finished.media[0].reused_tiles)

    await stack.http.post(CHAT, json=body(noise(1), "a" * 40), headers=key("a"))
    assert [await outcome(letter) for letter in ("a2", "m", 1, 2)] == [True, False, False, True]
    assert [await outcome(letter, scoped_salt("acme", "")) for letter in ("m", 1, "t")] == [False, False, True]


async def test_no_tenant_can_use_anothers_uuid(stack):
    async def status(letter, url=None):
        part = {"type": "image_url", "image_url": url, "uuid": "shared name"}
        return (await stack.http.post("/tokenize", json=body(part), headers=key(letter))).status_code

    assert [await status(letter, data_url(noise(2))) for letter in ("a", 1)] == [200, 200]
    assert [await status(letter) for letter in ("a2", "m", 1, 2)] == [200, 400, 200, 400]


async def test_tenants_share_nothing_when_they_call_the_encoder_themselves(stack):
    async def is_cached(letter, salt=""):
        stub = SimpleNamespace(Encode=lambda sent: encoder.Encode(sent, metadata=metadata(letter)))
        replies = await encode_pages(stub, noise(2), [{}], modality=common_pb2.MODALITY_IMAGE, cache_salt=salt)
        return ranges_of(replies)[0][1].cached

    async with channels.open_channel(stack.encoder) as channel:
        encoder = encoder_pb2_grpc.EncoderServiceStub(channel)
        await stack.generate(request(noise(2)), "a")
        assert [await is_cached(letter) for letter in ("a", "m", 1, 2)] == [True, False, False, True]
        assert not await is_cached(1, scoped_salt("acme", ""))


async def test_each_named_tenant_has_its_own_schemas_and_seeds(stack, monkeypatch):
    trials = []
    real_run = trial._run
    monkeypatch.setattr(trial, "_run", lambda *arguments: trials.append(1) or real_run(*arguments))
    counts = []
    for letter in ("a", "a2", "m"):
        await stack.generate(request("a", response_format={"regex": "a+"}), letter)
        counts.append(len(trials))
    assert 0 < counts[0] == counts[1] < counts[2]
    sampled = request("sample", sampling={"temperature": 2})
    first, again, other = [(await stack.generate(sampled, letter)).tokens for letter in ("a", "a", "m")]
    assert other == first != again


async def test_only_the_metrics_port_shows_tenants(stack):
    usage = (await stack.generate(request(noise(3)), "t", "initech")).finished.usage
    page = (await stack.http.get(f"http://127.0.0.1:{stack.metrics_port}/metrics")).text
    encoder_tokens = usage.prompt_tokens_details.encoder_tokens
    for kind, count in {"prompt": usage.prompt_tokens, "completion": 8, "encoder": encoder_tokens}.items():
        assert f'triptych:tenant_tokens_total{{kind="{kind}",model_name="tiny",tenant="initech"}} {count}.0' in page
    public = [(await stack.http.get(path)).text for path in ("/metrics", "/health")]
    public.append(await stack.llm.stub.Metrics(llm_pb2.LlmServiceMetricsRequest(), metadata=metadata("a")))
    assert "prompt_tokens_total" in public[0] and "initech" not in str(public)


async def test_a_full_queue_refuses_only_the_tenant_that_filled_it(stack, monkeypatch):
    async def queued(letter):
        """The call has been accepted, and is cancelled at the end."""
        call = stack.llm.stub.Generate(request("a"), metadata=metadata(letter))
        calls.callback(call.cancel)
        await call.read()

    async def has_waiting(count):
        info = await stack.llm.stub.Info(llm_pb2.LlmServiceInfoRequest(), metadata=metadata("t"))
        return info.waiting_requests == count

    tenants = set()

    def hold(scheduler):
        tenants.update(each.tenant for each in scheduler.waiting)
        return SchedulerOutput([])

    monkeypatch.setattr(Scheduler, "schedule", hold)
    with contextlib.ExitStack() as calls:
        for count, letter in ((2, "a"), (4, "m")):
            await queued(letter)
            await queued(letter)
            await eventually(lambda count=count: has_waiting(count))
            assert error_of(await stack.http.post(CHAT, json=body("a"), headers=key(letter)), 429)
        await eventually(lambda: tenants == {"acme", "Müller"})
    await eventually(lambda: has_waiting(0))


async def test_running_services_follow_the_file(stack, keys):
    async def statuses():
        call = stack.llm.stub.Info(llm_pb2.LlmServiceInfoRequest(), metadata=metadata("new"))
        return (await stack.http.get("/v1/models", headers=key("new"))).status_code, (await call.code()).name

    async def is_known():
        return await statuses() == (200, "OK")

    assert await statuses() == (401, "UNAUTHENTICATED")
    with open(keys["api_key_file"], "a") as file:
        file.write("newco: secret-new\n")
    await eventually(is_known)


@pytest.mark.parametrize("is_old", [False, True], ids=["it does not trust", "it is too old"])
async def test_named_tenants_are_never_sent_where_they_would_be_mixed(stack, keys, is_old, monkeypatch, usage_log):
    monkeypatch.setattr("triptych_common.rpc.replicas._CONNECT_WAIT_S", 0.01)
    if is_old:
        monkeypatch.setattr(trust, "info_trailers", tuple)
    own = {"peer_api_key": ("secret-t" if is_old else "secret-1",)}
    async with running_gateway(stack.llm.address, api_key_file=keys["api_key_file"], **own) as http:
        refused = await http.post(CHAT, json=body("a"), headers=key("a"))
        assert "--trusted-peer-key" in error_of(refused, 503)["message"]
        assert "--trusted-peer-key" in (await http.get("/health")).json()["llm"][0]["problem"]
    assert [(line["source"], line["tenant"]) for line in usage_log()] == [("gateway", "acme")]


@pytest.mark.parametrize(
    ("settings", "tenant", "warning"),
    [
        ({"api_key": FLAG_KEYS}, "key-2", "billed twice"),
        ({"api_key": ("secret-1", "secret-x")}, "key-1", "billed twice"),
        ({"api_key": ("secret-y", "secret-x"), "peer_api_key": ("secret-1",)}, "key-1", "bills all to the gateway's"),
    ],
    ids=["the same keys", "the same first key", "a peer key"],
)
async def test_keys_without_names_need_no_trust(stack, settings, tenant, warning, usage_log, caplog):
    async with running_gateway(stack.llm.address, **settings) as http:
        await http.post(CHAT, json=body("a"), headers={"authorization": f"Bearer {settings['api_key'][1]}"})
    assert [(line["tenant"], line["outcome"]) for line in usage_log()] == [(tenant, "length")]
    assert caplog.text.count(warning) == 1 and "secret" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("family", ["whisper", "qwen3-asr"])
async def test_a_transcription_has_its_tenant_user_and_seconds(family, tiny, keys, usage_log):
    data = wav(sound(0, 1.5))
    async with running_llm(tiny(family), keys, **keys) as llm, running_gateway(llm.address, **keys) as http:
        form = {"user": "u", "safety_identifier": "s", "temperature": "1"}
        await http.post("/v1/audio/transcriptions", files={"file": data}, data=form, headers=key("a"))
        for letter in ("m", "a"):
            messages = speech_messages(data, user="g", temperature=1)
            await read_transcript(llm.stub.Transcribe(iter(messages), metadata=metadata(letter)))
    lines = [(line["tenant"], line["user"], line["audio_seconds"]) for line in usage_log()]
    assert lines == [("acme", "s", 1.5), ("Müller", "g", 1.5), ("acme", "g", 1.5)]


@pytest.mark.slow
async def test_a_chats_recordings_have_their_seconds_also_if_its_replica_is_lost(tiny, usage_log):
    async with running_llm(tiny("qwen2-audio")) as llm:
        reply = await llm.generate(request(media.audio(0, 1.5), media.audio(1, 0.25), "Well?"))
    meter = Meter(Attempt("Generate", "a"), "tiny")
    meter.count(llm_pb2.GenerateResponse(accepted=reply.accepted))
    assert [line["audio_seconds"] for line in (*usage_log(), json.loads(meter.record().as_line()))] == [1.75, 1.75]


def test_the_gateway_bills_the_seconds_of_a_lost_transcription():
    meter = Meter(Attempt("Transcribe", "a"), "tiny")
    meter.count(llm_pb2.TranscribeResponse(accepted={"duration_s": 2.5}))
    assert json.loads(meter.record().as_line())["audio_seconds"] == 2.5


@pytest.mark.slow
async def test_serve_needs_only_the_keys(tiny_vlm, tmp_path):
    path = tmp_path / "keys.yaml"
    port, llm_port, metrics_port = free_ports(3)
    command = [*TRIPTYCH, "serve", tiny_vlm, "--port", port, "--llm-port", llm_port, "--metrics-port", metrics_port]
    command += ["--api-key-file", path, "--api-key", *FLAG_KEYS]
    assert run(command).stderr == f"triptych: --api-key-file {path}: cannot be read: No such file or directory\n"
    path.write_text(KEY_FILE, encoding="utf-8")
    with started(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as serve:
        await asyncio.to_thread(wait_for, lambda: is_healthy(port), serve)
        async with (
            httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
            channels.open_channel(f"127.0.0.1:{llm_port}") as channel,
        ):
            stub = llm_pb2_grpc.LlmServiceStub(channel)
            for letter in ("a", 2):
                await http.post(CHAT, json=body(noise(0)), headers=key(letter))
            await read_reply(stub.Generate(request("a"), metadata=metadata("m")))
            await refusal(read_reply(stub.Generate(request("a"), metadata=metadata(1, "acme"))))
            page = (await http.get(f"http://127.0.0.1:{metrics_port}/metrics")).text
            assert "acme" not in (await http.get("/metrics")).text
        serve.terminate()
        usage, log = serve.communicate(timeout=60)
    lines = [json.loads(line) for line in usage.splitlines()]
    assert [(line["tenant"], line["outcome"]) for line in lines] == [(n, "length") for n in ("acme", "key-2", "Müller")]
    assert f'kind="completion",model_name="{tiny_vlm}",replica="127.0.0.1:{llm_port}",tenant="acme"}} 8.0' in page
    assert "\ntriptych:encoder_queue_tiles{" in page and "\ntriptych:http_requests_open " in page
    assert "WARNING" not in log and "secret" not in log
