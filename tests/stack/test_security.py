"""Keys, TLS, and what never runs or reaches a log."""

import asyncio
import json
import shutil
import ssl
from types import SimpleNamespace

import grpc
import httpx
import pytest
import trustme

from support.calls import read_reply, request
from support.cluster import running_cluster
from support.pictures import noise
from support.processes import free_ports
from support.rest import CHAT, body, error_of, image, running_gateway
from support.stack import refusal, running_encoder, running_llm
from triptych.v1 import encoder_pb2, encoder_pb2_grpc, llm_pb2, llm_pb2_grpc
from triptych_common import errors, network
from triptych_common.rpc import channels
from triptych_common.settings import GatewaySettings
from triptych_gateway import server


def bearer(key):
    return (("authorization", f"Bearer {key}"),)


def identity(folder, authority, *names):
    """The TLS settings of a service with those names."""
    folder.mkdir()
    issued = authority.issue_cert(*names)
    files = {"cert": issued.cert_chain_pems[0], "key": issued.private_key_pem, "ca": authority.cert_pem}
    for name, blob in files.items():
        blob.write_to_path(folder / name)
    return {f"grpc_tls_{name}": str(folder / name) for name in files}


@pytest.fixture
def tls(tmp_path):
    authority = trustme.CA()
    return SimpleNamespace(
        ours=identity(tmp_path / "ours", authority, "127.0.0.1"),
        named=identity(tmp_path / "named", authority, "llm.test"),
        foreign=identity(tmp_path / "foreign", trustme.CA(), "127.0.0.1"),
    )


async def status_through(address, **settings):
    async with running_gateway(address, **settings) as http:
        return (await http.post(CHAT, json=body(noise(0)))).status_code


async def test_each_grpc_call_needs_a_key_but_health_does_not(tiny_vlm):
    async with (
        running_encoder(tiny_vlm, api_key=("inner",)) as encoder,
        running_llm(tiny_vlm, encoder=(encoder,), api_key=("one", "two"), peer_api_key=("inner",)) as llm,
        channels.open_channel(encoder) as channel,
    ):
        tower = encoder_pb2_grpc.EncoderServiceStub(channel)
        for metadata in ((), bearer(""), bearer("on"), (("authorization", "Basic one"),)):
            for call in (
                read_reply(llm.stub.Generate(request("a"), metadata=metadata)),
                llm.stub.Transcribe(metadata=metadata).read(),
                llm.stub.Info(llm_pb2.LlmServiceInfoRequest(), metadata=metadata),
                tower.Encode(metadata=metadata).read(),
                tower.Metrics(encoder_pb2.EncoderServiceMetricsRequest(), metadata=metadata),
            ):
                assert isinstance(await refusal(call), errors.InvalidApiKey)
        assert (await read_reply(llm.stub.Generate(request(noise(0)), metadata=bearer("two")))).tokens
        assert await asyncio.to_thread(channels.is_serving, llm.address)

        assert await status_through(llm.address, peer_api_key=("one",)) == 200
        for key, status in (("two", 200), ("outer", 503)):
            async with running_gateway(llm.address, api_key=(key,)) as http:
                response = await http.post(CHAT, json=body("a"), headers=dict(bearer(key)))
                assert response.status_code == status
        assert "--peer-api-key" in error_of(response, 503)["message"]


@pytest.mark.slow
async def test_tls_checks_the_name_that_was_looked_up(tiny_vlm, tls, monkeypatch, caplog):
    trusting = {"grpc_tls_ca": tls.ours["grpc_tls_ca"]}
    async with running_llm(tiny_vlm, tls.ours, **tls.named) as llm:
        assert await status_through(llm.address, **trusting) == 503 and "name" in caplog.text

        async def resolve(name):
            return [llm.address]

        monkeypatch.setattr(network, "resolve", resolve)
        assert await status_through("llm.test:1", **trusting) == 200
        assert await status_through("llm.test:1") == 503
        assert await status_through("llm.test:1", grpc_tls_ca=tls.foreign["grpc_tls_ca"]) == 503


@pytest.mark.slow
async def test_mutual_tls_takes_only_our_own_callers(tiny_vlm, tls):
    mutual = tls.ours | {"grpc_mutual_tls": True}
    trusting = {"grpc_tls_ca": tls.ours["grpc_tls_ca"]}
    (port,) = free_ports(1)
    async with running_llm(tiny_vlm, mutual, **mutual, health_port=port) as llm:
        assert await status_through(llm.address, **tls.named) == 200
        for caller in ({}, trusting, tls.foreign | trusting):
            assert await status_through(llm.address, **caller) == 503
        assert await asyncio.to_thread(channels.is_serving, f"127.0.0.1:{port}")
        async with channels.open_channel(f"127.0.0.1:{port}") as channel:
            assert (
                await llm_pb2_grpc.LlmServiceStub(channel).Generate(request("a")).code()
                == grpc.StatusCode.UNIMPLEMENTED
            )


