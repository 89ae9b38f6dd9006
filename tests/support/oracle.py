"""What transformers gives, in float32. Llama 3.2 Vision is corrected to what Meta's code gives."""

import functools
import io
import json
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.mllama.image_processing_pil_mllama import MllamaImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.video_utils import VideoMetadata

from support.oracle_mllama import follow_meta
from support.oracle_video import video_processor

_RATE = 16000
_WINDOW = 30 * _RATE
_TOO_SHORT_FOR_AN_EMBEDDING = 320  # Samples.
_QWEN_VL = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor", "qwen3_vl": "Qwen3VLProcessor"}


@dataclass
class Audio:
    samples: np.ndarray  # float32, at 16 kHz

    def windows(self):
        starts = range(0, len(self.samples) - _TOO_SHORT_FOR_AN_EMBEDDING, _WINDOW)
        return [self.samples[start : start + _WINDOW] for start in starts]


@dataclass
class Video:
    frames: np.ndarray  # All of them: uint8 [count, height, width, 3]
    fps: float


_PART_TYPES = {bytes: "image", Audio: "audio", Video: "video"}


def _config(folder):
    return json.loads((folder / "config.json").read_text())


@functools.cache
def model(folder):
    kind = getattr(transformers, _config(folder)["architectures"][0])
    loaded = kind.from_pretrained(folder, dtype=torch.float32).eval()
    if loaded.config.model_type == "mllama":
        follow_meta(loaded)
    return loaded


@functools.cache
def processor(folder):
    """The model's processor or tokenizer. AutoProcessor's choice would depend on whether torchvision is there."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model_type = _config(folder)["model_type"]
    if not (folder / "preprocessor_config.json").exists():
        return tokenizer
    if model_type in ("whisper", "qwen2_audio"):
        kind = transformers.WhisperProcessor if model_type == "whisper" else transformers.Qwen2AudioProcessor
        return kind(transformers.WhisperFeatureExtractor.from_pretrained(folder), tokenizer)
    stored, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    options = {name: stored[name] for name in ("image_seq_len", "chat_template") if name in stored}
    if model_type == "mllama":
        return transformers.MllamaProcessor(MllamaImageProcessorPil.from_pretrained(folder), tokenizer, **options)
    if model_type in _QWEN_VL:

        class Unchecked(getattr(transformers, _QWEN_VL[model_type])):
            def check_argument_for_proper_class(self, *_):
                """Without torchvision, no video processor passes."""

        images = Qwen2VLImageProcessorPil.from_pretrained(folder)
        return Unchecked(images, tokenizer, video_processor(folder, model_type), **options)
    return transformers.Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, **options)


def inputs(folder, parts, longest_edge=None, system=None, **processor_kwargs):
    """The model's inputs for one user message, whose parts are strings, image files, Audio and Video."""
    tool = processor(folder)
    model_type = _config(folder)["model_type"]
    messages = [] if system is None else [{"role": "system", "content": system}]
    if not isinstance(tool, transformers.ProcessorMixin):
        messages.append({"role": "user", "content": "\n".join(parts)})
        return tool.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    if messages and model_type == "idefics3":  # Its template takes only lists, and Mllama's only a string.
        messages[0]["content"] = [_content(system)]
    messages.append({"role": "user", "content": [_content(part) for part in parts]})
    text = tool.apply_chat_template(messages, add_generation_prompt=True)

    options = {"size": {"longest_edge": longest_edge}} if longest_edge else {}
    if model_type == "mllama":
        options["add_special_tokens"] = False  # The template has written the first token.
    if images := [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]:
        options["images"] = images
    if videos := [part for part in parts if isinstance(part, Video)]:
        metadata = [VideoMetadata(total_num_frames=len(video.frames), fps=video.fps) for video in videos]
        options |= {"videos": [video.frames for video in videos], "video_metadata": metadata}
        options |= {"do_sample_frames": True, "fps": 2}
    if clips := [part.windows() for part in parts if isinstance(part, Audio)]:
        first, *rest = text.split(tool.audio_token)
        text = first + "".join(tool.audio_token * len(clip) + after for clip, after in zip(clips, rest, strict=True))
        options |= {"audio": [window for clip in clips for window in clip], "sampling_rate": _RATE}
    return tool(text=text, return_tensors="pt", **options | processor_kwargs)


def _content(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": _PART_TYPES[type(part)]}


@torch.no_grad()
def logits(folder, model_inputs, answer=()):
    """The logits that predict each token of `answer`, or with no answer, those at every prompt token."""
    fed = torch.tensor([answer[:-1]], dtype=torch.long)
    extended = dict(model_inputs)
    tokens = torch.cat([model_inputs["input_ids"], fed], dim=1)
    for name, value in {"input_ids": 0, "attention_mask": 1, "mm_token_type_ids": 0}.items():
        if name in extended:
            extended[name] = torch.cat([extended[name], torch.full_like(fed, value)], dim=1)
    if (mask := extended.get("cross_attention_mask")) is not None:
        extended["cross_attention_mask"] = torch.cat([mask, mask[:, -1:].expand(-1, fed.shape[1], -1, -1)], dim=1)
    # Only the embedding sees the answer, so that a placeholder in it is plain text, as it is while generating.
    with model(folder).get_input_embeddings().register_forward_pre_hook(lambda *_: tokens):
        return model(folder)(**extended, logits_to_keep=len(answer)).logits[0, -len(answer) :]


@torch.no_grad()
def embeddings(folder, image, longest_edge=None):
    """Idefics3's embeddings of one image."""
    pixels = inputs(folder, [image], longest_edge)["pixel_values"][0]
    inner = model(folder).model
    return inner.connector(inner.vision_model(pixel_values=pixels).last_hidden_state).flatten(0, 1)


def _whisper_features(folder, samples):
    assert len(samples) <= _WINDOW
    return processor(folder).feature_extractor(samples, sampling_rate=_RATE, return_tensors="pt").input_features


@torch.no_grad()
def whisper_logits(folder, samples, decoder_tokens):
    """The logits for what follows each of the decoder's tokens, before any token is suppressed."""
    return model(folder)(_whisper_features(folder, samples), decoder_input_ids=torch.tensor([decoder_tokens])).logits[0]


def whisper_tokens(folder, samples, **generate_kwargs):
    """What greedy decoding of one window gives after the task token: timestamps too, and the end token if it comes."""
    whisper = model(folder)
    options = {"task": "transcribe", "return_timestamps": True} | generate_kwargs
    features = _whisper_features(folder, samples)
    output = whisper.generate(features, force_unique_generate_call=True, return_dict_in_generate=True, **options)
    tokens = output.sequences[0].tolist()
    return tokens[tokens.index(whisper.generation_config.task_to_id[options["task"]]) + 1 :]


def whisper_language(folder, samples):
    return model(folder).detect_language(_whisper_features(folder, samples)).item()
