"""Which replica a request goes to: by name, model, content and load."""

import asyncio
import contextlib
import socket

import pytest

from support import checkpoints
from support.calls import eventually, request
from support.pictures import noise
from support.recordings import sound, wav
from support.rest import CHAT, body, error_of, running_gateway, scrape
from support.stack import TowerGate, running_encoder, running_llm
from triptych.v1 import llm_pb2
from triptych_common import network
from triptych_gateway.upstream.affinity import conversation_key

OFTEN = {"resolve_interval": 0.02}


@pytest.fixture(scope="module")
async def encoders(tiny_vlm):
    async with running_encoder(tiny_vlm) as first, running_encoder(tiny_vlm) as second:
        yield first, second


@pytest.fixture(scope="module")
async def llms(tiny_vlm, encoders):
    async with running_llm(tiny_vlm, encoder=encoders) as first, running_llm(tiny_vlm, encoder=encoders) as second:
        yield first.address, second.address


@pytest.fixture
def dns(monkeypatch):
    """The records of a fake resolver. Its addresses have ports of their own, since all are on one host."""
    records = {}

    async def resolve(name):
        if not (found := [name] if network.is_numeric(name) else records.get(name)):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return list(found)

    monkeypatch.setattr(network, "resolve", resolve)
    return records


async def health(http, role="llm"):
    return {each["address"]: each["problem"] for each in (await http.get("/health")).json()[role]}


async def until_serving(http, *addresses, role="llm"):
    async def listed():
        return await health(http, role) == dict.fromkeys(addresses)

    await eventually(listed)


async def growth(http, metric, replicas, *chats):
    """By how much a metric of each replica grows over the requests."""
    before = await scrape(http)
    for chat in chats:
        assert (await http.post(CHAT, json=chat)).status_code == 200
    after = await scrape(http)
    return [after(metric, replica=replica) - before(metric, replica=replica) for replica in replicas]


async def test_a_name_gives_each_ipv4_address_once(monkeypatch):
    records = {"both.test": ["::1", "127.0.0.2", "127.0.0.1", "127.0.0.2"], "six.test": ["::1"]}

    async def getaddrinfo(host, port, **_):
        return [(0, 0, 0, "", (address, port)) for address in records[host]]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", getaddrinfo)
    found = [await network.resolve(name) for name in ("both.test:5", "six.test:5", "[::1]:6")]
    assert found == [["127.0.0.1:5", "127.0.0.2:5"], ["[::1]:5"], ["[::1]:6"]]


@pytest.mark.slow
async def test_the_gateway_follows_a_name(llms, dns, monkeypatch):
    async with running_gateway("llm.test:1", **OFTEN) as http:
        assert (
            "llm.test:1: The name does not resolve" in error_of(await http.post(CHAT, json=body("a")), 503)["message"]
        )
        dns["llm.test:1"] = llms[:1]
        await until_serving(http, llms[0])
        gate = TowerGate(monkeypatch)
        held = asyncio.ensure_future(http.post(CHAT, json=body(noise(100))))
        await eventually(lambda: gate.started)
        for listed in (llms, llms[1:]):
            dns["llm.test:1"] = listed
            await until_serving(http, *listed)
        gate.let()
        assert (await held).status_code == 200
        dns.clear()
        await asyncio.sleep(5 * OFTEN["resolve_interval"])
        assert await health(http) == {llms[1]: None}
    async with running_gateway(llms[0]) as http:
        assert (await scrape(http))("request_success_total", finished_reason="abort") == 0


@pytest.mark.slow
async def test_the_llm_service_follows_a_name(tiny_vlm, encoders, dns):
    dns["encoder.test:1"] = encoders[:1]
    async with running_llm(tiny_vlm, encoder=("encoder.test:1",), **OFTEN) as llm, running_gateway(llm.address) as http:
        await until_serving(http, encoders[0], role="encoder")
        dns["encoder.test:1"] = encoders
        await until_serving(http, *encoders, role="encoder")
        chats = [body(noise(seed, 8, 8), max_tokens=1) for seed in range(200, 230)]
        assert all(await growth(http, "encoder_cache_queries_total", encoders, *chats))


async def test_an_image_finds_its_encoder_from_any_llm_service(llms, encoders):
    async with running_gateway(llms[0]) as first, running_gateway(llms[1]) as second:
        for seed in range(300, 310):
            replies = [await http.post(CHAT, json=body(noise(seed), max_tokens=1)) for http in (first, second)]
            assert [reply.json()["media"][0]["cache"] for reply in replies] == ["miss", "embedding"]


@pytest.mark.slow
async def test_a_conversation_finds_its_prefix_from_any_gateway(llms):
    system = {"role": "system", "content": "Be brief. " * 5}
    async with running_gateway(*llms) as first, running_gateway(*reversed(llms)) as second:
        openings = [[system, {"role": "user", "content": f"Topic {i}. " * 5}] for i in range(30)]
        chats = [body(messages=messages, max_tokens=1) for messages in openings]
        assert all(await growth(first, "generation_tokens_total", llms, *chats))
        for chat in chats:
            known = (await first.post("/tokenize", json=chat)).json()["count"]
            chat["messages"] += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
            usage = (await second.post(CHAT, json=chat)).json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= known - 16


