"""Lets an output think before its grammars bind it."""

import copy
import functools
from collections.abc import Collection, Container, Sequence
from typing import Self

from torch import Tensor

from triptych_kernels.sampling.masks import Masks, allow, forbid
from triptych_llm.reasoning.parser import MAX_GAP, Markers, Phase, ReasoningParser
from triptych_llm.structured_output.logits_processor import GrammarLogitsProcessor, Vocabulary
from triptych_llm.tokenizer import Tokenizer
from triptych_llm.worker.sampler import LogitsProcessor


class MarkupTokens:
    """The tokens that spell the markup around a model's thinking. Making it reads the whole vocabulary."""

    def __init__(self, markers: Markers, vocabulary: Vocabulary, tokenizer: Tokenizer, eos: Collection[int]) -> None:
        self.eos_token_ids = sorted(eos)
        self._markers = markers
        self._index = vocabulary.index
        self._tokenizer = tokenizer
        form = markers.form
        texts = {token_id: self.text(token_id) for token_id in range(tokenizer.size)}
        spelled = MAX_GAP + (form.opener if markers.opener_id is None else "")
        self._parts = {token_id: text for token_id, text in texts.items() if text and text in spelled}
        closer_end = form.closer[-1] if markers.closer_id is None else None
        self._past_end = {token_id: text for token_id, text in texts.items() if closer_end in set(text[:-1])}
        self.overrunning = functools.cache(self._overrunning)

    def text(self, token_id: int, shown: Container[int] = ()) -> str:
        has_text = self._tokenizer.has_text(token_id, shown)
        return self._index.decode_bytes([token_id]).decode(errors="replace") if has_text else ""

    def beginning(self, text: str) -> list[int]:
        """Those with which a text of markup can begin."""
        return [token_id for token_id, own in self._parts.items() if text.startswith(own)]

    def opening(self, held: str) -> list[int]:
        """Those that lead on to the opener, after an output's start that may be a part of it."""
        if self._markers.opener_id is not None:
            return [self._markers.opener_id]
        return self.beginning(self._markers.form.opener.removeprefix(held.lstrip()))

    def _overrunning(self, held: str) -> list[int]:
        """Those that would finish a closer of plain text, and go on into the answer."""
        closer = self._markers.form.closer
        rests = {token_id: (held + text).partition(closer)[2] for token_id, text in self._past_end.items()}
        return [token_id for token_id, rest in rests.items() if not MAX_GAP.startswith(rest)]


class ThinkingLogitsProcessor(LogitsProcessor):
    """Leaves the thinking free, and holds the answer to its grammars.

    The output cannot end while it thinks, unless the grammars allow an empty answer.
    """

    def __init__(
        self,
        grammar: GrammarLogitsProcessor,
        parser: ReasoningParser,
        tokens: MarkupTokens,
        shown: Container[int] = (),
    ) -> None:
        """`parser` is at the output's start. Its copy here must read what it reads, so `shown` is the detokenizer's."""
        self._answer = grammar  # It sees nothing before the answer.
        self._parser = copy.copy(parser)
        self._tokens = tokens
        self._shown = shown
        # While it is undecided whether the output thinks: the grammars if it does not, or None if it must.
        self._direct: GrammarLogitsProcessor | None = grammar

    @property
    def vocabulary(self) -> Vocabulary:
        return self._answer.vocabulary

    @property
    def in_force(self) -> GrammarLogitsProcessor | None:
        """The processor that rules on the next token, once the answer has begun."""
        return self._direct if self._parser.phase is Phase.ANSWER else None

    @classmethod
    def restrict(cls, processors: Sequence[Self], logits: Tensor) -> None:
        vocabulary = processors[0].vocabulary
        masks = vocabulary.masks([(each._direct or each._answer).position for each in processors], logits.shape[1])
        for processor, mask in zip(processors, masks, strict=True):
            processor._allow_thinking(mask)
        vocabulary.apply(masks, logits)

    def accept(self, token_id: int, logit: float) -> bool:
        parser = self._parser
        if parser.phase is not Phase.ANSWER:
            parser.add(token_id, self._tokens.text(token_id, self._shown))
        if parser.phase is Phase.UNDECIDED:
            return self._accept_undecided(token_id, logit)
        if parser.phase is not Phase.ANSWER:
            self._direct = self._answer
            return False
        if self._direct is None:
            raise self._answer.failure("cannot be continued")
        return self._direct.accept(token_id, logit)

    def _accept_undecided(self, token_id: int, logit: float) -> bool:
        if self._direct is None or not self._direct.position.allows(token_id):
            self._direct = None
            return False
        if self._direct is self._answer:
            self._direct = self._answer.copy()
        return self._direct.accept(token_id, logit)

    def _allow_thinking(self, mask: Masks) -> None:
        """`mask` is the one row that has what the grammars allow."""
        parser = self._parser
        tokens = self._tokens
        if parser.phase is Phase.UNDECIDED:
            if self._direct is None:
                mask.fill(0)
            allow(mask, tokens.opening(parser.held))
        elif parser.phase is Phase.GAP:
            allow(mask, tokens.beginning(parser.gap))
        elif parser.phase.is_thinking:
            position = (self._direct or self._answer).position
            mask.fill(0xFF)
            forbid(mask, [token_id for token_id in tokens.eos_token_ids if not position.allows(token_id)])
            forbid(mask, tokens.overrunning(parser.held.lstrip("\n")))
