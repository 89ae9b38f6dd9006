"""What Qwen3.5 needs beyond the checks that every family gets."""

import itertools
import shutil

import pytest
import torch
import transformers

from support import oracle
from support.adapters import oracle_with, read_adapters, write_adapter
from support.backends import TWIN, assert_close, make_kernels
from support.decoders import (
    TOKENS,
    EmptyWeights,
    chunk,
    expected_logits,
    is_fused,
    load_decoder,
    logits_of,
    on_ranks,
    with_tensors,
)
from support.quantized import edit_config, quantize
from triptych_common.models.families import FAMILIES
from triptych_kernels import CannotLoad, LayerSequence
from triptych_llm import models
from triptych_llm.layers.adapters import DecoderAdapters
from triptych_llm.layers.parallel import TensorParallel
from triptych_llm.layers.scope import Scope
from triptych_llm.models.qwen3_5 import Qwen35
from triptych_llm.worker import model_runner
from triptych_llm.worker.model_runner import ModelRunner

slow = pytest.mark.slow

SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "linear_num_value_heads")
EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
RELEASES = {
    "0.8B": ("qwen3_5", (1024, 24, 8, 2, 16), {"intermediate_size": 3584}),
    "27B": ("qwen3_5", (5120, 64, 24, 4, 48), {"intermediate_size": 17408}),
    "35B-A3B": ("qwen3_5_moe", (2048, 40, 16, 2, 32), EXPERTS | {"shared_expert_intermediate_size": 512}),
}


def real_config(release, **changes):
    """Their other sizes are transformers' defaults."""
    model_type, sizes, mlp = RELEASES[release]
    text = dict(zip(SIZES, sizes, strict=True)) | mlp | changes
    return transformers.AutoConfig.for_model(model_type, text_config=text)


def with_settings(folder, copy, **settings):
    edit_config(shutil.copytree(folder, copy), lambda config: config.update(settings))
    return copy


@pytest.mark.parametrize("family", ["qwen3.5-text", pytest.param("qwen3.5-moe-text", marks=slow)])
def test_on_the_cpu_no_split_batch_or_fusion_changes_a_bit(tiny, family):
    decoder = load_decoder(tiny(family), make_kernels("cpu"))
    tokens = list(range(30, 130))
    runner = ModelRunner(decoder, 16, 16)
    whole = runner.execute([chunk(0, tokens, range(8))])
    for start, end in itertools.pairwise([0, 1, 3, 50, 51, 99, 100]):
        logits = runner.execute([chunk(0, TOKENS[:5], range(8)), chunk(start, tokens[start:end], range(8, 16))])
    assert torch.equal(logits[1:], whole)

    assert is_fused(decoder) == [True] or "moe" in family
    decoder.run_layers = LayerSequence(decoder.layers)
    assert torch.equal(runner.execute([chunk(0, tokens, range(8))]), whole)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
