"""Decoders with experts: each layout of their checkpoints, float or quantized, on one rank or several."""

import re

import pytest
import torch

from support import adapters, oracle
from support.adapters import read_adapters, write_adapter
from support.backends import TWIN, assert_close, make_kernels
from support.checkpoints import write_text_model
from support.decoders import chunk, expected_logits, is_fused, load_decoder, logits_of, on_ranks, with_tensors
from support.quantized import FORMATS, edit_config, quantize
from triptych_common.errors import StartupError
from triptych_kernels import CannotLoad, LayerSequence, tensors
from triptych_kernels.expert_weights import ExpertsShape, read_experts
from triptych_kernels.weights import Weights
from triptych_llm.layers.adapters import DecoderAdapters
from triptych_llm.worker.cuda_graphs import CudaRecorder
from triptych_llm.worker.model_runner import ModelRunner

EXPERTS = "model.layers.0.mlp.experts"


def fused(transposed):
    """A change for `with_tensors`, from a module for each expert to tensors of them all."""

    def change(stored):
        for name in [name for name in stored if re.search(r"experts\.0\.(gate|down)_proj", name)]:
            experts, kind, suffix = re.fullmatch(r"(.*)\.0\.(gate|down)_proj\.weight(.*)", name).groups()
            parts = ("gate", "up") if kind == "gate" else ("down",)
            count = len(stored[experts.replace("experts", "gate.weight")])
            each = [
                torch.cat([stored.pop(f"{experts}.{n}.{p}_proj.weight{suffix}") for p in parts]) for n in range(count)
            ]
            stack = torch.stack(each)
            stored[f"{experts}.{'_'.join(parts)}_proj{suffix}"] = stack.mT.contiguous() if transposed else stack

    return change


def write_moe(folder, **settings):
    sizes = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
    return write_text_model(folder, "qwen3_moe", **sizes | settings)


@pytest.mark.parametrize("inner", [48, 96], ids=["square gate and up", "square down"])
@pytest.mark.parametrize("transposed", [False, True])
def test_fused_experts_load_whichever_way_they_lie(tmp_path, inner, transposed):
    source = write_moe(tmp_path / "modules", moe_intermediate_size=inner)
    folder = with_tensors(source, tmp_path / "fused", fused(transposed))
    expected = expected_logits(source)
    for logits in on_ranks(2, lambda parallel: logits_of(load_decoder(folder, TWIN, parallel=parallel))):
        assert_close(logits, expected, torch.float32, slack=5)


def test_plain_layers_among_the_experts_and_a_window(tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 9}
    folder = write_moe(tmp_path, num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3], **window)
    assert_close(logits_of(load_decoder(folder, TWIN)), expected_logits(folder), torch.float32, slack=5)


def test_the_cpu_runs_all_layers_in_one_call_with_the_same_bits(tiny):
    decoder = load_decoder(tiny("qwen3-moe"), make_kernels("cpu"))
    assert is_fused(decoder) == [True]
    logits = logits_of(decoder)
    decoder.run_layers = LayerSequence(decoder.layers)
    assert torch.equal(logits_of(decoder), logits)
    assert_close(logits, expected_logits(tiny("qwen3-moe")), torch.float32, slack=5)


@pytest.mark.parametrize("format", [f if f == "awq" else pytest.param(f, marks=pytest.mark.slow) for f in FORMATS])
def test_quantized_experts_on_two_ranks(tiny, tmp_path, format):
    """Each rank's 20 inner features start or end inside a word, a group and a block."""
    folder, twin = quantize(tiny("qwen3-moe"), tmp_path, format)
    expected = logits_of(load_decoder(twin, TWIN))
    for logits in on_ranks(2, lambda parallel: logits_of(load_decoder(folder, TWIN, parallel=parallel))):
        assert_close(logits, expected, torch.float32, slack=5)


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_experts_in_fp8(tmp_path, transposed):
    modules, twin = quantize(write_moe(tmp_path / "float"), tmp_path, "fp8-block")
    folder = with_tensors(modules, tmp_path / "fused", fused(transposed))
    expected = logits_of(load_decoder(twin, TWIN))
    for logits in on_ranks(2, lambda parallel: logits_of(load_decoder(folder, TWIN, parallel=parallel))):
        assert_close(logits, expected, torch.float32, slack=5)


def test_fused_experts_packed_in_four_bits(tmp_path):
    """They have no tensor that gives their shape."""

    def change(stored):
        for name in [name for name in stored if ".experts." in name and name.endswith("weight_shape")]:
            del stored[name]
        fused(transposed=False)(stored)

    modules, twin = quantize(write_moe(tmp_path / "float"), tmp_path, "w4a16", modules=r".*\.experts\.")
    folder = with_tensors(modules, tmp_path / "fused", change)
    expected = logits_of(load_decoder(twin, TWIN))
    for logits in on_ranks(2, lambda parallel: logits_of(load_decoder(folder, TWIN, parallel=parallel))):
        assert_close(logits, expected, torch.float32, slack=5)
    edit_config(folder, lambda config: config.update(moe_intermediate_size=32))
    with pytest.raises(CannotLoad, match=r"gate_up_proj has the shape \[128, 96\], but the model needs \[64, 96\]"):
        load_decoder(folder, TWIN)


