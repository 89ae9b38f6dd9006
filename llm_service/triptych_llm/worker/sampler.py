"""Chooses each sequence's next token, in transformers' order: bias, penalties, temperature, top-k, top-p, min-p."""

import functools
import logging
import math
import random
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych_common.errors import RequestError, overflow
from triptych_llm.request import SamplingParams
from triptych_llm.worker.protocol import Logprob, SampledToken, SampleResult

logger = logging.getLogger(__name__)

_GREEDY_BELOW = 1e-5
LEAST_LOGPROB = -9999.0  # JSON has no infinity.
_FIRST_CANDIDATES = 256  # The nucleus is nearly always among these, which spares sorting the vocabulary.


class LogitsProcessor(ABC):
    """Rules on which tokens may come next in one sequence, such as a grammar."""

    @classmethod
    @abstractmethod
    def restrict(cls, processors: Sequence[Self], logits: Tensor) -> None:
        """Sets the logits of the tokens ruled out to -inf. It takes all of a step's processors of its class at once.

        `logits` is [processors, vocabulary]. If a step fails, this may be called again for the same token.
        """

    @abstractmethod
    def accept(self, token_id: int, logits: Tensor) -> bool:
        """Takes note of the token that was sampled from `logits`, and says whether nothing may follow it.

        An error from here ends only this sequence.
        """


@dataclass(frozen=True)
class SamplerConfig:
    """All that decides how one sequence's tokens are sampled."""

    params: SamplingParams
    prompt_token_ids: Sequence[int] = ()  # For the repetition penalty.
    min_tokens: int = 0  # Until there are this many, `stop_token_ids` cannot be sampled.
    stop_token_ids: Collection[int] = ()
    top_logprobs: int | None = None
    top_prompt_logprobs: int = 0  # How many of the likeliest come with each token of the prompt that is scored.
    logits_processors: Sequence[LogitsProcessor] = ()  # At most one of each class. They accept a token in this order.


class SamplerState:
    """One sequence's history and random stream, so that its tokens do not depend on the batch."""

    def __init__(self, config: SamplerConfig) -> None:
        self.config = config
        self.params = params = config.params
        self._random = random.Random(None if params.seed is None else params.seed % 2**64)
        self._quantiles: deque[float] = deque()  # Of the next tokens. A step that is tried again draws the same.
        self._seen = set(config.prompt_token_ids) if params.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()  # Of the sampled tokens.
        self._num_sampled = 0
        self._logprobs: Tensor | None = None
        penalized = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        self.is_plain = not (penalized or params.logit_bias or config.min_tokens or config.top_logprobs is not None)
        self.ignores_history = self.is_plain and not config.logits_processors  # Its logits alone decide a token.

    def quantile(self, ahead: int = 0) -> float:
        """The random number that draws the next token, or a later one."""
        while len(self._quantiles) <= ahead:
            self._quantiles.append(1 - self._random.random())
        return self._quantiles[ahead]

    def prepare(self, logits: Tensor) -> None:
        """Applies the bias and the penalties in place. Log probabilities are taken before those."""
        if self.config.top_logprobs is not None:
            self._logprobs = logits.log_softmax(0).clamp_(min=LEAST_LOGPROB)
        if self.params.logit_bias:
            logits.index_add_(0, *(each.to(logits.device) for each in self._bias))
        self._penalize(logits)

    def postpone_end(self, logits: Tensor) -> None:
        """Rules out the stop tokens before `min_tokens`, unless the logits processors have left no other token."""
        if self._num_sampled >= self.config.min_tokens:
            return
        stops = _indices(self.config.stop_token_ids, logits)
        before = logits[stops]
        logits[stops] = -torch.inf
        if self.config.logits_processors:
            logits[stops] = torch.where(logits.amax() == -torch.inf, before, -torch.inf)

    def accept(self, token_id: int, logits: Tensor, row: int) -> SampleResult:
        """Takes note of the token that was sampled from that row. It raises nothing, since it cannot be repeated."""
        self._num_sampled += 1
        self._seen.add(token_id)
        self._counts[token_id] += 1
        self._quantiles.append(1 - self._random.random())
        self._quantiles.popleft()
        is_final = False
        try:
            for processor in self.config.logits_processors:
                is_final |= processor.accept(token_id, logits[row])
            return SampledToken(token_id, self._take_logprobs(token_id), is_final)
        except RequestError as error:
            return error.anew()
        except Exception:
            logger.exception("sampling failed for one sequence")
            return RequestError("Sampling failed; the LLM service's log has the cause.")

    def _penalize(self, logits: Tensor) -> None:
        params = self.params
        if (penalty := params.repetition_penalty) != 1:
            seen = _indices([each for each in self._seen if each < len(logits)], logits)  # Some are only inputs.
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if params.presence_penalty or params.frequency_penalty:
            counts = logits.new_tensor(list(self._counts.values()))
            logits[_indices(self._counts, logits)] -= params.presence_penalty + params.frequency_penalty * counts

    def _take_logprobs(self, token_id: int) -> Sequence[Logprob]:
        if (logprobs := self._logprobs) is None:
            return ()
        self._logprobs = None
        token_ids = [token_id, *logprobs.topk(self.config.top_logprobs or 0).indices.tolist()]
        return list(map(Logprob, token_ids, logprobs[token_ids].tolist()))

    @functools.cached_property
    def _bias(self) -> tuple[Tensor, Tensor]:
        token_ids, values = zip(*self.params.logit_bias.items(), strict=True)
        return torch.tensor(token_ids), torch.tensor(values, dtype=torch.float32)


