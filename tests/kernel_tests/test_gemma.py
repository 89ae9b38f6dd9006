"""What is peculiar to Gemma's decoders. The checks that every family gets have the rest."""

import json
import shutil

import pytest
import torch
import transformers

from support import oracle
from support.adapters import edit_tensors, oracle_with, read_adapters, write_adapter
from support.backends import TWIN, assert_close, make_kernels
from support.decoders import TOKENS, EmptyWeights, chunk, expected_logits, is_fused, load_decoder, logits_of, on_ranks
from support.quantized import quantize
from triptych_common.models.families import FAMILIES
from triptych_kernels import CannotLoad
from triptych_llm import models
from triptych_llm.layers.adapters import DecoderAdapters
from triptych_llm.layers.parallel import TensorParallel
from triptych_llm.layers.scope import Scope
from triptych_llm.worker import model_runner
from triptych_llm.worker.model_runner import MediaEmbeddings, ModelRunner
from triptych_llm.worker.protocol import PromptToken

slow = pytest.mark.slow


@pytest.mark.parametrize("family", ["gemma3-text", "gemma4"])
def test_fused_layers_give_the_bits_of_every_token_through_the_layers_as_written(tiny, family):
    decoder = load_decoder(tiny(family), make_kernels("cpu"))
    assert is_fused(decoder) == [True]
    fused = logits_of(decoder)
    decoder.run_layers = TWIN.fuse(decoder.layers, decoder.hidden_size)
    decoder.skips_unused_tokens = False
    assert torch.equal(fused, logits_of(decoder))


@slow
@pytest.mark.parametrize("backend", ["cpu", "interpreted-float32"])
def test_layers_that_share_keys_run_only_the_tokens_whose_logits_are_wanted(tiny, tmp_path, backend):
    """A chunk that wants none, one with an adapter that wants its last, and one that scores its prompt."""
    folder, kernels = tiny("gemma4"), make_kernels(backend)
    adapters = DecoderAdapters(read_adapters(folder, tuned=write_adapter(folder, tmp_path)), kernels)
    decoder = load_decoder(folder, kernels, adapters=adapters)
    counts, layers = [], decoder.run_layers.last
    decoder.run_layers.last = lambda hidden, *rest: counts.append(len(hidden)) or layers(hidden, *rest)
    scoring = chunk(0, TOKENS[:25], [6, 7], needs_logits=False)
    scoring = scoring._replace(chunk=scoring.chunk._replace(to_score=[PromptToken(i, TOKENS[i]) for i in range(1, 26)]))
    inputs = [chunk(0, TOKENS[:30], [0, 1, 2], needs_logits=False), chunk(0, TOKENS, [3, 4, 5], adapter=1), scoring]
    runner = ModelRunner(decoder, 8, 16)
    hidden = runner.hidden_states(inputs)
    runner.execute([chunk(30, TOKENS[30:35], [0, 1, 2], needs_logits=False)])
    assert counts == [1 + 25]

    plain = oracle.logits(folder, {"input_ids": torch.tensor([TOKENS])})
    ((_, rows),) = runner.scoring_rows(inputs, hidden)
    assert_close(runner.logits(rows, [0]), plain[:25], torch.float32, slack=5)
    assert_close(runner.execute([chunk(35, TOKENS[35:], [0, 1, 2])]), plain[-1:], torch.float32, slack=5)
    with oracle_with(folder, tmp_path):
        assert_close(runner.last_logits(inputs, hidden), expected_logits(folder)[1:2], torch.float32, slack=5)


@slow
def test_an_adapter_may_have_factors_for_the_unused_keys_of_a_sharing_layer(tiny, tmp_path):
    """Those that were trained while transformers still built these projections do."""
    folder = tiny("gemma4")
    write_adapter(folder, tmp_path, target_modules=r".*language_model.*\.[qk]_proj")
    with oracle_with(folder, tmp_path):
        expected = expected_logits(folder)
    own, unused = "layers.0.self_attn.k_proj", "layers.3.self_attn.k_proj"
    edit_tensors(tmp_path, lambda old: old | {k.replace(own, unused): v.clone() for k, v in old.items() if own in k})
    decoder = load_decoder(folder, TWIN, adapters=DecoderAdapters(read_adapters(folder, tuned=tmp_path), TWIN))
    assert_close(logits_of(decoder, adapter=1), expected, torch.float32, slack=5)


