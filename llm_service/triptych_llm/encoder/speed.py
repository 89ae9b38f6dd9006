"""How long the encoders have taken on recent items."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

_MEMORY = 16  # Items.


class EncoderSpeed(NamedTuple):
    """Seconds for each token of media."""

    encode_s: float
    preprocess_s: float = 0.0
    shared_s: float = 0.0  # The part of `encode_s` during which the decoder computed on the same cores.


class RecentItems:
    """The times of the last few items that were encoded whole."""

    def __init__(self) -> None:
        self.shared_steps_s: Callable[[], float] = float  # The decoder's time beside an encoder, since its start.
        self._counted_shared_s = 0.0
        self._items: deque[tuple[int, float, float, float]] = deque(maxlen=_MEMORY)

    def record(self, num_tokens: int, encode_s: float, preprocess_s: float) -> None:
        shared_s = self.shared_steps_s() - self._counted_shared_s
        self._counted_shared_s += shared_s
        self._items.append((num_tokens, encode_s, preprocess_s, shared_s))

    def speed(self) -> EncoderSpeed | None:
        if not self._items:
            return None
        num_tokens, encode_s, preprocess_s, shared_s = map(sum, zip(*self._items, strict=True))
        return EncoderSpeed(encode_s / num_tokens, preprocess_s / num_tokens, min(shared_s, encode_s) / num_tokens)
