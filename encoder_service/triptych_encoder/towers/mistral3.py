"""The tower of Mistral 3."""

from typing import Any

import torch
import transformers

from triptych_common.media import Modality
from triptych_encoder.towers.general import GeneralTower, Inputs


class Mistral3Tower(GeneralTower):
    def load_image_processor(self) -> Any:
        """Mistral Small 3.2 has no settings for one. Pixtral's own levels are those of mistral-common."""
        if self.processor.image_settings:
            return super().load_image_processor()
        return transformers.PixtralImageProcessorPil()

    def features(self, modality: Modality, inputs: Inputs) -> Any:
        """The model fails on a batch of just one embedding, so an image of one cell goes in twice."""
        if self.processor.cell**2 < inputs["image_sizes"].prod():
            return super().features(modality, inputs)
        output = super().features(modality, {name: torch.cat([value, value]) for name, value in inputs.items()})
        output.pooler_output = output.pooler_output[:1]
        return output
