"""transformers' video processors without torchvision: their own code, but for three tensor operations."""

import functools
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.video_processing_utils import BaseVideoProcessor


def _resize(video, size, interpolation, **_):
    """As torchvision's `resize`, of uint8 [..., 3, height, width]."""
    frames = video.flatten(0, -4).permute(0, 2, 3, 1).numpy()
    resized = np.stack([Image.fromarray(frame).resize(tuple(size)[::-1], interpolation) for frame in frames])
    return torch.from_numpy(resized).permute(0, 3, 1, 2).unflatten(0, video.shape[:-3]).contiguous()


class _WithPillow(BaseVideoProcessor):
    def convert_to_rgb(self, video):
        return video

    def resize(self, image, size, resample, **_):
        return _resize(image, (size.height, size.width), resample)

    def normalize(self, image, mean, std, **_):
        return (image - torch.as_tensor(mean).view(-1, 1, 1)) / torch.as_tensor(std).view(-1, 1, 1)


def _import_without_torchvision(name):
    """Some modules import torchvision whether or not it is there, and some just use it."""
    path = ["torchvision", "transforms", "v2", "functional"]
    missing = [] if importlib.util.find_spec(path[0]) else [".".join(path[: end + 1]) for end in range(len(path))]
    spec = importlib.util.find_spec(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.tvF = functional = mock.MagicMock(resize=_resize)
    sys.modules.update(dict.fromkeys(missing, mock.MagicMock()))
    try:
        spec.loader.exec_module(module)
    finally:
        for each in missing:
            del sys.modules[each]
    module.tvF = functional
    return module


@functools.cache
def _stand_in(name):
    files = Path(transformers.__file__).parent.glob("models/*/video_processing_*.py")
    file = next(file for file in files if f"class {name}(" in file.read_text())
    module = _import_without_torchvision(f"transformers.models.{file.parent.name}.{file.stem}")
    return type(name, (getattr(module, name), _WithPillow), {})


@functools.cache
def processor_class(name):
    """Pixtral's imports torchvision, for the sake of one function that does not use it."""
    if name != "PixtralProcessor":
        return getattr(transformers, name)
    _import_without_torchvision("transformers.models.pixtral.image_processing_pixtral")
    return importlib.import_module("transformers.models.pixtral.processing_pixtral").PixtralProcessor


def video_processor(folder, processor_class):
    """transformers blanks its own table of these where there is no torchvision."""
    name = processor_class.__name__.replace("Processor", "VideoProcessor").replace("Qwen2_5_VL", "Qwen2VL")
    return _stand_in(name).from_pretrained(folder)
