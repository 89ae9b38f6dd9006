"""Chooses each sequence's next token, in transformers' order: bias, penalties, logits processors, and then the draw.

Each stage takes all of a step's rows at once, and a card is waited for only when the tokens are collected.
"""

import functools
import logging
import math
import random
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych_common.errors import RequestError, overflow
from triptych_kernels import Kernels
from triptych_kernels.sampling.drawing import DrawRows
from triptych_kernels.sampling.rows import beside, put_rows, take_rows
from triptych_kernels.transfers import Download
from triptych_llm.request import SamplingParams
from triptych_llm.worker.logprobs import StepLogprobs, logprobs_by_row
from triptych_llm.worker.penalties import Penalizer, Penalties
from triptych_llm.worker.protocol import Logprob, SampledToken, SampleResult

logger = logging.getLogger(__name__)

_GREEDY_BELOW = 1e-5


class LogitsProcessor(ABC):
    """Rules on which tokens may come next in one sequence, such as a grammar."""

    @classmethod
    @abstractmethod
    def restrict(cls, processors: Sequence[Self], logits: Tensor) -> None:
        """Sets the logits of the tokens ruled out to -inf. It takes all of a step's processors of its class at once.

        `logits` is [processors, vocabulary]. If a step fails, this may be called again for the same token.
        """

    @abstractmethod
    def accept(self, token_id: int, logit: float) -> bool:
        """Takes note of the token that was sampled, and says whether nothing may follow it.

        `logit` is the token's, after all processors. An error from here ends only this sequence.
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
        self.draw_row = _draw_row(params)
        self._random = random.Random(None if params.seed is None else params.seed % 2**64)
        self.quantiles = deque([1 - self._random.random()])  # Of the next tokens. A second try draws the same.
        self.num_tokens_lacking = config.min_tokens  # Before it may stop.
        self.penalties = Penalties(params, config.prompt_token_ids) if Penalties.are_asked_by(params) else None
        self.has_extras = bool(params.logit_bias or config.min_tokens or config.logits_processors)
        self.has_extras |= config.top_logprobs is not None
        self.ignores_history = not (self.penalties or self.has_extras)  # Its logits alone decide a token.

    def quantile(self, ahead: int) -> float:
        """The random number that draws a token so far after the next."""
        while len(self.quantiles) <= ahead:
            self.quantiles.append(1 - self._random.random())
        return self.quantiles[ahead]

    @functools.cached_property
    def bias(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        bias = self.params.logit_bias
        return np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)

    def accept(self, token_id: int, logit: float = 0.0, logprobs: Sequence[Logprob] = ()) -> SampleResult:
        """Takes note of the token that was sampled. It raises nothing, since it cannot be repeated."""
        self.num_tokens_lacking -= 1
        if self.penalties:
            self.penalties.count(token_id)
        self.quantiles.append(1 - self._random.random())
        self.quantiles.popleft()
        is_final = False
        try:
            for processor in self.config.logits_processors:
                is_final |= processor.accept(token_id, logit)
            return SampledToken(token_id, logprobs, is_final)
        except RequestError as error:
            return error.anew()
        except Exception:
            logger.exception("sampling failed for one sequence")
            return RequestError("Sampling failed; the LLM service's log has the cause.")


class Draw:
    """A token for each of some states, which the device may not have computed yet."""

    def __init__(
        self, states: Sequence[SamplerState], token_ids: Tensor, checks: Sequence[Any], logprobs: StepLogprobs | None
    ) -> None:
        """`checks` are each row's largest logit as the model gave it, and its token's logit as it was drawn."""
        self.token_ids = token_ids  # On the device.
        self._states = states
        self._download = Download([token_ids, *checks, *(logprobs.listed(token_ids) if logprobs else ())])
        self._logprob_rows = logprobs.rows if logprobs else []

    def collect(self) -> list[SampleResult]:
        """Waits for the tokens, and moves the states on. Call it once, and before they are sampled again."""
        token_ids, peaks, logits, *listed = self._download.lists()
        logprobs = logprobs_by_row(self._logprob_rows, listed)
        results: list[SampleResult] = []
        for row, state in enumerate(self._states):
            if math.isfinite(peaks[row]):
                results.append(state.accept(token_ids[row], logits[row], logprobs.get(row, ())))
            else:
                results.append(overflow("decoder", "logits"))
        return results


class Sampler:
    """Samples the steps of one device."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._penalize = Penalizer(kernels)

    def launch(self, logits: Tensor, states: Sequence[SamplerState]) -> Draw:
        """Begins to draw a token for each state. `logits` is [states, vocabulary], and is overwritten.

        No state moves on until the draw is collected, so a step that fails here can be tried again.
        """
        peaks = row_peaks(logits)
        extras = {row: state for row, state in enumerate(states) if state.has_extras}
        num_top = {row: top for row, state in extras.items() if (top := state.config.top_logprobs) is not None}
        logprobs = StepLogprobs(logits, num_top) if num_top else None
        _add_bias(logits, {row: state for row, state in extras.items() if state.params.logit_bias})
        self._penalize(logits, {row: state.penalties for row, state in enumerate(states) if state.penalties})
        _apply_processors(logits, extras)
        _postpone_ends(logits, {row: state.config for row, state in extras.items() if state.num_tokens_lacking > 0})
        token_ids = self.kernels.choose(logits, draw_rows(states, [state.quantiles[0] for state in states]))
        own_logits = logits.gather(1, token_ids[:, None])[:, 0] if extras else peaks  # Only processors read them.
        return Draw(states, token_ids, [peaks, own_logits], logprobs)


