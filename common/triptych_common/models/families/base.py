"""The interface of a media processor: how a family of models sizes media and places it in a prompt."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

from triptych_common.errors import InvalidRequest, StartupError
from triptych_common.media import Color, Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.arguments import IO_PARAM, PROCESSOR_PARAM, Arguments, IoArguments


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

    A new one has the checkpoint's settings. `with_flags` gives the server's, and `for_request` on that gives one
    request's. Whatever those change of an item's embeddings shows in its Size or in `background`, which the caches'
    keys hold.
    """

    arguments: ClassVar[type[Arguments]] = Arguments  # Its mm_processor_kwargs.
    placeholders: Mapping[Modality, str]  # The token that stands for an item in a prompt, and then for each embedding.
    min_embeddings = 1  # The fewest that any item gives.
    cross_attends = False  # Whether the decoder cross-attends to embeddings, which then stay outside its sequence.
    transcribes = False  # Whether the model answers only Transcribe, and not Generate.
    chat_template = ""  # For a checkpoint that has none.
    may_omit_text = False  # Whether the chat template may write only the system message and the media.
    answer_markers: tuple[str, ...] = ()  # Tokens that divide an answer. Typed by a user, they are text.
    adds_special_tokens = False  # Whether a chat gets the tokenizer's first token, where the template writes none.
    image_kwargs: Mapping[str, Any] = {}  # With which the general tower calls transformers' image processor.
    background: Color = b""  # Behind transparent pixels. If empty, the encoder chooses for each image.
    pairs_frames = False  # Whether it takes frames in pairs. The last of an odd list of frames then counts twice.
    _list_fps: float | None = None  # The rate of a list of frames.
    _server: Self | None = None  # Of a request's processor: the one whose settings are its ceilings.

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def prepare(self) -> None:  # noqa: B027  # Most families have nothing to load.
        """Loads whatever counting needs, so that no request waits for it. Raises StartupError."""

    @property
    def modalities(self) -> tuple[Modality, ...]:
        return tuple(self.placeholders)

    @property
    def most_tile_pixels(self) -> int:
        """Of the largest tile, if a whole image is one. Tiles of a fixed size, which are small, count as none."""
        return 0

    def with_flags(self, mm_processor_kwargs: Mapping[str, Any], media_io_kwargs: Mapping[str, Any]) -> Self:
        """A copy with the server's settings. Raises StartupError."""
        try:
            arguments = self.arguments.read(mm_processor_kwargs, "--mm-processor-kwargs")
            return self._copy_with(arguments, IoArguments.read(media_io_kwargs, "--media-io-kwargs"), server=None)
        except InvalidRequest as error:
            raise StartupError(error.message) from None

    def for_request(self, mm_processor_kwargs: str, media_io_kwargs: str) -> Self:
        """The processor for a request with these fields, each JSON text or empty. Raises InvalidRequest."""
        if not (mm_processor_kwargs or media_io_kwargs):
            return self
        arguments = self.arguments.parse(mm_processor_kwargs, PROCESSOR_PARAM)
        return self._copy_with(arguments, IoArguments.parse(media_io_kwargs, IO_PARAM), server=self)

    def _copy_with(self, arguments: Arguments, io: IoArguments, server: Self | None) -> Self:
        processor = copy.copy(self)
        processor._server = server
        processor.background = bytes(io.image.rgba_background_color or self.background)
        processor._list_fps = io.video.fps or self._list_fps
        processor._take(arguments, io)
        return processor

    def _take(self, arguments: Any, io: IoArguments) -> None:  # noqa: B027  # Some families have no settings.
        """Lays an instance of `arguments` over the settings of this fresh copy.

        What exceeds the ceilings of `_server` raises InvalidRequest: here or, if it depends on the item, in `sizes`.
        """

    def among(self, originals: Sequence[Size]) -> Self:
        """The processor for a prompt with all of these items, where the others change how one is sized."""
        return self

    def timed(self, frame_list: Size) -> Size:
        """A list of frames with the duration that these settings give it, since its file has none."""
        if not (fps := self._list_fps):
            return frame_list
        duration_s = frame_list.frames / fps
        loses_a_frame = duration_s * fps < frame_list.frames  # To rounding, when it is sampled at its own rate.
        return replace(frame_list, duration_s=math.nextafter(duration_s, math.inf) if loses_a_frame else duration_s)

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

    def tile_tokens(self, size: Size) -> list[int]:
        """The number of embeddings that each tile gives."""
        return [self.num_tokens(size) // self.num_tiles(size)] * self.num_tiles(size)

    def num_encoded_tokens(self, size: Size) -> int:
        """The tokens that the tower computes for the item, which its time follows. Some may be padding."""
        return self.num_tokens(size)

    def canvas(self, size: Size) -> Size:
        """The extent that the tower sees of an item at `size`, after any stretching to whole tiles."""
        return size

    def picture_size(self, original: Size, size: Size) -> Size:
        """The size to which the tower first scales an image at `size`. A PDF's page is rendered at that."""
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
