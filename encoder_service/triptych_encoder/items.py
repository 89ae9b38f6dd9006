"""What the parts of the encoder know of a caller's file, whatever its kind."""

from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple, Protocol

from triptych_common.errors import InvalidRequest
from triptych_common.media import Color, Description, Modality, Size
from triptych_encoder.lanes import Lane
from triptych_encoder.towers import Tile
from triptych_encoder.towers.base import Source


class MediaFile(Protocol):
    """A caller's file, known by its hash. Its content is fetched only if no cache can answer."""

    modality: Modality
    salt: bytes  # Callers share nothing in any cache unless theirs are equal.
    tenant: Hashable  # Callers with different ones take turns.
    key: bytes  # It is equal only for equal content under equal salts.
    is_transient: bool  # Whether it will not come again.

    async def read(self) -> bytes:
        """Returns the content. The first call fetches it from the caller, and checks it against the hash."""


class Opening(NamedTuple):
    """A file, and how its caller wants it read."""

    file: MediaFile
    background: Color
    adapter: str  # The `tower_fingerprint` of the one to encode it with. Its pixels do not depend on that.
    pages: str = ""


class Cut(NamedTuple):
    tiles: list[Tile]
    digests: list[bytes]  # Of each.


Cutter = Callable[[Source], Cut]


class Cutting(NamedTuple):
    """An item that is ready to be cut, and waits for nothing but its lane."""

    lane: Lane
    run: Callable[[Cutter], Awaitable[Cut]]  # Calls the cutter on a lane's thread.


class Item(Protocol):
    """What a range of embeddings is of: an image, a recording, a video or one page of a document."""

    @property
    def opening(self) -> Opening: ...

    @property
    def key(self) -> bytes:
        """Its name in the caches. It covers all that its pixels or samples depend on, but their size."""

    @property
    def own(self) -> Description:
        """Its own description."""

    @property
    def page(self) -> int:
        """Its number in a document, or else 0."""

    async def cutting(self, size: Size) -> Cutting:
        """Does what may be slow for the caller's own reasons, such as reading the file, outside the lane."""

    def rest(self) -> None:
        """Frees what is too large to keep from one range to the next."""


class OpenFile(Protocol):
    """A file that a caller has open, until `close`."""

    description: Description | None  # From the start, if it was cached.

    @property
    def background(self) -> Color:
        """Once it is described: the wanted background, unless that makes no difference to this file."""

    async def count_pixels(self) -> int:
        """The pixels of an image, without decoding it. Other kinds have none that count."""

    async def describe(self) -> Description:
        """Checks the file, unless that has been done before, and caches what it found."""

    def item(self, page: int) -> Item:
        """Once it is described: the item that a range's `page` stands for. Raises InvalidRequest if there is none."""

    def close(self) -> None: ...


def has_no_pages(modality: Modality, param: str) -> InvalidRequest:
    """The error for a choice of pages, in `param`, of a file that is not sent as a document."""
    return InvalidRequest(f"Only a document has pages, and this is sent as {modality}.", param)