def draw_rows(states: Sequence[SamplerState], quantiles: Sequence[float]) -> DrawRows:
    rows = np.frombuffer(bytearray().join([state.draw_row for state in states])).reshape(-1, 5)
    rows[:, 4] = quantiles
    return rows


def _draw_row(params: SamplingParams) -> bytes:
    """A sequence's own of DrawRows, without the quantile's value."""
    temperature = min(params.temperature, 1e30) if params.temperature >= _GREEDY_BELOW else 0
    top_k = params.top_k if params.top_k > 0 else math.inf
    return array("d", (temperature, top_k, params.top_p, params.min_p, 0)).tobytes()


def row_peaks(logits: Tensor) -> Tensor | NDArray[np.float32]:
    """Each row's largest, or its NaN. On a CPU numpy is faster at this."""
    return logits.numpy().max(1) if logits.is_cpu else logits.amax(1)


def _add_bias(logits: Tensor, by_row: Mapping[int, SamplerState]) -> None:
    if not by_row:
        return
    token_ids, values = zip(*(state.bias for state in by_row.values()), strict=True)
    rows = np.repeat(list(by_row), list(map(len, token_ids)))
    places = tuple(beside(logits, [rows, np.concatenate(token_ids)]))
    logits[places] += beside(logits, np.concatenate(values), np.float32)


def _apply_processors(logits: Tensor, by_row: Mapping[int, SamplerState]) -> None:
    by_class: dict[type[LogitsProcessor], dict[int, LogitsProcessor]] = defaultdict(dict)
    for row, state in by_row.items():
        for processor in state.config.logits_processors:
            by_class[type(processor)][row] = processor
    for kind, processors in by_class.items():
        rows = list(processors)
        own = take_rows(logits, rows)
        kind.restrict(list(processors.values()), own)
        put_rows(logits, rows, own)


def _postpone_ends(logits: Tensor, by_row: Mapping[int, SamplerConfig]) -> None:
    """Rules out these rows' stop tokens, unless a row's logits processors have left no other token."""
    stops = [(row, stop, bool(each.logits_processors)) for row, each in by_row.items() for stop in each.stop_token_ids]
    if not stops:
        return
    rows, token_ids, is_restricted = beside(logits, stops).T
    before = logits[rows, token_ids]
    logits[rows, token_ids] = torch.full_like(before, -torch.inf)
    if any(each.logits_processors for each in by_row.values()):
        has_no_other = (logits.amax(1) == -torch.inf)[rows] & is_restricted.bool()
        logits[rows, token_ids] = before.masked_fill_(~has_no_other, -torch.inf)
