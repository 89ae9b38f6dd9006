"""Checkpoints that were saved from the model within a family's, as `AutoModel` gives it, and unknown architectures."""

import copy
import shutil

import pytest
import torch
from transformers import AutoConfig

from support import oracle, towers
from support.backends import TWIN
from support.calls import request
from support.decoders import load_decoder, logits_of, open_folder
from support.families import TABLE, every
from support.pictures import noise
from support.plans import config_folder, planned
from support.quantized import edit_config
from support.stack import running_llm
from triptych_common.errors import StartupError
from triptych_common.models.families import FAMILIES, family_of, media_processor
from triptych_common.models.hub import open_checkpoint
from triptych_encoder.towers import load_tower
from triptych_kernels import CannotLoad
from triptych_llm import models
from triptych_llm.layers.scope import Scope


def saved(model, source, folder):
    """With the tokenizer and processor of `source`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    model.save_pretrained(folder)
    return folder


def load_bare_decoder(folder):
    checkpoint = open_checkpoint(str(folder))
    config = checkpoint.parsed_config(AutoConfig.for_model)
    return models.load_decoder(family_of(checkpoint), config, Scope(open_folder(folder)[2], TWIN))


@pytest.mark.parametrize("family", [each for each in every(chats=None, quick=["llama"]) if each.values != ("mllama",)])
def test_a_bare_model_whose_head_is_tied_is_the_whole_model(tiny, tmp_path, family):
    """Llama 3.2 Vision's head cannot be tied."""
    model = copy.deepcopy(oracle.model(tiny(family)))
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True
    model.get_output_embeddings().weight.data = model.get_input_embeddings().weight.data.clone()
    whole = saved(model, tiny(family), tmp_path / "whole")
    bare = saved(model.base_model, tiny(family), tmp_path / "bare")
    assert open_folder(bare)[0].architecture.endswith("Model")
    assert torch.equal(logits_of(load_bare_decoder(bare)), logits_of(load_decoder(whole, TWIN)))
    if TABLE[family].media:
        checkpoint = open_checkpoint(str(bare))
        config = checkpoint.parsed_config(AutoConfig.for_model)
        tower = load_tower(family_of(checkpoint), config, media_processor(checkpoint), open_folder(bare)[2], TWIN)
        embeddings = [
            towers.embeddings_of(each, whole, towers.item_of(family))
            for each in (tower, towers.load_tower(whole, TWIN))
        ]
        assert torch.equal(*embeddings)


@pytest.mark.slow
@pytest.mark.parametrize("only_the_name", [False, True])
async def test_both_services_and_a_plan_take_a_bare_model(tiny, tmp_path, only_the_name):
    source = tiny("qwen3-vl")
    if only_the_name:
        bare = shutil.copytree(source, tmp_path / "bare")
        edit_config(bare, lambda config: config.update(architectures=["Qwen3VLModel"]))
    else:
        bare = saved(copy.deepcopy(oracle.model(source)).base_model.bfloat16(), source, tmp_path / "bare")
    async with running_llm(bare) as llm:
        reply = await llm.generate(request(noise(0)))
    assert reply.tokens == oracle.logits(source, oracle.inputs(source, [noise(0)]), reply.tokens).argmax(1).tolist()
    plans = [planned(each, "--gpu H100 --dtype bfloat16 --prompt-tokens 9") for each in (bare, source)]
    assert plans[0]["decoder_weight_bytes"] == plans[1]["decoder_weight_bytes"]


def test_a_bare_model_whose_head_was_its_own_is_refused(tiny, tmp_path):
    bare = saved(copy.deepcopy(oracle.model(tiny("llama"))).base_model, tiny("llama"), tmp_path / "bare")
    with pytest.raises(CannotLoad, match=r"has no lm_head, .* saved without its head"):
        load_bare_decoder(bare)


@pytest.mark.parametrize(
    ("architecture", "ending"),
    [
        ("Qwen3ForSequenceClassification", "The nearest name is Qwen3ForCausalLM"),
        ("BertModel", "(each with ForCausalLM)"),
    ],
)
def test_an_unknown_architecture_is_told_the_known_ones_briefly(tmp_path, architecture, ending):
    with pytest.raises(StartupError, match=f"has the architecture {architecture}; supported: Idefics3, ") as refused:
        open_checkpoint(str(config_folder(tmp_path, {"architectures": [architecture]})))
    listing = str(refused.value).partition("supported: ")[2]
    assert listing.endswith(ending) and len(listing) < 20 * len(FAMILIES)
    assert all(name.rpartition("For")[0] in listing for name in FAMILIES)
