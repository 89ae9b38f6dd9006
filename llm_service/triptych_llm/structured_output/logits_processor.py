"""Holds an output to its grammars, token by token."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from llguidance import LLTokenizer
from torch import Tensor

from triptych_common.errors import InvalidRequest
from triptych_kernels.sampling.masks import Masks, rule_out
from triptych_llm.structured_output.constraint import likeliest
from triptych_llm.structured_output.grammar import Grammar
from triptych_llm.structured_output.masks import MaskThreads, Position
from triptych_llm.worker.sampler import LogitsProcessor

_QUOTED_CHARS = 40


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokens as llguidance knows them, and the threads that compute masks of them."""

    index: LLTokenizer
    num_real_tokens: int  # No token from this one on is ever allowed.
    threads: MaskThreads

    def masks(self, positions: Sequence[Position], vocab_size: int) -> Masks:
        """What each allows next. An output whose budget is spent may take any token, and then fails."""
        self.threads.fill(positions)
        size_bytes = -(-vocab_size // 8)
        masks = [(each.mask or b"\xff" * size_bytes)[:size_bytes] for each in positions]
        return np.frombuffer(bytearray().join(masks), np.uint8).reshape(len(positions), -1)

    def apply(self, masks: Masks, logits: Tensor) -> None:
        rule_out(logits, masks)
        logits[:, self.num_real_tokens :].fill_(-torch.inf)


@dataclass(eq=False)
class GrammarLogitsProcessor(LogitsProcessor):
    """Allows a token if any of the grammars that the output still matches allows it."""

    position: Position
    grammars: Sequence[Grammar]
    vocabulary: Vocabulary
    token_ids: list[int] = field(default_factory=list)  # The output so far.
    last_mask: bytes | None = None  # From which its last token was chosen.

    @property
    def in_force(self) -> Self:
        """The processor that rules on the next token."""
        return self

    def copy(self) -> Self:
        """Another choice of the same request, which draws on the same budget."""
        matchers = [matcher.copy() for matcher in self.position.matchers]
        return replace(self, position=replace(self.position, matchers=matchers), token_ids=list(self.token_ids))

    @classmethod
    def restrict(cls, processors: Sequence[Self], logits: Tensor) -> None:
        vocabulary = processors[0].vocabulary
        vocabulary.apply(vocabulary.masks([each.position for each in processors], logits.shape[1]), logits)

    def accept(self, token_id: int, logit: float) -> bool:
        self.check()
        matching = [each for each in self.position.matchers if each.consume(token_id)]
        if not matching:
            self.check()
            raise self.failure("cannot be continued")
        self.token_ids.append(token_id)
        self.last_mask = self.position.mask
        self.position = Position(matching, self.position.budget)
        return all(matcher.is_complete for matcher in matching)

    def check(self) -> None:
        """Raises an InvalidRequest if the grammars could not be followed this far."""
        if self.position.budget.is_spent:
            raise self.failure("is too complex: following it takes too much time")
        for matcher in self.position.matchers:
            if error := matcher.error:
                is_dead_end = "NoExtension" in error
                raise self.failure("cannot be continued" if is_dead_end else "is too complex to follow")

    def failure(self, problem: str) -> InvalidRequest:
        """Says where the answer stands, and what the caller wrote for that place. llguidance's own words stay out."""
        answer = self.vocabulary.index.decode_str(self.token_ids)
        where = f"after {answer[-_QUOTED_CHARS:]!r}" if answer else "at the answer's start"
        message = f"The format {problem}, {where}."
        suspect = likeliest([each for grammar in self.grammars for each in grammar.suspects], answer)
        if not suspect:
            return InvalidRequest(message, self.grammars[0].param)
        return InvalidRequest(f"{message} The likely cause is {suspect.description}.", suspect.param)
