"""`triptych plan` on real models' configs."""

import pytest

from support.plans import (
    AWQ,
    LLAMA_VISION_11B,
    LLAMA_VISION_90B,
    QWEN2_7B,
    QWEN2_AUDIO_7B,
    RELEASES,
    config_folder,
    planned,
    run_plan,
)
from triptych_common.settings import GIB, MIB
from triptych_llm.serving.capacity.planning.cards import CARDS, card_named

QWEN2_7B_PARAMETERS = 7_615_616_512
QWEN2_7B_TABLE = 152064 * 3584


@pytest.fixture
def folder(tmp_path):
    return lambda config: config_folder(tmp_path, config)


def test_the_figures_that_vllm_logs_for_qwen2_audio(folder):
    model = folder(QWEN2_AUDIO_7B)
    result = planned(model, "--kv-cache-memory 26.08GiB --prompt-tokens 7442 --audio-seconds 10 --output-tokens 500")
    assert (result["kv_cache_blocks"], result["kv_cache_requests"], result["encoder_tokens"]) == (3338, 6.52, 250)
    assert (result["max_concurrent_requests"], result["limited_by"]) == (6, "kv_cache")
    assert "6, limited by the KV cache" in run_plan(model, "--kv-cache-memory 26.08GiB --prompt-tokens 8000").printed


