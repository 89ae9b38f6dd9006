"""Tiny Qwen3-ASR, in the layout of the releases for transformers. Unlike theirs, its template writes every text."""

from pathlib import Path

from triptych_cli.tiny.general import text_config, write_model
from triptych_cli.tiny.vocabulary import write_qwen_tokenizer

_TEMPLATE = (
    "{{ '<|im_start|>system\n<|im_end|>\n' if messages[0].role != 'system' }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ '<|audio_start|><|audio_pad|><|audio_end|>' if part.type == 'audio' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
_MARKERS = {"audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>", "audio_token": "<|audio_pad|>"}


def write_qwen3_asr(folder: Path, seed: int) -> None:
    ids = write_qwen_tokenizer(folder, [*_MARKERS.values()], markup=["<asr_text>"], extra_special_tokens=_MARKERS)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    text = text_config("qwen3", ids, "<|im_end|>") | {"head_dim": 32, "rope_theta": 1e4, "tie_word_embeddings": True}
    audio = {
        "model_type": "qwen3_asr_encoder",
        "d_model": 48,
        "encoder_layers": 2,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 72,
        "downsample_hidden_size": 6,
        "output_dim": text["hidden_size"],
        "n_window": 50,
        "n_window_infer": 800,
    }
    ends = {"eos_token_id": [ids["<|endoftext|>"], ids["<|im_end|>"]], "pad_token_id": ids["<|im_end|>"]}
    config = {"model_type": "qwen3_asr", "audio_config": audio, "text_config": text, **ends}
    features = {"feature_extractor_type": "Qwen3ASRFeatureExtractor", "feature_size": 128, "n_window": 50}
    write_model(
        folder,
        seed,
        "Qwen3ASRForConditionalGeneration",
        config | {"audio_token_id": ids["<|audio_pad|>"], "tie_word_embeddings": True},
        hub_prefixes={},
        generation_config=ends,
        processor_config={"processor_class": "Qwen3ASRProcessor", "feature_extractor": features},
    )
