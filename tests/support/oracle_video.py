"""transformers' Qwen video processors without torchvision: their own code, but for three tensor operations."""

import importlib.util
import sys
from unittest import mock

import numpy as np
import torch
from PIL import Image
from transformers.video_processing_utils import BaseVideoProcessor


class _WithPillow(BaseVideoProcessor):
    def convert_to_rgb(self, video):
        return video

    def resize(self, image, size, resample, **_):
        frames = image.flatten(0, 1).permute(0, 2, 3, 1).numpy()
        resized = np.stack([Image.fromarray(frame).resize((size.width, size.height), resample) for frame in frames])
        return torch.from_numpy(resized).permute(0, 3, 1, 2).unflatten(0, image.shape[:2]).contiguous()

    def normalize(self, image, mean, std, **_):
        return (image - torch.as_tensor(mean).view(-1, 1, 1)) / torch.as_tensor(std).view(-1, 1, 1)


def _import_without_torchvision(name):
    path = ["torchvision", "transforms", "v2", "functional"]
    missing = [] if importlib.util.find_spec(path[0]) else [".".join(path[: end + 1]) for end in range(len(path))]
    sys.modules.update(dict.fromkeys(missing, mock.Mock()))
    try:
        return importlib.import_module(name)
    finally:
        for module in missing:
            del sys.modules[module]


def video_processor(folder, model_type):
    family, name = ("qwen3_vl", "Qwen3VL") if model_type == "qwen3_vl" else ("qwen2_vl", "Qwen2VL")
    module = _import_without_torchvision(f"transformers.models.{family}.video_processing_{family}")

    class StandIn(getattr(module, f"{name}VideoProcessor"), _WithPillow):
        pass

    return StandIn.from_pretrained(folder)