def test_a_narrower_cache_holds_more_and_is_advised_where_that_helps(folder):
    model = folder(QWEN2_7B)
    line = "--device cpu --kv-cache-memory 448MiB --prompt-tokens 2048"  # 4096 tokens in float32.
    for name, times in (("auto", 1), ("bfloat16", 2), ("fp8_e4m3", 4)):
        result = planned(model, f"{line} --kv-cache-dtype {name}")
        assert (result["kv_cache_tokens"], result["max_concurrent_requests"]) == (4096 * times, 2 * times)
        assert (result["kv_bytes_per_token"], result["kv_cache_bytes"]) == (112 * 1024 // times, 448 * MIB)
    assert (result["dtype"], result["kv_cache_dtype"], result["narrower_kv_caches"]) == ("float32", "fp8", [])
    assert "448 MiB of fp8: 1024 blocks" in run_plan(model, f"{line} --kv-cache-dtype fp8").printed
    assert "4 with --kv-cache-dtype float16, 8 with --kv-cache-dtype fp8" in run_plan(model, line).printed
    assert "to fit more" not in run_plan(model, f"{line} --max-num-seqs 2").printed
    too_long = planned(model, f"{line} --output-tokens 9000")
    assert too_long["max_concurrent_requests"] == 0
    assert too_long["narrower_kv_caches"] == [{"kv_cache_dtype": "fp8", "max_concurrent_requests": 1}]
    for context, ending in ((8192, "use --kv-cache-dtype float16"), (8193, "fp8"), (16385, "raise --kv-cache-memory")):
        assert run_plan(model, f"{line} --max-model-len {context}").error.endswith(ending)


def test_a_narrower_cache_shrinks_windows_and_reading_but_no_recurrent_state(folder):
    def both(release, line=""):
        return [planned(folder(RELEASES[release]), f"--gpu H100 {line} --kv-cache-dtype {n}") for n in ("auto", "fp8")]

    wide, narrow = both("Gemma-3-27B", "--prompt-tokens 30000")
    assert wide["windows"][0]["kv_bytes_per_token"] == 2 * narrow["windows"][0]["kv_bytes_per_token"]
    assert wide["estimate"]["tokens_per_second_alone"] < narrow["estimate"]["tokens_per_second_alone"]
    wide, narrow = both("Qwen3.5-27B")
    assert wide["recurrent_state"] == narrow["recurrent_state"]
    assert narrow["kv_cache_tokens"] == pytest.approx(2 * wide["kv_cache_tokens"], abs=16)


def test_only_real_tiles_are_planned(folder):
    for size, tokens in (("1920x1080", 6404), ("640x480", 3202), ("500x500", 1601)):
        line = f"--gpu-memory 80GiB --prompt-tokens 18 --images 1 --image-size {size}"
        result = planned(folder(LLAMA_VISION_11B), line)
        assert (result["encoder_tokens"], result["blocks_per_request"]) == (tokens, -(-tokens // 64) + 2)
    assert (result["kv_bytes_per_token"], result["kv_bytes_per_cross_attention_row"]) == (128 << 10, 32 << 10)


def test_a_plan_shrinks_images_to_the_kv_cache_as_a_request_would(folder):
    """There are 100 blocks, and four tiles take 101."""
    line = "--kv-cache-memory 200MiB --prompt-tokens 18 --images 1 --image-size 1600x1000 --min-output-tokens 14"
    result = planned(folder(LLAMA_VISION_11B), line)
    assert (result["encoder_tokens"], result["max_concurrent_requests"]) == (3202, 1)


def test_what_else_limits_it(folder):
    for line, requests, limit in [
        ("--prompt-tokens 10 --max-num-seqs 40", 40, "max_num_seqs"),
        ("--prompt-tokens 8000 --output-tokens 500", 0, "max_model_len"),
        ("--audio-seconds 60 --max-mm-tokens 1000", 0, "max_mm_tokens"),
    ]:
        result = planned(folder(QWEN2_AUDIO_7B), f"--gpu-memory 80GiB {line}")
        assert (result["max_concurrent_requests"], result["limited_by"]) == (requests, limit)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "give --gpu, --gpu-memory"),
        ("--device cpu --images 1", "takes no image"),
        ("--device cpu --video-seconds 5 --video-fps 1", "takes no video"),
        ("--device cpu --video-fps 1", "a video needs a length"),
        ("--gpu-memory 80", "give a unit, as in 80GiB"),
        ("--device cpu --gpu H100", "--device cpu uses none"),
        ("--gpu H100 -tp 8", "may be 1, 2, 4, 28"),
        ("--gpu H100 -tp 4 --nnodes 3", "multiple of --nnodes 3"),
        ("--gpu H300", "one of V100-16GB, V100-32GB, T4"),
        ("--gpu a100", "expected A100-40GB or A100-80GB"),
        ("--gpu V100-32GB --dtype bfloat16", "V100-32GB has no bfloat16"),
        ("--gpu H100 --quantization awq", "has float weights"),
        ("--gpu L4 --gpu-memory 19GiB --max-model-len 32768", "or use -tp 2"),
        ("--gpu L4 --gpu-memory 19GiB --max-model-len 20000", "or use --kv-cache-dtype fp8 or -tp 2"),
        ("--gpu A100-40GB --gpu-memory 19GiB --max-model-len 20000", "or use -tp 2"),
        ("--gpu A100-40GB --kv-cache-dtype fp8", "no FP8 on an Ampere card, which A100-40GB is"),
    ],
)
def test_what_cannot_be_planned(folder, line, cause):
    printed, error = run_plan(folder(QWEN2_7B), line)
    assert not printed and cause in error


def test_cards_by_the_names_that_people_give_them():
    spellings = {
        "H100": ["h100", "H100 SXM", "NVIDIA H100 80GB HBM3", "h100-sxm5-80gb"],
        "H100-PCIe": ["NVIDIA H100 PCIe", "h100_pcie"],
        "V100-32GB": ["Tesla V100-SXM2-32GB", "v100 32g", "V100-32GiB"],
        "A100-80GB": ["NVIDIA A100-SXM4-80GB", "a100 80 gb"],
        "A10G": ["a10g"],
        "RTX-4090": ["4090", "NVIDIA GeForce RTX 4090", "rtx4090"],
    }
    for name, texts in spellings.items():
        assert {card_named(text).name for text in texts} == {name}
    assert [card_named(card.name) for card in CARDS] == list(CARDS)


