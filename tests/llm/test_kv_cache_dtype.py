"""--kv-cache-dtype in whole decoders and in the running service. The kernels' own tests check the rounding."""

import logging

import pytest
import torch

from support.backends import backends, make_kernels
from support.calls import read_choices, request
from support.decoders import TOKENS, chunk, is_fused, load_decoder, logits_of, on_ranks, with_tensors
from support.plans import planned
from support.rest import running_gateway
from support.stack import running_llm
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.settings import LlmSettings
from triptych_kernels import CannotLoad, LayerSequence
from triptych_llm.worker.loader import build_decoder
from triptych_llm.worker.model_runner import ModelRunner

FP8 = torch.float8_e4m3fn
LAYER = "model.layers.1.self_attn"

# Full, windowed, shared and cross-attention, and recurrent state.
KINDS = ["llama", "gemma3", "gemma4", "mllama", "whisper", "qwen3.5"]


def fp8_kernels(backend="reference-float32"):
    return make_kernels(backend, kv_dtype=FP8)


def distance(logits, exact):
    return float((logits.cpu() - exact).norm() / exact.norm())


def with_scales(folder, copy, scales):
    return with_tensors(folder, copy, lambda tensors: tensors.update({n: torch.tensor(x) for n, x in scales.items()}))


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_scale": [0.5], "v_scale": [0.25]}, (0.5, 0.25)),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}, (0.5, 0.25)),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 0.25}, (0.5, 0.25)),
        ({"kv_scale": 0.5}, (0.5, 0.5)),
        ({"attn.v_scale": [[0.125], [0.25]]}, (1, 0.25)),
    ],
)
def test_a_checkpoints_scales_reach_their_own_layers_cache(tiny_llama, tmp_path, scales, expected):
    folder = with_scales(tiny_llama, tmp_path / "scaled", {f"{LAYER}.{name}": x for name, x in scales.items()})
    caches = ModelRunner(load_decoder(folder, fp8_kernels()), 1, 16).kv_cache.by_layer
    found = {layer.layer: (cache.key_scale, cache.value_scale) for layer, cache in caches.items()}
    assert found == dict.fromkeys(found, (1, 1)) | {1: expected}


def test_cross_attention_has_scales_of_its_own(tiny, tmp_path):
    scales = {"model.decoder.layers.0.encoder_attn.k_scale": 0.5, "model.encoder.layers.0.self_attn.k_scale": 0.25}
    decoder = load_decoder(with_scales(tiny("whisper"), tmp_path / "scaled", scales), fp8_kernels())
    assert decoder.kv_scales == {decoder.cache_spec.cross_layers[0]: (0.5, 1)}


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.nan, torch.inf])
def test_a_scale_that_would_spoil_every_answer_is_refused(tiny_llama, tmp_path, scale):
    with pytest.raises(CannotLoad, match=f"{LAYER}.k_scale must be a positive number"):
        load_decoder(with_scales(tiny_llama, tmp_path / "scaled", {f"{LAYER}.k_scale": scale}), fp8_kernels())


@pytest.mark.parametrize(("bias", "name", "warns"), [(-170, "fp8", True), (-170, "bfloat16", False), (9, "fp8", False)])
def test_keys_with_a_bias_that_fp8_cannot_carry_are_warned_of(tiny, tmp_path, caplog, bias, name, warns):
    def add_bias(tensors):
        tensors[f"{LAYER}.k_proj.bias"][3] = bias

    folder = with_tensors(tiny("qwen2"), tmp_path / "biased", add_bias)
    build_decoder(LlmSettings(device="cpu", kv_cache_dtype=name), Checkpoint("tiny", folder), [])
    assert (f"{LAYER}.k_proj.bias reaches 170" in caplog.text) == ("16-bit KV cache" in caplog.text) == warns


