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
from support.stack import Lockstep, running_llm
from triptych_kernels.weights import Weights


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
        }.items():
            assert error_of(await ask(**{name: value}), 400)["param"] == name
        assert error_of(await ask(model="other"), 404) and error_of(await http.get("/v1/capacity"), 400)
        none = (await ask(prompt_tokens=5000)).json()
    assert (none["max_concurrent_requests"], none["limited_by"], none["first_token_ms"]) == (0, "max_model_len", None)
