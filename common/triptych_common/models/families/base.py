"""What the services need to know about a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from triptych_common.errors import StartupError
from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint


class Grid(NamedTuple):
    """The three-axis positions of a run of rows, counted from where it starts."""

    times: Sequence[int]
    height: int
    width: int


class Expansion(NamedTuple):
    """What replaces an item's placeholder in the prompt."""

    text: str  # Markers, and one placeholder for each run of rows.
    runs: Sequence[int]  # The rows of each run. With cross-attention there are none, and the placeholder stays.
    grids: Sequence[Grid] = ()  # One for each run, where positions have three axes.


class MediaProcessor(ABC):
    """A family's arithmetic of media. Both services compute with it, so they agree on every count."""

    placeholders: Mapping[Modality, str]  # The token that stands for an item in a prompt, and then for each row.
    min_embeddings = 1  # Of any item.
    cross_attends = False  # Whether rows stay outside the decoder's sequence.
    transcribes = False  # Whether it answers Transcribe, and not Generate.

    @property
    def modalities(self) -> tuple[Modality, ...]:
        return tuple(self.placeholders)

    @abstractmethod
    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        """The size that `detail` asks for, then those that a budget may fall back to, each cheaper."""

    @abstractmethod
    def allows(self, original: Size, size: Size) -> bool:
        """Whether the item may be encoded at `size`."""

    @abstractmethod
    def num_tokens(self, size: Size) -> int:
        """The encoder's output rows that are billed."""

    def num_embeddings(self, size: Size) -> int:
        """The billed rows, and any padding that follows them."""
        return self.num_tokens(size)

    def canvas(self, size: Size) -> Size:
        """What the tower sees of an item at `size`."""
        return size

    def marker(self, modality: Modality, number: int) -> str:
        """What the model's own template writes for its `number`th item, for a template that knows no media."""
        return self.placeholders[modality]

    def unwrap(self, prompt: str) -> str:
        """Takes out of a rendered prompt any markers that the expansions bring themselves."""
        return prompt

    def expansion(self, original: Size, size: Size) -> Expansion:
        return Expansion(self.placeholders[size.modality], [] if self.cross_attends else [self.num_tokens(size)])


def processor_settings(checkpoint: Checkpoint, part: str = "image_processor") -> dict[str, Any]:
    """From wherever the checkpoint's version of transformers saved them."""
    return dict(
        checkpoint.read_json("processor_config.json").get(part)
        or (part == "video_processor" and checkpoint.read_json("video_preprocessor_config.json"))
        or checkpoint.read_json("preprocessor_config.json")
    )


def check_overrides(overrides: Mapping[str, Any], *known: str) -> None:
    if unknown := overrides.keys() - set(known):
        raise StartupError(
            f"--mm-processor-kwargs: this model takes {', '.join(known) or 'none'}, not {', '.join(sorted(unknown))}"
        )