async def test_https(tls):
    files = {"ssl_certfile": tls.ours["grpc_tls_cert"], "ssl_keyfile": tls.ours["grpc_tls_key"]}
    trust = ssl.create_default_context(cafile=tls.ours["grpc_tls_ca"])
    async with (
        server.running(GatewaySettings(port=0, llm=(f"127.0.0.1:{free_ports(1)[0]}",), **files)) as port,
        httpx.AsyncClient(verify=trust, trust_env=False) as http,
    ):
        assert (await http.get(f"https://127.0.0.1:{port}/ping")).status_code == 200


async def test_a_mistake_in_the_tls_flags_stops_the_start(tiny_vlm, tls):
    ours = tls.ours
    for settings, cause in (
        ({"grpc_tls_cert": ours["grpc_tls_cert"]}, "go together"),
        ({"grpc_mutual_tls": True}, "--grpc-mutual-tls needs"),
        (ours | {"grpc_tls_key": tls.foreign["grpc_tls_key"]}, "not a PEM certificate and its"),
        (ours | {"grpc_tls_cert": "absent"}, "cannot read"),
        (ours | {"grpc_tls_ca": ours["grpc_tls_key"], "grpc_mutual_tls": True}, "holds no PEM certificate"),
    ):
        with pytest.raises(errors.StartupError, match=cause):
            await running_encoder(tiny_vlm, **settings).__aenter__()
    for settings, cause in (
        (ours | {"grpc_tls_ca": None}, "--grpc-tls-ca"),
        (ours | {"grpc_tls_ca": "absent"}, "cannot read --grpc-tls-ca"),
        ({"ssl_certfile": ours["grpc_tls_cert"]}, "--ssl-keyfile"),
    ):
        with pytest.raises(errors.StartupError, match=cause):
            await status_through("127.0.0.1:1", **settings)


async def test_grpc_callers_meet_the_same_limits(tiny_vlm):
    limits = {"max_request_size": 200_000, "limit_mm_per_prompt": {"image": 1}}
    async with running_llm(tiny_vlm, {"max_image_pixels": 6000}, **limits) as llm, running_gateway(llm.address) as http:
        for parts, fields in (
            ([""] * 20_000, {}),
            (["a" * 100_000], {}),
            ([noise(0, 100, 100)], {}),
            ([noise(0), noise(1)], {}),
            ([b"no image"], {}),
            (["a"], {"top_p": 2}),
        ):
            direct = await refusal(llm.generate(request(*parts, sampling=fields)))
            error = error_of(await http.post(CHAT, json=body(*parts, **fields)), direct.http_status)
            assert (error["code"], error["param"]) == (direct.code, direct.param)
        assert await llm.stub.Generate(request("a" * 300_000)).code() == grpc.StatusCode.RESOURCE_EXHAUSTED


async def test_no_code_or_pickle_of_a_checkpoint_runs(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    mark = tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(mark)!r}, 'w')")
    for name, entry in (
        ("config.json", {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}),
        ("tokenizer_config.json", {"AutoTokenizer": ["custom.Tokenizer", "custom.Tokenizer"]}),
    ):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"auto_map": entry}))
    async with running_llm(folder) as llm:
        assert (await llm.generate(request("a"))).tokens
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    (folder / "pytorch_model.bin").write_bytes(f"cbuiltins\nopen\n(V{mark}\nVw\ntR.".encode())
    with pytest.raises(errors.StartupError, match="only safetensors"):
        await running_llm(folder).__aenter__()
    assert not mark.exists()


@pytest.mark.slow
async def test_no_key_or_prompt_reaches_a_log(tiny_vlm, tmp_path):
    flags = ["--api-key", "secret-key", "--log-level", "debug"]
    roles = {"encoder": flags, "llm": flags, "gateway": [*flags, "--uvicorn-log-level", "debug"]}
    async with running_cluster(tiny_vlm, tmp_path, **roles) as cluster:
        cluster.http.headers.update(bearer("secret-key"))
        chats = [
            body("secret words", noise(0), cache_salt="secret-salt", stop="secret-stop"),
            body("secret words", b"secret bytes"),
            body(image("ftp://user:secret@127.0.0.1/a?signature=secret")),
            body("secret words", temperature="secret"),
        ]
        assert [(await cluster.http.post(CHAT, json=chat)).status_code for chat in chats] == [200, 400, 400, 400]
        assert error_of(await cluster.http.post(CHAT, json=chats[0], headers=dict(bearer("secret-guess"))), 401)
        cluster.llms[0].kill()
        assert error_of(await cluster.http.post(CHAT, json=chats[0]), 503)
    logs = [service.log.read_text() for service in cluster.services]
    assert all(logs) and "secret" not in "".join(logs)
