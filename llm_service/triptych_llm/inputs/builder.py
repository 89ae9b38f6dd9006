"""Builds the decoder's prompt in two steps: the text first, so that a hopeless request costs no encoder."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from triptych_common.errors import ContextLengthExceeded, InvalidRequest
from triptych_common.media import Color, Modality, Size
from triptych_common.models.families import Grid, MediaProcessor
from triptych_llm.inputs.conversation import Conversation
from triptych_llm.inputs.layout import latest_item_views, spatial_positions
from triptych_llm.inputs.prompt import PlacedMedia, Prompt, PromptLimits
from triptych_llm.inputs.sizing import MediaSizer, SizedMedia
from triptych_llm.inputs.template import ChatTemplate
from triptych_llm.inputs.truncation import Truncation
from triptych_llm.inputs.variables import VariableReader
from triptych_llm.request import MediaPart, Message, Request, require
from triptych_llm.tokenizer import Tokenizer
from triptych_llm.worker.layout import Layout

_TYPICAL_CHARS_PER_TOKEN = 4
_COUNTED_CONTEXTS = 1.25  # A prompt up to this many times the context is refused with its exact count.
_MAX_TRUNCATED_CHARS = 1 << 22  # All of a text is escaped and rendered before it is cut, at many times its size.


class Outline(NamedTuple):
    """The prompt with a single placeholder for each media item."""

    text: str
    token_ids: list[int]
    truncation: Truncation | None = None  # One that waits for the media's sizes.
    processor: MediaProcessor | None = None  # With the request's own settings.

    @property
    def background(self) -> Color:
        """What the encoder is to put behind transparent images."""
        return self.processor.background if self.processor else b""

    @property
    def num_removable(self) -> int:
        """The tokens of text that give way to media."""
        return self.truncation.num_removable(self.token_ids) if self.truncation else 0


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
        self._sizer = MediaSizer(tokenizer, processor, limits)
        self._variables = VariableReader(template.jinja, template.reserved_names, tokenizer)
        opening = tokenizer.encode("", add_special_tokens=True)
        lacks_opening = tokenizer.encode(template.example)[: len(opening)] != opening
        self._adds_by_default = bool(processor and processor.adds_special_tokens and lacks_opening)

    def in_prompt_order(self, request: Request) -> Request:
        """The request with each message's media in the order in which the template will place it."""
        if not self._template.places_images_first:
            return request
        return dataclasses.replace(request, messages=tuple(map(_with_images_first, request.messages)))

    def outline(self, request: Request) -> Outline:
        """The first step. It refuses a request that could not fit with its media at the smallest."""
        self._sizer.check(request)
        processor = self._sizer.processor_for(request)
        param = "messages" if request.messages else "prompt"
        truncation = Truncation.of(
            request, self._limits, self._tokenizer, self._placeholder_ids, self._adds_special_tokens(request)
        )
        outline = self._truncated(request, truncation, param) if truncation else self._whole(request, param)
        items = sum(1 for _ in request.media())
        require(bool(outline.token_ids), param, "at least one token")
        require(max(outline.token_ids) < self._vocab_size, param, f"tokens below {self._vocab_size}")
        if items and self._processor:
            self._sizer.check_room(len(outline.token_ids) - outline.num_removable - items, items)
        elif len(outline.token_ids) >= self._limits.max_model_len:
            raise self._limits.too_long(f"{len(outline.token_ids)} tokens", param)
        return outline._replace(processor=processor)

    def build(self, request: Request, outline: Outline, originals: Sequence[Size]) -> Prompt:
        """The second step, for a request with media. `originals` has the own size of each item."""
        assert outline.processor
        text_tokens = len(outline.token_ids) - outline.num_removable - len(originals)
        items = self._sizer.fit(request, outline.processor, text_tokens, originals)
        if outline.processor.cross_attends:
            return self._with_cross_attention(outline.token_ids, items)
        texts = (item.expansion.text for item in items)  # Tokenized in place, where they may merge with neighbours.
        text = self._placeholder.sub(lambda _: next(texts), outline.text)
        expanded = self._tokenizer.encode(text, self._adds_special_tokens(request))
        if truncation := outline.truncation:
            length = len(expanded) + sum(run - 1 for item in items for run in item.expansion.runs)
            expanded = truncation.cut(expanded, length, min(outline.num_removable, truncation.num_removable(expanded)))
        prompt = self._with_placeholders(expanded, items)
        if len(prompt.token_ids) >= self._limits.max_model_len:
            raise self._limits.too_long(f"{len(prompt.token_ids)} tokens", "messages")
        return prompt

    def _adds_special_tokens(self, request: Request) -> bool:
        asked = request.prompt_options.add_special_tokens
        return self._adds_by_default if asked is None else asked

    def turns_thinking_off(self, request: Request) -> bool:
        """Whether its variables or the server's say so. Not every template then shows it in the prompt."""
        return self._template.turns_thinking_off(self._variables.read(request.prompt_options.chat_template_kwargs))

    def _with_placeholders(self, expanded: list[int], items: Sequence[SizedMedia]) -> Prompt:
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

    def _with_cross_attention(self, token_ids: list[int], items: Sequence[SizedMedia]) -> Prompt:
        """The prompt whose embeddings stay outside its tokens."""
        bounds = itertools.accumulate((item.report.tokens for item in items), initial=0)
        embeddings = [range(start, end) for start, end in itertools.pairwise(bounds)]
        placeholders = [index for index, token_id in enumerate(token_ids) if token_id in self._placeholder_ids]
        layout = self._limits.cross_layout(embeddings[-1].stop, latest_item_views(placeholders, embeddings))
        return Prompt(token_ids, _placed(items, embeddings), layout)

    def _whole(self, request: Request, param: str) -> Outline:
        """Tokenizing takes far more time and memory than the text, so text far over the context is refused first."""
        if isinstance(request.raw_prompt, tuple):
            return Outline("", list(request.raw_prompt))
        most = self._limits.max_model_len
        if max(request.characters // self._tokenizer.longest_token, len(request.messages)) > most:
            raise self._limits.too_long(f"more than {most} tokens", param)
        text = self._text(request)
        is_long = len(text) > most * _TYPICAL_CHARS_PER_TOKEN
        if is_long and self._tokenizer.surely_exceeds(text, int(most * _COUNTED_CONTEXTS)):
            raise self._limits.too_long(f"more than {most} tokens", param)
        return Outline(text, self._tokenizer.encode(text, self._adds_special_tokens(request)))

    def _truncated(self, request: Request, truncation: Truncation, param: str) -> Outline:
        """Where media takes room in the sequence, the cut is left for the second step."""
        most = max(_MAX_TRUNCATED_CHARS, self._limits.max_model_len * self._tokenizer.longest_token)
        if request.characters > most:
            raise ContextLengthExceeded(f"Even a prompt that is truncated may have at most {most:,} characters.", param)
        if isinstance(request.raw_prompt, tuple):
            text = ""
            token_ids = list(request.raw_prompt)
        else:
            text = truncation.shorten(self._text(request), self._tokenizer)
            token_ids = self._tokenizer.encode(text, self._adds_special_tokens(request))
        num_items = sum(1 for _ in request.media())
        if num_items and len(self._placeholder.findall(text)) < num_items:
            raise truncation.reaches_media()
        cut = truncation.cut(token_ids, len(token_ids), truncation.num_removable(token_ids))
        if num_items and self._processor and not self._processor.cross_attends:
            return Outline(text, token_ids, truncation)
        return Outline("", cut)

    def _text(self, request: Request) -> str:
        if isinstance(request.raw_prompt, str):
            return request.raw_prompt
        variables = self._variables.read(request.prompt_options.chat_template_kwargs)
        conversation = Conversation.of(request, self._tokenizer, variables)
        text = self._template.render(conversation)
        if self._template.edits_text:
            self._check_edits(conversation, text)
        return text

    def _check_edits(self, conversation: Conversation, text: str) -> None:
        """A template that cuts out a word such as `/think` would make a control token of `<|im_/thinkend|>`."""
        guarded = self._template.render(conversation.escaped(self._tokenizer.escape.every_initial))
        if self._tokenizer.count_controls(text) > self._tokenizer.count_controls(guarded):
            raise InvalidRequest("The chat template would edit this text into a control token.", "messages")


def _with_images_first(message: Message) -> Message:
    media = [part for part in message.parts if isinstance(part, MediaPart)]
    ordered = iter(sorted(media, key=lambda part: part.modality != Modality.IMAGE))
    parts = tuple(part if isinstance(part, str) else next(ordered) for part in message.parts)
    return dataclasses.replace(message, parts=parts)


def _placed(items: Sequence[SizedMedia], token_indices: Sequence[Sequence[int]]) -> list[PlacedMedia]:
    return [PlacedMedia(item.size, at, item.report) for item, at in zip(items, token_indices, strict=True)]
