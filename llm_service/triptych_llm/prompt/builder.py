"""Builds the decoder's prompt in two steps: the text first, so that a hopeless request costs no encoder."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from triptych_common.errors import ContextLengthExceeded, InvalidRequest, MediaBudgetExceeded, Unsupported
from triptych_common.families import MediaRules
from triptych_common.media import Detail, Modality, Size
from triptych_llm.prompt.budget import Cost, fit
from triptych_llm.prompt.template import ChatTemplate
from triptych_llm.prompt.tokenizer import Tokenizer
from triptych_llm.request import Request, require
from triptych_llm.usage import MediaReport, Usage


@dataclass(frozen=True)
class PromptLimits:
    vocab_size: int
    max_model_len: int
    min_output_tokens: int
    max_mm_tokens: int | None
    max_items: Mapping[str, int]


@dataclass(frozen=True)
class PlacedMedia:
    size: Size  # What the encoder scales it to.
    places: list[int]  # The token index of each row.
    report: MediaReport


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    media: list[PlacedMedia]

    def usage(self) -> Usage:
        by_modality: Counter[Modality] = Counter()
        for item in self.media:
            by_modality[item.report.modality] += item.report.tokens
        return Usage(len(self.tokens) - sum(len(item.places) for item in self.media), by_modality)


class PromptBuilder:
    """Safe on any thread."""

    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate, rules: MediaRules | None, limits: PromptLimits
    ) -> None:
        self._tokenizer, self._template, self._rules, self.limits = tokenizer, template, rules, limits
        self.modalities = rules.modalities if rules else ()
        self._placeholder = tokenizer.encode(rules.placeholder)[0] if rules else -1
        self._tokenize_expansion = functools.lru_cache(256)(tokenizer.encode)

    def outline(self, request: Request) -> list[int]:
        """The prompt with a single placeholder for each media item."""
        self._check_media(request)
        param = "messages" if request.messages else "prompt"
        tokens, items = self._tokenize(request, param), sum(1 for _ in request.media())
        require(bool(tokens), param, "at least one token")
        require(max(tokens) < self.limits.vocab_size, param, f"tokens below {self.limits.vocab_size}")
        if request.messages and self._rules and (found := tokens.count(self._placeholder)) != items:
            raise InvalidRequest(f"The chat template placed {found} of the {items} media items.", param)
        if items and self._rules:
            least = len(self._expand(self._rules.sizes(Size(1, 1), Detail.LOW)[-1]))
            self._check_room_for_media(len(tokens) - items, items * least)
        elif len(tokens) >= self.limits.max_model_len:
            raise self._too_long(f"{len(tokens)} tokens", param)
        return tokens

    def build(self, request: Request, outline: list[int], originals: Sequence[Size]) -> Prompt:
        """`originals` has the own size of each media item."""
        if not (originals and self._rules):
            return Prompt(outline, [])
        rules, parts = self._rules, list(request.media())
        ladders = [rules.sizes(size, part.detail) for size, part in zip(originals, parts, strict=True)]
        costs = [[Cost(rules.rows(size), len(self._expand(size))) for size in ladder] for ladder in ladders]
        room = self._check_room_for_media(len(outline) - len(parts), sum(ladder[-1].tokens for ladder in costs))
        rungs = fit(costs, self._row_budget(request, sum(ladder[-1].rows for ladder in costs)), room)

        tokens: list[int] = []
        media: list[PlacedMedia] = []
        for token in outline:
            if token != self._placeholder:
                tokens.append(token)
                continue
            item = len(media)
            size = ladders[item][rungs[item]]
            expansion = self._expand(size)
            places = [len(tokens) + i for i, slot in enumerate(expansion) if slot == self._placeholder]
            report = MediaReport(parts[item].modality, len(places), rules.canvas(size), rungs[item] > 0)
            media.append(PlacedMedia(size, places, report))
            tokens += expansion
        return Prompt(tokens, media)

    def _expand(self, size: Size) -> list[int]:
        """It starts and ends with control tokens, so it tokenizes alone as it would in place."""
        assert self._rules
        return self._tokenize_expansion(self._rules.expansion(size))

    def _check_media(self, request: Request) -> None:
        counts: Counter[Modality] = Counter()
        for part in request.media():
            if part.modality not in self.modalities:
                takes = " and ".join(("text", *self.modalities))
                raise Unsupported(f"This model takes {takes} input, not {part.modality}.", part.param)
            counts[part.modality] += 1
            if counts[part.modality] > (most := self.limits.max_items.get(part.modality, math.inf)):
                raise InvalidRequest(
                    f"A request may have at most {most} {part.modality} items (--limit-mm-per-prompt).", part.param
                )

    def _tokenize(self, request: Request, param: str) -> list[int]:
        if isinstance(request.raw_prompt, tuple):
            return list(request.raw_prompt)
        texts = [part for message in request.messages for part in (message.name, *message.parts)]
        characters = len(request.raw_prompt or "") + sum(len(text) for text in texts if isinstance(text, str))
        # Tokenizing takes far more memory than the text does, so refuse what cannot possibly fit.
        if max(characters // self._tokenizer.longest_token, len(request.messages)) > self.limits.max_model_len:
            raise self._too_long(f"more than {self.limits.max_model_len} tokens", param)
        if request.raw_prompt is not None:
            return self._tokenizer.encode(request.raw_prompt, add_special_tokens=True)
        return self._tokenizer.encode(self._template.render(request.messages, self._tokenizer.escape))

    def _too_long(self, length: str, param: str) -> ContextLengthExceeded:
        return ContextLengthExceeded(
            f"The prompt has {length}, but this model's maximum context length is {self.limits.max_model_len} "
            "tokens, the answer included.",
            param,
        )

    def _check_room_for_media(self, text_tokens: int, least_media_tokens: int) -> int:
        """The tokens that media may take. max_tokens plays no part, so a count holds for any answer length."""
        reserved = self.limits.min_output_tokens
        room = self.limits.max_model_len - text_tokens - reserved
        if least_media_tokens > room:
            raise self._too_long(
                f"{text_tokens} tokens of text and at least {least_media_tokens} for media; with {reserved} kept "
                f"for the answer (--min-output-tokens) it needs {text_tokens + least_media_tokens + reserved}",
                "messages",
            )
        return room

    def _row_budget(self, request: Request, least_rows: int) -> float:
        budgets = {"max_mm_tokens": request.max_mm_tokens, "the server's --max-mm-tokens": self.limits.max_mm_tokens}
        for name, budget in budgets.items():
            if budget is not None and least_rows > budget:
                raise MediaBudgetExceeded(
                    f"The media needs at least {least_rows} tokens at its smallest, but {name} is {budget}.",
                    "max_mm_tokens",
                )
        return min((budget for budget in budgets.values() if budget is not None), default=math.inf)
