"""How many requests of one shape run at once without preemption."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from triptych_common.errors import Unsupported
from triptych_common.media import SAMPLE_RATE, Detail, Size
from triptych_common.models.families import MediaProcessor
from triptych_common.models.families.audio import WINDOW_SAMPLES
from triptych_llm.inputs.budget import Cost, fit
from triptych_llm.inputs.prompt import PromptLimits
from triptych_llm.request import require

_MOST_TOKENS, _MOST_IMAGES, _LONGEST_SIDE, _MOST_SECONDS = 1 << 30, 4096, 1 << 20, 86_400


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int  # Of text, as usage counts it.
    output_tokens: int
    images: int = 0
    image_size: Size = Size(1280, 720)
    detail: Detail = Detail.HIGH
    audio_seconds: float = 0.0

    def __post_init__(self) -> None:
        require(1 <= self.prompt_tokens <= _MOST_TOKENS, "prompt_tokens", f"from 1 to {_MOST_TOKENS}")
        require(0 <= self.output_tokens <= _MOST_TOKENS, "output_tokens", f"from 0 to {_MOST_TOKENS}")
        require(0 <= self.images <= _MOST_IMAGES, "images", f"from 0 to {_MOST_IMAGES}")
        sides_fit = all(1 <= side <= _LONGEST_SIDE for side in self.image_size.sides)
        require(sides_fit, "image_size", f"from 1 to {_LONGEST_SIDE} a side")
        require(0 <= self.audio_seconds <= _MOST_SECONDS, "audio_seconds", f"from 0 to {_MOST_SECONDS}")


class Fit(NamedTuple):
    encoder_tokens: int
    sequence_tokens: int  # The decoder's prompt.
    cross_rows: int
    blocks: int  # Of one request, at its end.
    requests: int
    limited_by: str


def fit_workload(workload: Workload, processor: MediaProcessor | None, limits: PromptLimits, max_seqs: int) -> Fit:
    """Images shrink to the server's budgets, as they would in a request."""
    ladders = _ladders(workload, processor)
    crossing = bool(processor and processor.cross_attends)
    costs = [
        [Cost(rows, 0 if crossing else rows) for rows in map(processor.num_tokens, sizes)]
        for sizes in ladders
        if processor
    ]
    cross_rows = sum(processor.num_embeddings(sizes[0]) for sizes in ladders if processor and crossing)
    least_rows, least_tokens = (sum(ladder[-1][part] for ladder in costs) for part in (0, 1))
    budget = limits.max_mm_tokens or math.inf
    room = limits.max_model_len - workload.prompt_tokens - (0 if crossing else limits.min_output_tokens)
    rungs = fit(costs, max(budget, least_rows), max(room, least_tokens))
    rows, tokens = (sum(ladder[rung][part] for ladder, rung in zip(costs, rungs, strict=True)) for part in (0, 1))

    length = workload.prompt_tokens + tokens + workload.output_tokens
    blocks = -(-(length + limits.cross_len(cross_rows) // limits.packing) // limits.block_size)
    bounds = {
        "kv_cache": limits.kv_tokens // limits.block_size // blocks,
        "max_num_seqs": max_seqs,
        "max_model_len": max_seqs if length <= limits.max_model_len and (tokens <= room or not tokens) else 0,
        "max_mm_tokens": max_seqs if rows <= budget else 0,
    }
    limited_by = min(bounds, key=bounds.__getitem__)
    return Fit(rows, workload.prompt_tokens + tokens, cross_rows, blocks, bounds[limited_by], limited_by)


def _ladders(workload: Workload, processor: MediaProcessor | None) -> list[list[Size]]:
    """A transcription holds one window at a time, however long it is."""
    samples = WINDOW_SAMPLES if processor and processor.transcribes else round(workload.audio_seconds * SAMPLE_RATE)
    ladders = []
    for size, count, param in (
        (workload.image_size, workload.images, "images"),
        (Size(samples=samples), 1, "audio_seconds"),
    ):
        if count and size != Size():
            if not processor or size.modality not in processor.modalities:
                raise Unsupported(f"This model takes no {size.modality} input.", param)
            ladders += [processor.sizes(size, workload.detail)] * count
    return ladders
