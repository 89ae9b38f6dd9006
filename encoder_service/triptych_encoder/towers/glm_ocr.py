"""The vision tower of GLM-OCR. A tile is a whole image."""

from typing import Any

from triptych_encoder.towers.general import GeneralTower, Inputs


class GlmOcrTower(GeneralTower):
    stacks = True

    def image_inputs(self, picture: Any, **settings: Any) -> Inputs:
        """The media processor has chosen the size, perhaps under other bounds than the checkpoint's."""
        return super().image_inputs(picture, do_resize=False, **settings)
