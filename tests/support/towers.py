"""A checkpoint's tower by itself, with no service around it."""

import io

import numpy as np
import torch
from PIL import Image

from support import oracle, pictures
from support.decoders import open_folder
from support.families import TABLE
from triptych_common.media import Detail, Size
from triptych_common.models.families import family_of, media_processor
from triptych_encoder import towers

# For tests that know how a tower is built. Between them these have every kind of block and convolution.
FAMILIES = ["smolvlm", "qwen2-vl", "qwen2.5-vl", "qwen3-vl", "mllama", "qwen2-audio", "whisper"]
SOUND = oracle.Audio(np.random.default_rng(0).normal(0, 0.1, 9000).astype(np.float32))
IMAGES = [pictures.noise(0, 100, 30), pictures.noise(1, 20, 30)]


class Source:
    def __init__(self, item):
        self._item = item if item is SOUND else Image.open(io.BytesIO(item))
        self.original = Size(samples=len(item.samples)) if item is SOUND else Size(*self._item.size)

    def picture(self, frame=0):
        return self._item

    def samples(self, window):
        return self._item.samples[window.start : window.stop]


def load_tower(folder, kernels, adapters=()):
    checkpoint, config, weights = open_folder(folder)
    return towers.load_tower(family_of(checkpoint), config, media_processor(checkpoint), weights, kernels, adapters)


def run_tower(tower, sources, sizes):
    """Each item's embeddings, from one batch."""
    counts = [tower.embeddings_per_tile(size) for size in sizes]
    tiles = [
        tile for s, size, n in zip(sources, sizes, counts, strict=True) for tile in tower.cut(s, size, range(len(n)))
    ]
    return torch.cat(tower.run(tiles, lambda: True)).split([sum(rows) for rows in counts])


def item_of(family):
    return IMAGES[0] if "image" in TABLE[family].media else SOUND


def embeddings_of(tower, folder, item, adapter=None):
    """At the size that the model's own processor chooses."""
    source = Source(item)
    size = media_processor(open_folder(folder)[0]).sizes(source.original, Detail.HIGH)[0]
    with tower.adapters.applied(adapter.tower_fingerprint if adapter else towers.BASE):
        return run_tower(tower, [source], [size])[0]


@torch.no_grad()
def expected_embeddings(model, folder, item, count):
    """The first `count` that transformers' or peft's `model` hands to its decoder. Any after them are padding."""
    inner = getattr(model, "get_base_model", lambda: model)().model
    names = ("connector", "visual", "multi_modal_projector", "encoder")
    last = next(getattr(inner, name) for name in names if hasattr(inner, name))
    if model.config.model_type == "whisper":
        features = oracle.processor(folder).feature_extractor(item.samples, sampling_rate=16000, return_tensors="pt")
        return last(features.input_features).last_hidden_state[0]
    outputs = []
    with last.register_forward_hook(lambda module, arguments, output: outputs.append(_side_by_side(output))):
        model(**oracle.inputs(folder, [item]))
    (output,) = outputs
    return output.flatten(0, -2)[:count]


def _side_by_side(output):
    """Call it at once: the model goes on to split these fields by item, in place."""
    if isinstance(output, torch.Tensor):
        return output
    return torch.cat([output.pooler_output, *getattr(output, "deepstack_features", ())], dim=1)
