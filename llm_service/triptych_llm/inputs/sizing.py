"""Chooses the size at which each of a request's media items is encoded."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from triptych_common.errors import ContextLengthExceeded, InvalidRequest, MediaBudgetExceeded, RequestError, Unsupported
from triptych_common.media import Modality, Size, is_frame_list
from triptych_common.models.families import Expansion, MediaProcessor
from triptych_common.models.families.arguments import IO_PARAM, PROCESSOR_PARAM, Arguments, IoArguments
from triptych_llm.inputs.budget import Cost, fit, total
from triptych_llm.inputs.prompt import PromptLimits
from triptych_llm.request import MediaPart, Request
from triptych_llm.tokenizer import Tokenizer
from triptych_llm.usage import MediaReport


class SizedMedia(NamedTuple):
    """A media item with its size chosen."""

    size: Size
    expansion: Expansion
    report: MediaReport


class MediaSizer:
    """Fits a request's media into the context and the budgets, or refuses it. Safe on any thread."""

    def __init__(self, tokenizer: Tokenizer, processor: MediaProcessor | None, limits: PromptLimits) -> None:
        self._processor = processor
        self._limits = limits
        self._count_tokens = functools.lru_cache(256)(lambda text: len(tokenizer.encode(text)))

    def processor_for(self, request: Request) -> MediaProcessor | None:
        """The server's processor, with the request's own settings over it."""
        options = request.media_options
        if self._processor:
            return self._processor.for_request(options.mm_processor_kwargs, options.media_io_kwargs)
        if options.mm_processor_kwargs or options.media_io_kwargs:
            Arguments.parse(options.mm_processor_kwargs, PROCESSOR_PARAM)
            IoArguments.parse(options.media_io_kwargs, IO_PARAM)
        return None

    def check(self, request: Request) -> None:
        """Refuses media of a kind or in a number that the server does not take."""
        counts = Counter[Modality]()
        modalities = self._processor.modalities if self._processor else ()
        for part in request.media():
            if part.modality not in modalities:
                takes = " and ".join(("text", *modalities)).replace(" and", ",", len(modalities) - 1)
                kind = "documents" if part.is_document else part.modality
                raise Unsupported(f"This model takes {takes} input, not {kind}.", part.param)
            counts[part.modality] += 1
            if counts[part.modality] > (most := self._limits.max_items.get(part.modality, math.inf)):
                raise InvalidRequest(
                    f"A request may have at most {most} {part.modality} items (--limit-mm-per-prompt).", part.param
                )

    def check_room(self, text_tokens: int, num_items: int) -> None:
        """Refuses a prompt that could not fit whatever its media turns out to be."""
        assert self._processor
        least = num_items * self._processor.min_embeddings
        self._room(text_tokens, Cost(least, num_items if self._processor.cross_attends else least))

    def fit(
        self, request: Request, processor: MediaProcessor, text_tokens: int, originals: Sequence[Size]
    ) -> list[SizedMedia]:
        """Chooses each item's size within the context and the budgets.

        `processor` is the request's, and `originals` has the own size of each item.
        """

        @functools.cache  # A document's pages are mostly alike.
        def cost(original: Size, size: Size) -> Cost:
            text, runs, _ = processor.expansion(original, size)
            return Cost(processor.num_tokens(size), self._count_tokens(text) - len(runs) + sum(runs))

        originals = [_timed(processor, own, part) for own, part in zip(originals, request.media(), strict=True)]
        processor = processor.among(originals)
        ladders = [_sizes(processor, original, part) for original, part in zip(originals, request.media(), strict=True)]
        costs = [[cost(own, size) for size in ladder] for own, ladder in zip(originals, ladders, strict=True)]
        least = total(ladder[-1] for ladder in costs)
        max_embeddings, max_sequence_tokens = self._room(text_tokens, least)
        rungs = fit(costs, min(max_embeddings, self._media_budget(request, least.encoder_tokens)), max_sequence_tokens)
        items = []
        for original, ladder, rung in zip(originals, ladders, rungs, strict=True):
            size = ladder[rung]
            tokens = processor.num_tokens(size)
            tiles = processor.num_tiles(size)
            report = MediaReport(size.modality, tokens, processor.canvas(size), downsized=rung > 0, tiles=tiles)
            items.append(SizedMedia(size, processor.expansion(original, size), report))
        return items

    def _room(self, text_tokens: int, least: Cost) -> tuple[float, int]:
        """The most embeddings that media may give, and the most tokens that it may take in the sequence.

        It refuses media whose `least` cost is more. max_tokens plays no part, so a count holds for any answer length.
        """
        limits = self._limits
        reserved = limits.min_output_tokens
        if (needed := text_tokens + least.sequence_tokens + reserved) > limits.max_model_len:
            raise limits.too_long(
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


def _timed(processor: MediaProcessor, original: Size, part: MediaPart) -> Size:
    return processor.timed(original) if part.modality == Modality.VIDEO and is_frame_list(part.data) else original


def _sizes(processor: MediaProcessor, original: Size, part: MediaPart) -> list[Size]:
    if part.encoded_at:
        return [part.encoded_at]
    try:
        return processor.sizes(original, part.detail)
    except RequestError as error:
        raise error.at(error.param or part.param) from None
