"""Whole tiny models on each backend against transformers. No gRPC, so these run wherever the kernels do."""

import io

import pytest
import torch
from PIL import Image
from transformers import AutoConfig

from support import checkpoints, oracle, pictures
from support.backends import BACKENDS, assert_close, make_kernels
from triptych_common.checkpoint import Checkpoint
from triptych_common.families import family_of
from triptych_common.media import Detail, Size
from triptych_encoder.towers.idefics3 import Idefics3Tower
from triptych_kernels.weights import Weights
from triptych_llm.execution.runner import Piece, Rows, Runner
from triptych_llm.models.llama import LlamaDecoder

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
TEXT_MODELS = {
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "head_dim": 32}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True, "dtype": torch.float16}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, **YARN}}),
}


def load(folder):
    checkpoint = Checkpoint("tiny", folder)
    return checkpoint, AutoConfig.from_pretrained(folder), Weights(checkpoint.weight_files())


def check_decoder(folder, kernels, model_inputs, rows=()):
    """Two copies of the prompt, out of step, so that prefill chunks and decodes share batches."""
    checkpoint, config, weights = load(folder)
    runner = Runner(LlamaDecoder(config, family_of(checkpoint).decoder_prefix, weights, kernels), 40, 16)
    tokens, expected = model_inputs["input_ids"][0].tolist(), oracle.logits(folder, model_inputs)
    n = len(tokens)
    tables, done = (range(39, 19, -1), range(20)), (0, 0)
    for ends in ((n - 20, 3), (n - 19, n - 2), (n - 1, n - 1), (n, n)):
        pieces = [Piece(a, tokens[a:b], blocks, rows, True) for a, b, blocks in zip(done, ends, tables, strict=True)]
        assert_close(runner.run(pieces), expected[[end - 1 for end in ends]], kernels.dtype, slack=5)
        done = ends
    return weights.read


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_model(tmp_path, name):
    model_type, options = TEXT_MODELS[name]
    folder = checkpoints.write_text_model(tmp_path, model_type, **options)
    check_decoder(folder, make_kernels("cpu"), {"input_ids": torch.arange(30, 110)[None]})


@pytest.mark.parametrize("backend", [*BACKENDS, "reference-float16"])
def test_vision_model(tiny_vlm, backend):
    kernels, image = make_kernels(backend), pictures.noise(0, 60, 20)
    checkpoint, config, weights = load(tiny_vlm)
    rules = family_of(checkpoint).media_rules(checkpoint, {})
    tower = Idefics3Tower(config, rules, weights, kernels)
    tiles = tower.cut(Image.open(io.BytesIO(image)), rules.sizes(Size(60, 20), Detail.HIGH)[0])
    embeddings = torch.cat(tower.run(tiles, lambda: True))
    assert_close(embeddings, oracle.embeddings(tiny_vlm, image), kernels.dtype, slack=5)

    model_inputs = oracle.inputs(tiny_vlm, [image, "What is it?"])
    places = (model_inputs["input_ids"][0] == config.image_token_id).nonzero().flatten().tolist()
    decoder_read = check_decoder(tiny_vlm, kernels, model_inputs, [Rows(places, embeddings)])
    assert not decoder_read & weights.read
    assert decoder_read | weights.read == set(checkpoint.read_json("model.safetensors.index.json")["weight_map"])
