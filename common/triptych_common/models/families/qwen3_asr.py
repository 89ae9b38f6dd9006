"""The media processor of Qwen3-ASR."""

from triptych_common.media import SAMPLE_RATE, Modality
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.audio import HOP_SAMPLES, AudioProcessor

_LEAST_SAMPLES = SAMPLE_RATE // 2
_FRAMES_PER_TOKEN = 8


class Qwen3AsrProcessor(AudioProcessor):
    """A window is the stretch within which the tower attends, 8 seconds. It is convolved in chunks of one second."""

    placeholder = "<|audio_pad|>"
    may_omit_text = True
    answer_markers = ("<asr_text>",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        audio = checkpoint.config.get("audio_config", {})
        self.chunk_frames: int = 2 * audio.get("n_window", 50)
        self.window_samples = audio.get("n_window_infer", 800) // self.chunk_frames * self.chunk_frames * HOP_SAMPLES

    def padded(self, samples: int) -> int:
        return max(samples, _LEAST_SAMPLES)

    def window_tokens(self, samples: int) -> int:
        num_chunks, rest = divmod(samples // HOP_SAMPLES, self.chunk_frames)
        return num_chunks * -(-self.chunk_frames // _FRAMES_PER_TOKEN) + -(-rest // _FRAMES_PER_TOKEN)

    def marker(self, modality: Modality, number: int) -> str:
        return f"<|audio_start|>{self.placeholder}<|audio_end|>"
