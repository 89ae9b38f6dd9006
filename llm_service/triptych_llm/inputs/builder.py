"""Builds the decoder's prompt in two steps: the text first, so that a hopeless request costs no encoder."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from triptych_common.errors import ContextLengthExceeded, InvalidRequest, MediaBudgetExceeded, RequestError, Unsupported
from triptych_common.media import Modality, Size
from triptych_common.models.families import Expansion, Grid, MediaProcessor
from triptych_llm.inputs.budget import Cost, fit, total
from triptych_llm.inputs.conversation import Conversation
from triptych_llm.inputs.layout import latest_item_views, spatial_positions
from triptych_llm.inputs.prompt import PlacedMedia, Prompt, PromptLimits
from triptych_llm.inputs.template import ChatTemplate
from triptych_llm.request import MediaPart, Request, require
from triptych_llm.tokenizer import Tokenizer
from triptych_llm.usage import MediaReport
from triptych_llm.worker.layout import Layout

_TYPICAL_CHARS_PER_TOKEN = 4
_COUNTED_CONTEXTS = 1.25  # A prompt up to this many times the context is refused with its exact count.


class Outline(NamedTuple):
    """The prompt with a single placeholder for each media item."""

    text: str
    token_ids: list[int]


class _Item(NamedTuple):
    """A media item with its size chosen."""

    size: Size
    expansion: Expansion
    report: MediaReport


class PromptBuilder:
    """Turns requests into prompts, or refuses them. Safe on any thread."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        processor: MediaProcessor | None,
        limits: PromptLimits,
        vocab_size: int,
    ) -> None:
        self._vocab_size = vocab_size
        self._tokenizer = tokenizer
        self._template = template
        self._processor = processor
        self._limits = limits
        placeholders = list(processor.placeholders.values()) if processor else []
        self._placeholder_ids = {tokenizer.encode(text)[0] for text in placeholders}
        self._placeholder = re.compile("|".join(map(re.escape, placeholders)))
        self._count_tokens = functools.lru_cache(256)(lambda text: len(tokenizer.encode(text)))

    def outline(self, request: Request) -> Outline:
        """The first step. It refuses a request that could not fit with its media at the smallest."""
        self._check_media(request)
        param = "messages" if request.messages else "prompt"
        outline = self._tokenize(request, param)
        items = sum(1 for _ in request.media())
        require(bool(outline.token_ids), param, "at least one token")
        require(max(outline.token_ids) < self._vocab_size, param, f"tokens below {self._vocab_size}")
        if items and self._processor:
            least = items * self._processor.min_embeddings
            self._room(len(outline.token_ids) - items, Cost(least, items if self._processor.cross_attends else least))
        elif len(outline.token_ids) >= self._limits.max_model_len:
            raise self._too_long(f"{len(outline.token_ids)} tokens", param)
        return outline

    def build(self, request: Request, outline: Outline, originals: Sequence[Size]) -> Prompt:
        """The second step, for a request with media. `originals` has the own size of each item."""
        assert self._processor
        items = self._fit(self._processor, request, len(outline.token_ids) - len(originals), originals)
        if self._processor.cross_attends:
            return self._with_cross_attention(outline.token_ids, items)
        texts = (item.expansion.text for item in items)  # Tokenized in place, where they may merge with neighbours.
        prompt = self._with_placeholders(
            self._tokenizer.encode(self._placeholder.sub(lambda _: next(texts), outline.text)), items
        )
        if len(prompt.token_ids) >= self._limits.max_model_len:
            raise self._too_long(f"{len(prompt.token_ids)} tokens", "messages")
        return prompt

    def _fit(
        self, processor: MediaProcessor, request: Request, text_tokens: int, originals: Sequence[Size]
    ) -> list[_Item]:
        """Chooses each item's size within the context and the budgets."""

        def cost(original: Size, size: Size) -> Cost:
            text, runs, _ = processor.expansion(original, size)
            return Cost(processor.num_tokens(size), self._count_tokens(text) - len(runs) + sum(runs))

        ladders = [_sizes(processor, original, part) for original, part in zip(originals, request.media(), strict=True)]
        costs = [[cost(own, size) for size in ladder] for own, ladder in zip(originals, ladders, strict=True)]
        least = total(ladder[-1] for ladder in costs)
        max_embeddings, max_sequence_tokens = self._room(text_tokens, least)
        rungs = fit(costs, min(max_embeddings, self._media_budget(request, least.encoder_tokens)), max_sequence_tokens)
        items = []
        for original, ladder, rung in zip(originals, ladders, rungs, strict=True):
            size = ladder[rung]
            report = MediaReport(size.modality, processor.num_tokens(size), processor.canvas(size), downsized=rung > 0)
            items.append(_Item(size, processor.expansion(original, size), report))
        return items

    def _with_placeholders(self, expanded: list[int], items: Sequence[_Item]) -> Prompt:
        """The prompt in which each placeholder is repeated for the embeddings of its run."""
        runs = ((number, run) for number, item in enumerate(items) for run in range(len(item.expansion.runs)))
        token_ids: list[int] = []
        token_indices: list[list[int]] = [[] for _ in items]
        grids: list[tuple[int, Grid]] = []
        for token_id in expanded:
            count = 1
            if token_id in self._placeholder_ids:
                number, run = next(runs)
                count = items[number].expansion.runs[run]
                token_indices[number] += range(len(token_ids), len(token_ids) + count)
                grids += [(len(token_ids), grid) for grid in items[number].expansion.grids[run : run + 1]]
            token_ids += [token_id] * count
        layout = Layout(prompt_positions=spatial_positions(len(token_ids), grids) if grids else None)
        return Prompt(token_ids, _placed(items, token_indices), layout)

    def _with_cross_attention(self, token_ids: list[int], items: Sequence[_Item]) -> Prompt:
        """The prompt whose embeddings stay outside its tokens."""
        bounds = itertools.accumulate((item.report.tokens for item in items), initial=0)
        embeddings = [range(start, end) for start, end in itertools.pairwise(bounds)]
        placeholders = [index for index, token_id in enumerate(token_ids) if token_id in self._placeholder_ids]
        layout = self._limits.cross_layout(embeddings[-1].stop, latest_item_views(placeholders, embeddings))
        return Prompt(token_ids, _placed(items, embeddings), layout)

    def _check_media(self, request: Request) -> None:
        counts = Counter[Modality]()
        modalities = self._processor.modalities if self._processor else ()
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
        most = self._limits.max_model_len
        if max(request.characters // self._tokenizer.longest_token, len(request.messages)) > most:
            raise self._too_long(f"more than {most} tokens", param)
        if request.raw_prompt is not None:
            return Outline("", self._encode(request.raw_prompt, param, add_special_tokens=True))
        text = self._template.render(Conversation.of(request, self._tokenizer))
        return Outline(text, self._encode(text, param))

    def _encode(self, text: str, param: str, add_special_tokens: bool = False) -> list[int]:
        """Tokenizing takes far more time and memory than the text, so text far over the context is refused first."""
        most = self._limits.max_model_len
        is_long = len(text) > most * _TYPICAL_CHARS_PER_TOKEN
        if is_long and self._tokenizer.surely_exceeds(text, int(most * _COUNTED_CONTEXTS)):
            raise self._too_long(f"more than {most} tokens", param)
        return self._tokenizer.encode(text, add_special_tokens)

    def _too_long(self, length: str, param: str) -> ContextLengthExceeded:
        return ContextLengthExceeded(
            f"The prompt has {length}, but this model's maximum context length is {self._limits.max_model_len} "
            "tokens, the answer included.",
            param,
        )

    def _room(self, text_tokens: int, least: Cost) -> tuple[float, int]:
        """The most embeddings that media may give, and the most tokens that it may take in the sequence.

        It refuses media whose `least` cost is more. max_tokens plays no part, so a count holds for any answer length.
        """
        limits = self._limits
        reserved = limits.min_output_tokens
        if (needed := text_tokens + least.sequence_tokens + reserved) > limits.max_model_len:
            raise self._too_long(
                f"{text_tokens} tokens of text and at least {least.sequence_tokens} for media; with {reserved} kept "
                f"for the answer (--min-output-tokens) it needs {needed}",
                "messages",
            )
        max_embeddings = (
            limits.cross_capacity(needed) if self._processor and self._processor.cross_attends else math.inf
        )
        if least.encoder_tokens > max_embeddings:
            raise ContextLengthExceeded(
                f"At their smallest, the images keep {least.encoder_tokens} embeddings in the KV cache. With the text "
                f"and the answer that is the room of {needed + limits.cross_slots(least.encoder_tokens)} tokens, but "
                f"the cache has {limits.kv_tokens} (--kv-cache-memory).",
                "messages",
            )
        return max_embeddings, limits.max_model_len - text_tokens - reserved

    def _media_budget(self, request: Request, least_tokens: int) -> float:
        budgets = {"max_mm_tokens": request.max_mm_tokens, "the server's --max-mm-tokens": self._limits.max_mm_tokens}
        for name, budget in budgets.items():
            if budget is not None and least_tokens > budget:
                raise MediaBudgetExceeded(
                    f"The media needs at least {least_tokens} tokens at its smallest, but {name} is {budget}.",
                    "max_mm_tokens",
                )
        return min((budget for budget in budgets.values() if budget is not None), default=math.inf)


def _sizes(processor: MediaProcessor, original: Size, part: MediaPart) -> list[Size]:
    try:
        return processor.sizes(original, part.detail)
    except RequestError as error:
        raise error.at(part.param) from None


def _placed(items: Sequence[_Item], token_indices: Sequence[Sequence[int]]) -> list[PlacedMedia]:
    return [PlacedMedia(item.size, at, item.report) for item, at in zip(items, token_indices, strict=True)]
