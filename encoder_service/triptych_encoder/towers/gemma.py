"""The towers of Gemma 3 and Gemma 4, which are transformers' own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triptych_common.media import Modality, Size
from triptych_common.models.families.gemma4 import BUDGETS
from triptych_encoder.towers.base import Source
from triptych_encoder.towers.general import GeneralTower, Inputs


class Gemma3Tower(GeneralTower):
    """SigLIP, pooling and a projection. A tile is the whole image, or one of its crops."""

    stacks = True

    def inputs(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Inputs]:
        picture = source.picture()
        boxes = self.processor.boxes(source.original, size)
        square = Size(self.processor.tile, self.processor.tile)
        parts = (picture.crop(boxes[number]) if number else picture for number in numbers)
        return [self.image_inputs(self.resized(part, square), do_resize=False, do_pan_and_scan=False) for part in parts]


class Gemma4Tower(GeneralTower):
    """A tile is an image, a video's frame or a window of samples. No tile is padded to its budget."""

    def image_inputs(self, picture: Any, **settings: Any) -> Inputs:
        cells = self.processor.cells(Size(*picture.size))
        budget = next(budget for budget in BUDGETS if budget >= cells)
        padded = super().image_inputs(picture, do_resize=False, max_soft_tokens=budget, **settings)
        num_patches = cells * self.image_processor.pooling_kernel_size**2
        return {name: padded[name][:, :num_patches] for name in ("pixel_values", "image_position_ids")}

    def audio_inputs(self, samples: NDArray[np.float32], **settings: Any) -> Inputs:
        """The feature extractor takes only a batch. Without padding, each of its frames is real."""
        return super().audio_inputs(samples[None], pad_to_multiple_of=None, **settings)

    def features(self, modality: Modality, inputs: Inputs) -> Any:
        output = super().features(modality, inputs)
        if modality == Modality.AUDIO:
            return {"pooler_output": output.pooler_output[output.attention_mask]}
        return output
