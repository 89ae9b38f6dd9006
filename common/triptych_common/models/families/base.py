"""The interface of a media processor: how a family of models sizes media and places it in a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from triptych_common.errors import StartupError
from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint


class Grid(NamedTuple):
    """The positions in time, height and width of a run of embeddings, counted from where the run starts."""

    times: Sequence[int]
    height: int
    width: int


class Expansion(NamedTuple):
    """What replaces an item's placeholder in the prompt. A run is a stretch of embeddings with no text between."""

    text: str  # Markers, and one placeholder for each run.
    runs: Sequence[int]  # The length of each run. With cross-attention there are none, and the placeholder stays.
    grids: Sequence[Grid] = ()  # One for each run, where positions have three axes.


class MediaProcessor(ABC):
    """A family's rules for the sizes at which media is encoded, the tokens that it costs, and its text in a prompt.

    It works on sizes alone, never on pixels or samples. The encoder and the LLM service both use it, so they agree on
    every count.
    """

    placeholders: Mapping[Modality, str]  # The token that stands for an item in a prompt, and then for each embedding.
    min_embeddings = 1  # The fewest that any item gives.
    cross_attends = False  # Whether the decoder cross-attends to embeddings, which then stay outside its sequence.
    transcribes = False  # Whether the model answers Transcribe, and not Generate.

    @property
    def modalities(self) -> tuple[Modality, ...]:
        return tuple(self.placeholders)

    @abstractmethod
    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        """The sizes to encode an item at: first the one that `detail` asks for, then ever cheaper ones for a budget."""

    @abstractmethod
    def allows(self, original: Size, size: Size) -> bool:
        """Whether the item may be encoded at `size`."""

    @abstractmethod
    def num_tokens(self, size: Size) -> int:
        """The number of embeddings that an item at `size` gives. Each is billed as a token."""

    def num_tiles(self, size: Size) -> int:
        """The number of pieces in which the item is encoded and streamed."""
        return 1

    def num_encoded_tokens(self, size: Size) -> int:
        """The tokens that the tower computes for the item, which its time follows. Some may be padding."""
        return self.num_tokens(size)

    def canvas(self, size: Size) -> Size:
        """The extent that the tower sees of an item at `size`, after any stretching to whole tiles."""
        return size

    def marker(self, modality: Modality, number: int) -> str:
        """The text that stands for a prompt's `number`th item, for use where the chat template knows no media."""
        return self.placeholders[modality]

    def unwrap(self, prompt: str) -> str:
        """Removes from a rendered prompt the markers that `expansion` writes itself, so that none appears twice."""
        return prompt

    def expansion(self, original: Size, size: Size) -> Expansion:
        """The text and runs of embeddings that replace the placeholder of an item encoded at `size`."""
        return Expansion(self.placeholders[size.modality], [] if self.cross_attends else [self.num_tokens(size)])


def processor_settings(checkpoint: Checkpoint, part: str = "image_processor") -> dict[str, Any]:
    """The settings of the image or video processor, from wherever the checkpoint's transformers saved them."""
    return dict(
        checkpoint.read_json("processor_config.json").get(part)
        or (part == "video_processor" and checkpoint.read_json("video_preprocessor_config.json"))
        or checkpoint.read_json("preprocessor_config.json")
    )


def check_overrides(overrides: Mapping[str, Any], *known: str) -> None:
    """Refuses any key of --mm-processor-kwargs that is not among `known`."""
    if unknown := overrides.keys() - set(known):
        raise StartupError(
            f"--mm-processor-kwargs: this model takes {', '.join(known) or 'none'}, not {', '.join(sorted(unknown))}"
        )
