"""The tower of LLaVA-OneVision."""

from collections.abc import Sequence
from typing import Any

import torch

from triptych_common.media import Modality, Size
from triptych_encoder.towers.base import Source
from triptych_encoder.towers.general import GeneralTower, Inputs


class OnevisionTower(GeneralTower):
    """A tile is a frame or a whole image, since the model joins the rows of an image's crops."""

    def inputs(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Inputs]:
        if size.frames:  # The first crop is the whole frame.
            frames = zip(super().inputs(source, size, numbers), numbers, strict=True)
            return [{"frame": own["pixel_values"][:, :1].clone(), "ends": n == size.frames - 1} for own, n in frames]
        if size.split is None:
            return super().inputs(source, size, numbers)
        picture = self.resized(source.picture(), size)
        pair = self.image_inputs([[picture, picture.crop((0, 0, 8, 8))]])  # To be treated as one of several.
        return [{name: values[:1] for name, values in pair.items()}]

    def features(self, modality: Modality, inputs: Inputs) -> Any:
        if modality == Modality.IMAGE:
            return super().features(modality, inputs)
        output = self.model.get_video_features(inputs["frame"], return_dict=True)
        frame = output.pooler_output[0, : self.processor.frame_tokens]  # Without the end of a video.
        output.pooler_output = torch.vstack([frame, self.model.image_newline]) if inputs["ends"] else frame
        return output
