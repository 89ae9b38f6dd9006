"""What transformers gives, in float32. What is peculiar to a family is in its row of families.py."""

import functools
import inspect
import io
import json
import pkgutil
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.video_utils import VideoMetadata

from support import families
from support.oracle_video import processor_class, video_processor

_RATE = 16000
_WINDOW = 30 * _RATE
_TOO_SHORT_FOR_AN_EMBEDDING = 320  # Samples.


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

    def metadata(self):
        return VideoMetadata(total_num_frames=len(self.frames), fps=self.fps, duration=len(self.frames) / self.fps)


_PART_TYPES = {bytes: "image", Audio: "audio", Video: "video"}


def _config(folder):
    return json.loads((folder / "config.json").read_text())


def _row(folder):
    return families.row_of(_config(folder)["architectures"][0])


@functools.cache
def model(folder):
    kind = getattr(transformers, _config(folder)["architectures"][0])
    loaded = kind.from_pretrained(folder, dtype=torch.float32).eval()
    if correction := _row(folder).correction:
        pkgutil.resolve_name(f"support.{correction}")(loaded)
    return loaded


@functools.cache
def processor(folder):
    """The model's processor, or a text model's tokenizer. It resamples with Pillow, even if torchvision is there."""
    if not _row(folder).media:
        return transformers.AutoTokenizer.from_pretrained(folder)
    model_type = _config(folder)["model_type"]
    stored, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    name = stored.pop("processor_class", None) or PROCESSOR_MAPPING_NAMES.get(model_type)
    name = name or json.loads((folder / "preprocessor_config.json").read_text())["processor_class"]
    kind = processor_class(name)
    loaders = {
        "tokenizer": transformers.AutoTokenizer.from_pretrained,
        "image_processor": functools.partial(AutoImageProcessor.from_pretrained, backend="pil"),
        "video_processor": functools.partial(video_processor, processor_class=kind),
        "feature_extractor": transformers.AutoFeatureExtractor.from_pretrained,
        "audio_processor": transformers.AutoFeatureExtractor.from_pretrained,
    }
    stored |= {name: loaders[name](folder) for name in kind.get_attributes()}
    with mock.patch.object(kind, "check_argument_for_proper_class"):  # Without torchvision, no video processor passes.
        return kind(**{name: stored[name] for name in inspect.signature(kind).parameters if name in stored})


def tokenizer(folder):
    return getattr(processor(folder), "tokenizer", processor(folder))


def placeholder_ids(folder):
    """The tokens that embeddings replace. The config knows best: Gemma 3's processor names a marker."""
    names = [f"{kind}_token_id" for kind in _PART_TYPES.values()]
    return {getattr(model(folder).config, name, getattr(processor(folder), name, None)) for name in names} - {None}


def inputs(folder, parts, longest_edge=None, system=None, **processor_kwargs):
    """The model's inputs for one user message, whose parts are strings, image files, Audio and Video."""
    if not _row(folder).media:
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": "\n".join(parts)})
        return processor(folder).apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    if longest_edge:
        processor_kwargs["size"] = {"longest_edge": longest_edge}
    build = pkgutil.resolve_name(f"support.{_row(folder).inputs or 'oracle:processor_inputs'}")
    return build(folder, parts, system, **processor_kwargs)


def processor_inputs(folder, parts, system, **processor_kwargs):
    """What the processor makes of its chat template's text and the media."""
    return process(folder, chat_text(folder, parts, system), parts, **processor_kwargs)


def windowed_inputs(folder, parts, system, **processor_kwargs):
    """For a processor that would cut audio off after one window: it gets each window as an item, with no markers."""
    token = processor(folder).audio_token
    clips = [part.windows() for part in parts if isinstance(part, Audio)]
    first, *rest = chat_text(folder, parts, system).split(token)
    text = first + "".join(token * len(clip) + after for clip, after in zip(clips, rest, strict=True))
    return process(folder, text, [Audio(window) for clip in clips for window in clip], **processor_kwargs)


def chat_text(folder, parts, system=None):
    def render(*opening):
        messages = [*opening, {"role": "user", "content": [_content(part) for part in parts]}]
        return processor(folder).apply_chat_template(messages, add_generation_prompt=True)

    if system is None:
        return render()
    text = render({"role": "system", "content": system})  # Some templates take only a string, and some only a list.
    return text if system in text else render({"role": "system", "content": [_content(system)]})


def process(folder, text, parts, **processor_kwargs):
    """Calls the processor as its `apply_chat_template` would."""
    options = {}
    if (first := tokenizer(folder).bos_token) and text.startswith(first):
        options["add_special_tokens"] = False
    if images := [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]:
        options["images"] = images
    if videos := [part for part in parts if isinstance(part, Video)]:
        options["videos"] = [video.frames for video in videos]
        options["video_metadata"] = [video.metadata() for video in videos]
        options |= {"do_sample_frames": True, **_row(folder).video_kwargs}
    if clips := [part.samples for part in parts if isinstance(part, Audio)]:
        options |= {"audio": clips, "sampling_rate": _RATE}
    return processor(folder)(text=text, return_tensors="pt", **options | processor_kwargs)


def _content(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": _PART_TYPES[type(part)]}


@torch.no_grad()
def logits(folder, model_inputs, answer=()):
    """The logits that predict each token of `answer`, or with no answer, those at every prompt token."""
    fed = torch.tensor([answer[:-1]], dtype=torch.long)
    # Only the embedding sees a placeholder in the answer, so that it is plain text, as it is while generating.
    placeholders = torch.tensor(sorted(placeholder_ids(folder)) if answer else [], dtype=torch.long)
    tails = {
        "input_ids": fed.masked_fill(torch.isin(fed, placeholders), 0),
        "attention_mask": torch.ones_like(fed),
        "token_type_ids": torch.zeros_like(fed),
        "mm_token_type_ids": torch.zeros_like(fed),
    }
    if (mask := model_inputs.get("cross_attention_mask")) is not None:
        tails["cross_attention_mask"] = mask[:, -1:].expand(-1, fed.shape[1], -1, -1)
    extended = {
        name: torch.cat([each, tails[name]], 1) if name in tails else each for name, each in model_inputs.items()
    }

    def with_the_answer(_, arguments):
        if arguments[0].shape != extended["input_ids"].shape:
            return None
        return torch.cat([arguments[0][:, : model_inputs["input_ids"].shape[1]], fed], dim=1)

    with model(folder).get_input_embeddings().register_forward_pre_hook(with_the_answer):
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
