"""The working memory that `triptych plan` allows an encoder, against its peak at real sizes on the meta device."""

import shutil

import pytest
import torch
from torch.fx.experimental import _config as config
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from support.card_memory import META, MetaKernels, card_usage
from support.decoders import EmptyWeights
from support.plans import LARGE_GEMMA4_TOWER, config_folder, planned, tower
from support.plans import RELEASES as PLANNED
from triptych_cli.tiny.files import write_json
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import media_processor
from triptych_common.settings import GIB
from triptych_encoder.towers import load_tower
from triptych_llm.serving.capacity.planning.model import ModelOutline
from triptych_llm.worker.sizing import CUDA_CONTEXT_BYTES

GRIDS = {"image_grid_pinpoints": [[384 * rows, 384 * columns] for rows in range(1, 7) for columns in range(1, 7)]}
QWEN = {"depth": 4, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
QWEN3 = {"depth": 4, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 4096}
QWEN3 |= {"patch_size": 16, "num_position_embeddings": 2304}
GEMMA4 = {"patch_size": 16, "pooling_kernel_size": 3}
# Qwen's towers have fewer blocks here, which does not change their peak.
# A family, and what a release has in place of the tiny one's: the decoder's width, the vision config, and the rest.
RELEASES = {
    "Qwen2-VL-7B": (
        "qwen2-vl",
        3584,
        {"depth": 4, "embed_dim": 1280, "hidden_size": 3584, "mlp_ratio": 4, "num_heads": 16},
        {"preprocessor_config": {"max_pixels": 12845056}},
    ),
    "Qwen2.5-VL-7B": (
        "qwen2.5-vl",
        3584,
        QWEN | {"window_size": 112},
        {"preprocessor_config": {"max_pixels": 12845056}},
    ),
    "Qwen3-VL-8B": (
        "qwen3-vl",
        4096,
        QWEN3 | {"deepstack_visual_indexes": [0, 1, 2]},
        {"preprocessor_config": {"max_pixels": 16777216}},
    ),
    "Qwen3.5-9B": ("qwen3.5", 4096, QWEN3, {"preprocessor_config": {"max_pixels": 16777216}}),
    "GLM-OCR": (
        "glm-ocr",
        1536,
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 1536},
        {"preprocessor_config": {"size": {"shortest_edge": 12544, "longest_edge": 9633792}}},
    ),
    "Mistral-Small-3.1": (
        "mistral3",
        5120,
        tower(1024, 4096, 24, 16, image_size=1540, patch_size=14) | {"head_dim": 64},
        {
            "preprocessor_config": {"size": {"longest_edge": 1540}, "patch_size": 14},
            "processor_config": {"patch_size": 14},
        },
    ),
    "Gemma-4-31B": (
        "gemma4-moe",
        5376,
        LARGE_GEMMA4_TOWER | GEMMA4 | {"position_embedding_size": 10240, "use_clipped_linears": False},
        {"processor_config": {"image_processor": GEMMA4 | {"max_soft_tokens": 1120}, "video_processor": GEMMA4}},
    ),
    "Gemma-3-27B": (
        "gemma3",
        5376,
        tower(1152, 4304, 27, 16, image_size=896, patch_size=14),
        {
            "config": {"mm_tokens_per_image": 256},
            "preprocessor_config": {"size": {"height": 896, "width": 896}, "image_seq_length": 256},
            "processor_config": {"image_seq_length": 256},
        },
    ),
    "LLaVA-OneVision-7B": (
        "llava-onevision",
        3584,
        tower(1152, 4304, 26, 16, image_size=384, patch_size=14),
        {
            "config": GRIDS | {"vision_aspect_ratio": "anyres_max_9"},
            "preprocessor_config": GRIDS | {"size": {"height": 384, "width": 384}},
            "processor_config": {"vision_aspect_ratio": "anyres_max_9", "num_image_tokens": 729},
        },
    ),
}


def merged(stored, changes):
    nested = {key: merged(stored[key], own) for key, own in changes.items() if isinstance(stored.get(key), dict)}
    return stored | changes | nested


def release_folder(tiny, tmp_path, release):
    family, width, vision, files = RELEASES[release]
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    stored = Checkpoint("", folder)
    sizes = {"hidden_size": width, "num_attention_heads": 8}
    text = {"text_config": sizes} if "text_config" in stored.config else sizes
    files = files | {"config": files.get("config", {}) | text | {"vision_config": vision}}
    write_json(folder, **{name: merged(stored.read_json(f"{name}.json"), own) for name, own in files.items()})
    return folder


class _IntegersOnTheHost(TorchFunctionMode):
    """transformers reads sizes and positions back, which the meta device does not have. So they stay on the CPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        first = arguments[0] if arguments else None
        if function is torch.Tensor.cpu:
            return torch.empty(len(first), 0)
        if function is functional.one_hot:  # It is large.
            return torch.empty(*first.shape, arguments[1], dtype=torch.int64, device=META)
        is_integers = torch.is_tensor(first) and first.dtype in (torch.int64, torch.bool)
        if (
            is_integers
            and function in (torch.as_tensor, torch.Tensor.to)
            and META in (*arguments[1:], *options.values())
        ):
            return first.to(options.get("dtype", first.dtype))
        try:
            return function(*arguments, **options)
        except RuntimeError:
            return function(*(each.to(META) if torch.is_tensor(each) else each for each in arguments), **options)


def peak_bytes(folder, dtype):
    """Of the batch with which the service warms up, and so reserves its memory."""
    model = ModelOutline(Checkpoint("", folder))
    kernels = MetaKernels(dtype)
    kernels.upload = lambda tensor: tensor if tensor.dtype == torch.int64 else tensor.to(META)
    weights = EmptyWeights(model.on_meta.state_dict())
    with _IntegersOnTheHost(), config.patch(meta_nonzero_assume_all_nonzero=True):
        loaded = load_tower(model.family, model.config, media_processor(model.checkpoint), weights, kernels)
        tile = loaded.blank_tile(largest=True)
        batch = [tile] * max(1, GIB // loaded.activation_bytes(tile))
        with card_usage() as usage:
            loaded.run(batch, lambda: True)
    return usage.peak_bytes


def allowed_bytes(folder, flags=""):
    """Beside its CUDA context."""
    encoder = planned(folder, f"--gpu H200 --encoder-device cuda:1 --prompt-tokens 9 {flags}")["devices"][1]
    return encoder["working_bytes"] - CUDA_CONTEXT_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_the_allowance_covers_the_peak_and_is_not_far_above_it(tiny, tmp_path, release):
    """It must leave some room, since a card's allocator holds more than its tensors."""
    folder = release_folder(tiny, tmp_path, release)
    for dtype in ("bfloat16", "float32"):
        peak = peak_bytes(folder, getattr(torch, dtype))
        assert 1.2 * peak <= allowed_bytes(folder, f"--dtype {dtype}") <= max(GIB, 2 * peak)


def test_the_allowance_follows_the_largest_image(tmp_path):
    folder = config_folder(tmp_path, PLANNED["Qwen3.5-0.8B"])
    small, large, larger = (
        allowed_bytes(folder, f"--mm-processor-kwargs '{{\"max_pixels\": {n}}}'") for n in (1 << 20, 1 << 25, 1 << 26)
    )
    assert small == GIB and larger == pytest.approx(2 * large)
