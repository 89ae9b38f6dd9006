"""The audio tower of Qwen3-ASR. A tile is one window of attention."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from triptych_encoder.towers.general import Inputs, SpectrogramTower
from triptych_encoder.towers.general.tower import GeneralTile


class Qwen3AsrTower(SpectrogramTower):
    renamings: ClassVar = {
        "thinker.audio_tower.proj1.": "multi_modal_projector.linear_1.",
        "thinker.audio_tower.proj2.": "multi_modal_projector.linear_2.",
        "thinker.": "",
    }

    def spectrogram_inputs(self, spectrogram: Tensor) -> Inputs:
        """The model takes whole chunks, and a mask of the frames that are real."""
        num_frames = spectrogram.shape[1]
        padded = functional.pad(spectrogram, (0, -num_frames % self.processor.chunk_frames))
        mask = (torch.arange(padded.shape[1]) < num_frames).long()
        return {"input_features": padded[None], "input_features_mask": mask[None]}

    def activation_bytes(self, tile: GeneralTile) -> int:
        """Far more than the blocks need goes to the first convolution and its GELU: a quarter of the tile a channel."""
        channels = self.model.config.audio_config.downsample_hidden_size
        return super().activation_bytes(tile) + int(tile.nbytes * channels // 2)
