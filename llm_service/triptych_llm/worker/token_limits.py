"""The logits processors of `allowed_token_ids` and `bad_words`."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from triptych_common.errors import InvalidRequest
from triptych_kernels.transfers import upload
from triptych_llm.worker.rows import beside
from triptych_llm.worker.sampler import LogitsProcessor


class AllowedTokensLogitsProcessor(LogitsProcessor):
    """Rules out all tokens but those given. It has no history, so a request's choices can share one."""

    def __init__(self, token_ids: Iterable[int]) -> None:
        self._token_ids = torch.tensor(list(token_ids))

    @classmethod
    def restrict(cls, processors: Sequence[Self], logits: Tensor) -> None:
        for each in processors:
            each._token_ids = upload(each._token_ids, logits.device)  # Only the first time.
        token_ids = [each._token_ids for each in processors]
        places = _places(logits, torch.cat(token_ids), list(map(len, token_ids)))
        allowed = logits.take(places)
        logits.fill_(-torch.inf).put_(places, allowed)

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
            [token_id for ending in each.endings for token_id in each.words.last_tokens.get(ending, ())]
            for each in processors
        ]
        places = _places(logits, beside(logits, list(itertools.chain(*banned))), list(map(len, banned)))
        logits.put_(places, logits.new_full(places.shape, -torch.inf))

    def accept(self, token_id: int, logit: float) -> bool:
        _check_any_was_left(logit, "bad_words")
        if spelling := self.words.spellings.of(token_id):
            longer = (ending + spelling for ending in self.endings)
            self.endings = [b"", *(ending for ending in longer if len(ending) <= self.words.longest_start)]
        return False


def _places(logits: Tensor, token_ids: Tensor, counts: Sequence[int]) -> Tensor:
    """Where tokens are in the flattened logits, given end to end with so many for each row."""
    rows = torch.repeat_interleave(beside(logits, counts), output_size=len(token_ids))
    return token_ids.add(rows, alpha=logits.shape[1])


def _check_any_was_left(chosen_logit: float, param: str) -> None:
    """A token that is ruled out is chosen only if all are."""
    if chosen_logit == -torch.inf:
        message = "The answer cannot go on: no token is left by allowed_token_ids, bad_words and any format together."
        raise InvalidRequest(message, param)
