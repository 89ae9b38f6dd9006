"""How many requests fit: from a config, and in the running service."""

import asyncio
import json
import shlex

import pytest

from support import media
from support.calls import request
from support.decoders import cache_spec
from support.pictures import noise
from support.rest import error_of, running_gateway
from support.stack import Lockstep, running_llm
from triptych_cli import main, plan
from triptych_common.errors import StartupError
from triptych_kernels.weights import Weights

QWEN2_AUDIO_7B = {
    "architectures": ["Qwen2AudioForConditionalGeneration"],
    "model_type": "qwen2_audio",
    "text_config": {"model_type": "qwen2", "intermediate_size": 11008, "max_position_embeddings": 8192},
}
LLAMA_VISION_11B = {
    "architectures": ["MllamaForConditionalGeneration"],
    "model_type": "mllama",
    "vision_config": {"image_size": 560},
}


@pytest.fixture
def planned(tmp_path, capsys):
    def run(model, line):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model))
        plan.run(main.parse(["plan", str(tmp_path if isinstance(model, dict) else model), *shlex.split(line)]))
        return json.loads(text) if (text := capsys.readouterr().out).startswith("{") else text

    return run


def test_the_figures_that_vllm_logs_for_qwen2_audio(planned):
    result = planned(
        QWEN2_AUDIO_7B, "--kv-cache-memory 26.08GiB --prompt-tokens 7442 --audio-seconds 10 --output-tokens 500 --json"
    )
    assert (result["kv_cache_blocks"], result["kv_cache_requests"], result["encoder_tokens"]) == (3338, 6.52, 250)
    assert (result["max_concurrent_requests"], result["limited_by"]) == (6, "kv_cache")
    assert "6, limited by the KV cache" in planned(QWEN2_AUDIO_7B, "--kv-cache-memory 26.08GiB --prompt-tokens 8000")


def test_only_real_tiles_are_planned(planned):
    for size, tokens in (("1920x1080", 6404), ("640x480", 3202), ("500x500", 1601)):
        result = planned(
            LLAMA_VISION_11B, f"--gpu-memory 80GiB --prompt-tokens 18 --images 1 --image-size {size} --json"
        )
        assert (result["encoder_tokens"], result["blocks_per_request"]) == (tokens, -(-tokens // 64) + 2)
    assert (result["kv_bytes_per_token"], result["kv_bytes_per_cross_attention_row"]) == (128 << 10, 32 << 10)


def test_a_plan_shrinks_images_to_the_kv_cache_as_a_request_would(planned):
    """There are 100 blocks, and four tiles take 101."""
    line = "--kv-cache-memory 200MiB --prompt-tokens 18 --images 1 --image-size 1600x1000 --min-output-tokens 14 --json"
    result = planned(LLAMA_VISION_11B, line)
    assert (result["encoder_tokens"], result["max_concurrent_requests"]) == (3202, 1)


def test_what_else_limits_it(planned):
    for line, requests, limit in [
        ("--gpu-memory 80GiB --prompt-tokens 10 --max-num-seqs 40", 40, "max_num_seqs"),
        ("--gpu-memory 80GiB --prompt-tokens 8000 --output-tokens 500", 0, "max_model_len"),
        ("--gpu-memory 80GiB --audio-seconds 60 --max-mm-tokens 1000", 0, "max_mm_tokens"),
        ("--gpu-memory 16GiB", 0, "weights"),
    ]:
        result = planned(QWEN2_AUDIO_7B, line + " --json")
        assert (result["max_concurrent_requests"], result["limited_by"]) == (requests, limit)
    for line, cause in (("", "--gpu-memory"), ("--device cpu --images 1", "takes no image")):
        with pytest.raises(StartupError, match=cause):
            planned(QWEN2_AUDIO_7B, line)


@pytest.mark.parametrize("family", [*media.CHAT_FAMILIES, "whisper", "llama"])
async def test_a_plan_agrees_with_the_files_and_the_running_service(tiny, family, planned):
    folder = tiny(family)
    extra = {"qwen2-audio": {"audio_seconds": 3}, "whisper": {}, "llama": {}}.get(family, {"images": 2})
    workload = {"prompt_tokens": 40, "output_tokens": 60, **extra}
    line = " ".join(f"--{name} {value}" for name, value in workload.items())
    result = planned(folder, f"--device cpu --kv-cache-memory 4MiB --min-output-tokens 8 --json {line}")
    weights = Weights(folder.glob("*.safetensors"))
    held = [*weights.names]
    if not any(name.endswith(("lm_head.weight", "proj_out.weight")) for name in held):  # A tied head is a copy.
        held += [name for name in held if name.endswith("embed_tokens.weight")]
    assert result["decoder_weight_bytes"] + result["tower_weight_bytes"] == sum(weights[n].nbytes for n in held)
    async with running_llm(folder, kv_cache_memory=4 << 20) as llm, running_gateway(llm.address) as http:
        live = (await http.get("/v1/capacity", params=workload)).json()
        assert await llm.is_idle()
    shared = live.keys() & result.keys()
    assert len(shared) == 5 and all(live[key] == result[key] for key in shared)
    assert live["tokens_per_second_per_request"] and live["first_token_ms"]  # test_forecast.py checks their values.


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
