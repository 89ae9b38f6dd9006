"""The media processor of Voxtral, with the chat format that its releases leave to mistral-common."""

from triptych_common.media import Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.audio import WINDOW_POSITIONS, WINDOW_SAMPLES, AudioProcessor
from triptych_common.models.families.base import Expansion
from triptych_common.models.tekken import template_of_version

_BEGIN = "[BEGIN_AUDIO]"


class VoxtralProcessor(AudioProcessor):
    """A recording is padded with silence to whole windows, which is encoded and billed like the rest."""

    placeholder = "[AUDIO]"
    chat_template = template_of_version(7)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        audio = checkpoint.config.get("audio_config", {})
        positions_per_token = audio.get("intermediate_size", 5120) // audio.get("hidden_size", 1280)
        self.min_embeddings = WINDOW_POSITIONS // positions_per_token

    def padded(self, samples: int) -> int:
        return -(-samples // WINDOW_SAMPLES) * WINDOW_SAMPLES

    def window_tokens(self, samples: int) -> int:
        return self.min_embeddings

    def unwrap(self, prompt: str) -> str:
        return prompt.replace(_BEGIN + self.placeholder, self.placeholder)

    def expansion(self, original: Size, size: Size) -> Expansion:
        return Expansion(_BEGIN + self.placeholder, [self.num_tokens(size)])
