"""The general tower: what it loads, what it refuses, and that it serves models which it was not written for."""

import dataclasses
import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

from support import oracle, pictures
from support.adapters import adapted_model, edit_tensors, linear_modules, read_adapters, write_adapter
from support.backends import TWIN, assert_close, make_kernels
from support.calls import request
from support.decoders import open_folder, with_tensors
from support.families import TABLE, Row
from support.quantized import EVERY_LINEAR, quantize
from support.stack import refusal, running_llm
from support.towers import IMAGES, Source, embeddings_of, load_tower, run_tower
from triptych_cli.tiny.files import random_tensors, write_json, write_shards
from triptych_common.errors import StartupError
from triptych_common.media import Detail, Modality, Size
from triptych_common.models.families import FAMILIES, Family, family_of, media_processor
from triptych_common.models.families.general import GeneralProcessor
from triptych_common.models.hub import open_checkpoint
from triptych_common.settings import DEFAULT_MODEL
from triptych_encoder import towers
from triptych_encoder.towers.general import GeneralTower
from triptych_encoder.towers.general.tower import GeneralTile
from triptych_kernels import CannotLoad

slow = pytest.mark.slow
OWN = ["internvl", "llava", "llava-onevision", "mistral3"]
IMAGE = IMAGES[0]


def with_json(folder, copy, file, **fields):
    """A copy of a checkpoint with these fields of one file replaced."""
    shutil.copytree(folder, copy)
    write_json(copy, **{file: json.loads((folder / f"{file}.json").read_text()) | fields})
    return copy


@torch.no_grad()
def given_to_the_decoder(model, folder, image=IMAGE):
    """What transformers' or peft's model puts in place of an image's placeholders."""
    inner = getattr(model, "get_base_model", lambda: model)().model
    inputs, seen = oracle.inputs(folder, [image]), {}
    with inner.language_model.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True):
        model(**inputs)
    return seen["inputs_embeds"][inputs["input_ids"] == inner.config.image_token_id]


def on_the_general_tower(checkpoint, kernels, **image_kwargs):
    """A family that has a tower by hand."""
    _, config, weights = open_folder(checkpoint.folder)
    processor = media_processor(checkpoint)
    processor.checkpoint = checkpoint
    processor.placeholders = {Modality.IMAGE: ""}
    processor.image_kwargs = image_kwargs
    family = dataclasses.replace(family_of(checkpoint), tower="general:GeneralTower")
    return towers.load_tower(family, config, processor, weights, kernels)


def test_only_the_towers_weights_are_held(tiny):
    model = load_tower(tiny("llava"), TWIN).model
    assert [name for name, _ in model.named_children()] == ["vision_tower", "multi_modal_projector"]
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


_EMBEDDING = "vision_tower.vision_model.embeddings"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(f"{_EMBEDDING}.class_embedding"), "has no tensor .*class_embedding"),
        (lambda t: t.pop("multi_modal_projector.linear_1.bias"), "has no tensor .*linear_1.bias"),
        (lambda t: t.update({"vision_tower.gate": torch.ones(1)}), "does not use: vision_tower.gate"),
        (lambda t: t.update({f"{_EMBEDDING}.patch_embedding.bias": torch.ones(64)}), "does not use: .*bias"),
        (lambda t: t.update({f"{_EMBEDDING}.class_embedding": torch.ones(1)}), r"has the shape \[1\]"),
    ],
    ids=["parameter", "bias", "unread", "unread bias", "shape"],
)
def test_a_missing_or_unread_tensor_is_refused(tiny, tmp_path, change, cause):
    with pytest.raises(CannotLoad, match=cause):
        load_tower(with_tensors(tiny("llava"), tmp_path / "copy", change), TWIN)


@slow
@pytest.mark.parametrize("prefix", ["model.vision_tower.", "vision_tower.", "model.vision_tower.vision_model."])
def test_every_spelling_of_the_tensors_loads(tiny, tmp_path, prefix):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("vision_tower.vision_model.", prefix)] = tensors.pop(name)

    base, renamed = tiny("llava"), with_tensors(tiny("llava"), tmp_path / "copy", rename)
    assert torch.equal(*(embeddings_of(load_tower(each, TWIN), each, IMAGE) for each in (base, renamed)))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"num_additional_image_tokens": 0}, "gives 25 embeddings of width 96, but the processor counts 24"),
        ({"patch_size": None}, "cannot count an image's tokens"),
    ],
)
def test_a_processor_that_disagrees_with_its_model_stops_the_start(tiny, tmp_path, setting, cause):
    with pytest.raises((CannotLoad, StartupError), match=cause):
        load_tower(with_json(tiny("llava"), tmp_path / "copy", "processor_config", **setting), TWIN).warm_up()