def test_int8_leaves_the_router_as_it_is(tiny):
    x = torch.randn(5, 96, generator=torch.Generator().manual_seed(0))
    exact, rounded = (
        load_decoder(tiny("qwen3-moe"), make_kernels("reference-float32", int8)).layers[0].mlp for int8 in (False, True)
    )
    assert torch.equal(exact.gate(x, None).weights, rounded.gate(x, None).weights)
    assert 0 < (exact(x, None) - rounded(x, None)).abs().max() < 0.1


def test_a_layers_experts_open_their_file_once(tiny, tmp_path, monkeypatch):
    weights = Weights([with_tensors(tiny("qwen3-moe"), tmp_path / "copy", len) / "model.safetensors"])
    opened = []
    safe_open = tensors.safe_open
    monkeypatch.setattr(tensors, "safe_open", lambda *arguments: opened.append(arguments) or safe_open(*arguments))
    experts = list(read_experts(weights, EXPERTS, ExpertsShape(6, 96, 40), slice(8, 16)))
    assert [(each.gate_up.shape, each.down.shape) for each in experts] == [((16, 96), (96, 8))] * 6
    assert len(opened) == 1


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda stored: stored.pop(f"{EXPERTS}.5.up_proj.weight"), {}, r"no tensor .*experts\.5\.up_proj"),
        (lambda stored: stored.update({f"{EXPERTS}.6.up_proj.weight": torch.ones(1)}), {}, r"not use: .*experts\.6"),
        (lambda stored: stored.update({f"{EXPERTS}.1.up_proj.bias": torch.ones(40)}), {}, "has a bias"),
        (len, {"moe_intermediate_size": 32}, r"experts\.0\.gate_proj has the shape \[40, 96\]"),
        (fused(False), {"moe_intermediate_size": 32}, r"gate_up_proj and down_proj have the shapes \[\[6, 80, 96\]"),
        (len, {"num_experts_per_tok": 7}, "7 of 6 experts"),
    ],
)
def test_experts_that_do_not_fit_the_config_are_refused(tiny, tmp_path, change, settings, message):
    folder = with_tensors(tiny("qwen3-moe"), tmp_path / "copy", change)
    edit_config(folder, lambda config: config.update(settings))
    with pytest.raises(CannotLoad, match=message):
        load_decoder(folder, TWIN)


def factors_of(module, outputs):
    """A term for that module, as peft saved it when experts and routers were linear."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"A": (4, 96), "B": (outputs, 4)}
    return {f"base_model.model.{module}.lora_{s}.weight": torch.randn(shapes[s], generator=generator) / 4 for s in "AB"}


def test_an_adapter_of_the_router(tiny, tmp_path):
    base, router = tiny("qwen3-moe"), "model.layers.0.mlp.gate"
    a, b = (factors := factors_of(router, 6)).values()
    folder = write_adapter(base, tmp_path / "adapter", target_modules=["o_proj"], lora_alpha=4)
    adapters.edit_tensors(adapters.edit_config(folder, target_modules=["gate"]), lambda _: factors)

    def merge(stored):
        stored[f"{router}.weight"] = stored[f"{router}.weight"] + b @ a

    expected = logits_of(load_decoder(with_tensors(base, tmp_path / "merged", merge), TWIN))
    kernels = make_kernels("cpu")
    decoder = load_decoder(base, kernels, adapters=DecoderAdapters(read_adapters(base, tuned=folder), kernels))
    assert_close(logits_of(decoder, adapter=1), expected, torch.float32, slack=5)
    assert not torch.allclose(logits_of(decoder), expected, atol=0.05)


def test_an_adapter_of_experts_is_refused(tiny, tmp_path):
    base = tiny("qwen3-moe")
    folder = write_adapter(base, tmp_path, target_modules=["o_proj"])
    adapters.edit_tensors(folder, lambda stored: stored | factors_of(f"{EXPERTS}.2.up_proj", 40))
    adapters.edit_config(folder, target_modules=["o_proj", "up_proj"])
    with pytest.raises(StartupError, match=r"adapted experts \(layers.0.mlp.experts.2.up_proj\)"):
        read_adapters(base, tuned=folder)
    adapters.edit_config(folder, target_parameters=["mlp.experts.gate_up_proj"])
    with pytest.raises(StartupError, match="fused experts"):
        read_adapters(base, tuned=folder)


@pytest.mark.parametrize(
    "backend",
    [pytest.param("interpreted-float32", marks=pytest.mark.slow), pytest.param("gpu-float32", marks=pytest.mark.gpu)],
)
def test_one_recording_serves_decodes_that_take_other_experts(tiny, backend):
    """Three sequences are padded to four. With no GPU, a recording is the work itself."""
    folder, kernels = tiny("qwen3-moe"), make_kernels(backend)
    record = CudaRecorder() if kernels.device.type == "cuda" else lambda work: work
    recorded = []
    runner = ModelRunner(load_decoder(folder, kernels), 3, 16, True, lambda work: recorded.append(work) or record(work))
    tokens = torch.arange(30, 39).view(3, 3)
    expected = torch.stack([oracle.logits(folder, {"input_ids": row[None]}) for row in tokens], 1)
    for position, step in enumerate(tokens.T.tolist()):
        logits = runner.execute([chunk(position, [token], [block]) for block, token in enumerate(step)])
        assert_close(logits, expected[position], torch.float32, slack=5)
    assert len(recorded) == 1
