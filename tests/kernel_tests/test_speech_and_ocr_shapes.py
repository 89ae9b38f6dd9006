"""Qwen3-ASR, Voxtral and GLM-OCR at their real sizes, on the meta device."""

import json
import shutil

import pytest
import torch
import transformers

from support.decoders import chunk
from triptych_common.media import SAMPLE_RATE, Detail, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of, media_processor
from triptych_encoder.towers import load_tower
from triptych_kernels.reference import ReferenceKernels
from triptych_kernels.tensors import _Entry
from triptych_kernels.weights import Weights
from triptych_llm.layers.scope import Scope
from triptych_llm.models import load_decoder
from triptych_llm.worker.model_runner import ModelRunner

GLM_TEXT = {
    "hidden_size": 1536,
    "intermediate_size": 4608,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000, "mrope_section": [16, 24, 24]},
}
# What differs from transformers' defaults, which are Qwen3-ASR-1.7B and Voxtral-Mini-3B. Then an item, and its tokens.
RELEASES = {
    "qwen3-asr": ({"audio_config": {"output_dim": 2048}}, Size(samples=60 * SAMPLE_RATE), 780),
    "voxtral": ({"text_config": {"num_attention_heads": 32}}, Size(samples=61 * SAMPLE_RATE), 1125),
    "glm-ocr": ({"text_config": GLM_TEXT}, Size(480, 640), 391),
}


class ShapesOnly(Weights):
    def __init__(self, model):
        super().__init__([])
        self._entries |= {name: _Entry(None, list(each.shape), "BF16") for name, each in model.state_dict().items()}

    def part(self, name, index):
        self.read.add(name)
        return torch.empty(self.shape(name), dtype=torch.bfloat16, device="meta")[index]


@pytest.mark.slow
@pytest.mark.parametrize("family", RELEASES)
def test_every_tensor_is_read_and_the_decoder_runs(tiny, tmp_path, family):
    sizes, item, num_tokens = RELEASES[family]
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    names = {key: Checkpoint("", tiny(family)).config[key] for key in ("architectures", "model_type")}
    (folder / "config.json").write_text(json.dumps(names | sizes))
    checkpoint = Checkpoint("", folder)
    config = checkpoint.parsed_config(transformers.AutoConfig.for_model)
    with torch.device("meta"):
        weights = ShapesOnly(getattr(transformers, checkpoint.architecture)(config))
    kernels, processor = ReferenceKernels(torch.device("meta"), torch.bfloat16), media_processor(checkpoint)
    kernels.upload = lambda tensor: tensor.to(kernels.device)

    decoder = load_decoder(family_of(checkpoint), config, Scope(weights, kernels))
    tower = load_tower(family_of(checkpoint), config, processor, weights, kernels)
    logits = ModelRunner(decoder, 8, 16).execute([chunk(0, [5] * 40, range(4)), chunk(20, [5], range(4, 8))])

    assert weights.read == set(weights.names) and logits.shape == (2, config.text_config.vocab_size)
    assert sum(tower.embeddings_per_tile(processor.sizes(item, Detail.HIGH)[0])) == num_tokens
