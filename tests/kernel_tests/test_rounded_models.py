"""Whole models under `--activations int8`."""

import pytest
import torch

pytest.importorskip("numba")

from support import oracle
from support.adapters import oracle_with, read_adapters, write_adapter
from support.calls import request
from support.decoders import expected_logits, is_fused, load_decoder, logits_of, on_ranks, with_tensors
from support.media import prompt
from support.plans import planned
from support.quantized import EVERY_LINEAR, quantize
from support.quantized_weights import act_order, random_weight
from support.stack import record_logits_by_tag, refusal, running_llm
from support.towers import embeddings_of, item_of, load_tower
from triptych_kernels import LayerSequence, select_kernels
from triptych_kernels.cpu import dot_strips, linear, target
from triptych_kernels.cpu.backend import CpuKernels
from triptych_kernels.cpu.dots import DOTS
from triptych_llm.layers.adapters import DecoderAdapters

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (target.has("avx2") or target.has("dotprod")), reason="this CPU has no such instruction"),
]


def kernels(activations="int8", quantization=None):
    return select_kernels("cpu", "auto", None, quantization, activations=activations)


def assert_rounded(actual, exact):
    """Near it, and yet further than float32's own error."""
    assert 1e-3 < (actual - exact).norm() / exact.norm() < 0.1


@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
def test_a_decoder_is_fused_and_near_transformers(tiny, family):
    decoder = load_decoder(tiny(family), kernels())
    logits = logits_of(decoder)
    assert_rounded(logits, expected_logits(tiny(family)))
    assert is_fused(decoder) == [True]
    decoder.run_layers = LayerSequence(decoder.layers)
    assert torch.equal(logits_of(decoder), logits)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2.5-vl", "whisper"])
def test_a_tower_is_near_the_exact_one(tiny, family):
    folder = tiny(family)
    assert_rounded(
        *(embeddings_of(load_tower(folder, kernels(name)), folder, item_of(family)) for name in ("int8", None))
    )


def test_an_adapter_adds_its_term(tiny, tmp_path):
    folder = tiny("llama")
    own = kernels()
    adapters = DecoderAdapters(read_adapters(folder, tuned=write_adapter(folder, tmp_path)), own)
    with oracle_with(folder, tmp_path):
        assert_rounded(logits_of(load_decoder(folder, own, adapters=adapters), adapter=1), expected_logits(folder))


def test_each_rank_rounds_its_own_slice(tiny):
    folder = tiny("llama")
    dot = kernels()._dot
    for logits in on_ranks(2, lambda rank: logits_of(load_decoder(folder, CpuKernels(dot=dot), parallel=rank))):
        assert_rounded(logits, expected_logits(folder))


@pytest.mark.parametrize("format", ["w8a8", "fp8-block"])
def test_a_checkpoint_of_8_bits_is_rounded_like_its_dequantized_twin(tiny, tmp_path, format):
    folder, twin = quantize(tiny("llama"), tmp_path, format, EVERY_LINEAR)
    assert torch.equal(*(logits_of(load_decoder(each, kernels())) for each in (folder, twin)))


def test_a_large_quantized_weight_is_rounded_in_pieces(monkeypatch):
    torch.manual_seed(0)
    weight, x = random_weight("uint8", 70, act_order(64, 16)), torch.randn(3, 64)
    expected = kernels().linear(weight.dequantized())(x)
    monkeypatch.setattr(dot_strips, "_ELEMENTS_AT_ONCE", 64 * 9)
    assert torch.equal(kernels().linear(weight)(x), expected)


def test_weights_of_4_bits_stay_as_they_are_and_one_warning_says_so(caplog):
    torch.manual_seed(0)
    weight, x, own = random_weight("uint4", 70, act_order(64, 16)), torch.randn(3, 64), kernels()
    assert all(torch.equal(own.linear(weight)(x), kernels(None).linear(weight)(x)) for _ in range(2))
    assert caplog.text.count("--activations int8 leaves out the layers whose weights have 4 bits") == 1


def test_quantization_int8_rounds_no_weight_twice_and_keeps_its_meaning_in_bfloat16(caplog):
    torch.manual_seed(0)
    weight, x = torch.randn(70, 64), torch.randn(3, 64)
    assert torch.equal(kernels("int8", "int8").linear(weight)(x), kernels("int8").linear(weight)(x))
    both = CpuKernels(int8=True, dot=DOTS["avx512bf16"])
    assert torch.equal(both.linear(weight)(x), kernels(None, "int8").linear(weight)(x))
    assert "--activations bfloat16 leaves out the layers whose weights have 8 bits" in caplog.text


def test_an_exact_layer_is_not_rounded():
    weight, x = torch.arange(64.0).view(2, 32), torch.arange(32.0)[None]
    assert torch.equal(kernels().linear(weight, exact=True)(x), x @ weight.T)


@pytest.mark.parametrize("format", [None, "w8a8"])
def test_plan_counts_the_rounded_weights_on_a_cpu_only(tiny, tmp_path, monkeypatch, format):
    folder = quantize(tiny("llama"), tmp_path, format)[0] if format else tiny("llama")
    held = []
    monkeypatch.setattr(
        linear, "pack_rounded", lambda *args: held.append(args[0].shape) or dot_strips.pack_rounded(*args)
    )
    own = kernels()
    held.clear()
    load_decoder(folder, own)
    packed = sum(dot_strips._words(torch.ones(shape), own._dot).nbytes for shape in held)
    others = sum(
        each.nbytes
        for name, each in oracle.model(tiny("llama")).state_dict().items()
        if "norm" in name or "embed" in name
    )

    def planned_bytes(line):
        return planned(folder, f"--prompt-tokens 9 {line}")["decoder_weight_bytes"]

    assert packed < planned_bytes("--device cpu --activations int8") <= packed + others
    assert planned_bytes("--gpu H100 --activations int8") == planned_bytes("--gpu H100")


async def test_each_service_takes_the_flag(tiny, monkeypatch):
    async def logits(**settings):
        async with running_llm(tiny("smolvlm"), **settings) as llm:
            with monkeypatch.context() as patch:
                recorded = record_logits_by_tag(patch)
                await llm.generate(request(*prompt("smolvlm"), sampling={"temperature": 0, "seed": 0}))
        return recorded[0][0]

    exact = await logits()
    assert_rounded(await logits(activations="int8"), exact)
    assert_rounded(await logits(encoder_settings={"activations": "int8"}), exact)


@pytest.mark.parametrize(("layers", "part"), [("vision_model.encoder", "encoder"), ("text_model", "decoder")])
async def test_an_overflow_still_fails_its_request(tiny, tmp_path, layers, part):
    def spoil(tensors):
        next(each for name, each in tensors.items() if f"{layers}.layers.0." in name and "norm" in name)[0] = torch.inf

    folder = with_tensors(tiny("smolvlm"), tmp_path / "spoilt", spoil)
    async with running_llm(folder, {"activations": "int8"}, activations="int8") as llm:
        assert part in str(await refusal(llm.generate(request(*prompt("smolvlm")))))
