"""The media processor of LLaVA."""

from triptych_common.media import Detail, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.general import GeneralProcessor, bounded
from triptych_common.models.families.mistral3 import Mistral3Processor


class LlavaProcessor(GeneralProcessor):
    """Crops, pads or squeezes every image to one square, so none can be made cheaper."""

    adds_special_tokens = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._side: int = checkpoint.config.get("vision_config", {}).get("image_size", 336)
        if not self.image_settings.get("crop_size"):  # The processor counts by it, even where it crops nothing.
            self.image_kwargs = {"crop_size": {"height": self._side, "width": self._side}}

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        return [bounded(original)]

    def canvas(self, size: Size) -> Size:
        return Size(self._side, self._side)


def llava_processor(checkpoint: Checkpoint) -> GeneralProcessor:
    """Pixtral has LLaVA's architecture too."""
    is_pixtral = checkpoint.config.get("vision_config", {}).get("model_type") == "pixtral"
    return Mistral3Processor(checkpoint) if is_pixtral else LlavaProcessor(checkpoint)
