"""How many requests of one shape run at once without preemption."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from triptych_common.errors import Unsupported
from triptych_common.media import SAMPLE_RATE, Detail, Size
from triptych_common.models.families import MediaProcessor, family_of
from triptych_common.models.families.audio import WINDOW_SAMPLES
from triptych_llm.inputs.budget import Cost, fit, total
from triptych_llm.inputs.prompt import PromptLimits
from triptych_llm.request import require
from triptych_llm.serving.speech.chat.window_length import LEAST_WINDOW_S, WindowCost

_MOST_TOKENS = 1 << 30
_MOST_IMAGES = 4096
_LONGEST_SIDE = 1 << 20
_MOST_SECONDS = 86_400


@dataclass(frozen=True)
class Workload:
    """The shape of a typical request."""

    prompt_tokens: int  # Of text, as usage counts it.
    output_tokens: int
    images: int = 0
    image_size: Size = Size(1280, 720)
    detail: Detail = Detail.HIGH
    audio_seconds: float = 0.0
    video: Size = Size()  # As its file is, before any frames are sampled.
    transcription: bool = False  # Rather than a chat, where the model can do both.

    def __post_init__(self) -> None:
        require(1 <= self.prompt_tokens <= _MOST_TOKENS, "prompt_tokens", f"from 1 to {_MOST_TOKENS}")
        require(0 <= self.output_tokens <= _MOST_TOKENS, "output_tokens", f"from 0 to {_MOST_TOKENS}")
        require(0 <= self.images <= _MOST_IMAGES, "images", f"from 0 to {_MOST_IMAGES}")
        sides_fit = all(1 <= side <= _LONGEST_SIDE for side in self.image_size.sides)
        require(sides_fit, "image_size", f"from 1 to {_LONGEST_SIDE} a side")
        require(0 <= self.audio_seconds <= _MOST_SECONDS, "audio_seconds", f"from 0 to {_MOST_SECONDS}")
        require(not (self.transcription and self.images), "images", "0 in a transcription")
        require(max(self.video.sides) <= _LONGEST_SIDE, "video_size", f"from 1 to {_LONGEST_SIDE} a side")


class Fit(NamedTuple):
    """What one request of a workload takes, and how many such run at once."""

    encoder_tokens: int
    sequence_tokens: int  # The decoder's prompt.
    output_tokens: int
    cross_embeddings: int
    blocks: int  # At the request's end.
    prompt_blocks: int  # The most that it holds while its prompt is computed.
    cache_requests: float  # How many the cache holds.
    requests: int
    limited_by: str
    sizes: list[Size]  # At which its media items are encoded.


def fit_workload(workload: Workload, processor: MediaProcessor | None, limits: PromptLimits, max_seqs: int) -> Fit:
    """Works out the fit. Images shrink to the server's budgets, as they would in a request."""
    if not workload.transcription or (processor and processor.transcribes):
        return _fit_sequence(workload, processor, limits, max_seqs)
    if not (processor and (format_name := family_of(processor.checkpoint).transcription)):
        raise Unsupported("This model does not transcribe.", "transcription")
    return _fit_transcription(workload, processor, format_name, limits, max_seqs)


def _fit_transcription(
    workload: Workload, processor: MediaProcessor, format_name: str, limits: PromptLimits, max_seqs: int
) -> Fit:
    """A chat model holds one window at a time, with that window's share of the text."""
    from triptych_llm.serving.speech.chat.formats import (
        format_class,  # It imports transformers' tokenizers, which is slow.
    )

    require(workload.audio_seconds > 0, "audio_seconds", "above 0 in a transcription")
    cost = WindowCost(processor, workload.prompt_tokens)
    longest_s = cost.longest_s(format_class(format_name).max_window_s, limits.max_model_len)
    seconds = min(workload.audio_seconds, longest_s or LEAST_WINDOW_S)
    output_tokens = math.ceil(workload.output_tokens * seconds / workload.audio_seconds)
    window = replace(workload, audio_seconds=seconds, output_tokens=output_tokens)
    one = _fit_sequence(window, processor, replace(limits, min_output_tokens=0), max_seqs)
    all_tokens = processor.num_tokens(Size(samples=round(workload.audio_seconds * SAMPLE_RATE)))
    if all_tokens > (limits.max_mm_tokens or math.inf):
        return one._replace(requests=0, limited_by="max_mm_tokens")
    return one if longest_s else one._replace(requests=0, limited_by="max_model_len")


