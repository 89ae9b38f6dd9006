"""Each family's decoder on two ranks, quantized and adapted, unless its row says that it refuses that."""

import re

import pytest
import torch

from support.adapters import oracle_with, read_adapters, write_adapter
from support.backends import TWIN, assert_close, make_kernels
from support.decoders import expected_logits, load_decoder, logits_of, on_ranks, open_folder
from support.families import names, unless_refused
from support.quantized import quantize
from triptych_common.models.families import family_of
from triptych_llm.layers.adapters import DecoderAdapters

pytestmark = pytest.mark.slow  # The features' own tests give `make test` some families.


def in_the_decoders_layers(folder):
    """A pattern for the modules that published checkpoints quantize."""
    checkpoint, _, weights = open_folder(folder)
    own = (name.removesuffix(".weight") for name in weights.names if not family_of(checkpoint).is_tower_tensor(name))
    return "|".join(f"{re.escape(name)}$" for name in own if re.search(r"layers\.\d+\..*(proj\w*|fc\d)$", name))


@pytest.mark.parametrize("family", names(chats=None))
def test_two_ranks_give_the_logits_of_one(tiny, family):
    folder = tiny(family)
    expected = logits_of(load_decoder(folder, TWIN))
    with unless_refused(family, "ranks"):
        for logits in on_ranks(2, lambda parallel: logits_of(load_decoder(folder, TWIN, parallel=parallel))):
            assert_close(logits, expected, torch.float32, slack=5)


@pytest.mark.parametrize("format", ["fp8-block", "w4a16"])
@pytest.mark.parametrize("family", names(chats=None))
def test_a_quantized_checkpoint_gives_the_logits_of_its_weights(tiny, tmp_path, family, format):
    folder, twin = quantize(tiny(family), tmp_path, format, in_the_decoders_layers(tiny(family)))
    expected = logits_of(load_decoder(twin, TWIN))
    assert not torch.allclose(expected, logits_of(load_decoder(tiny(family), TWIN)), atol=0.01)
    with unless_refused(family, "quantized"):
        assert_close(logits_of(load_decoder(folder, make_kernels("cpu"))), expected, torch.float32, slack=5)


@pytest.mark.parametrize("family", [name for name in names() if name != "mllama"])
def test_an_adapter_of_every_linear_layer_gives_pefts_logits(tiny, tmp_path, family):
    """test_adapted_decoders.py has those that cross-attend."""
    base, kernels = tiny(family), make_kernels("cpu")
    plain = expected_logits(base)
    with oracle_with(base, write_adapter(base, tmp_path)):
        adapted = expected_logits(base)
    assert not torch.allclose(adapted, plain, atol=0.05)
    with unless_refused(family, "adapters"):
        decoder = load_decoder(base, kernels, adapters=DecoderAdapters(read_adapters(base, tuned=tmp_path), kernels))
        assert_close(logits_of(decoder, adapter=1), adapted, torch.float32, slack=5)
        assert_close(logits_of(decoder), plain, torch.float32, slack=5)