@slow
async def test_a_count_that_is_wrong_only_for_some_items_fails_those_with_the_reason(tiny, tmp_path):
    model = with_json(tiny("llava-onevision"), tmp_path / "model", "config", vision_aspect_ratio="anyres_max_6")
    folder = with_json(model, tmp_path / "both", "processor_config", vision_aspect_ratio="anyres_max_9")
    async with running_llm(folder) as llm:
        error = await refusal(llm.generate(request(pictures.noise(0, 126, 126))))
        assert "gives 181 embeddings of width 96, but the processor counts 265" in error.message
        assert len((await llm.generate(request(pictures.noise(0, 40, 40)))).tokens) == 8


def test_deepstack_is_refused_or_carried(tiny, monkeypatch):
    folder = tiny("qwen3-vl")
    tower = on_the_general_tower(open_folder(folder)[0], TWIN, do_resize=False)
    with pytest.raises(CannotLoad, match="also gives deepstack_features"):
        tower.warm_up()
    monkeypatch.setattr(GeneralTower, "has_deepstack", True)
    tower.warm_up()
    by_hand = load_tower(folder, TWIN)
    assert tower.tensor_names == by_hand.tensor_names and len(tower.tensor_names) > 1
    assert_close(embeddings_of(tower, folder, IMAGE), embeddings_of(by_hand, folder, IMAGE), torch.float32, slack=5)


def test_a_run_stops_between_blocks_and_a_trial_leaves_no_trace(tiny):
    folder = tiny("internvl")
    tower = load_tower(folder, TWIN)
    before = embeddings_of(tower, folder, IMAGE)
    tower.warm_up()
    answers = [True] * (tower.num_blocks - 1) + [False]
    with pytest.raises(towers.Abandoned):
        tower.run([tower.blank_tile(largest=False)], lambda: answers.pop(0))
    assert not answers and torch.equal(embeddings_of(tower, folder, IMAGE), before)


@slow
@pytest.mark.parametrize("family", OWN)
def test_on_a_cpu_an_image_does_not_depend_on_its_batch(tiny, family):
    folder, sources = tiny(family), [*map(Source, IMAGES)]
    tower = load_tower(folder, make_kernels("cpu"))
    sizes = [tower.processor.sizes(source.original, Detail.HIGH)[0] for source in sources]
    assert torch.equal(run_tower(tower, sources, sizes)[1], run_tower(tower, sources[1:], sizes[1:])[0])


@slow
@pytest.mark.parametrize("family", OWN)
def test_bfloat16_and_int8(tiny, family):
    folder = tiny(family)
    expected = given_to_the_decoder(oracle.model(folder), folder)
    for kernels in (make_kernels("reference-bfloat16"), make_kernels("cpu", int8=True)):
        actual = embeddings_of(load_tower(folder, kernels), folder, IMAGE)
        assert actual.dtype == kernels.dtype and 1e-4 < (actual - expected).norm() / expected.norm() < 0.08


@slow
@pytest.mark.parametrize(
    ("family", "format"), [*zip(OWN, ["awq", "gptq-act-order", "w4a16", "fp8-block"], strict=True)]
)
def test_the_tower_is_float_or_quantized_as_it_is_stored(tiny, tmp_path, family, format):
    def embeddings(folder):
        return embeddings_of(load_tower(folder, make_kernels("cpu")), folder, IMAGE)

    unrounded = embeddings(tiny(family))
    assert torch.equal(
        embeddings(quantize(tiny(family), tmp_path / "a", format, "language_model.model.layers").folder), unrounded
    )
    folder, twin = quantize(tiny(family), tmp_path / "b", format, EVERY_LINEAR)
    assert_close(embeddings(folder), given_to_the_decoder(oracle.model(twin), twin), torch.float32, slack=10)
    assert not torch.allclose(embeddings(folder), unrounded, atol=2e-3)


@slow
@pytest.mark.parametrize("family", OWN)
def test_an_adapter_of_the_tower_gives_pefts_embeddings(tiny, tmp_path, family):
    base = tiny(family)
    patches = [name for name, module in oracle.model(base).named_modules() if isinstance(module, torch.nn.Conv2d)]
    folder = write_adapter(base, tmp_path, target_modules=[*linear_modules(base, "tower"), *patches])
    expected = given_to_the_decoder(adapted_model(base, folder), base)
    for wrapper in ("", "vision_model.") if "llava" in family else ("",):  # Before transformers 5, peft saved it.
        edit_tensors(folder, lambda t, w=wrapper: {n.replace("vision_tower.", f"vision_tower.{w}"): t[n] for n in t})
        (adapter,) = read_adapters(base, tuned=folder)
        tower = load_tower(base, make_kernels("cpu"), [adapter])
        assert_close(embeddings_of(tower, base, IMAGE, adapter), expected, torch.float32, slack=10)
        assert not torch.allclose(embeddings_of(tower, base, IMAGE), expected, atol=0.05)


