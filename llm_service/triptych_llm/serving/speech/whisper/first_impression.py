"""What Whisper makes of a sound before it writes anything: whether anybody speaks, and in which language."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from torch import Tensor

from triptych_llm.serving.speech.whisper.timestamps import TICK_SAMPLES
from triptych_llm.serving.speech.whisper.window_run import GREEDY, Job, WindowRun
from triptych_llm.worker.sampler import LogitsProcessor, SamplerConfig


class Impression(NamedTuple):
    """What the logits after the start token say. No prompt comes before it, which would sway them."""

    samples: range
    speech_s: float  # By their loudness.
    no_speech_prob: float
    language_probs: Mapping[str, float]  # By code. Empty from an English-only model.

    @property
    def language(self) -> str:
        """The likeliest."""
        return max(self.language_probs, key=self.language_probs.__getitem__)

    @property
    def language_prob(self) -> float:
        return max(self.language_probs.values(), default=0.0)


class _ImpressionReader(LogitsProcessor):
    """Reads a sequence's first logits, and ends it."""

    impression: Impression

    def __init__(self, job: Job, samples: range) -> None:
        self._vocabulary = job.vocabulary
        self._samples = samples
        self._speech_s = job.timeline.speech_seconds(samples)

    @classmethod
    def restrict(cls, processors: Sequence[Self], logits: Tensor) -> None:
        """It rules nothing out."""
        for reader, own in zip(processors, logits.cpu(), strict=True):
            reader._read(own)

    def accept(self, token_id: int, logit: float) -> bool:
        return True

    def _read(self, logits: Tensor) -> None:
        languages = self._vocabulary.languages
        probs = dict(zip(languages, logits[list(languages.values())].softmax(0).tolist(), strict=True))
        no_speech_prob = logits.softmax(0)[self._vocabulary.no_speech].item()
        self.impression = Impression(self._samples, self._speech_s, no_speech_prob, probs)


async def first_impression(job: Job, window: range) -> Impression:
    reader = _ImpressionReader(job, window)
    await WindowRun(job, window, [job.vocabulary.start], [reader]).finish()
    return reader.impression


async def impressions_of_parts(job: Job, window: range, parts: Sequence[range]) -> list[Impression]:
    """For each part, the model sees only that part's embeddings."""
    readers = [_ImpressionReader(job, part) for part in parts]
    run = WindowRun(job, window, [job.vocabulary.start], readers[:1])
    for reader in readers[1:]:
        run.sequence.add_fork(SamplerConfig(GREEDY, logits_processors=[reader]))
    for sequence, part in zip(run.sequence.with_forks, parts, strict=True):
        first, end = ((edge - window.start) // TICK_SAMPLES for edge in (part.start, part.stop))
        sequence.layout = job.layout(range(first, end))
    await run.finish()
    return [reader.impression for reader in readers]
