"""What Whisper may write next: text, between timestamps that only go forward."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from triptych_llm.serving.speech.whisper.vocabulary import SpeechVocabulary
from triptych_llm.worker.sampler import LogitsProcessor


class WhisperLogitsProcessor(LogitsProcessor):
    """Whisper's rules for one window, and a record of what it wrote there."""

    def __init__(self, vocabulary: SpeechVocabulary, unsaid_tick: int, said: Sequence[int] = ()) -> None:
        """A segment that begins before `unsaid_tick` has speech, all of it within the window.

        With `said`, the text begins with those tokens, and the prompt must end with `tokens`.
        """
        self.tokens = [vocabulary.first_timestamp, *said] if said else []  # Without the end.
        self.first_word_logprob = 0.0
        self._vocabulary = vocabulary
        self._unsaid_tick = unsaid_tick
        self._suppressed = np.array(vocabulary.suppressed)
        self._log_total = 0.0  # Of the logits that were last restricted: what makes log probabilities of them.
        self._logprob_sum = 0.0
        self._scored = 0

    @property
    def avg_logprob(self) -> float:
        return self._logprob_sum / max(1, self._scored)

    @classmethod
    def restrict(cls, processors: Sequence[Self], logits: Tensor) -> None:
        on_host = logits.cpu()  # The rules branch on values, and a card should be waited for only once.
        for processor, own in zip(processors, on_host.numpy(), strict=True):  # Its small operations cost far less.
            processor.restrict_own(own)
            processor._log_total = _log_sum_exp(own)
        logits.copy_(on_host)

    def accept(self, token: int, logit: float) -> bool:
        logprob = logit - self._log_total
        if len(self.tokens) == 1:
            self.first_word_logprob = logprob
        self._logprob_sum += logprob
        self._scored += 1
        if token != self._vocabulary.end:
            self.tokens.append(token)
        return token == self._vocabulary.end

    def restrict_own(self, logits: NDArray[np.float32]) -> None:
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
        if _log_sum_exp(times) > words.max():  # A timestamp's probability is spread over its neighbours.
            words.fill(-np.inf)


def _log_sum_exp(logits: NDArray[np.float32]) -> float:
    peak = logits.max()
    return float(peak + np.log(np.exp(logits - peak).sum()) if np.isfinite(peak) else peak)
