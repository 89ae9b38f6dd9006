"""The backend of a V100 or a T4 at Qwen2-7B's shapes, on the meta device, and what every card's backend sets."""

import pytest
import torch
import transformers

from support.card_memory import META, MetaKernels, card_usage
from support.decoders import EmptyWeights, chunk
from support.made_up_cards import CU126, H100, V100, pretend
from support.plans import QWEN2_7B
from triptych_common.models.families import FAMILIES
from triptych_common.settings import GIB, MIB, LlmSettings
from triptych_kernels import PAGE, Heads, select_kernels
from triptych_kernels.reference import attention
from triptych_llm.layers.scope import Scope
from triptych_llm.models import load_decoder
from triptych_llm.worker import sizing
from triptych_llm.worker.model_runner import ModelRunner

LONGEST = 131_072


@pytest.fixture(scope="module")
def decoder():
    """One layer, since each frees what the one before took."""
    config = transformers.AutoConfig.for_model(
        **QWEN2_7B | {"num_hidden_layers": 1, "max_position_embeddings": LONGEST}
    )
    with META:
        weights = EmptyWeights(transformers.Qwen2ForCausalLM(config).state_dict())
    return load_decoder(FAMILIES["Qwen2ForCausalLM"], config, Scope(weights, MetaKernels()))


def usage_of(decoder, spans):
    """Of a step of sequences, each given as its context and the new tokens within that."""
    runner = ModelRunner(decoder, LONGEST // PAGE, PAGE)
    inputs = [chunk(context - new, [5] * new, range(-(-context // PAGE))) for context, new in spans]
    with card_usage() as usage:
        runner.execute(inputs)
    return usage


def test_a_prompts_memory_does_not_grow_with_its_context(decoder):
    short, long = (usage_of(decoder, [(context, 4096)]).peak_bytes for context in (8192, LONGEST))
    assert short < 700 * MIB and long < 1.05 * short


def test_nor_does_that_of_decodes(decoder):
    peaks = [usage_of(decoder, spans).peak_bytes for spans in ([(2048, 1)] * 64, [(32_768, 1)] * 8, [(LONGEST, 1)])]
    assert max(peaks) < 1.1 * peaks[0] < 200 * MIB


def test_a_decode_step_takes_as_many_operations_for_any_batch(decoder):
    """Until the keys that it copies reach their bound, beyond which it takes one more call for each such load."""
    few, many = (usage_of(decoder, [(50 + n % 200, 1) for n in range(size)]).operations for size in (2, 256))
    assert few == many
    assert usage_of(decoder, [(1024, 1)] * 256).operations < 3 * few  # Four calls, and not 256.


def test_a_large_image_is_rotated_in_pieces_with_the_same_result(monkeypatch):
    heads = Heads(2, 2, 8)
    qkv, rotation = torch.randn(10, heads.qkv_width), torch.randn(10, heads.dim)
    whole = attention.rotate_heads(qkv, rotation, heads)
    monkeypatch.setattr(attention, "_ROTATED_AT_ONCE", 4)
    assert all(map(torch.equal, attention.rotate_heads(qkv, rotation, heads), whole))


@pytest.mark.slow
def test_the_profile_has_the_longest_context_and_covers_a_real_step_there(decoder, monkeypatch):
    contexts = []

    def run_trial(runner, inputs, *_):
        contexts.extend(each.chunk.end for each in inputs)
        runner.execute(inputs)

    monkeypatch.setattr(sizing, "run_trial", run_trial)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (16 * GIB, 32 * GIB))
    with card_usage() as profile:
        sizing.count_kv_bytes(LlmSettings(kv_cache_memory=GIB), decoder, dict)
    assert max(contexts) == LONGEST
    assert usage_of(decoder, [(LONGEST, 3841), *[(1000, 1)] * 255]).peak_bytes <= 1.05 * profile.peak_bytes


@pytest.mark.parametrize("card", [V100, H100], ids=lambda card: card.name)
def test_cudnn_attention_is_turned_off(monkeypatch, card):
    pytest.importorskip("triton")
    pretend(monkeypatch, CU126, 535, [card])
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card.name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card.capability)
    monkeypatch.setattr("triptych_kernels.cuda.backend.card_of", lambda device: None)
    torch.backends.cuda.enable_cudnn_sdp(True)
    select_kernels("cuda", "auto", None)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
