"""Holds an output to its grammars, token by token."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from torch import Tensor

from triptych_common.errors import InvalidRequest
from triptych_llm.worker.sampler import LogitsProcessor


def problem_of(matcher: LLMatcher) -> str:
    """A matcher's error, shortened in the middle. llguidance may quote the whole pattern, with the reason last."""
    problem = " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())
    return problem if len(problem) <= 300 else f"{problem[:150]} … {problem[-150:]}"


@dataclass(frozen=True)
class MaskFiller:
    """Computes the token masks of many matchers of one vocabulary at once, on llguidance's threads."""

    executor: LLExecutor
    mask_size: int  # The vocabulary as llguidance knows it.
    num_real_tokens: int  # No token from this one on is ever allowed.

    def allowed(self, groups: Sequence[Sequence[LLMatcher]], vocab_size: int) -> Tensor:
        """Boolean [groups, vocab_size]: the tokens that any matcher of each group allows."""
        matchers = [(matcher, index) for index, matcher in enumerate(itertools.chain(*groups))]
        bitmask = allocate_token_bitmask(len(matchers), self.mask_size)
        fill_next_token_bitmask_par(self.executor, matchers, bitmask)
        starts = [0, *itertools.accumulate(map(len, groups[:-1]))]
        bits = np.bitwise_or.reduceat(bitmask, starts).view(np.uint8)
        allowed = np.unpackbits(bits, axis=1, count=vocab_size, bitorder="little")
        allowed[:, self.num_real_tokens :] = 0
        return torch.from_numpy(allowed.view(bool))


@dataclass(eq=False)
class GrammarLogitsProcessor(LogitsProcessor):
    """Allows a token if any of the grammars that the output still matches allows it."""

    matchers: Sequence[LLMatcher]
    param: str  # Where the grammars came from.
    masks: MaskFiller

    def copy(self) -> Self:
        return replace(self, matchers=[matcher.deep_copy() for matcher in self.matchers])

    @classmethod
    def restrict(cls, processors: Sequence[Self], logits: Tensor) -> None:
        groups = [processor.matchers for processor in processors]
        allowed = processors[0].masks.allowed(groups, logits.shape[1]).to(logits.device)
        logits.masked_fill_(~allowed, -torch.inf)
        if (is_stuck := logits.amax(1, keepdim=True) == -torch.inf).any():  # The grammar outranks min_tokens.
            logits.masked_fill_(allowed & is_stuck, 0)

    def accept(self, token_id: int, logits: Tensor) -> bool:
        matching = [each for each in self.matchers if not each.is_error() and each.try_consume_tokens([token_id])]
        if not matching:
            problem = next(filter(None, map(problem_of, self.matchers)), "no token can continue the answer")
            raise InvalidRequest(f"The grammar could not be followed: {problem}", self.param)
        self.matchers = matching
        return all(matcher.is_stopped() and not matcher.is_error() for matcher in matching)
