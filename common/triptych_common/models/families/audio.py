"""The base of the media processors for audio, and those of Whisper and Qwen2-Audio."""

from abc import abstractmethod
from typing import Literal

from triptych_common.errors import InvalidMedia
from triptych_common.media import SAMPLE_RATE, Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.arguments import Arguments
from triptych_common.models.families.base import MediaProcessor

WINDOW_SAMPLES = 30 * SAMPLE_RATE
HOP_SAMPLES = 160  # From one frame of the spectrogram to the next.
WINDOW_POSITIONS = 1500  # The tower's tokens for a whole window.


class AudioArguments(Arguments):
    sampling_rate: Literal[16_000] = 16_000  # Every recording is resampled to it.


class AudioProcessor(MediaProcessor):
    """A processor that cuts a recording into windows, each of which is encoded alone."""

    arguments = AudioArguments
    placeholder = ""
    window_samples = WINDOW_SAMPLES

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.placeholders = {Modality.AUDIO: self.placeholder}

    def padded(self, samples: int) -> int:
        """The length of a recording with the silence that is put after it, and heard like the rest."""
        return samples

    @abstractmethod
    def window_tokens(self, samples: int) -> int:
        """The number of embeddings that a window of this many samples gives."""

    def windows(self, size: Size) -> list[range]:
        """The samples of each window. A last one that is too short to give an embedding is left out."""
        samples = range(size.first_sample, size.first_sample + self.padded(size.samples))
        length = self.window_samples
        windows = (samples[start : start + length] for start in range(0, len(samples), length))
        return [window for window in windows if self.window_tokens(len(window))]

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        """Only the original size, since a budget never shortens audio."""
        if not self.num_tokens(original):
            raise InvalidMedia("The audio is too short: this model needs more than 20 ms.")
        return [original]

    def allows(self, original: Size, size: Size) -> bool:
        within = size.first_sample + size.samples <= original.samples
        only_audio = size == Size(samples=size.samples, first_sample=size.first_sample)
        return within and only_audio and size.samples > 0 and self.num_tokens(size) > 0

    def num_tiles(self, size: Size) -> int:
        return len(self.windows(size))

    def num_tokens(self, size: Size) -> int:
        return sum(self.tile_tokens(size))

    def tile_tokens(self, size: Size) -> list[int]:
        return [self.window_tokens(len(window)) for window in self.windows(size)]


class WhisperTowerProcessor(AudioProcessor):
    """The processor of a family that runs on Whisper's tower."""

    @abstractmethod
    def positions(self, samples: int) -> int:
        """The number of positions that the tower attends to in a window of this many samples."""


class WhisperProcessor(WhisperTowerProcessor):
    """Whisper's processor. A short window is padded with silence, which is encoded and billed like the rest."""

    cross_attends = True
    transcribes = True

    def positions(self, samples: int) -> int:
        return WINDOW_POSITIONS

    def window_tokens(self, samples: int) -> int:
        return WINDOW_POSITIONS


class Qwen2AudioProcessor(WhisperTowerProcessor):
    """Qwen2-Audio's processor. A window's padding is masked, and each pair of positions gives one embedding."""

    placeholder = "<|AUDIO|>"

    def positions(self, samples: int) -> int:
        return -(-samples // (2 * HOP_SAMPLES))

    def window_tokens(self, samples: int) -> int:
        return self.positions(samples) // 2

    def marker(self, modality: Modality, number: int) -> str:
        return f"Audio {number}: <|audio_bos|>{self.placeholders[modality]}<|audio_eos|>\n"
