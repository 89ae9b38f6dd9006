"""What the services need to know about a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from triptych_common.checkpoint import Checkpoint
from triptych_common.media import Detail, Modality, Size


class MediaRules(ABC):
    """A family's arithmetic of media. Both services compute with it, so they agree on every count."""

    modalities: tuple[Modality, ...]
    placeholder: str  # The token that the chat template writes for an item, and that holds a row's place.

    @abstractmethod
    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        """The size that `detail` asks for, then those that a budget may fall back to, each cheaper."""

    @abstractmethod
    def allows(self, size: Size) -> bool:
        """Whether an item may be scaled to `size`."""

    @abstractmethod
    def canvas(self, size: Size) -> Size:
        """What the tower sees of an item scaled to `size`."""

    @abstractmethod
    def rows(self, size: Size) -> int:
        """The encoder's output rows."""

    @abstractmethod
    def expansion(self, size: Size) -> str:
        """The text that replaces the template's placeholder: markers, and one placeholder a row."""


@dataclass(frozen=True)
class Family:
    decoder_prefix: str  # Of the decoder's tensor names, the output head apart.
    media_rules: Callable[[Checkpoint, Mapping[str, Any]], MediaRules] | None = None  # Given processor overrides.
