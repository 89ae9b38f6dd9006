"""How many requests of one shape run at once without preemption."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from triptych_common.errors import Unsupported
from triptych_common.media import SAMPLE_RATE, Detail, Size
from triptych_common.models.families import MediaProcessor
from triptych_common.models.families.audio import WINDOW_SAMPLES
from triptych_llm.inputs.budget import Cost, fit, total
from triptych_llm.inputs.prompt import PromptLimits
from triptych_llm.request import require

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

    def __post_init__(self) -> None:
        require(1 <= self.prompt_tokens <= _MOST_TOKENS, "prompt_tokens", f"from 1 to {_MOST_TOKENS}")
        require(0 <= self.output_tokens <= _MOST_TOKENS, "output_tokens", f"from 0 to {_MOST_TOKENS}")
        require(0 <= self.images <= _MOST_IMAGES, "images", f"from 0 to {_MOST_IMAGES}")
        sides_fit = all(1 <= side <= _LONGEST_SIDE for side in self.image_size.sides)
        require(sides_fit, "image_size", f"from 1 to {_LONGEST_SIDE} a side")
        require(0 <= self.audio_seconds <= _MOST_SECONDS, "audio_seconds", f"from 0 to {_MOST_SECONDS}")
        require(max(self.video.sides) <= _LONGEST_SIDE, "video_size", f"from 1 to {_LONGEST_SIDE} a side")


class Fit(NamedTuple):
    """What one request of a workload takes, and how many such run at once."""

    encoder_tokens: int
    sequence_tokens: int  # The decoder's prompt.
    cross_embeddings: int
    blocks: int  # At the request's end.
    requests: int
    limited_by: str
    sizes: list[Size]  # At which its media items are encoded.


def fit_workload(workload: Workload, processor: MediaProcessor | None, limits: PromptLimits, max_seqs: int) -> Fit:
    """Works out the fit. Images shrink to the server's budgets, as they would in a request."""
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

    cross_embeddings = media.encoder_tokens if cross_attends else 0
    sequence_tokens = workload.prompt_tokens + media.sequence_tokens
    length = sequence_tokens + workload.output_tokens
    cross_slots = limits.cross_slots(cross_embeddings)
    blocks = limits.cache.blocks_for(length + cross_slots, step_tokens=1)
    fits_context = length <= limits.max_model_len and media.sequence_tokens <= max(room, 0)
    bounds = {
        "kv_cache": limits.cache.max_sequences(sequence_tokens + cross_slots, length + cross_slots),
        "max_num_seqs": max_seqs,
        "max_model_len": max_seqs if fits_context else 0,
        "max_mm_tokens": max_seqs if media.encoder_tokens <= budget else 0,
    }
    limited_by = min(bounds, key=bounds.__getitem__)
    sizes = [ladder[rung] for ladder, rung in zip(ladders, rungs, strict=True)]
    return Fit(media.encoder_tokens, sequence_tokens, cross_embeddings, blocks, bounds[limited_by], limited_by, sizes)


def _ladders(workload: Workload, processor: MediaProcessor | None) -> list[list[Size]]:
    """The sizes that each media item may take. A transcription holds one window at a time, however long it is."""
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