@slow
async def test_a_record_alone_serves_another_architecture(tiny, tmp_path, monkeypatch):
    """The example of docs/models.md."""
    architecture = "LlavaNextForConditionalGeneration"
    modules = ("vision_tower", "multi_modal_projector", "image_newline")
    family = Family({"llama": "llama:Llama"}, GeneralProcessor, "general:GeneralTower", modules)
    monkeypatch.setitem(FAMILIES, architecture, family)
    monkeypatch.setitem(TABLE, "llava-next", Row(architecture, ("image",)))
    grids = {"image_grid_pinpoints": [[40, 80], [80, 40], [80, 80]]}
    changes = {
        "config": grids | {"architectures": [architecture], "model_type": "llava_next"},
        "preprocessor_config": grids | {"image_processor_type": "LlavaNextImageProcessor"},
        "processor_config": {"processor_class": "LlavaNextProcessor"},
    }
    folder = shutil.copytree(tiny("llava"), tmp_path / "next", ignore=shutil.ignore_patterns("model*"))
    write_json(folder, **{f: json.loads((folder / f"{f}.json").read_text()) | own for f, own in changes.items()})
    write_shards(folder, random_tensors(folder, 0, {}))
    parts = [pictures.noise(0, 100, 90), "What is it?"]
    async with running_llm(folder) as llm:
        reply = await llm.generate(request(*parts, add_special_tokens=True))
        (whole,) = reply.finished.media
        (smaller,) = (await llm.generate(request(*parts, max_mm_tokens=whole.tokens - 1))).finished.media
    assert reply.tokens == oracle.logits(folder, oracle.inputs(folder, parts), reply.tokens).argmax(1).tolist()
    assert smaller.downsized and smaller.tokens < whole.tokens


@slow
@pytest.mark.parametrize("vision", ["pixtral", "siglip"])
def test_llava_with_other_towers(tiny, tmp_path, vision):
    source = tiny("mistral3" if vision == "pixtral" else "llava")
    folder = shutil.copytree(source, tmp_path / "copy", ignore=shutil.ignore_patterns("model*"))
    config, pixels, counts = (
        json.loads((folder / f"{name}config.json").read_text()) for name in ("", "preprocessor_", "processor_")
    )
    features = {"vision_feature_select_strategy": "full", "vision_feature_layer": -1}
    config |= features | {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
    if vision == "pixtral":
        del config["spatial_merge_size"], counts["spatial_merge_size"]
    else:
        config["vision_config"] |= {"model_type": "siglip_vision_model", "vision_use_head": False}
        pixels = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 40, "width": 40}}
        counts |= {"vision_feature_select_strategy": "full", "num_additional_image_tokens": 0}
    write_json(folder, config=config, preprocessor_config=pixels, processor_config=counts)
    write_shards(folder, random_tensors(folder, 0, {}))
    actual = embeddings_of(load_tower(folder, TWIN), folder, IMAGE)
    assert_close(actual, given_to_the_decoder(oracle.model(folder), folder), torch.float32, slack=5)


@slow
@pytest.mark.real_weights
def test_smolvlm_gives_the_embeddings_of_its_tower_by_hand():
    checkpoint, kernels = open_checkpoint(DEFAULT_MODEL), make_kernels("cpu")
    by_hand = load_tower(checkpoint.folder, kernels)
    general = on_the_general_tower(checkpoint, kernels, do_image_splitting=False, do_resize=False)
    (pixels,) = by_hand.cut(Source(pictures.CAT), Size(512, 512), [0])
    tile = GeneralTile(Modality.IMAGE, general.image_inputs(Image.fromarray(pixels)), 64)
    torch.testing.assert_close(
        general.run([tile], lambda: True), by_hand.run([pixels], lambda: True), atol=1e-3, rtol=0
    )


def test_a_model_that_this_transformers_cannot_build_says_so(tiny, monkeypatch):
    folder = tiny("llava")

    def missing(*_):
        raise AttributeError("no such class")

    monkeypatch.setattr(transformers.LlavaForConditionalGeneration, "__init__", missing)
    with pytest.raises(CannotLoad, match=f"transformers {transformers.__version__} cannot build this model"):
        load_tower(folder, TWIN)
