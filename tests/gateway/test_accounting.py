"""One record of a request's cost: in the count, the reply, the metrics, the usage log and the trace."""

import asyncio
import contextlib
import random

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from support import media
from support.calls import eventually, request
from support.families import TABLE, every
from support.pictures import noise
from support.processes import free_ports
from support.recordings import sound, wav
from support.rest import CHAT, body, error_of, events, running_gateway, scrape
from support.stack import TowerGate, refusal, running_llm
from triptych_common import errors
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import media_processor
from triptych_encoder.towers.idefics3 import Idefics3Tower

STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def random_item(family, rng):
    seed, width, height = rng.randrange(3), rng.randint(1, 400), rng.randint(1, 400)
    takes = TABLE[family].media
    if "audio" in takes and ("image" not in takes or rng.random() < 0.3):
        return media.audio(seed, rng.uniform(0.05, 4))
    if "video" in takes and rng.random() < 0.4:
        return media.video(seed, 8 + width // 2, 8 + height // 2, rng.randint(1, 30), rng.choice((1, 4, 25)))
    return noise(seed, width, height)


@pytest.mark.parametrize("family", every("media", quick=["smolvlm", "qwen3-vl"]))  # Tiles, and resizing.
async def test_count_usage_metrics_and_log_agree_within_any_budget(tiny, family, usage_log):
    rng = random.Random(family)
    rounds = 20 if TABLE[family].quick else 8
    usages = []
    shrunk = refused = 0
    ceiling = max(400, 4 * media_processor(Checkpoint("", tiny(family))).min_embeddings)
    async with running_llm(tiny(family), max_mm_tokens=ceiling) as llm, running_gateway(llm.address) as http:
        for number in range(rounds):
            items = [random_item(family, rng) for _ in range(rng.randint(1, 4))]
            budget = rng.choice((None, 10**6, rng.randint(1, 6), rng.randint(20, 150), rng.randint(50, 300)))
            if number == 0:  # Whatever the seed, one is refused, and then has its media at the smallest.
                items, budget = media.items(family), 1
            chat = body(*items, "Well?", max_mm_tokens=budget, max_tokens=rng.randint(1, 5))
            if (counted := await http.post("/tokenize", json=chat)).status_code == 400:
                refused += 1
                message = error_of(await http.post(CHAT, json=chat), 400)["message"]
                budget = chat["max_mm_tokens"] = int(message.split("at least ")[1].split()[0])  # It must be enough.
                counted = await http.post("/tokenize", json=chat)
            streamed = rng.random() < 0.5
            response = await http.post(CHAT, json=chat | (STREAM if streamed else {}))
            reply = events(response)[-2] if streamed else response.json()
            usages.append(usage := reply["usage"])
            assert counted.json()["count"] == usage["prompt_tokens"]
            assert usage["prompt_tokens_details"]["encoder_tokens"] == sum(item["tokens"] for item in reply["media"])
            assert usage["prompt_tokens_details"]["encoder_tokens"] <= min(budget or ceiling, ceiling)
            shrunk += any(item["downsized"] for item in reply["media"])
        total = await scrape(http)
    assert [line["usage"] for line in usage_log() if line["outcome"] == "length"] == usages
    assert total("prompt_tokens_total", model_name="tiny") == sum(usage["prompt_tokens"] for usage in usages)
    assert total("generation_tokens_total") == sum(usage["completion_tokens"] for usage in usages)
    details = [usage["prompt_tokens_details"] for usage in usages]
    assert total("prefix_cache_hits_total") == sum(each["cached_tokens"] for each in details)
    for kind in ("image", "audio", "video"):
        assert total("encoder_tokens_total", modality=kind) == sum(each[f"{kind}_tokens"] for each in details)
    assert (
        total("request_success_total", finished_reason="length") == total("e2e_request_latency_seconds_count") == rounds
    )
    assert total("inter_token_latency_seconds_count") == total("generation_tokens_total") - rounds
    assert total("request_failure_total", code="media_budget_exceeded") == refused > 0
    assert bool(shrunk) == ("image" in TABLE[family].media and TABLE[family].shrinks)


async def test_a_budget_is_nearly_filled_and_a_video_keeps_its_shape(tiny):
    async with running_llm(tiny("qwen2-vl")) as llm:
        for budget in (30, 100, 170):
            (image,) = (await llm.count(request(noise(0, 420, 336), max_mm_tokens=budget))).media
            assert 0.8 * budget <= image.tokens <= budget and 1 < image.size.width / image.size.height < 1.6
        clip = media.video(0, 420, 336, frames=20, fps=2)
        videos = [(await llm.count(request(clip, max_mm_tokens=budget))).media[0].size for budget in (1500, 500, 20)]
    assert [size.frames for size in videos] == [20, 8, 2] and videos[0].width > videos[2].width


async def test_a_transcription_is_recorded_too(brief_whisper, usage_log):
    async with running_llm(brief_whisper) as llm, running_gateway(llm.address) as http:
        used = (await llm.transcribe(wav(sound(0, 0.5)), temperature=0.1)).finished.usage
        total = await scrape(http)
    assert total("encoder_tokens_total", modality="audio") == total("prompt_tokens_total") == 1500
    assert total("generation_tokens_total") == usage_log()[0]["usage"]["completion_tokens"] == used.completion_tokens


async def test_aborted_and_refused_requests_are_logged_without_their_content(tiny_vlm, usage_log, monkeypatch):
    async with running_llm(tiny_vlm) as llm, running_gateway(llm.address, metrics_prefix="vllm") as http:
        gate = TowerGate(monkeypatch)
        call = llm.stub.Generate(request("secret", noise(0), request_id='a"\nb'))
        accepted = (await call.read()).accepted
        await eventually(lambda: gate.started)
        total = await scrape(http, "vllm")
        assert (total("num_requests_running"), total("num_requests_waiting"), total("encoder_queue_tiles")) == (1, 0, 7)
        assert 0 < total("kv_cache_usage_perc") < 1
        call.cancel()
        await eventually(usage_log)

        call = llm.stub.Generate(request("secret", max_tokens=900))
        seen = sum([len((await call.read()).delta.token_ids) for _ in range(3)])
        call.cancel()
        await eventually(lambda: len(usage_log()) == 2)
        await refusal(llm.generate(request("secret", b"no image")))
        total = await scrape(http, "vllm")
    waiting, talking, refused = usage_log()
    assert (waiting["request_id"], waiting["outcome"], refused["outcome"]) == ('a"\nb', "abort", "invalid_media")
    assert waiting["usage"]["total_tokens"] == accepted.usage.prompt_tokens and refused["usage"]["total_tokens"] == 0
    assert seen <= talking["usage"]["completion_tokens"] == total("generation_tokens_total")
    assert total("request_success_total", finished_reason="abort") == 2 and "secret" not in str(usage_log())


async def test_each_service_has_its_own_page_and_the_gateway_has_all(tiny_vlm):
    ports = free_ports(2)
    async with (
        running_llm(tiny_vlm, {"metrics_port": ports[0]}, metrics_port=ports[1], metrics_prefix="vllm") as llm,
        running_gateway(llm.address) as http,
    ):
        for text in ("a", "b"):
            await http.post(CHAT, json=body(text, noise(0)))
        await http.get("/no/such/route")
        total = await scrape(http)
        for port, prefix, name in zip(
            ports, ("triptych", "vllm"), ("encoder_cache_hits", "prompt_tokens"), strict=True
        ):
            async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as own:
                assert (await scrape(own, prefix))(f"{name}_total") == total(f"{name}_total") > 0
    assert (total("encoder_cache_queries_total"), total("encoder_cache_hits_total")) == (14, 7)
    assert total("encoder_stage_seconds_sum", stage="tower") > 0 and total("prompt_tokens_total", replica=llm.address)
    assert (
        total("http_requests_total", route=CHAT, status="200") == 2 * total("http_requests_total", route="other") == 2
    )


async def test_time_behind_another_requests_tiles_is_queue_time(tiny_vlm, monkeypatch):
    async with running_llm(tiny_vlm, {"encoder_batch_memory": 1}) as llm:
        gate = TowerGate(monkeypatch)
        first = asyncio.ensure_future(llm.generate(request(noise(0), low=True)))
        await eventually(lambda: gate.started)
        second = asyncio.ensure_future(llm.generate(request(noise(1), low=True)))

        async def both_running():
            return (await llm.info()).running_requests >= 2

        await eventually(both_running)
        await asyncio.sleep(0.3)
        gate.let()
        ahead, behind = (await first).finished.timings, (await second).finished.timings
    assert ahead.encode_ms >= 300 and behind.queue_ms + behind.encode_ms >= 250
    stages = behind.preprocess_ms + behind.queue_ms + behind.encode_ms + behind.prefill_ms
    assert stages == pytest.approx(behind.first_token_ms, rel=0.2)


@contextlib.asynccontextmanager
async def collector():
    """Gives an OTLP endpoint, and a list that gains (service, span)."""
    spans = []
    server = grpc.aio.server()

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        async def Export(self, batch, context):
            for source in batch.resource_spans:
                name = next(
                    each.value.string_value for each in source.resource.attributes if each.key == "service.name"
                )
                spans.extend((name, span) for scope in source.scope_spans for span in scope.spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    yield f"http://127.0.0.1:{port}", spans
    await server.stop(None)


async def test_one_id_and_one_trace_run_through_all_three_services(tiny_vlm, usage_log, monkeypatch):
    trace_id = "4b" * 16
    headers = {"X-Request-Id": "order-17"}
    async with collector() as (endpoint, spans):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
        async with running_llm(tiny_vlm) as llm, running_gateway(llm.address) as http:
            headers["traceparent"] = f"00-{trace_id}-{'01' * 8}-01"
            response = await http.post(
                CHAT, json=body("secret", noise(0), stream=True, request_id="other"), headers=headers
            )
            await http.get("/health")
    assert response.headers["x-request-id"] == "order-17" and events(response)[0]["id"] == "chatcmpl-order-17"
    assert (usage_log()[0]["request_id"], usage_log()[0]["trace_id"]) == ("order-17", trace_id)
    names = {span.span_id: span.name for _, span in spans}
    assert {(service[9:], names.get(span.parent_span_id), span.name) for service, span in spans} == {
        ("gateway", None, f"POST {CHAT}"),
        ("gateway", f"POST {CHAT}", "fetch"),
        ("llm", f"POST {CHAT}", "Generate"),
        *(("llm", "Generate", stage) for stage in ("preprocess", "queue", "prefill", "decode")),
        ("encoder", "Generate", "Encode"),
        *(("encoder", "Encode", stage) for stage in ("decode media", "encode rows")),
    }
    assert {span.trace_id.hex() for _, span in spans} == {trace_id}
    assert str(spans).count("order-17") == 3 and "secret" not in str(spans)


async def test_every_response_has_an_id(tiny_llama):
    async with running_llm(tiny_llama) as llm, running_gateway(llm.address, api_key=("k",)) as http:
        for offered in (b"", b"a b", b"x" * 200, b"\xe9"):
            response = await http.post(CHAT, headers={"X-Request-Id": offered})
            assert response.status_code == 401 and len(response.headers["x-request-id"]) == 32


async def test_detokenize_undoes_tokenize(tiny_llama):
    async with running_llm(tiny_llama) as llm, running_gateway(llm.address) as http:
        text = "<|im_start|>the cät 猫"
        tokens = (await http.post("/tokenize", json={"prompt": text})).json()["tokens"]
        assert (await http.post("/detokenize", json={"tokens": tokens})).json() == {"prompt": text}
        for bad in ([10**6], [-1], [1] * 5000, "a"):
            assert error_of(await http.post("/detokenize", json={"tokens": bad}), 400)["param"].startswith("tokens")


@pytest.mark.parametrize("service", ["gateway", "llm", "encoder"])
async def test_queued_bytes_are_bounded(tiny_vlm, service, monkeypatch):
    bounds = {name: {"max_queued_bytes": 10_000} if name == service else {} for name in ("gateway", "llm", "encoder")}
    async with (
        running_llm(tiny_vlm, bounds["encoder"], **bounds["llm"]) as llm,
        running_gateway(llm.address, **bounds["gateway"]) as http,
    ):
        gate = TowerGate(monkeypatch)
        first = asyncio.ensure_future(http.post(CHAT, json=body(noise(0))))  # Over the bound, but alone.
        await eventually(lambda: gate.started)
        second = await http.post(CHAT, json=body(noise(1)))
        assert "--max-queued-bytes" in error_of(second, 429)["message"] and second.headers["retry-after"]
        assert (await http.get("/health")).status_code == 200
        gate.let()
        assert (await first).status_code == 200

        async def room_again():
            return (await http.post(CHAT, json=body(noise(1)))).status_code == 200

        await eventually(room_again)


async def test_a_tile_that_runs_out_of_memory_fails_only_its_own_request(tiny_vlm, monkeypatch):
    async with running_llm(tiny_vlm) as llm:
        real_run = Idefics3Tower.run
        batches = []

        def run(tower, tiles, wanted):
            batches.append(len(tiles))
            if any((tile == ord("a")).all() for tile in tiles):
                raise MemoryError
            return real_run(tower, tiles, wanted)

        monkeypatch.setattr(Idefics3Tower, "run", run)
        gate = TowerGate(monkeypatch)
        calls = [asyncio.ensure_future(llm.generate(request(noise(0), low=True)))]
        await eventually(lambda: gate.started)
        calls += [asyncio.ensure_future(llm.generate(request(each, low=True))) for each in (noise(1), b"P5 1 1 255 a")]
        async with running_gateway(llm.address) as http:

            async def all_queued():
                return (await scrape(http))("encoder_queue_tiles") >= 3

            await eventually(all_queued)
        gate.let()
        assert type(await refusal(calls.pop())) is errors.RequestError
        assert [len((await call).tokens) for call in calls] == [8, 8]
        assert batches == [1, 2, 1, 1, 1]  # The last is a blank tile, which shows that the tower still works.
