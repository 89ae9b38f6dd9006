"""Turns a request's media parts into the items that the model sees, of which a document has one for each page."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from triptych_common.errors import ContextLengthExceeded, InvalidRequest, MediaBudgetExceeded, RequestError
from triptych_common.media import Description, Page, Size
from triptych_common.models.families import MediaProcessor
from triptych_llm.inputs.builder import Outline, PromptBuilder
from triptych_llm.inputs.prompt import Prompt
from triptych_llm.request import MediaPart, Request
from triptych_llm.usage import CacheOutcome, MediaReport

_MAX_ITEMS = 16_384
_DEAREST_FIRST: Sequence[CacheOutcome | None] = ("miss", "embedding", "supplied", "kv", None)


@dataclass(frozen=True)
class SuppliedDescription(Description):
    """The description of a part that brings its own embeddings."""

    _: KW_ONLY
    encoded_at: tuple[Size, ...]  # Of each of its items.
    is_frame_list: bool


class _Item(NamedTuple):
    part: MediaPart
    original: Size


def pages_of(description: Description) -> Sequence[Page]:
    """A part's items. Anything but a document has one, whose number is 0."""
    return description.pages or (Page(0, description.size),)


def build_prompt(
    prompts: PromptBuilder, request: Request, outline: Outline, descriptions: Sequence[Description]
) -> Prompt:
    """The prompt of a request with media. In its `outline`, each part still stands as one item.

    No page is ever dropped. If they do not all fit, the error says how many would.
    """
    if sum(len(pages_of(each)) for each in descriptions) > _MAX_ITEMS:
        raise InvalidRequest(f"A request may have at most {_MAX_ITEMS} pages and other media items.", "messages")
    assert outline.processor
    described = zip(request.media(), descriptions, strict=True)
    items = [_items(outline.processor, part, description) for part, description in described]

    def build(chosen: Sequence[Sequence[_Item]]) -> Prompt:
        paged = request.with_media([item.part for item in each] for each in chosen)
        is_outlined = all(len(each) == 1 for each in chosen)
        originals = [item.original for each in chosen for item in each]
        return prompts.build(paged, outline if is_outlined else prompts.outline(paged), originals)

    def is_too_many(num_pages: int) -> bool:
        try:
            build(list(_first_pages(items, num_pages)))
        except RequestError:
            return True
        return False

    try:
        return build(items)
    except (ContextLengthExceeded, MediaBudgetExceeded, InvalidRequest) as error:
        total = sum(len(each.pages) for each in descriptions)
        if not (fitting := bisect.bisect_left(range(1, total), True, key=is_too_many)):
            raise
        advice = f"Of the {total} pages, the first {fitting} would fit."
        if any(part.is_document and part.form == "file" for part in request.media()):
            advice += " Choose some with `pages`."
        raise type(error)(f"{error.message} {advice}", error.param) from None


def part_reports(descriptions: Iterable[Description], item_reports: Iterable[MediaReport]) -> list[MediaReport]:
    """One report for each part, from those of all items."""
    reports = iter(item_reports)
    return [_joined(each, list(itertools.islice(reports, len(pages_of(each))))) for each in descriptions]


def _items(processor: MediaProcessor, part: MediaPart, description: Description) -> list[_Item]:
    if not isinstance(description, SuppliedDescription):
        return [_Item(part, page.size) for page in pages_of(description)]
    items = []
    for page, size in zip(pages_of(description), description.encoded_at, strict=True):
        original = processor.timed(page.size) if description.is_frame_list else page.size
        timed = dataclasses.replace(size, duration_s=original.duration_s)
        items.append(_Item(dataclasses.replace(part, encoded_at=timed), original))
    return items


def _first_pages(items: Iterable[Sequence[_Item]], num_pages: int) -> Iterator[Sequence[_Item]]:
    """Each part's items, with only the first so many pages of all the documents together."""
    for each in items:
        if each[0].part.is_document:
            yield each[:num_pages]
            num_pages = max(0, num_pages - len(each))
        else:
            yield each


def _joined(description: Description, reports: Sequence[MediaReport]) -> MediaReport:
    num_seen = len({page.number for page in pages_of(description)})
    return dataclasses.replace(
        reports[0],
        tokens=sum(each.tokens for each in reports),
        downsized=any(each.downsized for each in reports),
        cache=min((each.cache for each in reports), key=_DEAREST_FIRST.index),
        tiles=sum(each.tiles for each in reports),
        reused_tiles=sum(each.reused_tiles for each in reports),
        pages=len(description.pages),
        omitted_pages=max(0, description.total_pages - num_seen),
    )
