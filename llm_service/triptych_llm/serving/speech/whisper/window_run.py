"""One of Whisper's windows as a sequence in the engine."""

import contextlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from triptych_common.media import Modality, Size
from triptych_common.models.families.audio import WINDOW_POSITIONS
from triptych_llm.encoder.session import MediaSession
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.engine.sequence_state import SequenceState
from triptych_llm.engine.stop_checker import StopChecker
from triptych_llm.inputs.prompt import PlacedMedia
from triptych_llm.request import SamplingParams, SpeechRequest, Stopping
from triptych_llm.serving.seeds import SeedSource
from triptych_llm.serving.served_model import ServedModel
from triptych_llm.serving.speech.timeline import Timeline
from triptych_llm.serving.speech.whisper.vocabulary import SpeechVocabulary
from triptych_llm.telemetry.request_stats import RequestStats
from triptych_llm.usage import MediaReport
from triptych_llm.worker.layout import CrossView, Layout
from triptych_llm.worker.sampler import LogitsProcessor, SamplerConfig

GREEDY = SamplingParams(temperature=0)


@dataclass(frozen=True)
class Job:
    """What all the windows of one recording are heard with. Several may be in the engine at once."""

    model: ServedModel
    vocabulary: SpeechVocabulary
    engine: AsyncEngine
    seeds: SeedSource
    request: SpeechRequest  # Its language is a code, or empty to detect it.
    media: MediaSession  # With the recording described.
    timeline: Timeline
    stats: RequestStats
    cleanup: contextlib.ExitStack  # It is closed once no window is in the engine.
    own_salt: str = field(default_factory=lambda: uuid.uuid4().hex)
    arrivals: dict[range, int] = field(default_factory=dict)  # Of each window's first sequence.

    def layout(self, seen: range = range(WINDOW_POSITIONS)) -> Layout:
        """That of a sequence whose tokens see these of its window's embeddings."""
        return self.model.limits.cross_layout(WINDOW_POSITIONS, [CrossView(0, seen)])


class WindowRun:
    """A `sequence` that continues some tokens while it hears a window.

    A window has several in turn, which share one place in the queue. The later ones find the audio's keys and values
    in the prefix cache, and so need no encoder. Where that cache is off, they still share it among themselves.
    """

    def __init__(
        self,
        job: Job,
        window: range,
        token_ids: Sequence[int],
        rules: Sequence[LogitsProcessor] = (),
        sampling: SamplingParams = GREEDY,
        max_tokens: int | None = None,
    ) -> None:
        request = job.request
        size = Size(samples=len(window), first_sample=window.start)
        report = MediaReport(Modality.AUDIO, WINDOW_POSITIONS, size, downsized=False)
        room = job.model.limits.max_model_len - len(token_ids)
        self._job = job
        self._media = job.media.fork()
        items = self._media.place([PlacedMedia(size, range(WINDOW_POSITIONS), report)])
        self.sequence = SequenceState(
            token_ids,
            items,
            job.layout(),
            SamplerConfig(job.seeds.seeded(sampling, token_ids, items, request.tenant), logits_processors=rules),
            Detokenizer(job.model.tokenizer, ()),
            StopChecker(Stopping(), frozenset([job.vocabulary.end]), min(room, max_tokens or room)),
            request.cache_salt if job.engine.config.prefix_caching else job.own_salt,
            request.lora.number,
            request.tenant,
        )
        self.sequence.arrival = job.arrivals.setdefault(window, self.sequence.arrival)
        self.sequence.shares_blocks = True
        self.sequence.request_key = job.media  # So other requests come before this one's further windows.
        if request.audio.is_transient:
            job.cleanup.callback(job.engine.forget, self.sequence)

    async def finish(self) -> str:
        """Runs the sequence, and gives its text."""
        async with self._job.engine.generate(self.sequence, self._media, self._job.stats) as batches:
            return "".join([token.text async for tokens in batches for token in tokens])
