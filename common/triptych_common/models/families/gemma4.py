"""The media processor of Gemma 4.

A cell is the square of pixels that gives one embedding. A budget is the most cells of an image or of a video's frame.
"""

import math
from dataclasses import replace
from typing import Any, Literal, get_args

from triptych_common.errors import StartupError
from triptych_common.media import SAMPLE_RATE, Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.arguments import Arguments, IoArguments, over_ceiling
from triptych_common.models.families.audio import AudioArguments, AudioProcessor
from triptych_common.models.families.base import Expansion, MediaProcessor, processor_settings
from triptych_common.models.families.frames import FrameArguments, FrameSampling

Budget = Literal[70, 140, 280, 560, 1120]
BUDGETS: tuple[int, ...] = get_args(Budget)
"""Those that the model was trained with."""

_USUAL_BUDGETS = {Modality.IMAGE: 280, Modality.VIDEO: 70}
_USUAL_FRAMES = 32
_MOST_FRAMES = 768
_FRAMES_PER_EMBEDDING = 4  # Of a spectrogram.


class ImageArguments(Arguments):
    max_soft_tokens: Budget | None = None


class VideoArguments(ImageArguments, FrameArguments):
    pass


class Gemma4Arguments(VideoArguments, AudioArguments):
    """As in vLLM, the `max_soft_tokens` of the top level is for images alone."""

    images_kwargs: ImageArguments = ImageArguments()
    videos_kwargs: VideoArguments = VideoArguments()