@pytest.mark.parametrize("backend", [*backends(slow=("cpu", "interpreted")), "reference-float32"])
def test_scales_save_keys_and_values_that_fp8_would_lose(tiny_llama, tmp_path, backend):
    def out_of_range(tensors):
        """The same function, with keys that are too large and values that are too small."""
        for module, factor in (("q", 2**-10), ("k", 2**10), ("v", 2**-10), ("o", 2**10)):
            tensors[f"{LAYER}.{module}_proj.weight"] *= factor

    moved = with_tensors(tiny_llama, tmp_path / "moved", out_of_range)
    scaled = with_scales(moved, tmp_path / "scaled", {f"{LAYER}.k_scale": 2.0**10, f"{LAYER}.v_scale": 2.0**-10})
    expected, lost, saved = (
        logits_of(load_decoder(each, fp8_kernels(backend))) for each in (tiny_llama, moved, scaled)
    )
    assert distance(saved, expected.cpu()) < distance(lost, expected.cpu()) / 5


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize(("kv_dtype", "most"), [(torch.float16, 0.005), (torch.bfloat16, 0.04), (FP8, 0.5)], ids=str)
def test_every_kind_of_layer_rounds_as_the_twin_does_fused_or_not(tiny, family, kv_dtype, most):
    exact = logits_of(load_decoder(tiny(family), make_kernels("reference-float32")))
    twin = logits_of(load_decoder(tiny(family), make_kernels("reference-float32", kv_dtype=kv_dtype)))
    decoder = load_decoder(tiny(family), make_kernels("cpu", kv_dtype=kv_dtype))
    logits = logits_of(decoder)
    assert 1e-5 < distance(logits, exact) < most
    assert distance(logits, twin) < distance(twin, exact) / 2  # A last bit may tip some key's rounding.
    if family in ("llama", "gemma3", "qwen3.5"):
        assert all(is_fused(decoder))
        decoder.run_layers = LayerSequence(decoder.layers)
        assert torch.equal(logits_of(decoder), logits)


@pytest.mark.parametrize("backend", [*backends(slow=("cpu", "interpreted")), "reference-float32"])
def test_a_copy_of_an_fp8_block_serves_as_the_block(tiny_llama, backend):
    runner = ModelRunner(load_decoder(tiny_llama, fp8_kernels(backend)), 4, 16)
    runner.kv_cache.clear(range(4), [])
    runner.execute([chunk(0, TOKENS[:20], [0, 1])])
    runner.kv_cache.copy([0, 1], [3, 2])
    own, copied = (runner.execute([chunk(20, TOKENS[20:21], blocks)]) for blocks in ([0, 1], [3, 2]))
    assert torch.equal(own, copied)


def test_ranks_round_as_one_does(tiny_llama, tmp_path):
    folder = with_scales(tiny_llama, tmp_path / "scaled", {f"{LAYER}.k_scale": 0.003, f"{LAYER}.v_scale": 0.003})
    exact = logits_of(load_decoder(tiny_llama, make_kernels("reference-float32")))
    alone = logits_of(load_decoder(folder, fp8_kernels()))
    for logits in on_ranks(2, lambda parallel: logits_of(load_decoder(folder, fp8_kernels(), parallel=parallel))):
        assert distance(logits, alone) < distance(alone, exact) / 10


@pytest.mark.slow
@pytest.mark.parametrize(("family", "name"), [("llama", "fp8"), ("gemma3", "bfloat16"), ("qwen3.5", "float16")])
async def test_a_service_holds_what_was_planned_and_its_prefix_cache_changes_no_answer(tiny, caplog, family, name):
    plan = planned(tiny(family), f"--device cpu --kv-cache-memory 4MiB --kv-cache-dtype {name}")
    assert (
        plan["kv_cache_tokens"] > 1.9 * planned(tiny(family), "--device cpu --kv-cache-memory 4MiB")["kv_cache_tokens"]
    )
    caplog.set_level(logging.INFO, "triptych_llm")
    settings = {"kv_cache_memory": 4 << 20, "kv_cache_dtype": name}
    async with running_llm(tiny(family), **settings) as llm, running_gateway(llm.address) as http:
        question = request("a long question " * 30, max_tokens=8, n=2, top_logprobs=2)
        first, second = [await read_choices(llm.stub.Generate(question)) for _ in range(2)]
        live = (await http.get("/v1/capacity?prompt_tokens=9&output_tokens=9")).json()
        assert live["kv_cache_tokens"] == plan["kv_cache_tokens"]
        metrics = (await http.get("/metrics")).text
    cold, warm = (each.finished.usage.prompt_tokens_details.cached_tokens for each in (first, second))
    assert warm > cold
    assert first.choices[0].logprobs and all(each.logprobs == first.choices[0].logprobs for each in second.choices)
    assert f"KV cache of {plan['kv_cache_tokens']} in {name}" in caplog.text
    info = next(line for line in metrics.splitlines() if line.startswith("triptych:cache_config_info"))
    assert f'cache_dtype="{name}"' in info and f'num_gpu_blocks="{plan["kv_cache_blocks"]}"' in info
