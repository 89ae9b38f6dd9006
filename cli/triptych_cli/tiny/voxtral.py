"""Tiny Voxtral. Like the releases, it has Mistral's own tokenizer file and no chat template."""

import base64
from pathlib import Path

from triptych_cli.tiny.audio import WHISPER_FEATURES
from triptych_cli.tiny.files import write_json
from triptych_cli.tiny.general import text_config, write_model
from triptych_cli.tiny.mistral import CONTROLS

_NUM_CONTROLS = 40
_CONTROLS = dict(enumerate([*CONTROLS, "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]))
_CONTROLS |= {19: "[TOOL_CONTENT]", 24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
_WORDS = (" the", " cat", " sat", " on", " mat", "lang", "Describe")


def write_voxtral(folder: Path, seed: int) -> None:
    ids = _write_tekken(folder)
    audio = {
        "model_type": "voxtral_encoder",
        "hidden_size": 16,
        "intermediate_size": 64,  # The projector takes four positions side by side.
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_mel_bins": 128,
        "max_source_positions": 1500,
    }
    text = text_config("llama", ids, "</s>") | {"head_dim": 32, "rope_theta": 1e4, "bos_token_id": ids["<s>"]}
    write_model(
        folder,
        seed,
        "VoxtralForConditionalGeneration",
        {"model_type": "voxtral", "audio_config": audio, "text_config": text, "audio_token_id": ids["[AUDIO]"]},
        generation_config={"bos_token_id": ids["<s>"], "eos_token_id": ids["</s>"], "pad_token_id": ids["<pad>"]},
        preprocessor_config=WHISPER_FEATURES | {"processor_class": "VoxtralProcessor", "feature_size": 128},
    )


def _write_tekken(folder: Path) -> dict[str, int]:
    """Returns every token's id. The controls come first, then each byte, then each beginning of a few words."""
    controls = [_CONTROLS.get(rank, f"<SPECIAL_{rank}>") for rank in range(_NUM_CONTROLS)]
    texts = [*map(chr, range(256)), *dict.fromkeys(word[:end] for word in _WORDS for end in range(2, len(word) + 1))]
    encoded = (base64.b64encode(text.encode("latin-1")).decode() for text in texts)
    config = {
        "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
        "num_vocab_tokens": len(texts),
        "default_vocab_size": _NUM_CONTROLS + len(texts),
        "default_num_special_tokens": _NUM_CONTROLS,
        "version": "v7",
    }
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    tekken = {
        "config": config,
        "vocab": [{"rank": rank, "token_bytes": each, "token_str": None} for rank, each in enumerate(encoded)],
        "special_tokens": [{"rank": rank, "token_str": each, "is_control": True} for rank, each in enumerate(controls)],
        "audio": {
            "sampling_rate": 16000,
            "frame_rate": 12.5,
            "chunk_length_s": 30,
            "audio_encoding_config": spectrogram,
        },
    }
    write_json(folder, tekken=tekken)
    return {text: number for number, text in enumerate([*controls, *texts])}