def sample(logits: Tensor, states: Sequence[SamplerState]) -> list[SampleResult]:
    """One token for each state. `logits` is [states, vocabulary], and is overwritten.

    If it raises, no state has moved on.
    """
    peaks = row_peaks(logits)  # Read last, so as not to wait for a GPU.
    adjusted = [(state, logits[index]) for index, state in enumerate(states) if not state.is_plain]
    for state, own in adjusted:
        state.prepare(own)
    _apply_processors(logits, states)
    for state, own in adjusted:
        state.postpone_end(own)
    token_ids = choose(logits, [state.params for state in states], [state.quantile() for state in states])
    return [
        state.accept(token_id, logits, row) if math.isfinite(peak) else overflow("decoder", "logits")
        for row, (state, token_id, peak) in enumerate(zip(states, token_ids, peaks.tolist(), strict=True))
    ]


def row_peaks(logits: Tensor) -> Tensor | NDArray[np.float32]:
    """Each row's largest, or its NaN. On a CPU numpy is faster at this."""
    return logits.numpy().max(1) if logits.is_cpu else logits.amax(1)


def _indices(token_ids: Collection[int], logits: Tensor) -> Tensor:
    return torch.tensor(list(token_ids), dtype=torch.long, device=logits.device)


def _apply_processors(logits: Tensor, states: Sequence[SamplerState]) -> None:
    by_class: dict[type[LogitsProcessor], dict[int, LogitsProcessor]] = defaultdict(dict)
    for index, state in enumerate(states):
        for processor in state.config.logits_processors:
            by_class[type(processor)][index] = processor
    for kind, processors in by_class.items():
        indices = slice(None) if len(processors) == len(states) else list(processors)
        own = logits[indices]
        kind.restrict(list(processors.values()), own)
        logits[indices] = own


def choose(logits: Tensor, params: Sequence[SamplingParams], quantiles: Sequence[float]) -> list[int]:
    """For each row, the likeliest token where the temperature is zero, and otherwise a draw."""
    # numpy's argmax is vectorized, and torch's on a CPU is not.
    token_ids: list[int] = (logits.numpy() if logits.is_cpu else logits).argmax(1).tolist()
    if drawn := [index for index, each in enumerate(params) if each.temperature >= _GREEDY_BELOW]:
        sums = weights(logits[drawn], [params[index] for index in drawn]).cumsum(1, dtype=torch.float64)
        points = sums.new_tensor([[quantiles[index]] for index in drawn]) * sums[:, -1:]
        picks = torch.searchsorted(sums, points).clamp_(max=logits.shape[1] - 1)
        for index, (token_id,) in zip(drawn, picks.tolist(), strict=True):
            token_ids[index] = token_id
    return token_ids


def weights(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Probabilities up to a factor: 1 for each sequence's likeliest token, and 0 for those filtered out."""
    temperatures = logits.new_tensor([[min(each.temperature, 1e30)] for each in params])
    result = (logits - logits.amax(1, keepdim=True)).div_(temperatures).exp_()
    floors = result.new_tensor([[each.min_p] for each in params])
    if cut := [index for index, each in enumerate(params) if each.top_k > 0 or each.top_p < 1]:
        floors[cut] = torch.maximum(floors[cut], _least_kept(result[cut], [params[index] for index in cut]))
    return result.masked_fill_(result < floors, 0)


def _least_kept(weights: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """The smallest weight that top-k and then top-p keep, [sequences, 1]."""
    vocab_size = weights.shape[1]
    limits = [each.top_k if 0 < each.top_k < vocab_size else vocab_size for each in params]
    top_k = torch.tensor(limits, device=weights.device)[:, None]
    top_p = weights.new_tensor([[each.top_p] for each in params], dtype=torch.float64)
    totals = weights.sum(1, keepdim=True, dtype=torch.float64)
    candidates = max([_FIRST_CANDIDATES, *(limit for limit in limits if limit < vocab_size)])
    while True:
        candidates = min(candidates, vocab_size)
        best = weights.topk(candidates).values
        sums = best.cumsum(1, dtype=torch.float64)
        mass = torch.where(top_k <= candidates, sums.gather(1, top_k.clamp(max=candidates) - 1), totals)
        last = torch.minimum(torch.searchsorted(sums, top_p * mass), top_k - 1)
        if bool((last < candidates).all()):
            return best.gather(1, last)
        candidates *= 16