def test_llama_90b_on_eight_cards(folder):
    result = planned(folder(LLAMA_VISION_90B), "-tp 8 --gpu H100 --images 1 --prompt-tokens 8000")
    first, *others = result["devices"]
    assert [each["device"] for each in result["devices"]] == [f"cuda:{number}" for number in range(8)]
    assert 87.5e9 < sum(each["decoder_weight_bytes"] for each in result["devices"]) / 2 < 88e9
    assert first["tower_weight_bytes"] > GIB and not any(each["tower_weight_bytes"] for each in others)
    assert result["kv_bytes_per_token"] == 80 * 2 * 128 * 2  # One KV head of each layer with self-attention.
    assert {each["kv_cache_bytes"] for each in result["devices"]} == {result["kv_cache_bytes"]}
    assert 0 <= 0.9 * result["gpu_memory_bytes"] - first["total_bytes"] < 16 * result["kv_bytes_per_token"]
    assert result["max_concurrent_requests"] == result["kv_cache_blocks"] // (500 + 101)


def test_the_encoder_may_leave_the_first_card(folder):
    def devices(line):
        result = planned(folder(LLAMA_VISION_11B), f"-tp 2 --gpu L40S {line}")
        (host,) = (each for each in result["devices"] if each["tower_weight_bytes"])
        return result["kv_cache_blocks"], host["device"], host["rank"]

    blocks, *host = devices("")
    assert host == ["cuda:0", 0] and devices("--encoder-device cuda:1")[1:] == ("cuda:1", 1)
    more_blocks, *host = devices("--encoder-device cpu")
    assert more_blocks > blocks and host == ["cpu", None]
    assert devices("--encoder-device cuda:2") == (more_blocks, "cuda:2", None)


def test_kv_heads_are_repeated_across_machines(folder):
    result = planned(folder(QWEN2_7B), "-tp 28 --nnodes 4 --gpu T4 --kv-cache-memory 1GiB")
    assert result["kv_bytes_per_token"] == 28 * 2 * 128 * 2 and GIB - (1 << 20) < result["kv_cache_bytes"] <= GIB
    assert [(each["node"], each["device"]) for each in result["devices"][6:8]] == [(0, "cuda:6"), (1, "cuda:0")]


def test_weights_that_do_not_fit_are_planned_and_refused(folder):
    result, error = run_plan(folder(LLAMA_VISION_90B), "--gpu H100 --images 1 --json")
    assert (result["max_concurrent_requests"], result["limited_by"], result["weights_fit"]) == (0, "weights", False)
    assert (result["encoder_tokens"], result["estimate"], result["smallest_tensor_parallel_size"]) == (6404, None, 4)
    assert error.endswith("the smallest that would fit is -tp 4")


def test_what_helps_weights_that_do_not_fit(folder):
    model = folder(QWEN2_7B)
    table, error = run_plan(model, "--gpu T4 --gpu-memory 8GiB")
    assert "limited by the weights" in table and error.endswith("-tp 4")  # 3 does not divide.
    assert run_plan(model, "--gpu L4 --kv-cache-memory 8GiB").error.endswith("-tp 2")
    error = run_plan(model, "--gpu-memory 2GiB").error
    assert "no -tp would fit" in error and "--quantization int8" in error


def test_quantized_weights_leave_the_table_the_head_and_the_tower(folder):
    float_bytes = planned(folder(QWEN2_7B), "--gpu L4")["decoder_weight_bytes"]
    assert float_bytes == 2 * QWEN2_7B_PARAMETERS
    result = planned(folder(QWEN2_7B | AWQ), "--gpu L4 --quantization awq")
    share = (result["decoder_weight_bytes"] - 4 * QWEN2_7B_TABLE) / (float_bytes - 4 * QWEN2_7B_TABLE)
    assert result["quantization"] == "awq" and 0.25 < share < 0.27

    plain, quantized = (planned(folder(config), "--gpu H100") for config in (QWEN2_AUDIO_7B, QWEN2_AUDIO_7B | AWQ))
    assert quantized["tower_weight_bytes"] == plain["tower_weight_bytes"]
    assert quantized["kv_cache_blocks"] > plain["kv_cache_blocks"]


