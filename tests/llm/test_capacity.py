"""How many requests fit in the running service, and whether a plan agrees."""

import asyncio

import pytest

from support import media, oracle
from support.calls import request
from support.decoders import cache_spec
from support.families import TABLE, every
from support.pictures import noise
from support.plans import planned
from support.rest import CHAT, body, error_of, running_gateway
from support.stack import Lockstep, refusal, running_llm
from triptych_kernels.weights import Weights
from triptych_llm.api import servicer


@pytest.mark.parametrize("family", every(chats=None))
async def test_a_plan_agrees_with_the_files_and_the_running_service(tiny, family):
    folder = tiny(family)
    takes = TABLE[family].media if TABLE[family].chats else ()
    extra = {"images": 2} if "image" in takes else {"audio_seconds": 3} if takes else {}
    workload = {"prompt_tokens": 40, "output_tokens": 60, **extra}
    line = " ".join(f"--{name} {value}" for name, value in workload.items())
    result = planned(folder, f"--device cpu --kv-cache-memory 4MiB --min-output-tokens 8 {line}")
    weights = Weights(folder.glob("*.safetensors"))
    held = [name for name in weights.names if not name.startswith("mtp.")]  # Nobody loads Qwen3.5's drafting head.
    if family.startswith("gemma4"):  # A plan leaves out its few buffers, and the keys' projections that nobody loads.
        held = [name for name, _ in oracle.model(folder).named_parameters()]
    if not any(name.endswith(("lm_head.weight", "proj_out.weight")) for name in held):  # A tied head is a copy.
        held += [name for name in held if name.endswith("embed_tokens.weight")]
    held += [name for name in held if name.endswith("linear_attn.conv1d.weight")]  # It is widened to float32.
    assert result["decoder_weight_bytes"] + result["tower_weight_bytes"] == sum(weights[n].nbytes for n in held)
    async with running_llm(folder, kv_cache_memory=4 << 20) as llm, running_gateway(llm.address) as http:
        live = (await http.get("/v1/capacity", params=workload)).json()
        assert await llm.is_idle()
    shared = live.keys() & result.keys()
    assert len(shared) == 5 and all(live[key] == result[key] for key in shared)
    assert live["tokens_per_second_per_request"] and live["first_token_ms"]  # test_forecast.py checks their values.


@pytest.mark.parametrize("family", every("video", quick=["qwen2-vl", "qwen3-vl"]))
async def test_a_planned_video_has_the_tokens_of_a_real_one(tiny, family):
    clip = media.video(0, width=100, height=60, frames=90, fps=30)
    async with running_llm(tiny(family)) as llm, running_gateway(llm.address) as http:
        for line, sampling in [("", {}), ("--video-fps 5", {"fps": 5}), ("--video-frames 9", {"num_frames": 9})]:
            reply = await http.post(CHAT, json=body(clip, max_tokens=1, media_io_kwargs={"video": sampling}))
            result = planned(
                tiny(family), f"--device cpu --prompt-tokens 9 --video-seconds 3 --video-size 100x60 {line}"
            )
            assert result["encoder_tokens"] == reply.json()["usage"]["prompt_tokens_details"]["video_tokens"]
    assert planned(tiny(family), "--device cpu --prompt-tokens 9 --video-frames 10")["video"]["frames"] == 10


@pytest.mark.parametrize(("family", "beyond"), [("qwen2-vl", 0), ("qwen2-vl", 1), ("mllama", 0), ("mllama", 1)])
async def test_that_many_run_without_preemption_and_one_more_does_not(tiny, family, beyond, monkeypatch):
    folder = tiny(family)
    memory = 50 * 16 * cache_spec(folder).token_bytes(4)
    async with (
        running_llm(folder, kv_cache_memory=memory, enable_prefix_caching=False) as llm,
        running_gateway(llm.address) as http,
    ):
        text = (await llm.count(request(noise(0)))).usage.prompt_tokens_details.text_tokens
        workload = {"prompt_tokens": text, "output_tokens": 100, "images": 1, "image_size": "90x60"}
        count = (await http.get("/v1/capacity", params=workload)).json()["max_concurrent_requests"] + beyond
        lockstep = Lockstep(monkeypatch, count)
        await asyncio.gather(*(llm.generate(request(noise(seed), max_tokens=100)) for seed in range(count)))
    assert lockstep.widest == count > 2 and bool(lockstep.preemptions) == bool(beyond)


slow = pytest.mark.slow
# A family, and its cache's memory in tokens that all layers keep.
KINDS = [
    pytest.param("mistral", 400, id="only windows"),
    pytest.param("gemma3", 900, id="some windows", marks=slow),
    pytest.param("gemma4", 900, id="shared KV", marks=slow),
    pytest.param("gemma4-moe", 900, id="different heads", marks=slow),
    pytest.param("qwen3.5", 2400, id="recurrent state", marks=slow),
    pytest.param("qwen3.5-moe-text", 1500, id="recurrent state and experts", marks=slow),
    pytest.param("qwen3-moe", 1200, id="experts", marks=slow),
    pytest.param("internvl", 1500, id="general tower", marks=slow),
]