@slow
def test_quantized_tables_and_projections_on_two_ranks(tiny, tmp_path):
    folder, twin = quantize(tiny("gemma4"), tmp_path, "w8a16", r"model\.language_model\.")
    expected = expected_logits(twin)
    on_two = on_ranks(2, lambda parallel: logits_of(load_decoder(folder, TWIN, parallel=parallel)))
    for logits in (logits_of(load_decoder(folder, make_kernels("cpu"))), *on_two):
        assert_close(logits, expected, torch.float32, slack=5)


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        ("gemma3-text", {"use_bidirectional_attention": True}, "embedding model"),
        ("gemma3-text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4-text", {"use_bidirectional_attention": "all"}, "no causal model"),
        ("gemma4-text", {"num_kv_shared_layers": 1}, "no keys and values to share"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tiny, tmp_path, family, change, reason):
    path = shutil.copytree(tiny(family), tmp_path / "copy") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(CannotLoad, match=reason):
        load_decoder(path.parent, TWIN)


@pytest.mark.parametrize("family", ["gemma4", "gemma4-moe"])
@pytest.mark.parametrize(
    "backend", [pytest.param("interpreted-float32", marks=slow), pytest.param("gpu-float32", marks=pytest.mark.gpu)]
)
def test_replayed_steps(tiny, family, backend):
    """With no GPU, a recording is the work itself, which likewise sees only what is copied into its buffers."""
    folder, kernels = tiny(family), make_kernels(backend)
    record = model_runner.CudaRecorder() if kernels.device.type == "cuda" else lambda work: work
    recorded = []
    runner = ModelRunner(load_decoder(folder, kernels), 2, 32, True, lambda work: recorded.append(work) or record(work))
    expected = oracle.logits(folder, {"input_ids": torch.tensor([TOKENS])})
    runner.execute([chunk(0, TOKENS[:19], [1], needs_logits=False)])
    recorded.clear()  # A short prompt has a recording of its own.
    for done in (19, 20, 21):  # Across the end of the first window.
        assert_close(runner.execute([chunk(done, [TOKENS[done]], [1])])[0], expected[done], kernels.dtype, slack=5)
    assert len(recorded) == 1


def gemma3(hidden, inner, layers, heads, kv_heads, head_dim, window=1024):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "sliding_window": window}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return transformers.Gemma3Config(text_config=sizes | heads)


def gemma4(hidden, inner, layers, period, heads, kv_heads, **rest):
    types = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (layers // period)
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "layer_types": types}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return transformers.Gemma4Config(text_config=sizes | heads | rest | {"final_logit_softcapping": 30.0})


LARGE = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
# The config, the number of ranks, and the KiB of keys and values that one rank keeps of a recent token.
RELEASES = {
    "3-1B": (lambda: gemma3(1152, 6912, 26, 4, 1, 256, 512), 1, 26),
    "3-27B": (lambda: gemma3(5376, 21504, 62, 32, 16, 128), 8, 62),
    "4-E2B": (lambda: gemma4(1536, 6144, 35, 5, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True), 1, 18),
    "4-E4B": (lambda: gemma4(2560, 10240, 42, 6, 8, 2, num_kv_shared_layers=18), 2, 28),
    "4-31B": (lambda: gemma4(5376, 21504, 60, 6, 32, 16, num_global_key_value_heads=4, **LARGE), 8, 120),
    "4-26B-A4B": (lambda: gemma4(2816, 2112, 6, 6, 16, 8, num_global_key_value_heads=2, **LARGE, **EXPERTS), 4, 12),
}


@slow
@pytest.mark.parametrize("release", RELEASES)
def test_real_sizes_on_the_meta_device(monkeypatch, release):
    """It shows shapes and devices, and that a step never reads a value back from the card."""
    triton = pytest.importorskip("triton")
    from triptych_kernels.cuda.backend import TritonKernels

    def launch(*arguments, **constants):
        assert all(each.is_meta and each.is_contiguous() for each in arguments if torch.is_tensor(each))

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", lambda kernel, grid: launch)
    kernels = TritonKernels(torch.device("meta"), torch.bfloat16)
    monkeypatch.setattr(kernels, "upload", lambda tensor: tensor.to(kernels.device))
    make_config, ranks, token_kib = RELEASES[release]
    config = make_config()
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    parallel = TensorParallel(ranks - 1, ranks, all_gather=lambda x: x.repeat(1, ranks))
    scope = Scope(EmptyWeights(model.state_dict()), kernels, parallel)
    decoder = models.load_decoder(FAMILIES[type(model).__name__], config, scope)

    image = [MediaEmbeddings(range(10, 266), torch.zeros(256, decoder.hidden_size))]
    chunks = [chunk(0, [5] * 300, range(32), media=image), chunk(1500, [5], range(32, 128))]
    logits = ModelRunner(decoder, 128, 16).execute(chunks)
    assert (logits.shape, logits.dtype) == ((2, config.text_config.vocab_size), torch.float32)
    assert decoder.cache_spec.token_bytes(2) == token_kib * 1024
