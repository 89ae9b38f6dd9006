"""Holds an answer to its grammars, token by token."""

from collections.abc import Sequence

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from triptych_common.errors import InvalidRequest


def problem_of(matcher: LLMatcher) -> str:
    """llguidance may quote the whole pattern, with the reason last."""
    problem = " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())
    return problem if len(problem) <= 300 else f"{problem[:150]} … {problem[-150:]}"


class GrammarGuide:
    """A token is allowed if any of the grammars that the answer still matches allows it."""

    def __init__(self, matchers: Sequence[LLMatcher], param: str, size: int) -> None:
        """No token from `size` on is allowed."""
        self.failure: InvalidRequest | None = None  # It ends only this answer, so it is not raised within a step.
        self._matchers, self._param, self._size = matchers, param, size

    def copy(self) -> "GrammarGuide":
        return GrammarGuide([matcher.deep_copy() for matcher in self._matchers], self._param, self._size)

    def restrict(self, logits: Tensor) -> None:
        allowed, size = np.zeros(len(logits), bool), min(len(logits), self._size)
        for matcher in self._matchers:
            allowed[:size] |= np.frombuffer(matcher.compute_logit_bias(), np.uint8, size) > 0
        mask = torch.from_numpy(allowed).to(logits.device)
        logits.masked_fill_(~mask, -torch.inf)
        if logits.max() == -torch.inf:  # The grammar outranks min_tokens.
            logits.masked_fill_(mask, 0)

    def record(self, token: int, logits: Tensor) -> bool:
        matching = [each for each in self._matchers if not each.is_error() and each.try_consume_tokens([token])]
        if not matching:
            problem = next(filter(None, map(problem_of, self._matchers)), "no token can continue the answer")
            self.failure = InvalidRequest(f"The grammar could not be followed: {problem}", self._param)
        self._matchers = matching
        return all(matcher.is_stopped() and not matcher.is_error() for matcher in matching)
