"""The flags of `triptych plan`."""

from dataclasses import dataclass

from triptych_cli import flags, lineup
from triptych_common.errors import StartupError
from triptych_common.media import Size
from triptych_common.settings import LlmSettings, byte_size, image_size, one_of, positive, setting, token_count, whole
from triptych_llm.serving.capacity.planning.cards import Card, card_named

_SERVER_FLAGS = (
    "model revision device dtype quantization mm_processor_kwargs max_model_len max_num_seqs max_num_batched_tokens "
    "block_size kv_cache_memory gpu_memory_utilization max_mm_tokens min_output_tokens max_num_queued_reqs "
    "download_dir hf_token hf_overrides media_io_kwargs tensor_parallel_size nnodes encoder_device enforce_eager "
    "enable_lora lora_modules max_loras max_lora_rank activations kv_cache_dtype"
)
_size = image_size  # Within the class, that name is a field's.


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    """The hardware to plan for, and the size of a typical request."""

    gpu: Card | None = setting(None, card_named, "NAME", "A card, such as H100. It adds an estimate of the speed.")
    gpu_memory: int | None = setting(None, byte_size, "SIZE", "Each card's memory, such as 32GiB. Default: --gpu's.")
    prompt_tokens: int = setting(1000, token_count, "N", "A request's text tokens.")
    output_tokens: int = setting(0, whole(0), "N", "A request's output tokens.")
    images: int = setting(0, whole(0), "N", "A request's images.")
    image_size: Size | None = setting(None, _size, "WxH", "The size of each image. Default: 1280x720.")
    detail: str = setting("high", one_of("low", "high", auto="high"), "DETAIL", "low or high.")
    audio_seconds: float = setting(0.0, positive(86_400), "SECONDS", "The length of a request's audio.")
    transcription: bool = setting(False, bool, "", "The audio is for the transcription routes, and not for chat.")
    video_seconds: float = setting(0.0, positive(86_400), "SECONDS", "The length of a request's video.")
    video_size: Size | None = setting(None, _size, "WxH", "The size of the video's frames. Default: 1280x720.")
    video_fps: float | None = setting(None, positive(1000), "RATE", "Frames to take a second. Default: the server's.")
    video_frames: int | None = setting(None, whole(1, 1 << 20), "N", "Frames to take in all, in place of a rate.")

    def __post_init__(self) -> None:
        if self.gpu_memory and self.gpu_memory < 1024:
            raise StartupError(f"--gpu-memory {self.gpu_memory} is in bytes; give a unit, as in {self.gpu_memory}GiB")
        if (self.video_size or self.video_fps) and not (self.video_seconds or self.video_frames):
            raise StartupError("a video needs a length; give --video-seconds or --video-frames")


def server_fields() -> list[flags.Field]:
    """The servers' flags that affect memory, admission and speed."""
    servers = flags.fields_of(LlmSettings, lineup.StackSettings)
    return [field for field in servers if field.name in _SERVER_FLAGS.split()]