@pytest.mark.parametrize(("family", "cache_tokens"), KINDS)
async def test_as_many_run_together_as_planned_whatever_the_layers_keep(tiny, family, cache_tokens, monkeypatch):
    """Requests that start together are not all at their worst at once, so each may need a block less for a window."""
    folder = tiny(family)
    memory = cache_tokens * cache_spec(folder).token_bytes(4)
    images = int("image" in TABLE[family].media)
    parts = [*[noise(0)] * images, "Count the sheep. " * 6]
    async with (
        running_llm(folder, kv_cache_memory=memory, max_num_batched_tokens=64) as llm,
        running_gateway(llm.address) as http,
    ):

        async def run_together(count):
            with monkeypatch.context() as patch:
                lockstep = Lockstep(patch, count)
                salts = (f"{count} {number}" for number in range(count))
                await asyncio.gather(*(llm.generate(request(*parts, max_tokens=output, cache_salt=s)) for s in salts))
            return lockstep.widest == count and not lockstep.preemptions

        usage = (await llm.count(request(*parts))).usage
        text = usage.prompt_tokens_details.text_tokens
        output = 96 + -usage.prompt_tokens % 16  # So that all are in their last block together.
        workload = {"prompt_tokens": text, "output_tokens": output, "images": images, "image_size": "90x60"}
        live = (await http.get("/v1/capacity", params=workload)).json()
        line = " ".join(f"--{name} {value}" for name, value in workload.items())
        result = planned(folder, f"--device cpu --kv-cache-memory {memory} --max-num-batched-tokens 64 {line}")
        assert all(live[key] == result[key] for key in live.keys() & result.keys())
        count = live["max_concurrent_requests"]
        assert count > 2 and live["limited_by"] == "kv_cache"
        too_many = 1 + result["kv_cache_blocks"] // (result["blocks_per_request"] - len(result["windows"]))
        assert await run_together(count) and not await run_together(too_many)
        assert result["windows"] or too_many == count + 1
        info = await llm.info()
    assert (info.max_model_len, info.kv_cache.total_blocks) == (result["max_model_len"], result["kv_cache_blocks"])
    assert info.kv_cache.total_states == (result["recurrent_state"] or {"slots": 0})["slots"]


async def test_short_requests_are_limited_by_recurrent_states_and_so_is_the_queue(tiny, monkeypatch):
    folder = tiny("qwen3.5-text")
    memory = 4 * cache_spec(folder).state_bytes + 512 * cache_spec(folder).token_bytes(4)
    async with (
        running_llm(folder, kv_cache_memory=memory, max_model_len=512, max_num_queued_reqs=9) as llm,
        running_gateway(llm.address) as http,
    ):
        live = (await http.get("/v1/capacity", params={"prompt_tokens": 20, "output_tokens": 8})).json()
        assert live["max_concurrent_requests"] == (await llm.info()).kv_cache.max_running_states == 3
        lockstep = Lockstep(monkeypatch, 4)
        await asyncio.gather(*(llm.generate(request("Hi", cache_salt=str(number))) for number in range(4)))
        assert lockstep.widest == 3 and not lockstep.preemptions

        # Requests that are still being prepared count as waiting once the three places are taken.
        gate = asyncio.Event()
        read_request = servicer.LlmServicer._read_request

        async def slowly(*arguments):
            await gate.wait()
            return await read_request(*arguments)

        monkeypatch.setattr(servicer.LlmServicer, "_read_request", slowly)
        calls = [asyncio.ensure_future(llm.generate(request("Hi"))) for _ in range(3 + 9 + 1)]
        (refused,), admitted = await asyncio.wait(calls, timeout=30, return_when=asyncio.FIRST_COMPLETED)
        for call in admitted:
            call.cancel()
        await asyncio.wait(admitted)
        assert "9 requests are waiting" in (await refusal(refused)).message


@slow
@pytest.mark.parametrize("family", ["qwen3-asr", "voxtral"])
async def test_a_chat_models_transcription_is_planned_as_one_window(tiny, family):
    async with running_llm(tiny(family), max_model_len=2000) as llm, running_gateway(llm.address) as http:
        workload = {"prompt_tokens": 12, "output_tokens": 9000, "audio_seconds": 3600}
        chat = (await http.get("/v1/capacity", params=workload)).json()
        heard = (await http.get("/v1/capacity", params=workload | {"transcription": True})).json()
    assert (chat["max_concurrent_requests"], chat["limited_by"]) == (0, "max_model_len")
    assert heard["max_concurrent_requests"] > 0 and 500 < heard["encoder_tokens"] < 1000


async def test_questions_with_no_answer(tiny_llama):
    async with running_llm(tiny_llama) as llm, running_gateway(llm.address) as http:

        async def ask(**query):
            return await http.get("/v1/capacity", params={"prompt_tokens": 10, "output_tokens": 10} | query)

        for name, value in {
            "prompt_tokens": 0,
            "output_tokens": "x",
            "images": 1,
            "image_size": "big",
            "audio_seconds": "nan",
            "transcription": True,
        }.items():
            assert error_of(await ask(**{name: value}), 400)["param"] == name
        assert error_of(await ask(model="other"), 404) and error_of(await http.get("/v1/capacity"), 400)
        none = (await ask(prompt_tokens=5000)).json()
    assert (none["max_concurrent_requests"], none["limited_by"], none["first_token_ms"]) == (0, "max_model_len", None)
