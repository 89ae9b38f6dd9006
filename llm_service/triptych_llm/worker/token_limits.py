"""The logits processors of `allowed_token_ids` and `bad_words`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from triptych_common.errors import InvalidRequest
from triptych_kernels.sampling.masks import allow, rule_out
from triptych_kernels.sampling.rows import beside
from triptych_llm.worker.sampler import LogitsProcessor


class AllowedTokensLogitsProcessor(LogitsProcessor):
    """Rules out all tokens but those given. It has no history, so a request's choices can share one."""

    def __init__(self, token_ids: Iterable[int]) -> None:
        listed = list(token_ids)
        self._mask = np.zeros(max(listed) // 8 + 1, np.uint8)
        allow(self._mask, listed)

    @classmethod
    def restrict(cls, processors: Sequence[Self], logits: Tensor) -> None:
        masks = np.zeros((len(processors), -(-logits.shape[1] // 8)), np.uint8)
        for each, mask in zip(processors, masks, strict=True):
            mask[: len(each._mask)] = each._mask
        rule_out(logits, masks)

    def accept(self, token_id: int, logit: float) -> bool:
        _check_any_was_left(logit, "allowed_token_ids")
        return False


class TokenSpellings:
    """A vocabulary's tokens as UTF-8, and the way back."""

    def __init__(self, token_bytes: Callable[[int], bytes], vocab_size: int) -> None:
        self.of = token_bytes
        self.token_ids: dict[bytes, tuple[int, ...]] = {}  # A character's token may have a twin for its byte.
        for token_id in range(vocab_size):
            spelling = token_bytes(token_id)
            self.token_ids[spelling] = (*self.token_ids.get(spelling, ()), token_id)


class BadWords:
    """Words that no run of whole tokens may spell, with a space before them or without.

    That covers every way to split a word, and not only the tokenizer's own, which a model would simply go around.
    """

    def __init__(self, words: Iterable[str], spellings: TokenSpellings) -> None:
        texts = {(space + (word.lstrip(" ") or word)).encode() for word in words for space in ("", " ")}
        last_tokens: dict[bytes, list[int]] = defaultdict(list)
        for text in texts:
            for cut in range(len(text)):
                if token_ids := spellings.token_ids.get(text[cut:]):
                    last_tokens[text[:cut]] += token_ids
        self.last_tokens: Mapping[bytes, Sequence[int]] = last_tokens  # By the start that they make a bad word of.
        self.longest_start = max(map(len, last_tokens), default=0)
        self.spellings = spellings


@dataclass(eq=False)
class BadWordsLogitsProcessor(LogitsProcessor):
    """Rules out each token that would complete a bad word. Only the answer counts, and not the prompt."""

    words: BadWords
    endings: Sequence[bytes] = (b"",)  # The answer's last 0, 1, 2... tokens, as many as a bad word could start with.

    @classmethod
    def restrict(cls, processors: Sequence[Self], logits: Tensor) -> None:
        banned = [
            row * logits.shape[1] + token_id
            for row, each in enumerate(processors)
            for ending in each.endings
            for token_id in each.words.last_tokens.get(ending, ())
        ]
        logits.put_(beside(logits, banned), logits.new_full([len(banned)], -torch.inf))

    def accept(self, token_id: int, logit: float) -> bool:
        _check_any_was_left(logit, "bad_words")
        if spelling := self.words.spellings.of(token_id):
            longer = (ending + spelling for ending in self.endings)
            self.endings = [b"", *(ending for ending in longer if len(ending) <= self.words.longest_start)]
        return False


def _check_any_was_left(chosen_logit: float, param: str) -> None:
    """A token that is ruled out is chosen only if all are."""
    if chosen_logit == -torch.inf:
        message = "The answer cannot go on: no token is left by allowed_token_ids, bad_words and any format together."
        raise InvalidRequest(message, param)
