"""The media processor that takes its counts from transformers' own, for families on the general tower."""

import functools
from dataclasses import replace
from typing import Any

from triptych_common.errors import StartupError
from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.base import MediaProcessor, processor_settings
from triptych_common.models.families.general.pretrained import load_pretrained

LOW_SIDE = 512  # For `detail: "low"`, in pixels.

_MAX_ASPECT = 200
_STRIP_ASPECT = 2
_MAX_STRIP_SIDE = 8192
_SHRINK = 0.85  # Of a side, from one of a budget's fallbacks to the next.
_LEAST_SIDE = 32
_COUNTS_KEPT = 4096


class GeneralProcessor(MediaProcessor):
    """Hands each image whole to transformers' processor, which says from its size how many embeddings it gives.

    An item's size is that at which the processor is given it: its own, or a smaller one for `detail` or a budget.
    """

    image_token = "<image>"  # Unless the checkpoint names another.

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.settings = checkpoint.read_json("processor_config.json")
        self.image_settings = processor_settings(checkpoint)
        self.placeholders = {Modality.IMAGE: self.settings.get("image_token", self.image_token)}
        # Copies share these caches.
        self._pretrained = functools.cache(functools.partial(load_pretrained, checkpoint))
        self._counted = functools.lru_cache(_COUNTS_KEPT)(self._count)

    @property
    def pretrained(self) -> Any:
        """transformers' processor, which loads at its first use."""
        return self._pretrained()

    def prepare(self) -> None:
        try:
            self.num_tokens(self.sizes(Size(LOW_SIDE, LOW_SIDE), Detail.HIGH)[0])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StartupError(
                f"the processor of {self.checkpoint.name} cannot count an image's tokens ({error}); "
                "does its processor_config.json lack a setting?"
            ) from None

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        whole = bounded(original)
        sizes = [within(whole, LOW_SIDE) if detail == Detail.LOW else whole]
        side = max(sizes[0].sides)
        while (side := int(side * _SHRINK)) >= _LEAST_SIDE:
            if self.num_tokens(size := within(whole, side)) < self.num_tokens(sizes[-1]):
                sizes.append(size)
        return sizes if self.num_tokens(sizes[0]) <= self.num_tokens(whole) else self.sizes(original, Detail.HIGH)

    def allows(self, original: Size, size: Size) -> bool:
        is_within = all(0 < side <= own for side, own in zip(size.sides, original.sides, strict=True))
        return is_within and size == bounded(Size(*size.sides))

    def num_tokens(self, size: Size) -> int:
        return self._counted(*size.sides)

    def _count(self, width: int, height: int) -> int:
        counts = self.pretrained._get_num_multimodal_tokens(image_sizes=[[height, width]], **self.image_kwargs)
        return int(counts.num_image_tokens[0])


def within(size: Size, side: int) -> Size:
    """The size scaled down, if need be, so that its long side is `side`."""
    long = max(size.sides)
    width, height = (max(1, round(own * min(side, long) / long)) for own in size.sides)
    return bounded(replace(size, width=width, height=height)) if side < long else size


def bounded(size: Size) -> Size:
    """The size itself, unless it is a strip so long that a processor would fill the memory in scaling or padding it."""
    width, height = (min(side, _MAX_ASPECT * min(size.sides)) for side in size.sides)
    squeezed = replace(size, width=width, height=height)
    is_strip = max(width, height) > _STRIP_ASPECT * min(width, height)
    return within(squeezed, _MAX_STRIP_SIDE) if is_strip else squeezed