@slow
def test_each_tensor_of_the_tiny_decoder_matters(tiny, family):
    """Or the comparisons with transformers could not see it misused."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny(family), dtype=torch.float32)
    ids = torch.tensor([TOKENS])
    with torch.no_grad():
        expected = model(ids).logits
        for name, parameter in model.model.language_model.named_parameters():
            parameter.copy_(parameter.flip(-1))
            assert not torch.allclose(model(ids).logits, expected, atol=0.01), name
            parameter.copy_(parameter.flip(-1))


def test_the_documented_yarn_settings_turn_a_quarter_of_each_head(tiny, tmp_path):
    rope = transformers.AutoConfig.from_pretrained(tiny("qwen3.5-text")).rope_parameters
    rope |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    folder = with_settings(tiny("qwen3.5-text"), tmp_path / "yarn", rope_parameters=rope)
    assert not torch.allclose(expected_logits(folder), expected_logits(tiny("qwen3.5-text")), atol=0.01)
    assert_close(logits_of(load_decoder(folder, TWIN)), expected_logits(folder), torch.float32, slack=5)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"output_gate_type": "sigmoid"}, "output_gate_type = sigmoid"),
        ({"linear_allow_neg_eigval": True}, "linear_allow_neg_eigval"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "hidden_act"),
        ({"layer_types": ["linear_attention", "sliding_attention"] * 2}, "sliding_attention"),
        ({"linear_num_key_heads": 4}, "4 key heads cannot share its 6 value heads"),
        ({"linear_conv_kernel_dim": 3}, r"conv1d.weight has the shape \[224, 1, 4\]"),
    ],
)
def test_a_config_that_would_give_wrong_answers_is_refused(tiny, tmp_path, settings, reason):
    with pytest.raises(CannotLoad, match=reason):
        load_decoder(with_settings(tiny("qwen3.5-text"), tmp_path / "edited", **settings), TWIN)


def test_only_the_drafting_head_and_an_unwanted_tower_may_go_unread(tiny, tmp_path):
    def with_extra(name):
        return with_tensors(tiny("qwen3.5-text"), tmp_path / name, lambda each: each.update({name: torch.ones(1)}))

    load_decoder(with_extra("model.visual.pos_embed.weight"), TWIN)
    with pytest.raises(CannotLoad, match=r"does not use: .*conv1d.bias"):
        load_decoder(with_extra("model.layers.0.linear_attn.conv1d.bias"), TWIN)


def test_ranks_must_divide_both_kinds_of_heads():
    with pytest.raises(CannotLoad, match=r"among 12 ranks; --tensor-parallel-size may be 1, 2, 4, 8$"):
        Qwen35.kv_cache_spec(real_config("27B"), TensorParallel(0, 12))


@slow
@pytest.mark.parametrize("size", [2, 6])
def test_ranks_with_an_adapter_even_if_they_outnumber_the_key_heads(tiny, tmp_path, size):
    base = tiny("qwen3.5-text")
    with oracle_with(base, write_adapter(base, tmp_path)):
        expected = expected_logits(base)

    def work(parallel):
        adapters = DecoderAdapters(read_adapters(base, tuned=tmp_path), TWIN)
        return logits_of(load_decoder(base, TWIN, parallel=parallel, adapters=adapters), adapter=1)

    for logits in on_ranks(size, work):
        assert_close(logits, expected, torch.float32, slack=5)


@slow
@pytest.mark.parametrize("format", ["fp8-block", "w4a16"])
def test_quantized_as_the_releases_are_with_float_gates(tiny, tmp_path, format):
    floats = {r".*(in_proj_[ab]|\.gate|shared_expert_gate)$": None}
    folder, twin = quantize(tiny("qwen3.5-moe-text"), tmp_path, format, r"model\.layers\.|mtp\.", floats)
    expected = expected_logits(twin)
    on_two = on_ranks(2, lambda parallel: logits_of(load_decoder(folder, TWIN, parallel=parallel)))
    for logits in (logits_of(load_decoder(folder, make_kernels("cpu"))), *on_two):
        assert_close(logits, expected, torch.float32, slack=5)


@pytest.mark.parametrize(
    "backend", [pytest.param("interpreted-float32", marks=slow), pytest.param("gpu-float32", marks=pytest.mark.gpu)]
)
def test_replayed_steps_follow_each_sequences_state(tiny, backend):
    """With no GPU, a recording is the work itself, which likewise sees only what is copied into its buffers."""
    folder = tiny("qwen3.5-text")
    kernels = make_kernels(backend)
    record = model_runner.CudaRecorder() if kernels.device.type == "cuda" else lambda work: work
    recorded = []
    runner = ModelRunner(load_decoder(folder, kernels), 4, 16, True, lambda work: recorded.append(work) or record(work))
    tokens = torch.arange(30, 54).view(4, 6)
    expected = [oracle.logits(folder, {"input_ids": row[None]}) for row in tokens]
    done = [0] * 4
    for members in ((0, 1, 2), (3, 2, 1, 0), (2, 0, 3)):
        logits = runner.execute([chunk(done[i], [int(tokens[i, done[i]])], [i]) for i in members])
        assert_close(logits, torch.stack([expected[i][done[i]] for i in members]), kernels.dtype, slack=5)
        done = [count + (i in members) for i, count in enumerate(done)]
    assert len(recorded) == 1


@slow
@pytest.mark.parametrize(
    ("release", "ranks", "changes", "state_mib"),
    [("0.8B", 1, {}, 19.27), ("27B", 8, {}, 18.70), ("35B-A3B", 4, {"num_hidden_layers": 4}, 1.57)],
)
def test_real_sizes_on_the_meta_device(monkeypatch, release, ranks, changes, state_mib):
    """It shows shapes and devices, and that a step never reads a value back from the card."""
    triton = pytest.importorskip("triton")
    from triptych_kernels.cuda.backend import TritonKernels

    def launch(*arguments, **constants):
        assert all(each.is_meta and each.is_contiguous() for each in arguments if torch.is_tensor(each))

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", lambda kernel, grid: launch)
    kernels = TritonKernels(torch.device("meta"), torch.bfloat16)
    monkeypatch.setattr(kernels, "upload", lambda tensor: tensor.to(kernels.device))
    config = real_config(release, **changes)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    sums = []
    parallel = TensorParallel(ranks - 1, ranks, lambda x: sums.append(x) or x, lambda x: x.repeat(1, ranks))
    scope = Scope(EmptyWeights(model.state_dict()), kernels, parallel)
    decoder = models.load_decoder(FAMILIES[type(model).__name__], config, scope)

    logits = ModelRunner(decoder, 64, 16).execute([chunk(0, [5] * 300, range(32)), chunk(500, [5], range(32, 64))])
    assert (logits.shape, logits.dtype) == ((2, 248320), torch.float32)
    assert len(sums) == (1 + 2 * len(decoder.layers) if ranks > 1 else 0)
    assert decoder.cache_spec.state_bytes / 2**20 == pytest.approx(state_mib, abs=0.01)
