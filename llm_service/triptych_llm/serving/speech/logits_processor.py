"""What Whisper may say next: a language, a task, and then text between timestamps that only go forward."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from triptych_llm.serving.speech.vocabulary import SpeechVocabulary
from triptych_llm.worker.sampler import LogitsProcessor


class WhisperLogitsProcessor(LogitsProcessor):
    """Whisper's rules for one window, and a record of what it said there.

    The prompt ends at the start token, so the same sequence also finds the language and whether anybody speaks.
    """

    def __init__(self, vocabulary: SpeechVocabulary, language: str, translate: bool, unsaid_tick: int) -> None:
        """A segment that begins before `unsaid_tick` has speech, all of it within the window."""
        self.language = language
        self.tokens: list[int] = []  # After the language and the task, without the end.
        self.no_speech_prob: float | None = None
        self._vocabulary = vocabulary
        self._unsaid_tick = unsaid_tick
        self._suppressed = np.array(vocabulary.suppressed)
        self._task = vocabulary.translate if translate else vocabulary.transcribe
        self._preamble_left = 2 if vocabulary.languages else 0
        self._logprob_sum = 0.0
        self._scored = 0

    def begin_with(self, said: Sequence[int]) -> list[int]:
        """Takes these text tokens as sampled, and gives all that must then follow the start token in the prompt."""
        vocabulary = self._vocabulary
        preamble = [vocabulary.languages[self.language], self._task] if self._preamble_left else []
        self._preamble_left = 0
        self.no_speech_prob = 0.0
        self.tokens = [vocabulary.first_timestamp, *said]
        return [*preamble, *self.tokens]

    @property
    def avg_logprob(self) -> float:
        return self._logprob_sum / max(1, self._scored)

    @classmethod
    def restrict(cls, processors: Sequence[Self], logits: Tensor) -> None:
        on_host = logits.cpu()  # The rules branch on values, and a card should be waited for only once.
        for processor, own in zip(processors, on_host, strict=True):
            processor.restrict_own(own)
        logits.copy_(on_host)

    def restrict_own(self, own: Tensor) -> None:
        vocabulary = self._vocabulary
        logits = own.numpy()  # Its small operations cost a fraction of torch's.
        if self.no_speech_prob is None:
            self.no_speech_prob = own.softmax(0)[vocabulary.no_speech].item()
        if not self._preamble_left:
            self._restrict_transcript(logits)
            return
        if not self.language:
            self.language = list(vocabulary.languages)[int(logits[list(vocabulary.languages.values())].argmax())]
        logits.fill(-np.inf)
        logits[vocabulary.languages[self.language] if self._preamble_left == 2 else self._task] = 0

    def accept(self, token: int, logits: Tensor) -> bool:
        if self._preamble_left:
            self._preamble_left -= 1
            return False
        self._logprob_sum += logits.log_softmax(0)[token].item()
        self._scored += 1
        if token != self._vocabulary.end:
            self.tokens.append(token)
        return token == self._vocabulary.end

    def _restrict_transcript(self, logits: NDArray[np.float32]) -> None:
        vocabulary = self._vocabulary
        first = vocabulary.first_timestamp
        non_speech = logits[self._suppressed].max()  # Such as the bracket of [music].
        logits[self._suppressed] = -np.inf
        words, times = logits[:first], logits[first:]
        stamps = [token - first for token in self.tokens if token >= first]
        if not stamps:
            words.fill(-np.inf)
            if vocabulary.latest_start is not None:
                times[vocabulary.latest_start + 1 :] = -np.inf
        elif self.tokens[-1] < first:  # Within a segment, which must end after it began.
            times[: stamps[-1] + 1] = -np.inf
        elif len(stamps) % 2:  # A segment has just begun.
            times.fill(-np.inf)
            # The model leaves a late segment to the next window. With a word in mind, it can as well go on in this one.
            if len(stamps) > 1 and stamps[-1] < self._unsaid_tick and words[: vocabulary.end].max() > non_speech:
                words[vocabulary.end :] = -np.inf
        else:  # One has just ended.
            words[: vocabulary.end] = times[: stamps[-1]] = -np.inf
        peak = times.max()  # A timestamp's probability is spread over its neighbours, so they count together.
        if np.isfinite(peak) and peak + np.log(np.exp(times - peak).sum()) > words.max():
            words.fill(-np.inf)