def test_adapters_to_come_take_their_slots_from_the_cache(folder):
    model = folder(QWEN2_7B)
    line = "--gpu L4 --max-loras 4 --max-lora-rank 8"
    plain, adapted = planned(model, "--gpu L4"), planned(model, line)
    assert adapted["adapter_bytes"] == 4 * 20_185_088 * 2  # The trainable parameters that peft counts at rank 8.
    assert plain["kv_cache_bytes"] - adapted["kv_cache_bytes"] == pytest.approx(adapted["adapter_bytes"], rel=0.01)
    assert "4 of rank 8" in run_plan(model, line).printed and "adapters" not in run_plan(model, "--gpu L4").printed


def test_the_estimate_lies_under_the_cards_limits(folder):
    def speeds(line, config=QWEN2_7B):
        estimate = planned(folder(config), line)["estimate"]
        return estimate["tokens_per_second_alone"], estimate["tokens_per_second_per_request"]

    read_bytes = 2 * (QWEN2_7B_PARAMETERS - QWEN2_7B_TABLE)
    alone, full = speeds("--gpu H100")
    assert 0.7 < alone / (3350e9 / read_bytes) < 1 and full < 989e12 / (256 * read_bytes)
    assert speeds("--gpu H100 --prompt-tokens 3000")[1] < full < alone
    assert 2.5 * alone < speeds("--gpu H100", QWEN2_7B | AWQ)[0] < 4 * alone
    assert speeds("--gpu H100 -tp 2 --nnodes 2")[0] < speeds("--gpu H100 -tp 2")[0] < 2 * alone
    assert speeds("--gpu L40S --images 1", LLAMA_VISION_11B)[0] < 0.85 * speeds("--gpu L40S", LLAMA_VISION_11B)[0]


def test_the_total_speed_counts_the_prompts(folder):
    def estimate(line):
        return planned(folder(QWEN2_7B), f"--gpu H100 {line}")["estimate"]

    short, long = (estimate(f"--prompt-tokens {tokens} --output-tokens 128") for tokens in (1, 2048))
    assert short["output_tokens_per_second"] == pytest.approx(256 * short["tokens_per_second_per_request"], rel=0.01)
    prompt_s = 128 / long["output_tokens_per_second"] - 128 / (256 * long["tokens_per_second_per_request"])
    assert prompt_s == pytest.approx(0.047, rel=0.1)  # As measured on that card.
    assert estimate("")["output_tokens_per_second"] is None


def test_an_estimate_needs_a_cards_name_and_says_what_it_is(folder):
    model = folder(QWEN2_7B)
    assert planned(model, "--gpu-memory 80GiB")["estimate"] is None
    note = planned(model, "--gpu H100")["estimate"]["note"]
    assert "estimate" in note and "not a measurement" in note and note in run_plan(model, "--gpu H100").printed


def test_an_old_card_is_planned_with_the_reference_kernels(folder):
    old, new = (planned(folder(QWEN2_7B), f"--gpu {card} --gpu-memory 32GiB") for card in ("V100-32GB", "RTX-3090"))
    assert (old["kernels"], old["dtype"], new["kernels"], new["dtype"]) == (
        "reference",
        "float16",
        "triton",
        "bfloat16",
    )
    assert old["kv_cache_blocks"] == new["kv_cache_blocks"]
    assert old["estimate"]["tokens_per_second_per_request"] < new["estimate"]["tokens_per_second_per_request"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "billions", "read_billions", "token_kib", "blocks"),
    [
        ("Qwen3.5-0.8B", 1.01, 0.75, 12, 407),
        ("Qwen3.5-27B", 26.90, 25.62, 64, 407),
        ("Qwen3.5-35B-A3B", 34.66, 2.92, 20, 407),
        ("Qwen3-30B-A3B", 30.53, 3.03, 96, 407),
        ("Gemma-3-27B", 28.42, 27.01, 80 + 416, 82 + 65),
        ("Gemma-4-E2B", 5.03, 2.28, 6 + 12, 204 + 33),
        ("Gemma-4-31B", 32.11, 30.70, 80 + 800, 41 + 65),
        ("Gemma-4-26B-A4B", 25.97, 3.82, 20 + 200, 41 + 65 + 10),
        ("Mistral-7B-v0.1", 7.24, 7.11, 128, 257),
        ("Mistral-Small-3.1", 23.57, 22.90, 160, 407),
        ("InternVL3-8B", 7.61, 7.07, 56, 407),
        ("Voxtral-Mini-3B", 4.01, 3.61, 120, 407),
    ],
)
def test_the_releases(folder, release, billions, read_billions, token_kib, blocks):
    """The decoder's parameters, a tied head's copy included, those that a token reads, and 6,500 tokens' blocks."""
    result = planned(folder(RELEASES[release]), "--gpu H100 --prompt-tokens 6000 --output-tokens 500")
    assert result["decoder_weight_bytes"] / 2e9 == pytest.approx(billions, abs=0.01)
    assert result["estimate"]["weight_bytes_read_alone"] / 2e9 == pytest.approx(read_billions, abs=0.01)
    assert (result["kv_bytes_per_token"], result["blocks_per_request"]) == (token_kib << 10, blocks)
    state_bytes = (state := result["recurrent_state"]) and state["bytes"] * state["slots"]
    token_bytes = result["kv_cache_tokens"] * result["kv_bytes_per_token"]
    assert 0.9 < token_bytes / (result["kv_cache_bytes"] - (state_bytes or 0)) <= 1