def test_what_a_conversations_key_depends_on():
    def same(first, second):
        return conversation_key(first) == conversation_key(second)

    image, document = noise(0), "word " * 1000
    assert same(request(image, "What?"), request(image, "Where?"))
    assert same(request(document, "What?"), request(document + "Where?"))
    assert not same(request(image), request(noise(1)))
    assert not same(request("What?", system=document), request("Where?", system=document))
    assert not same(request("a"), request("a", cache_salt="mine"))
    assert not same(*(request(prompt=llm_pb2.RawPrompt(token_ids={"ids": [each]})) for each in (1, 2)))


@pytest.mark.slow
async def test_one_busy_conversation_spills_over(llms, monkeypatch):
    async with running_gateway(*llms) as http:
        gate = TowerGate(monkeypatch)
        asked = [asyncio.ensure_future(http.post(CHAT, json=body(noise(400)))) for _ in range(12)]

        async def loads():
            total = await scrape(http)
            return [sum(total(f"num_requests_{k}", replica=each) for k in ("running", "waiting")) for each in llms]

        async def all_arrived():
            return sum(await loads()) == len(asked)

        await eventually(all_arrived)
        assert sorted(await loads()) == [4, 8]
        gate.let()
        assert {(await each).status_code for each in asked} == {200}


async def test_one_gateway_fronts_several_models(llms, brief_whisper, tiny_llama):
    async def transcribe(**fields):
        file = {"file": ("a.wav", wav(sound(0, 0.5)))}
        return await http.post("/v1/audio/transcriptions", data={"temperature": "0.1", **fields}, files=file)

    async with contextlib.AsyncExitStack() as later:
        speech = await later.enter_async_context(running_llm(brief_whisper, served_model_name=("ears",)))
        async with running_gateway(*llms, speech.address) as http:
            assert (await http.post(CHAT, json=body("a"))).json()["model"] == "tiny"
            assert [(await transcribe(**fields)).status_code for fields in ({"model": "ears"}, {})] == [200, 200]
            assert error_of(await transcribe(model="tiny"), 400)["code"] == "unsupported"
        async with (
            running_llm(tiny_llama, served_model_name=("text", "alias")) as text,
            running_gateway(*llms, speech.address, text.address) as http,
        ):
            assert [m["id"] for m in (await http.get("/v1/models")).json()["data"]] == ["tiny", "ears", "text", "alias"]
            for name, answering, replicas in (("tiny", "tiny", 2), ("alias", "text", 1)):
                assert (await http.post(CHAT, json=body("a", model=name))).json()["model"] == answering
                assert (await http.post("/tokenize", json=body("a", model=name))).status_code == 200
                assert (await http.post("/detokenize", json={"model": name, "tokens": [1]})).status_code == 200
                workload = {"model": name, "prompt_tokens": 10, "output_tokens": 10}
                assert (await http.get("/v1/capacity", params=workload)).json()["replicas"] == replicas
            assert error_of(await http.post(CHAT, json=body("a")), 400)["param"] == "model"
            assert "tiny, ears" in error_of(await http.post(CHAT, json=body("a", model="other")), 404)["message"]
            await later.aclose()
            assert error_of(await transcribe(model="ears"), 503)
            assert (await http.post(CHAT, json=body("a", model="text"))).status_code == 200


@pytest.mark.slow
async def test_other_weights_are_refused_until_they_are_the_only_ones(llms, encoders, tmp_path, dns, caplog):
    revised = checkpoints.write_idefics3(tmp_path, seed=1)
    dns["llm.test:1"] = llms[:1]
    async with running_llm(revised, encoder=encoders) as new, running_gateway("llm.test:1", **OFTEN) as http:
        await until_serving(http, llms[0])
        dns["llm.test:1"] = new.address, llms[0]

        async def refused():
            return "another checkpoint" in ((await health(http)).get(new.address) or "")

        await eventually(refused)
        assert f"{new.address}: It holds another checkpoint ({revised}" in caplog.text
        chats = [body(str(i), max_tokens=1) for i in range(20)]
        assert await growth(http, "generation_tokens_total", [new.address, llms[0]], *chats) == [0, 20]
        dns["llm.test:1"] = [new.address]
        await until_serving(http, new.address)
        assert await growth(http, "generation_tokens_total", [new.address], *chats) == [20]
        error = error_of(await http.post(CHAT, json=body(noise(0))), 503)
        assert error["code"] == "model_mismatch" and "--revision" in error["message"]


async def test_an_encoder_is_no_llm_service(encoders):
    async with running_gateway(encoders[0]) as http:
        assert "another kind of server" in error_of(await http.post(CHAT, json=body("a")), 503)["message"]
