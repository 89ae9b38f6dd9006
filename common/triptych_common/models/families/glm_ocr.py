"""The media processor of GLM-OCR."""

from triptych_common.media import Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.arguments import IoArguments
from triptych_common.models.families.qwen_arguments import Bounds, ImageArguments
from triptych_common.models.families.qwen_vl import PAIR, Qwen2VlProcessor

_USUAL_BOUNDS = Bounds(112 * 112, 28 * 28 * 15_000)


class GlmOcrProcessor(Qwen2VlProcessor):
    """Qwen2-VL's rules for images, except that a bound on area is for the two frames that an image becomes."""

    arguments = ImageArguments

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.placeholders = {Modality.IMAGE: "<|image|>"}
        self._frame_bounds = Bounds(0, 0)
        self._set_bounds(_USUAL_BOUNDS.as_stored(self.image_processor))

    def _take(self, arguments: ImageArguments, io: IoArguments) -> None:
        if self._server:
            arguments.check_areas()
        self._set_bounds(self._pair_bounds.with_limits(arguments.least_pixels, arguments.most_pixels))

    def _set_bounds(self, of_pair: Bounds) -> None:
        self._pair_bounds = of_pair
        self._image_bounds = Bounds(of_pair.least / PAIR, of_pair.most / PAIR)

    def marker(self, modality: Modality, number: int) -> str:
        return f"<|begin_of_image|>{self.placeholders[modality]}<|end_of_image|>"

    def _resized(self, original: Size, bounds: Bounds, frames: int = 1) -> Size:
        scale = max(1, *(self.cell / side for side in original.sides))  # Makes each side at least one cell.
        return super()._resized(Size(int(original.width * scale), int(original.height * scale)), bounds, frames)