class Gemma4Audio(AudioProcessor):
    """A frame of the spectrogram needs one sample more than its length, and the first is centred on the start."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        settings = processor_settings(checkpoint, "feature_extractor")
        self._frame_samples: int = settings.get("frame_length", SAMPLE_RATE // 50)
        self._hop_samples: int = settings.get("hop_length", SAMPLE_RATE // 100)

    def window_tokens(self, samples: int) -> int:
        frames = (samples + self._frame_samples // 2 - self._frame_samples - 1) // self._hop_samples + 1
        return max(0, math.ceil(frames / _FRAMES_PER_EMBEDDING))


class Gemma4Processor(MediaProcessor):
    """Scales an image, up or down, to as many whole cells as its budget allows.

    A video is frames like that, each after its time as text. Each window of a recording stands as a clip of its own.
    """

    arguments = Gemma4Arguments

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        if (vision := config.get("vision_config")) is None:
            raise StartupError(f"{checkpoint.name} has no vision_config; save its text model as a Gemma4ForCausalLM")
        self.placeholders = {Modality.IMAGE: "<|image|>", Modality.VIDEO: "<|video|>"}
        is_two_way = config.get("text_config", {}).get("use_bidirectional_attention")  # Which audio must not be.
        if config.get("audio_config") is not None and not is_two_way:
            self.placeholders[Modality.AUDIO] = "<|audio|>"
        self._audio = Gemma4Audio(checkpoint)
        self._patch: int = vision.get("patch_size", 16)  # Its side, in pixels.
        self._pooling: int = vision.get("pooling_kernel_size", 3)
        self.cell = self._patch * self._pooling
        video = checkpoint.read_json("processor_config.json").get("video_processor") or checkpoint.read_json(
            "video_preprocessor_config.json"
        )
        stored = {Modality.IMAGE: processor_settings(checkpoint), Modality.VIDEO: video}
        self._budgets = {kind: stored[kind].get("max_soft_tokens") or usual for kind, usual in _USUAL_BUDGETS.items()}
        if not set(self._budgets.values()) <= set(BUDGETS):
            raise StartupError(f"the processor's max_soft_tokens must be one of {', '.join(map(str, BUDGETS))}")
        self._ceilings = dict.fromkeys(self._budgets, BUDGETS[-1])
        num_frames = video.get("num_frames") or _USUAL_FRAMES
        self._sampling = FrameSampling(min_frames=1, max_frames=_MOST_FRAMES, num_frames=num_frames, by_rate=False)

    def _take(self, arguments: Gemma4Arguments, io: IoArguments) -> None:
        """A request may choose any budget, unless the server's flag has set one."""
        layers: list[tuple[Modality, str, Any]] = [
            (Modality.IMAGE, "", arguments),
            (Modality.IMAGE, "images_kwargs.", arguments.images_kwargs),
            (Modality.VIDEO, "videos_kwargs.", arguments.videos_kwargs),
        ]
        for modality, scope, layer in layers:
            if not (budget := layer.max_soft_tokens):
                continue
            if self._server and budget > self._ceilings[modality]:
                raise over_ceiling(f"{scope}max_soft_tokens", f"at most {self._ceilings[modality]}")
            self._budgets = self._budgets | {modality: budget}
            if not self._server:
                self._ceilings = self._ceilings | {modality: budget}
        self._sampling = self._sampling.with_arguments(arguments, io.video)

    @property
    def most_tile_pixels(self) -> int:
        return max(self._ceilings.values()) * self.cell**2

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        """A video drops frames only once they are at the lowest budget."""
        if original.samples:
            return self._audio.sizes(original, detail)
        frames = self._sampling.count(original) if original.frames else 0
        if self._server:
            self._server._sampling.check_ceiling(original, frames, self._sampling.param)
        most = BUDGETS[0] if detail == Detail.LOW else self._budgets[original.modality]
        sizes: list[Size] = []
        for budget in reversed(BUDGETS[: BUDGETS.index(most) + 1]):
            size = replace(self._scaled(original, budget), frames=frames, duration_s=original.duration_s)
            if not sizes or self.cells(size) < self.cells(sizes[-1]):
                sizes.append(size)
        return sizes + [replace(sizes[-1], frames=fewer) for fewer in range(frames - 1, 0, -1)]

    def allows(self, original: Size, size: Size) -> bool:
        if original.samples:
            return self._audio.allows(original, size)
        return (
            size == Size(size.width, size.height, size.frames, original.duration_s)
            and all(side > 0 and side % self.cell == 0 for side in size.sides)
            and self.cells(size) <= self._ceilings[original.modality]
            and min(1, original.frames) <= size.frames <= original.frames
        )

    def cells(self, size: Size) -> int:
        """The number of cells in an image, or in one frame."""
        return size.width * size.height // self.cell**2

    def windows(self, size: Size) -> list[range]:
        return self._audio.windows(size)

    def frame_indices(self, original: Size, size: Size) -> list[int]:
        return [number * original.frames // size.frames for number in range(size.frames)]

    def tile_tokens(self, size: Size) -> list[int]:
        return self._audio.tile_tokens(size) if size.samples else [self.cells(size)] * max(1, size.frames)

    def num_tiles(self, size: Size) -> int:
        return len(self.tile_tokens(size))

    def num_tokens(self, size: Size) -> int:
        return sum(self.tile_tokens(size))

    def expansion(self, original: Size, size: Size) -> Expansion:
        runs = self.tile_tokens(size)
        if size.samples:
            return Expansion("<|audio><|audio|><audio|>" * len(runs), runs)
        if not size.frames:
            return Expansion("<|image><|image|><image|>", runs)
        rate = round(original.frames / original.duration_s, 9)  # The last bit could decide the second.
        times_s = (int(index / rate) for index in self.frame_indices(original, size))
        return Expansion(" ".join(f"{s // 60:02}:{s % 60:02} <|image><|video|><image|>" for s in times_s), runs)

    def _scaled(self, original: Size, budget: int) -> Size:
        """Computed in transformers' order, as rounding decides some counts. A thin strip keeps one row of cells."""
        factor = math.sqrt(budget * self._pooling**2 * self._patch**2 / (original.width * original.height))
        cells = [math.floor(factor * side / self.cell) for side in original.sides]
        if not all(cells):
            long = min(max(original.sides) // min(original.sides), budget)
            cells = [long if count else 1 for count in cells]
        return Size(cells[0] * self.cell, cells[1] * self.cell)