def test_windows_hold_a_context_beyond_the_caches_tokens(folder):
    model = folder(RELEASES["Gemma-3-27B"])
    result = planned(model, "--gpu H100 --images 1 --prompt-tokens 6000 --output-tokens 500")
    assert result["kv_cache_tokens"] < 30_000 and result["max_model_len"] == 131072
    assert (result["blocks_per_request"], result["blocks_per_prompt"]) == (85 + 65, 79 + 321)
    assert result["max_concurrent_requests"] == (result["kv_cache_blocks"] - 250) // 150
    assert result["windows"] == [{"tokens": 1024, "kv_bytes_per_token": 416 << 10}]
    small_steps = planned(model, "--gpu H100 --images 1 --prompt-tokens 6000 --max-num-batched-tokens 64")
    assert small_steps["blocks_per_prompt"] == 79 + (1024 + 256) // 16 + 1  # An image is never split.


def test_recurrent_states_share_the_caches_memory(folder):
    model = folder(RELEASES["Qwen3.5-0.8B"])
    result = planned(model, "--device cpu --prompt-tokens 100")
    state_bytes = 18 * 4 * (16 * 128 * 128 + 3 * 6144)
    assert result["recurrent_state"] == {"bytes": state_bytes, "slots": GIB // state_bytes, "max_requests": 40}
    assert 2 * GIB - MIB < result["kv_cache_bytes"] <= 2 * GIB
    table = run_plan(model, "--device cpu --prompt-tokens 100").printed
    assert "40, limited by the KV cache's recurrent states" in table and "the model takes 262144" in table
    assert "beside 2 recurrent states" in run_plan(model, "--device cpu --kv-cache-memory 30MiB").error


@pytest.mark.slow
def test_a_step_reads_more_experts_as_the_batch_grows(folder):
    model = folder(RELEASES["Qwen3-30B-A3B"])
    result = planned(model, "--gpu H100 --max-num-seqs 2")
    estimate = result["estimate"]
    assert result["experts"] == {"per_layer": 128, "per_token": 8, "weight_bytes": 54 * GIB}
    assert estimate["weight_bytes_read"] - estimate["weight_bytes_read_alone"] == 54 * GIB / 16 * 15 / 16
    quantized = planned(folder(RELEASES["Qwen3-30B-A3B"] | AWQ), "--gpu L4")
    assert 0.25 < quantized["experts"]["weight_bytes"] / (54 * GIB) < 0.27


def test_a_transcription_holds_one_window_but_its_budget_is_for_all(folder):
    model = folder(RELEASES["Voxtral-Mini-3B"])
    line = "--gpu H100 --audio-seconds 7200 --prompt-tokens 10 --output-tokens 24000 --transcription"
    result = planned(model, line)
    assert (result["audio_seconds"], result["encoder_tokens"], result["output_tokens"]) == (1800, 22500, 6000)
    assert run_plan(model, f"{line} --max-mm-tokens 30000").printed.count("0, limited by --max-mm-tokens")
