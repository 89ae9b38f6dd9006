"""The table of families. One row, and a writer in `triptych tiny`, give a family the checks that every family gets.

Those are in llm/test_families.py, kernel_tests/test_whole_models.py and kernel_tests/test_every_decoder.py, with a few
more wherever `every` is called. To run them all for one family: `pytest -m "not gpu" -k "qwen3-vl"`.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import pytest

from triptych_common.errors import StartupError
from triptych_kernels import CannotLoad

IMAGE = ("image",)
VIDEO = ("image", "video")
AUDIO = ("audio",)


@dataclass(frozen=True)
class Row:
    architecture: str
    media: tuple[str, ...] = ()
    quick: bool = False  # Whether `make test` runs most checks. Otherwise it runs one, and the rest are slow tests.
    chats: bool = True  # Otherwise it only transcribes.
    shrinks: bool = True  # Whether a budget can make an image or a video cheaper.
    recurrent: bool = False  # Whether a prefix hit needs a snapshot, so that not every shared prefix gives one.
    # The reason, as a pattern, for each of "ranks", "quantized" and "adapters" that it refuses.
    refuses: Mapping[str, str] = field(default_factory=dict)
    # What `other_sizes` in checkpoints.py must also change, by its path in the config: {"vision_config.depth": 3}.
    other_sizes: Mapping[str, object] = field(default_factory=dict)

    # For the oracle. Rows of one architecture share the first one's.
    video_kwargs: Mapping[str, object] = field(default_factory=dict)  # With which the processor samples as we do.
    inputs: str | None = None  # A "module:function" here to call in place of `oracle.processor_inputs`.
    correction: str | None = None  # A "module:function" here that mends the loaded model, where transformers is wrong.


_TWO_FPS = {"fps": 2}
_FRAMES = "oracle_frames:sampled_inputs"
_GEMMA4 = {
    "inputs": "oracle_gemma:inputs",
    "correction": "oracle_gemma:same_ids_in_both_tables",
    "other_sizes": {"vision_config.hidden_size": 48, "text_config.vocab_size_per_layer_input": 500},
}

# By the name in `triptych tiny`.
TABLE = {
    "smolvlm": Row("Idefics3ForConditionalGeneration", IMAGE, quick=True),
    "smolvlm2": Row("SmolVLMForConditionalGeneration", VIDEO, inputs="oracle_smolvlm2:inputs"),
    "qwen2-vl": Row("Qwen2VLForConditionalGeneration", VIDEO, video_kwargs=_TWO_FPS),
    "qwen2.5-vl": Row("Qwen2_5_VLForConditionalGeneration", VIDEO, quick=True, video_kwargs=_TWO_FPS),
    "qwen3-vl": Row("Qwen3VLForConditionalGeneration", VIDEO, quick=True, video_kwargs=_TWO_FPS),
    "qwen3-vl-moe": Row("Qwen3VLMoeForConditionalGeneration", VIDEO, video_kwargs=_TWO_FPS),
    "qwen3.5": Row(
        "Qwen3_5ForConditionalGeneration",
        VIDEO,
        quick=True,
        recurrent=True,
        other_sizes={"text_config.linear_num_value_heads": 2, "text_config.linear_value_head_dim": 40},
        video_kwargs=_TWO_FPS,
    ),
    "qwen3.5-moe": Row("Qwen3_5MoeForConditionalGeneration", VIDEO, recurrent=True, video_kwargs=_TWO_FPS),
    "qwen2-audio": Row("Qwen2AudioForConditionalGeneration", AUDIO, quick=True, inputs="oracle:windowed_inputs"),
    "qwen3-asr": Row("Qwen3ASRForConditionalGeneration", AUDIO, inputs="oracle_speech:qwen3_asr_inputs"),
    "voxtral": Row("VoxtralForConditionalGeneration", AUDIO, inputs="oracle_speech:voxtral_inputs"),
    "glm-ocr": Row("GlmOcrForConditionalGeneration", IMAGE),
    "gemma3": Row(
        "Gemma3ForConditionalGeneration", IMAGE, shrinks=False, other_sizes={"vision_config.hidden_size": 48}
    ),
    "gemma4": Row("Gemma4ForConditionalGeneration", (*VIDEO, *AUDIO), **_GEMMA4),
    "gemma4-moe": Row("Gemma4ForConditionalGeneration", VIDEO, **_GEMMA4),
    "mllama": Row("MllamaForConditionalGeneration", IMAGE, quick=True, correction="oracle_mllama:follow_meta"),
    "internvl": Row("InternVLForConditionalGeneration", VIDEO, inputs=_FRAMES),
    "llava": Row("LlavaForConditionalGeneration", IMAGE, shrinks=False),
    "llava-onevision": Row("LlavaOnevisionForConditionalGeneration", VIDEO, inputs=_FRAMES),
    "mistral3": Row("Mistral3ForConditionalGeneration", IMAGE),
    "whisper": Row("WhisperForConditionalGeneration", AUDIO, quick=True, chats=False),
    "llama": Row("LlamaForCausalLM", quick=True),
    "qwen2": Row("Qwen2ForCausalLM"),
    "qwen3": Row("Qwen3ForCausalLM"),
    "qwen3-moe": Row("Qwen3MoeForCausalLM"),
    "qwen3.5-text": Row("Qwen3_5ForCausalLM", recurrent=True, other_sizes={"linear_conv_kernel_dim": 2}),
    "qwen3.5-moe-text": Row("Qwen3_5MoeForCausalLM", recurrent=True),
    "gemma3-text": Row("Gemma3ForCausalLM", other_sizes={"final_logit_softcapping": 6.0}),
    "gemma4-text": Row("Gemma4ForCausalLM"),
    "mistral": Row("MistralForCausalLM"),
    "ministral": Row("MinistralForCausalLM"),
    "ministral3": Row("Ministral3ForCausalLM"),
}


def names(takes=None, chats=True):
    """The families that chat, or with `chats=None` all. `takes` keeps those with that modality, or with any "media"."""
    return [
        name
        for name, row in TABLE.items()
        if chats in (None, row.chats) and (takes in (None, *row.media) or (takes == "media" and row.media))
    ]


def every(takes=None, chats=True, quick=None):
    """`names` as pytest parameters. All are slow tests but those named in `quick`, by default the table's quick set."""
    quick = [name for name, row in TABLE.items() if row.quick] if quick is None else quick
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names(takes, chats)]


def row_of(architecture):
    return next(row for row in TABLE.values() if row.architecture == architecture)


def unless_refused(family, feature):
    """A context for a check of the feature. If the family's row refuses it, the check must fail with that reason."""
    reason = TABLE[family].refuses.get(feature)
    return pytest.raises((CannotLoad, StartupError), match=reason) if reason else contextlib.nullcontext()
