"""The seams of the model layer: fusion, and unread tensors."""

import json
import shutil

import pytest
import torch

from support import checkpoints
from support.backends import TWIN, assert_close, make_kernels
from support.decoders import expected_logits, is_fused, load_decoder, logits_of, with_tensors
from triptych_kernels import CannotLoad
from triptych_kernels.cpu.target import READS_FLOAT16
from triptych_llm.models.llama import LlamaDecoderLayer


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2-vl", "qwen3-vl", "mllama", "whisper"])
def test_fused_layers_give_the_bits_of_the_layers_as_written(tiny, family, int8):
    decoder = load_decoder(tiny(family), make_kernels("cpu", int8))
    calls = is_fused(decoder)
    assert calls == [True] or (family == "mllama" and calls.count(False) == len(decoder.cache_spec.cross_layers))
    fused = logits_of(decoder)
    decoder.run_layers = TWIN.fuse(decoder.layers, decoder.hidden_size)
    assert torch.equal(fused, logits_of(decoder))


def test_only_the_tokens_whose_logits_are_wanted_pass_through_the_last_layer(tiny_llama):
    decoder = load_decoder(tiny_llama, make_kernels("cpu"))
    counts, last = [], decoder.run_layers.last
    decoder.run_layers.last = lambda hidden, *rest: counts.append(len(hidden)) or last(hidden, *rest)
    assert_close(logits_of(decoder), expected_logits(tiny_llama), torch.float32, slack=5)
    assert counts == [1, 2]


def test_weights_of_several_types_are_fused_together(tiny_llama, tmp_path):
    def retype(tensors):
        for name in tensors:
            tensors[name] = tensors[name].half() if "mlp" in name else tensors[name].float() * 1.0001

    folder = with_tensors(tiny_llama, tmp_path / "mixed", retype)
    decoder = load_decoder(folder, make_kernels("cpu"))
    assert is_fused(decoder) == [True]
    assert_close(logits_of(decoder), expected_logits(folder), torch.float32, slack=5)


@pytest.mark.parametrize(("dtype", "itemsize"), [(torch.float16, 2), (torch.bfloat16, 2), (torch.float32, 4)])
def test_a_float32_table_is_kept_in_16_bits_only_if_that_is_exact(dtype, itemsize):
    table = torch.randn(50, 8, generator=torch.Generator().manual_seed(0)).to(dtype).float()
    placed = make_kernels("cpu").place_table(table)
    assert torch.equal(placed.float(), table) and placed.data_ptr() != table.data_ptr()
    assert placed.itemsize == (itemsize if READS_FLOAT16 or dtype != torch.float16 else 4)


def scale_attention(layer, hidden, rotation, batch):
    branch = torch.zeros_like(hidden)
    layer.self_attn(layer.input_layernorm(hidden), rotation, batch, residual=branch)
    hidden.add_(branch, alpha=0.5)
    layer.mlp(layer.post_attention_layernorm(hidden), batch.adapters, residual=hidden)


def reverse_rotation(layer, hidden, rotation, batch):
    LlamaDecoderLayer.__call__(layer, hidden, rotation.flip(1), batch)


def skip_later_tokens(layer, hidden, rotation, batch):
    if batch.positions[0, 0] == 0:
        LlamaDecoderLayer.__call__(layer, hidden, rotation, batch)


def run_branches_in_parallel(layer, hidden, rotation, batch):
    normed = layer.input_layernorm(hidden)
    layer.self_attn(normed, rotation, batch, residual=hidden)
    layer.mlp(normed, batch.adapters, residual=hidden)


@pytest.mark.parametrize(
    ("forward", "calls"),
    [
        (scale_attention, [True, False, True]),
        (reverse_rotation, [True, False, True]),
        (skip_later_tokens, [True, False, True]),
        (run_branches_in_parallel, [True]),  # Known operations, in a new order.
    ],
)
def test_a_layer_of_another_shape_runs_as_it_is_written(tmp_path, forward, calls):
    folder = checkpoints.write_text_model(tmp_path, "llama", num_hidden_layers=3)
    decoders = [load_decoder(folder, kernels) for kernels in (make_kernels("cpu"), TWIN)]
    for decoder in decoders:
        decoder.layers[1].__class__ = type("Changed", (LlamaDecoderLayer,), {"__call__": forward})
        decoder.run_layers = decoder.kernels.fuse(decoder.layers, decoder.hidden_size)
    assert is_fused(decoders[0]) == calls
    ours, twins = map(logits_of, decoders)
    assert_close(ours, twins, torch.float32, slack=5)
    assert (ours - expected_logits(folder)).abs().max() > 0.01


def test_a_tensor_that_nobody_reads_is_an_error(tiny_llama, tmp_path):
    def adding(name):
        return with_tensors(tiny_llama, tmp_path / name, lambda tensors: tensors.update({name: torch.ones(16)}))

    with pytest.raises(CannotLoad, match=r"does not use: model\.layers\.0\.self_attn\.q_norm\.weight"):
        load_decoder(adding("model.layers.0.self_attn.q_norm.weight"), TWIN)
    old = adding("model.layers.0.self_attn.rotary_emb.inv_freq")
    assert_close(logits_of(load_decoder(old, TWIN)), expected_logits(tiny_llama), torch.float32, slack=5)


def test_an_unknown_text_model_is_not_run_as_llama(tiny_vlm, tmp_path):
    folder = shutil.copytree(tiny_vlm, tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["model_type"] = "granite"
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(CannotLoad, match="the text model is granite"):
        load_decoder(folder, TWIN)
