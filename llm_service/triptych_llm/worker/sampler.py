"""Chooses each sequence's next token, in transformers' order: bias, penalties, temperature, top-k, top-p, min-p."""

import functools
import random
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from triptych_llm.request import SamplingParams

_GREEDY_BELOW = 1e-5
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.
_FIRST_CANDIDATES = 256  # The nucleus is nearly always among these, which spares sorting the vocabulary.


class Guide(Protocol):
    """Rules on what may follow an answer's tokens so far."""

    def restrict(self, logits: Tensor) -> None:
        """Sets those of the tokens ruled out to -inf."""

    def record(self, token: int, logits: Tensor) -> bool:
        """`logits` are those that it was chosen from. True if nothing may follow."""


class Score(NamedTuple):
    token: int
    logprob: float


class SamplerState:
    """One answer's settings, history and random stream, so that its sample does not depend on the batch."""

    def __init__(
        self,
        settings: SamplingParams,
        prompt: Sequence[int],
        guide: Guide | None = None,
        top_logprobs: int | None = None,
    ) -> None:
        self.settings, self._guide, self._top_logprobs = settings, guide, top_logprobs
        self.is_plain = not (_is_penalized(settings) or settings.logit_bias or guide or top_logprobs is not None)
        self.scores: Sequence[Score] = ()  # If asked for: of the newest token, and then of the likeliest.
        self.completed = False  # Whether its guide lets nothing follow.
        self._logprobs: Tensor | None = None
        self.random = random.Random(None if settings.seed is None else settings.seed % 2**64)
        self.seen = set(prompt) if settings.repetition_penalty != 1 else set()
        self.generated: Counter[int] = Counter()

    def record(self, token: int) -> None:
        self.seen.add(token)
        self.generated[token] += 1

    def prepare(self, logits: Tensor, banned: Collection[int]) -> None:
        if self._top_logprobs is not None:
            self._logprobs = logits.log_softmax(0).clamp_(min=_LEAST_LOGPROB)
        if self.settings.logit_bias:
            logits.index_add_(0, *(each.to(logits.device) for each in self._bias))
        penalize(logits, self, banned)
        if self._guide:
            self._guide.restrict(logits)

    def conclude(self, token: int, logits: Tensor) -> None:
        self.record(token)
        if self._guide:
            self.completed = self._guide.record(token, logits)
        if (logprobs := self._logprobs) is not None:
            tokens = [token, *logprobs.topk(self._top_logprobs or 0).indices.tolist()]
            self.scores, self._logprobs = list(map(Score, tokens, logprobs[tokens].tolist())), None

    @functools.cached_property
    def _bias(self) -> tuple[Tensor, Tensor]:
        tokens, values = zip(*self.settings.logit_bias.items(), strict=True)
        return torch.tensor(tokens), torch.tensor(values, dtype=torch.float32)


def sample(logits: Tensor, states: Sequence[SamplerState], banned: Sequence[Collection[int]]) -> list[int]:
    """One token for each row of `logits`, which it overwrites."""
    for row, (state, excluded) in enumerate(zip(states, banned, strict=True)):
        if excluded or not state.is_plain:
            state.prepare(logits[row], excluded)
    # numpy's argmax is vectorized, and torch's on a CPU is not.
    tokens: list[int] = (logits.numpy() if logits.is_cpu else logits).argmax(1).tolist()
    if drawn := [row for row, state in enumerate(states) if state.settings.temperature >= _GREEDY_BELOW]:
        sums = weights(logits[drawn], [states[row].settings for row in drawn]).cumsum(1, dtype=torch.float64)
        points = sums.new_tensor([[1 - states[row].random.random()] for row in drawn]) * sums[:, -1:]
        picks = torch.searchsorted(sums, points).clamp_(max=logits.shape[1] - 1)
        for row, (token,) in zip(drawn, picks.tolist(), strict=True):
            tokens[row] = token
    for row, (state, token) in enumerate(zip(states, tokens, strict=True)):
        if not state.is_plain:
            state.conclude(token, logits[row])
    return tokens


def _is_penalized(settings: SamplingParams) -> bool:
    return bool(settings.repetition_penalty != 1 or settings.presence_penalty or settings.frequency_penalty)


def penalize(logits: Tensor, state: SamplerState, banned: Collection[int]) -> None:
    def indices(tokens: Collection[int]) -> Tensor:
        return torch.tensor(list(tokens), dtype=torch.long, device=logits.device)

    settings = state.settings
    if settings.repetition_penalty != 1:
        seen = indices([token for token in state.seen if token < len(logits)])  # Some tokens are only inputs.
        values = logits[seen]
        logits[seen] = torch.where(
            values > 0, values / settings.repetition_penalty, values * settings.repetition_penalty
        )
    if settings.presence_penalty or settings.frequency_penalty:
        counts = logits.new_tensor(list(state.generated.values()))
        logits[indices(state.generated)] -= settings.presence_penalty + settings.frequency_penalty * counts
    if banned:
        logits[indices(banned)] = -torch.inf


def weights(logits: Tensor, settings: Sequence[SamplingParams]) -> Tensor:
    """Probabilities up to a factor: 1 for each row's likeliest token, and 0 for those filtered out."""
    temperatures = logits.new_tensor([[min(each.temperature, 1e30)] for each in settings])
    result = (logits - logits.amax(1, keepdim=True)).div_(temperatures).exp_()
    floors = result.new_tensor([[each.min_p] for each in settings])
    if cut := [row for row, each in enumerate(settings) if each.top_k > 0 or each.top_p < 1]:
        floors[cut] = torch.maximum(floors[cut], _least_kept(result[cut], [settings[row] for row in cut]))
    return result.masked_fill_(result < floors, 0)


def _least_kept(weights: Tensor, settings: Sequence[SamplingParams]) -> Tensor:
    """The smallest weight that top-k and then top-p keep, [rows, 1]."""
    vocab_size = weights.shape[1]
    limits = [each.top_k if 0 < each.top_k < vocab_size else vocab_size for each in settings]
    top_k = torch.tensor(limits, device=weights.device)[:, None]
    top_p = weights.new_tensor([[each.top_p] for each in settings], dtype=torch.float64)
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
