"""Tiny Whisper and Qwen2-Audio, whose encoder is Whisper's. Both keep the real window of 30 seconds."""

from pathlib import Path
from typing import Any

from tokenizers import processors

from triptych_cli.tiny.files import NESTED_DECODER, random_tensors, write_json, write_shards, write_tensors
from triptych_cli.tiny.templates import QWEN2_AUDIO_TEMPLATE
from triptych_cli.tiny.text import DECODER_SIZES
from triptych_cli.tiny.vocabulary import VOCAB_PADDING, byte_tokenizer, write_qwen_tokenizer, write_tokenizer

_ENCODER: dict[str, Any] = {
    "d_model": 48,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 72,
    "activation_function": "gelu",
    "scale_embedding": False,
    "max_source_positions": 1500,
}
WHISPER_FEATURES: dict[str, Any] = {
    "feature_extractor_type": "WhisperFeatureExtractor",
    "sampling_rate": 16000,
    "chunk_length": 30,
    "hop_length": 160,
    "n_fft": 400,
    "n_samples": 480000,
    "nb_max_frames": 3000,
    "padding_side": "right",
    "padding_value": 0.0,
}

# Whisper's tokenizer finds a language's token by its place in this order.
_LANGUAGES = [f"<|{code}|>" for code in ("en", "zh", "de", "es", "ru", "ko", "fr")]
_END = "<|endoftext|>"
_START = "<|startoftranscript|>"
_NO_TIMESTAMPS = "<|notimestamps|>"
_MODES = ["<|translate|>", "<|transcribe|>", "<|startoflm|>", "<|startofprev|>", "<|nocaptions|>"]


def write_qwen2_audio(folder: Path, seed: int) -> None:
    markers = ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
    ids = write_qwen_tokenizer(folder, markers, chat_template=QWEN2_AUDIO_TEMPLATE)
    end_of_text = ids["<|endoftext|>"]
    end_of_turn = ids["<|im_end|>"]
    vocab_size = len(ids) + VOCAB_PADDING
    text = {
        "model_type": "qwen2",
        "vocab_size": vocab_size,
        "bos_token_id": end_of_text,
        "eos_token_id": end_of_turn,
        "rope_theta": 10000,
        "rms_norm_eps": 1e-5,
        "sliding_window": 32,  # Without effect, as in the release.
        "use_mrope": False,
        "torch_dtype": "bfloat16",
    }
    config = {
        "architectures": ["Qwen2AudioForConditionalGeneration"],
        "model_type": "qwen2_audio",
        "audio_config": _ENCODER | {"model_type": "qwen2_audio_encoder", "num_mel_bins": 128},
        "text_config": DECODER_SIZES | text,
        "audio_token_index": ids["<|AUDIO|>"],
        "ignore_index": -100,
        "vocab_size": vocab_size,
    }
    features = {"processor_class": "Qwen2AudioProcessor", "feature_size": 128, "return_attention_mask": True}
    generation = {"eos_token_id": [end_of_text, end_of_turn], "pad_token_id": end_of_text}
    write_json(folder, config=config, generation_config=generation, preprocessor_config=WHISPER_FEATURES | features)
    write_shards(folder, random_tensors(folder, seed, NESTED_DECODER))


def write_whisper(folder: Path, seed: int) -> None:
    ids = _write_whisper_tokenizer(folder)
    decoding = {
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], ids[_END]),
        "decoder_start_token_id": ids[_START],
        "max_length": 448,
        "begin_suppress_tokens": [ids["Ġ"], ids[_END]],  # Ġ is the space.
        "suppress_tokens": [ids[token] for token in [*'"#()*+/', _START, *_MODES]],
    }
    config = {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "is_encoder_decoder": True,
        "vocab_size": len(ids),
        "num_mel_bins": 80,
        "decoder_layers": 2,
        "decoder_attention_heads": 2,
        "decoder_ffn_dim": 72,
        "max_target_positions": 448,
        "forced_decoder_ids": [[1, ids["<|en|>"]], [2, ids["<|transcribe|>"]], [3, ids[_NO_TIMESTAMPS]]],
        "torch_dtype": "float32",
    }
    generation = {
        "is_multilingual": True,
        "lang_to_id": {language: ids[language] for language in sorted(_LANGUAGES)},
        "task_to_id": {task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")},
        "forced_decoder_ids": [[1, None], [2, ids["<|transcribe|>"]]],
        "max_initial_timestamp_index": 50,
        "no_timestamps_token_id": ids[_NO_TIMESTAMPS],
        "prev_sot_token_id": ids["<|startofprev|>"],
        "return_timestamps": False,
        "alignment_heads": [[1, 0], [1, 1]],
    }
    features = {"processor_class": "WhisperProcessor", "feature_size": 80, "return_attention_mask": False}
    write_json(
        folder,
        config=config | _ENCODER | decoding,
        generation_config=generation | decoding,
        preprocessor_config=WHISPER_FEATURES | features,
    )
    write_tensors(folder / "model.safetensors", random_tensors(folder, seed, {}))


def _write_whisper_tokenizer(folder: Path) -> dict[str, int]:
    tokenizer = byte_tokenizer()
    controls = [_END, _START, *_LANGUAGES, *_MODES, _NO_TIMESTAMPS]
    tokenizer.add_special_tokens(controls)
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(1501)])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_START} {_NO_TIMESTAMPS} $A {_END}",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in (_START, _NO_TIMESTAMPS, _END)],
    )
    return write_tokenizer(
        folder,
        tokenizer,
        tokenizer_class="WhisperTokenizer",
        additional_special_tokens=controls,
        **dict.fromkeys(["bos_token", "eos_token", "pad_token", "unk_token"], _END),
    )
