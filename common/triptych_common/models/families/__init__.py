"""The model families: one record for each architecture that can be served."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from triptych_common.errors import StartupError
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.audio import Qwen2AudioProcessor, WhisperProcessor
from triptych_common.models.families.base import Expansion, Grid, MediaProcessor
from triptych_common.models.families.gemma3 import Gemma3Processor
from triptych_common.models.families.gemma4 import Gemma4Processor
from triptych_common.models.families.glm_ocr import GlmOcrProcessor
from triptych_common.models.families.idefics3 import Idefics3Processor
from triptych_common.models.families.internvl import InternVlProcessor
from triptych_common.models.families.llava import llava_processor
from triptych_common.models.families.llava_onevision import OnevisionProcessor
from triptych_common.models.families.mistral3 import Mistral3Processor
from triptych_common.models.families.mllama import MllamaProcessor
from triptych_common.models.families.names import describe_known
from triptych_common.models.families.qwen3_asr import Qwen3AsrProcessor
from triptych_common.models.families.qwen_vl import Qwen2VlProcessor, Qwen3VlProcessor, Qwen25VlProcessor
from triptych_common.models.families.smolvlm2 import SmolVlm2Processor
from triptych_common.models.families.voxtral import VoxtralProcessor

__all__ = ["FAMILIES", "Expansion", "Family", "Grid", "MediaProcessor", "family_of", "media_processor"]


@dataclass(frozen=True)
class Family:
    """Everything that serves one architecture.

    Decoders and towers are named as "module:Class", so that each service imports only its own.
    """

    decoders: Mapping[str, str]  # In triptych_llm.models, by the model_type of the text config.
    processor: Callable[[Checkpoint], MediaProcessor] | None = None
    tower: str | None = None  # In triptych_encoder.towers.
    tower_modules: tuple[str, ...] = ()  # The checkpoint's top modules that the encoder loads. The rest is the decoder.
    tower_chunks_mlp: bool = False  # Whether a large tile's MLP runs in pieces, so that a plan allows nothing for it.
    unused_modules: tuple[str, ...] = ()  # Top modules that no answer depends on, which nobody loads.
    overflows_float16: bool = False  # Then a card computes in bfloat16, or else in float32.
    transcription: str | None = None  # In triptych_llm.serving.speech: the format of a chat model that transcribes too.

    def is_tower_tensor(self, name: str) -> bool:
        return _top_module(name) in self.tower_modules

    def is_decoder_tensor(self, name: str) -> bool:
        return _top_module(name) not in self.tower_modules + self.unused_modules


def _top_module(name: str) -> str:
    """transformers has saved those modules both with and without `model.` before them, and Qwen with `thinker.`."""
    return name.removeprefix("model.").removeprefix("thinker.").partition(".")[0]


LLAMA_DECODERS = {"llama": "llama:Llama", "qwen2": "qwen2:Qwen2", "qwen3": "qwen3:Qwen3"}
MISTRAL_DECODERS = {"mistral": "mistral:Mistral", "ministral": "mistral:Mistral", "ministral3": "mistral:Ministral3"}

FAMILIES = {
    "Idefics3ForConditionalGeneration": Family(
        decoders=LLAMA_DECODERS,
        processor=Idefics3Processor,
        tower="idefics3:Idefics3Tower",
        tower_modules=("vision_model", "connector"),
    ),
    "SmolVLMForConditionalGeneration": Family(
        decoders=LLAMA_DECODERS,
        processor=SmolVlm2Processor,
        tower="idefics3:SmolVlm2Tower",
        tower_modules=("vision_model", "connector"),
    ),
    "Qwen2VLForConditionalGeneration": Family(
        decoders={"qwen2_vl_text": "qwen2:Qwen2Vl"},
        processor=Qwen2VlProcessor,
        tower="qwen_vl:Qwen2VlTower",
        tower_modules=("visual",),
        tower_chunks_mlp=True,
    ),
    "Qwen2_5_VLForConditionalGeneration": Family(
        decoders={"qwen2_5_vl_text": "qwen2:Qwen2Vl"},
        processor=Qwen25VlProcessor,
        tower="qwen_vl:Qwen25VlTower",
        tower_modules=("visual",),
        tower_chunks_mlp=True,
    ),
    "Qwen3VLForConditionalGeneration": Family(
        decoders={"qwen3_vl_text": "qwen3:Qwen3Vl"},
        processor=Qwen3VlProcessor,
        tower="qwen_vl:Qwen3VlTower",
        tower_modules=("visual",),
        tower_chunks_mlp=True,
    ),
    "Qwen3VLMoeForConditionalGeneration": Family(
        decoders={"qwen3_vl_moe_text": "qwen3_moe:Qwen3VlMoe"},
        processor=Qwen3VlProcessor,
        tower="qwen_vl:Qwen3VlTower",
        tower_modules=("visual",),
        tower_chunks_mlp=True,
    ),
    "Qwen3_5ForConditionalGeneration": Family(
        decoders={"qwen3_5_text": "qwen3_5:Qwen35"},
        processor=Qwen3VlProcessor,
        tower="qwen_vl:Qwen35Tower",
        tower_modules=("visual",),
        tower_chunks_mlp=True,
        unused_modules=("mtp",),  # It drafts tokens for speculative decoding.
    ),
    "Qwen3_5MoeForConditionalGeneration": Family(
        decoders={"qwen3_5_moe_text": "qwen3_5:Qwen35Moe"},
        processor=Qwen3VlProcessor,
        tower="qwen_vl:Qwen35Tower",
        tower_modules=("visual",),
        tower_chunks_mlp=True,
        unused_modules=("mtp",),
    ),
    "Qwen2AudioForConditionalGeneration": Family(
        decoders={"qwen2": "qwen2:Qwen2"},
        processor=Qwen2AudioProcessor,
        tower="whisper:Qwen2AudioTower",
        tower_modules=("audio_tower", "multi_modal_projector"),
    ),
    "Qwen3ASRForConditionalGeneration": Family(
        decoders={"qwen3": "qwen3:Qwen3"},
        processor=Qwen3AsrProcessor,
        tower="qwen3_asr:Qwen3AsrTower",
        tower_modules=("audio_tower", "multi_modal_projector"),
        transcription="formats:Qwen3AsrFormat",
    ),
    "VoxtralForConditionalGeneration": Family(
        decoders={"llama": "llama:Llama"},
        processor=VoxtralProcessor,
        tower="general:SpectrogramTower",
        tower_modules=("audio_tower", "multi_modal_projector"),
        transcription="formats:VoxtralFormat",
    ),
    "GlmOcrForConditionalGeneration": Family(
        decoders={"glm_ocr_text": "glm_ocr:GlmOcr"},
        processor=GlmOcrProcessor,
        tower="glm_ocr:GlmOcrTower",
        tower_modules=("visual",),
    ),
    "Gemma3ForConditionalGeneration": Family(
        decoders={"gemma3_text": "gemma3:Gemma3"},
        processor=Gemma3Processor,
        tower="gemma:Gemma3Tower",
        tower_modules=("vision_tower", "multi_modal_projector"),
        overflows_float16=True,
    ),
    "Gemma4ForConditionalGeneration": Family(
        decoders={"gemma4_text": "gemma4:Gemma4"},
        processor=Gemma4Processor,
        tower="gemma:Gemma4Tower",
        tower_modules=("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
        overflows_float16=True,
    ),
    "MllamaForConditionalGeneration": Family(
        decoders={"mllama_text_model": "mllama:Mllama"},
        processor=MllamaProcessor,
        tower="mllama:MllamaTower",
        tower_modules=("vision_model", "multi_modal_projector"),
    ),
    "InternVLForConditionalGeneration": Family(
        decoders=LLAMA_DECODERS | {"qwen3_moe": "qwen3_moe:Qwen3Moe"},
        processor=InternVlProcessor,
        tower="general:GridTower",
        tower_modules=("vision_tower", "multi_modal_projector"),
    ),
    "LlavaForConditionalGeneration": Family(
        decoders=LLAMA_DECODERS | MISTRAL_DECODERS,
        processor=llava_processor,
        tower="general:GeneralTower",
        tower_modules=("vision_tower", "multi_modal_projector"),
    ),
    "LlavaOnevisionForConditionalGeneration": Family(
        decoders=LLAMA_DECODERS,
        processor=OnevisionProcessor,
        tower="llava_onevision:OnevisionTower",
        tower_modules=("vision_tower", "multi_modal_projector", "image_newline"),
    ),
    "Mistral3ForConditionalGeneration": Family(
        decoders=MISTRAL_DECODERS,
        processor=Mistral3Processor,
        tower="mistral3:Mistral3Tower",
        tower_modules=("vision_tower", "multi_modal_projector"),
    ),
    "WhisperForConditionalGeneration": Family(
        decoders={"whisper": "whisper:Whisper"},
        processor=WhisperProcessor,
        tower="whisper:WhisperTower",
        tower_modules=("encoder",),
    ),
    "LlamaForCausalLM": Family(decoders={"llama": "llama:Llama"}),
    "Qwen2ForCausalLM": Family(decoders={"qwen2": "qwen2:Qwen2"}),
    "Qwen3ForCausalLM": Family(decoders={"qwen3": "qwen3:Qwen3"}),
    "Qwen3MoeForCausalLM": Family(decoders={"qwen3_moe": "qwen3_moe:Qwen3Moe"}),
    "Qwen3_5ForCausalLM": Family(decoders={"qwen3_5_text": "qwen3_5:Qwen35"}, unused_modules=("mtp", "visual")),
    "Qwen3_5MoeForCausalLM": Family(
        decoders={"qwen3_5_moe_text": "qwen3_5:Qwen35Moe"}, unused_modules=("mtp", "visual")
    ),
    "Gemma3ForCausalLM": Family(decoders={"gemma3_text": "gemma3:Gemma3"}, overflows_float16=True),
    "Gemma4ForCausalLM": Family(decoders={"gemma4_text": "gemma4:Gemma4"}, overflows_float16=True),
    "MistralForCausalLM": Family(decoders=MISTRAL_DECODERS),
    "MinistralForCausalLM": Family(decoders=MISTRAL_DECODERS),
    "Ministral3ForCausalLM": Family(decoders=MISTRAL_DECODERS),
}


def family_of(checkpoint: Checkpoint) -> Family:
    """Refuses a checkpoint that cannot be served."""
    if checkpoint.architecture not in FAMILIES:
        known = describe_known(FAMILIES, checkpoint.architecture)
        raise StartupError(f"{checkpoint.name} has the architecture {checkpoint.architecture}; supported: {known}")
    return FAMILIES[checkpoint.architecture]


def media_processor(
    checkpoint: Checkpoint, overrides: Mapping[str, Any] | None = None, io_overrides: Mapping[str, Any] | None = None
) -> MediaProcessor | None:
    """None for a model that takes only text. The overrides are --mm-processor-kwargs and --media-io-kwargs."""
    processor = family_of(checkpoint).processor
    return processor(checkpoint).with_flags(overrides or {}, io_overrides or {}) if processor else None
