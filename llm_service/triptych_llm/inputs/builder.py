"""Builds the decoder's prompt in two steps: the text first, so that a hopeless request costs no encoder."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from triptych_common.errors import ContextLengthExceeded, InvalidRequest, MediaBudgetExceeded, RequestError, Unsupported
from triptych_common.media import Modality, Size
from triptych_common.models.families import Expansion, Grid, MediaProcessor
from triptych_llm.inputs.budget import Cost, fit
from triptych_llm.inputs.conversation import Conversation
from triptych_llm.inputs.layout import Layout, cross_places, latest_item_views, spatial_positions
from triptych_llm.inputs.prompt import PlacedMedia, Prompt, PromptLimits
from triptych_llm.inputs.template import ChatTemplate
from triptych_llm.request import MediaPart, Request, require
from triptych_llm.tokenizer import Tokenizer
from triptych_llm.usage import MediaReport


class Outline(NamedTuple):
    """The prompt with a single placeholder for each media item."""

    text: str
    tokens: list[int]


class _Item(NamedTuple):
    size: Size
    expansion: Expansion
    report: MediaReport


class PromptBuilder:
    """Safe on any thread."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        processor: MediaProcessor | None,
        limits: PromptLimits,
        vocab_size: int,
    ) -> None:
        self._vocab_size = vocab_size
        self._tokenizer, self._template, self._processor, self._limits = tokenizer, template, processor, limits
        placeholders = list(processor.placeholders.values()) if processor else []
        self._placeholder_ids = {tokenizer.encode(text)[0] for text in placeholders}
        self._placeholder = re.compile("|".join(map(re.escape, placeholders)))
        self._count_tokens = functools.lru_cache(256)(lambda text: len(tokenizer.encode(text)))

    def outline(self, request: Request) -> Outline:
        self._check_media(request)
        param = "messages" if request.messages else "prompt"
        outline, items = self._tokenize(request, param), sum(1 for _ in request.media())
        require(bool(outline.tokens), param, "at least one token")
        require(max(outline.tokens) < self._vocab_size, param, f"tokens below {self._vocab_size}")
        if items and self._processor:
            least = items * self._processor.min_embeddings
            self._room(len(outline.tokens) - items, *((items, least) if self._processor.cross_attends else (least, 0)))
        elif len(outline.tokens) >= self._limits.max_model_len:
            raise self._too_long(f"{len(outline.tokens)} tokens", param)
        return outline

    def build(self, request: Request, outline: Outline, originals: Sequence[Size]) -> Prompt:
        """`originals` has the own size of each media item."""
        assert self._processor
        items = self._fit(self._processor, request, len(outline.tokens) - len(originals), originals)
        if self._processor.cross_attends:
            return self._beside(outline.tokens, items)
        texts = (item.expansion.text for item in items)  # Tokenized in place, where they may merge with neighbours.
        prompt = self._spliced(
            self._tokenizer.encode(self._placeholder.sub(lambda _: next(texts), outline.text)), items
        )
        if len(prompt.tokens) >= self._limits.max_model_len:
            raise self._too_long(f"{len(prompt.tokens)} tokens", "messages")
        return prompt

    def _fit(
        self, processor: MediaProcessor, request: Request, text_tokens: int, originals: Sequence[Size]
    ) -> list[_Item]:
        def cost(original: Size, size: Size) -> Cost:
            text, runs, _ = processor.expansion(original, size)
            return Cost(processor.num_tokens(size), self._count_tokens(text) - len(runs) + sum(runs))

        ladders = [_sizes(processor, original, part) for original, part in zip(originals, request.media(), strict=True)]
        costs = [[cost(own, size) for size in ladder] for own, ladder in zip(originals, ladders, strict=True)]
        cross_rows = sum(processor.num_embeddings(ladder[0]) for ladder in ladders) if processor.cross_attends else 0
        room = self._room(text_tokens, sum(ladder[-1].tokens for ladder in costs), cross_rows)
        rungs = fit(costs, self._row_budget(request, sum(ladder[-1].rows for ladder in costs)), room)
        items = []
        for original, ladder, rung in zip(originals, ladders, rungs, strict=True):
            size = ladder[rung]
            report = MediaReport(
                size.modality,
                processor.num_tokens(size),
                processor.num_embeddings(size),
                processor.canvas(size),
                rung > 0,
            )
            items.append(_Item(size, processor.expansion(original, size), report))
        return items

    def _spliced(self, outline: list[int], items: Sequence[_Item]) -> Prompt:
        """Repeats each placeholder for the rows of its run."""
        runs = ((number, run) for number, item in enumerate(items) for run in range(len(item.expansion.runs)))
        tokens, places, grids = list[int](), [list[int]() for _ in items], list[tuple[int, Grid]]()
        for token in outline:
            count = 1
            if token in self._placeholder_ids:
                number, run = next(runs)
                count = items[number].expansion.runs[run]
                places[number] += range(len(tokens), len(tokens) + count)
                grids += [(len(tokens), grid) for grid in items[number].expansion.grids[run : run + 1]]
            tokens += [token] * count
        layout = Layout(prompt_positions=spatial_positions(len(tokens), grids) if grids else None)
        return Prompt(tokens, _placed(items, places), layout)

    def _beside(self, tokens: list[int], items: Sequence[_Item]) -> Prompt:
        rows, stored = [item.report.tokens for item in items], [item.report.stored_rows for item in items]
        item_tokens = [index for index, token in enumerate(tokens) if token in self._placeholder_ids]
        layout = Layout(self._limits.cross_len(sum(stored)), latest_item_views(item_tokens, rows, sum(stored)))
        return Prompt(tokens, _placed(items, cross_places(rows, stored)), layout)

    def _check_media(self, request: Request) -> None:
        counts, modalities = Counter[Modality](), self._processor.modalities if self._processor else ()
        for part in request.media():
            if part.modality not in modalities:
                takes = " and ".join(("text", *modalities)).replace(" and", ",", len(modalities) - 1)
                raise Unsupported(f"This model takes {takes} input, not {part.modality}.", part.param)
            counts[part.modality] += 1
            if counts[part.modality] > (most := self._limits.max_items.get(part.modality, math.inf)):
                raise InvalidRequest(
                    f"A request may have at most {most} {part.modality} items (--limit-mm-per-prompt).", part.param
                )

    def _tokenize(self, request: Request, param: str) -> Outline:
        if isinstance(request.raw_prompt, tuple):
            return Outline("", list(request.raw_prompt))
        # Tokenizing takes far more memory than the text does, so refuse what cannot possibly fit.
        if max(request.characters // self._tokenizer.longest_token, len(request.messages)) > self._limits.max_model_len:
            raise self._too_long(f"more than {self._limits.max_model_len} tokens", param)
        if request.raw_prompt is not None:
            return Outline("", self._tokenizer.encode(request.raw_prompt, add_special_tokens=True))
        text = self._template.render(Conversation.of(request, self._tokenizer))
        return Outline(text, self._tokenizer.encode(text))

    def _too_long(self, length: str, param: str) -> ContextLengthExceeded:
        return ContextLengthExceeded(
            f"The prompt has {length}, but this model's maximum context length is {self._limits.max_model_len} "
            "tokens, the answer included.",
            param,
        )

    def _room(self, text_tokens: int, least_media_tokens: int, cross_rows: int) -> int:
        """The tokens that media may take. max_tokens plays no part, so a count holds for any answer length."""
        limits, reserved = self._limits, self._limits.min_output_tokens
        if (needed := text_tokens + least_media_tokens + reserved) > limits.max_model_len:
            raise self._too_long(
                f"{text_tokens} tokens of text and at least {least_media_tokens} for media; with {reserved} kept "
                f"for the answer (--min-output-tokens) it needs {needed}",
                "messages",
            )
        if needed > limits.context(cross_rows):
            raise ContextLengthExceeded(
                f"The images keep {cross_rows} rows in the KV cache, at any size. With the text and the answer that "
                f"is the room of {needed + limits.cross_len(cross_rows) // limits.packing} tokens, but the cache has "
                f"{limits.kv_tokens} (--kv-cache-memory).",
                "messages",
            )
        return limits.context(cross_rows) - text_tokens - reserved

    def _row_budget(self, request: Request, least_rows: int) -> float:
        budgets = {"max_mm_tokens": request.max_mm_tokens, "the server's --max-mm-tokens": self._limits.max_mm_tokens}
        for name, budget in budgets.items():
            if budget is not None and least_rows > budget:
                raise MediaBudgetExceeded(
                    f"The media needs at least {least_rows} tokens at its smallest, but {name} is {budget}.",
                    "max_mm_tokens",
                )
        return min((budget for budget in budgets.values() if budget is not None), default=math.inf)


def _sizes(processor: MediaProcessor, original: Size, part: MediaPart) -> list[Size]:
    try:
        return processor.sizes(original, part.detail)
    except RequestError as error:
        raise error.at(part.param) from None


def _placed(items: Sequence[_Item], places: Sequence[Sequence[int]]) -> list[PlacedMedia]:
    return [PlacedMedia(item.size, at, item.report) for item, at in zip(items, places, strict=True)]
