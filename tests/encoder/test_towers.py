"""Towers of checkpoints that are quantized, or too large to hold here."""

import shutil

import pytest
import torch
import transformers
from PIL import Image

from support import checkpoints, media, oracle, pictures
from support.backends import assert_close, make_kernels
from support.calls import request
from support.quantized import DECODER, EVERY_LINEAR, quantize
from support.stack import running_llm
from support.towers import FAMILIES, embeddings_of, expected_embeddings, item_of, load_tower
from triptych_cli.tiny.files import write_json
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of, media_processor
from triptych_encoder import towers
from triptych_kernels.reference import ReferenceKernels
from triptych_kernels.weights import Weights

FORMATS = ["awq", "fp8-block", "gptq-act-order", "w4a16", "w8a8", "nvfp4", "ct-fp8-channel"]  # One for each family.


def embeddings(folder, family):
    return embeddings_of(load_tower(folder, make_kernels("cpu")), folder, item_of(family))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "format"), [*zip(FAMILIES, FORMATS, strict=True)])
def test_a_tower_is_float_or_quantized_as_it_is_stored(tiny, tmp_path, family, format):
    unrounded = embeddings(tiny(family), family)
    assert torch.equal(embeddings(quantize(tiny(family), tmp_path / "a", format, DECODER).folder, family), unrounded)

    folder, twin = quantize(tiny(family), tmp_path / "b", format, EVERY_LINEAR)
    actual = embeddings(folder, family)
    expected = expected_embeddings(oracle.model(twin), twin, item_of(family), len(actual))
    assert_close(actual, expected, torch.float32, slack=10)
    assert not torch.allclose(actual, unrounded, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("modules", [DECODER, EVERY_LINEAR], ids=["float tower", "quantized tower"])
async def test_both_services_serve_a_quantized_checkpoint(tiny, tmp_path, modules):
    folder, twin = quantize(tiny("qwen3-vl"), tmp_path, "awq", modules)
    parts = media.prompt("qwen3-vl")
    async with running_llm(folder) as llm:
        reply = await llm.generate(request(*parts))
    expected = oracle.logits(twin, oracle.inputs(twin, media.decoded(parts)), reply.tokens)
    assert reply.tokens == expected.argmax(1).tolist()


class ShapesOnly(Weights):
    """A model's tensors on the meta device. Its gates, which are read as numbers, are real."""

    def __init__(self, model):
        super().__init__([])
        self._entries |= {name: torch.ones(1) if t.numel() == 1 else t for name, t in model.state_dict().items()}

    def dtype(self, name):
        return "BF16"

    def part(self, name, index):
        self.read.add(name)
        return self._entry(name)[index]


@pytest.mark.slow
def test_the_tower_of_llama_90b_loads_and_runs_on_the_meta_device(monkeypatch):
    folder = checkpoints.require_real_file("mllama", "config.json").parent
    checkpoint, config = Checkpoint("", folder), transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.MllamaForConditionalGeneration(config)
    weights = ShapesOnly(model)
    kernels = ReferenceKernels(torch.device("meta"), torch.bfloat16)
    tower = towers.load_tower(family_of(checkpoint), config, media_processor(checkpoint), weights, kernels)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)
    (result,) = tower.run([tower.typical_tile()[0]], lambda: True)
    assert result.shape == (6404, config.text_config.hidden_size)
    assert weights.read == set(filter(family_of(checkpoint).is_tower_tensor, weights.names))


_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_SO400M = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 26, "num_attention_heads": 16}
_GRIDS = {"image_grid_pinpoints": [[384 * rows, 384 * columns] for rows in range(1, 7) for columns in range(1, 7)]}
_ANYRES = {"vision_aspect_ratio": "anyres_max_9"}
# What a release's config, vision config, image processor and processor have in place of the tiny one's.
RELEASES = {
    "internvl": (
        {"image_seq_length": 256},
        _LARGE | {"image_size": [448, 448], "patch_size": [14, 14], "use_qk_norm": False},
        {"size": {"height": 448, "width": 448}, "max_patches": 12},
        {"image_seq_length": 256},
    ),
    "llava": (
        {},
        _LARGE | {"image_size": 336, "patch_size": 14},
        {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}},
        {"patch_size": 14},
    ),
    "llava-onevision": (
        _GRIDS | _ANYRES,
        _SO400M | {"image_size": 384, "patch_size": 14},
        _GRIDS | {"size": {"height": 384, "width": 384}},
        _ANYRES | {"num_image_tokens": 729},
    ),
    "mistral3": (
        {},
        _LARGE | {"image_size": 1540, "patch_size": 14, "head_dim": 64},
        {"size": {"longest_edge": 1540}, "patch_size": 14},
        {"patch_size": 14},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tokens"), [("internvl", 2304), ("llava", 576), ("llava-onevision", 7269), ("mistral3", 1705)]
)
def test_general_towers_of_real_sizes_on_the_meta_device(tiny, tmp_path, monkeypatch, family, tokens):
    folder = shutil.copytree(tiny(family), tmp_path / "real")
    stored = Checkpoint("", folder)
    whole, vision, pixels, counts = RELEASES[family]
    write_json(
        folder,
        config=stored.config | whole | {"vision_config": stored.config["vision_config"] | vision},
        preprocessor_config=stored.read_json("preprocessor_config.json") | pixels,
        processor_config=stored.read_json("processor_config.json") | counts,
    )
    checkpoint, config = Checkpoint("", folder), transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        weights = ShapesOnly(transformers.AutoModelForImageTextToText.from_config(config))
    kernels = ReferenceKernels(torch.device("meta"), torch.bfloat16)
    monkeypatch.setattr(kernels, "upload", lambda tensor: tensor.to("meta") if tensor.is_floating_point() else tensor)
    tower = towers.load_tower(family_of(checkpoint), config, media_processor(checkpoint), weights, kernels)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)
    image = pictures.saved(Image.new("RGB", (1920, 1080)))
    assert (oracle.inputs(folder, [image])["input_ids"] == config.image_token_id).sum() == tokens
    monkeypatch.setattr(torch, "as_tensor", lambda sizes, device: sizes)  # Mistral 3 reads those back.
    assert len(embeddings_of(tower, folder, image)) == tokens
