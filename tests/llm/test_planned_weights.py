"""The bytes that `triptych plan` expects, against the tensors that the services hold on a card's backend."""

import gc
import types

import pytest
import torch

from support.adapters import read_adapters, write_adapter
from support.decoders import load_decoder
from support.families import TABLE, every, names
from support.plans import planned
from support.quantized import quantize
from support.towers import load_tower
from triptych_kernels.reference import ReferenceKernels
from triptych_llm.layers.adapters import DecoderAdapters
from triptych_llm.layers.parallel import TensorParallel


def card_kernels(int8=False):
    return ReferenceKernels(torch.device("cpu"), torch.bfloat16, int8)


def held_bytes(root):
    """Of all the tensors that an object keeps alive."""
    storages = {}
    seen = set()
    waiting = [root]
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, type | types.ModuleType):
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor):
            storages[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        else:
            waiting += each.__closure__ or () if isinstance(each, types.FunctionType) else gc.get_referents(each)
    return sum(storages.values())


def assert_ranks_hold_what_is_planned(folder, size, line="", int8=False, tolerance=0.005):
    """Rotary frequencies are not planned, nor the copy of a head's norm for each head."""
    devices = planned(folder, f"--gpu H100 --dtype bfloat16 -tp {size} --prompt-tokens 9 {line}")["devices"]
    for rank, device in enumerate(devices):
        decoder = load_decoder(folder, card_kernels(int8), parallel=TensorParallel(rank, size))
        assert device["decoder_weight_bytes"] == pytest.approx(held_bytes(decoder), rel=tolerance)
    assert len(devices) == size


@pytest.mark.parametrize("family", every(chats=None))
def test_each_rank_of_a_float_checkpoint(tiny, family):
    has_more = TABLE[family].recurrent or family.startswith("gemma")  # Many norms, or convolutions, some in float32.
    tolerance = 0.02 if has_more else 0.005
    for size in (1,) if "ranks" in TABLE[family].refuses else (1, 2):
        assert_ranks_hold_what_is_planned(tiny(family), size, tolerance=tolerance)


def test_repeated_kv_heads(tiny):
    assert_ranks_hold_what_is_planned(tiny("mllama"), 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "size", "int8"), [("qwen3.5-text", 6, False), ("qwen3.5-moe", 2, True), ("gemma4-moe", 2, True)]
)
def test_repeated_recurrent_heads_and_what_is_not_rounded(tiny, family, size, int8):
    assert_ranks_hold_what_is_planned(tiny(family), size, "--quantization int8" * int8, int8, tolerance=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5-text", "qwen3.5-moe-text", "gemma4-text", "qwen3-moe"])
def test_the_slots_of_adapters_beside_experts_and_recurrent_layers(tiny, tmp_path, family):
    """Qwen3.5's q_proj becomes two matmuls, and the second copy of its first factor is not planned."""
    adapters = read_adapters(tiny(family), tuned=write_adapter(tiny(family), tmp_path, r=16))
    held = DecoderAdapters(adapters, card_kernels())
    load_decoder(tiny(family), card_kernels(), adapters=held)
    result = planned(tiny(family), f"--gpu H100 --dtype bfloat16 --prompt-tokens 9 --lora-modules tuned={tmp_path}")
    tolerance = 0.03 if TABLE[family].recurrent else 0
    assert result["adapter_bytes"] == pytest.approx(held._bank.slots.memory.nbytes, rel=tolerance)


def test_weights_that_are_rounded_as_they_load(tiny):
    assert_ranks_hold_what_is_planned(tiny("qwen2-vl"), 2, "--quantization int8", int8=True, tolerance=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["awq", "fp8-block", "gptq-act-order", "w4a16", "w8a8", "nvfp4", "ct-fp8-channel"])
def test_a_quantized_checkpoint(tiny, tmp_path, format):
    """Its head is tied, so the config cannot list it as float. Beside such small matrices, their indices count."""
    folder, _ = quantize(tiny("qwen2-vl"), tmp_path, format)
    for size in (1, 2):
        assert_ranks_hold_what_is_planned(folder, size, tolerance=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["awq", "fp8-block", None])
def test_quantized_experts(tiny, tmp_path, format):
    folder = quantize(tiny("qwen3-moe"), tmp_path, format).folder if format else tiny("qwen3-moe")
    assert_ranks_hold_what_is_planned(folder, 1, "" if format else "--quantization int8", not format, tolerance=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*names("image"), "voxtral"])
def test_the_tower(tiny, family):
    """Small constants are not planned, such as the table that normalizes pixels."""
    result = planned(tiny(family), "--gpu H100 --dtype bfloat16 --prompt-tokens 9")
    assert result["tower_weight_bytes"] == pytest.approx(held_bytes(load_tower(tiny(family), card_kernels())), rel=0.02)


@pytest.mark.parametrize("max_loras", [1, 3])
def test_the_slots_of_adapters(tiny_vlm, tmp_path, max_loras):
    folders = {
        "wide": write_adapter(tiny_vlm, tmp_path / "wide", part="both", r=16),
        "ends": write_adapter(tiny_vlm, tmp_path / "ends", target_modules=["embed_tokens", "lm_head", "o_proj"], r=16),
        "tower": write_adapter(tiny_vlm, tmp_path / "tower", target_modules=["patch_embedding", "fc1"], r=16),
    }
    adapters = read_adapters(tiny_vlm, **folders)
    modules = " ".join(f"{name}={folder}" for name, folder in folders.items())
    line = f"--lora-modules {modules} --max-loras {max_loras} --encoder-device cuda:2"
    *ranks, encoder = planned(tiny_vlm, f"--gpu H100 --dtype bfloat16 -tp 2 --prompt-tokens 9 {line}")["devices"]
    for rank, device in enumerate(ranks):
        held = DecoderAdapters(adapters, card_kernels(), max_loras)
        load_decoder(tiny_vlm, card_kernels(), parallel=TensorParallel(rank, 2), adapters=held)
        assert device["adapter_bytes"] == held._bank.slots.memory.nbytes
    assert encoder["adapter_bytes"] == load_tower(tiny_vlm, card_kernels(), adapters).adapters._bank.slots.memory.nbytes
