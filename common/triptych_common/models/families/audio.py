"""Whisper and Qwen2-Audio: a recording is cut into windows of 30 seconds, and each is encoded alone."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from triptych_common.errors import InvalidMedia
from triptych_common.media import SAMPLE_RATE, Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.base import MediaProcessor, check_overrides

WINDOW_SAMPLES = 30 * SAMPLE_RATE
HOP_SAMPLES = 160  # From one frame of the spectrogram to the next.
WINDOW_POSITIONS = 1500


class AudioProcessor(MediaProcessor):
    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        check_overrides(overrides)
        self.placeholders = {Modality.AUDIO: "" if self.transcribes else "<|AUDIO|>"}

    @abstractmethod
    def positions(self, samples: int) -> int:
        """How many of a window's positions the tower attends to."""

    @abstractmethod
    def window_tokens(self, samples: int) -> int: ...

    def windows(self, size: Size) -> list[range]:
        """The samples of each window that gives a row."""
        samples = range(size.first_sample, size.first_sample + size.samples)
        windows = (samples[start : start + WINDOW_SAMPLES] for start in range(0, size.samples, WINDOW_SAMPLES))
        return [window for window in windows if self.window_tokens(len(window))]

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        """Audio is never cut."""
        if not self.num_tokens(original):
            raise InvalidMedia("The audio is too short: this model needs more than 20 ms.")
        return [original]

    def allows(self, original: Size, size: Size) -> bool:
        within = size.first_sample + size.samples <= original.samples
        return (
            within and size == Size(samples=size.samples, first_sample=size.first_sample) and self.num_tokens(size) > 0
        )

    def num_tokens(self, size: Size) -> int:
        return sum(self.window_tokens(len(window)) for window in self.windows(size))


class WhisperProcessor(AudioProcessor):
    """The silence that fills up a window is heard like the rest."""

    cross_attends = transcribes = True

    def positions(self, samples: int) -> int:
        return WINDOW_POSITIONS

    def window_tokens(self, samples: int) -> int:
        return WINDOW_POSITIONS


class Qwen2AudioProcessor(AudioProcessor):
    """That silence is masked, and pairs of positions are pooled."""

    def positions(self, samples: int) -> int:
        return -(-samples // (2 * HOP_SAMPLES))

    def window_tokens(self, samples: int) -> int:
        return self.positions(samples) // 2

    def marker(self, modality: Modality, number: int) -> str:
        return f"Audio {number}: <|audio_bos|>{self.placeholders[modality]}<|audio_eos|>\n"