def _fit_sequence(workload: Workload, processor: MediaProcessor | None, limits: PromptLimits, max_seqs: int) -> Fit:
    cross_attends = bool(processor and processor.cross_attends)
    costs = []
    ladders = _ladders(workload, processor)
    for sizes in ladders:
        assert processor
        costs.append([Cost(count, 0 if cross_attends else count) for count in map(processor.num_tokens, sizes)])
    least = total(ladder[-1] for ladder in costs)
    budget = limits.max_mm_tokens or math.inf
    room = limits.max_model_len - workload.prompt_tokens - (0 if cross_attends else limits.min_output_tokens)
    stored = limits.cross_capacity(workload.prompt_tokens + limits.min_output_tokens) if cross_attends else math.inf
    rungs = fit(costs, max(min(budget, stored), least.encoder_tokens), max(room, least.sequence_tokens))
    media = total(ladder[rung] for ladder, rung in zip(costs, rungs, strict=True))
    sizes = [ladder[rung] for ladder, rung in zip(ladders, rungs, strict=True)]

    cross_embeddings = media.encoder_tokens if cross_attends else 0
    sequence_tokens = workload.prompt_tokens + media.sequence_tokens
    length = sequence_tokens + workload.output_tokens
    cross_slots = limits.cross_slots(cross_embeddings)
    cache = limits.cache
    longest_run = 0
    if processor and cache.two_way_media:
        longest_run = max((run for size in set(sizes) for run in processor.tile_tokens(size)), default=0)
    cache_requests = cache.max_sequences(sequence_tokens + cross_slots, length + cross_slots, longest_run)
    fits_context = length <= limits.context(0, longest_run) and media.sequence_tokens <= max(room, 0)
    bounds = {
        "kv_cache": int(cache_requests),
        "max_num_seqs": max_seqs,
        "max_model_len": max_seqs if fits_context else 0,
        "max_mm_tokens": max_seqs if media.encoder_tokens <= budget else 0,
    }
    limited_by = min(bounds, key=bounds.__getitem__)
    return Fit(
        encoder_tokens=media.encoder_tokens,
        sequence_tokens=sequence_tokens,
        output_tokens=workload.output_tokens,
        cross_embeddings=cross_embeddings,
        blocks=cache.blocks_for(length + cross_slots, step_tokens=1),
        prompt_blocks=cache.blocks_for(sequence_tokens + cross_slots, cache.step_tokens_with(longest_run)),
        cache_requests=cache_requests,
        requests=bounds[limited_by],
        limited_by=limited_by,
        sizes=sizes,
    )


def _ladders(workload: Workload, processor: MediaProcessor | None) -> list[list[Size]]:
    """The sizes that each media item may take. Whisper needs only one window at a time, however long its audio."""
    samples = WINDOW_SAMPLES if processor and processor.transcribes else round(workload.audio_seconds * SAMPLE_RATE)
    ladders = []
    for size, count, param in (
        (workload.image_size, workload.images, "images"),
        (Size(samples=samples), 1, "audio_seconds"),
        (workload.video, 1, "video"),
    ):
        if count and size != Size():
            if not processor or size.modality not in processor.modalities:
                raise Unsupported(f"This model takes no {size.modality} input.", param)
            ladders += [processor.among([size] * count).sizes(size, workload.detail)] * count
    return ladders
