"""Mistral's windows, in each way that its configs state them, and Ministral 3's growing queries."""

import pytest
import torch

from support.backends import assert_close, make_kernels
from support.checkpoints import write_text_model
from support.decoders import expected_logits, is_fused, load_decoder, logits_of, open_folder
from support.quantized import edit_config
from triptych_common.settings import LlmSettings
from triptych_llm.layers.cache_spec import SlidingWindow
from triptych_llm.worker.loader import build_decoder

ALTERNATING = {"sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"], "head_dim": 16}


@pytest.mark.parametrize(
    ("model_type", "settings", "stored", "windowed"),
    [
        ("mistral", {"sliding_window": None}, {}, [False, False]),
        ("mistral", {"sliding_window": 7}, {}, [True, True]),
        ("ministral", ALTERNATING, {}, [False, True]),
        ("ministral", ALTERNATING, {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}, [False, True]),
    ],
    ids=["no window", "every layer", "Ministral", "Ministral as it was released"],
)
def test_windows(tmp_path, model_type, settings, stored, windowed):
    folder = write_text_model(tmp_path, model_type, **settings)
    expected = expected_logits(folder)
    edit_config(folder, lambda config: config.update(stored))
    decoder = build_decoder(LlmSettings(device="cpu"), open_folder(folder)[0], [])
    assert [isinstance(cache.kind, SlidingWindow) for cache in decoder.cache_spec.layers] == windowed
    assert_close(logits_of(decoder), expected, torch.float32, slack=5)


def test_ministral3_scales_its_queries_within_the_fused_loop(tiny):
    """The tokens go beyond its original context of 32."""
    decoder = load_decoder(tiny("ministral3"), make_kernels("cpu"))
    assert is_fused(decoder) == [True]
    assert_close(logits_of(decoder), expected_logits(tiny("ministral3")), torch.float32, slack=5)
