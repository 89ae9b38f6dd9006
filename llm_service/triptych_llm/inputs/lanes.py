"""The threads on which prompts are built."""

from collections.abc import Callable
from typing import TypeVar

from triptych_common.lanes import SizeLanes
from triptych_common.media import Modality
from triptych_llm.request import Request

Result = TypeVar("Result")

_FIRST_LANE_CHARS = 2048
_MANY_PARTS_CHARS = 1 << 20  # What a request of many parts counts as, before it has been read.
_CHARS_PER_PART = 64
_CHARS_PER_ITEM = {Modality.IMAGE: 1024, Modality.AUDIO: 1024, Modality.VIDEO: 65536}


class PromptLanes:
    """Lanes by a request's size, so that a short prompt never waits for a long one. Use it from the event loop."""

    def __init__(self) -> None:
        self._lanes = SizeLanes(_FIRST_LANE_CHARS)

    async def run(self, request: Request, work: Callable[[], Result], num_pages: int = 0) -> Result:
        """`num_pages` is that of its documents, once it is known."""
        return await self._lanes.run(_size_chars(request) + num_pages * _CHARS_PER_ITEM[Modality.IMAGE], work)

    async def run_on_text(self, text: str, work: Callable[[], Result]) -> Result:
        """For a text that is no part of the prompt."""
        return await self._lanes.run(len(text), work)

    async def read(self, work: Callable[[], Request]) -> Request:
        """Makes a request of many parts."""
        return await self._lanes.run(_MANY_PARTS_CHARS, work)


def _size_chars(request: Request) -> int:
    """The work of building its prompt, as a length of plain text."""
    num_parts = sum(1 + len(message.parts) + len(message.calls) for message in request.messages)
    media_chars = sum(_CHARS_PER_ITEM[item.modality] for item in request.media())
    variables_chars = len(request.prompt_options.chat_template_kwargs)
    return request.characters + variables_chars + num_parts * _CHARS_PER_PART + media_chars
