"""The measurements of one request."""

from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class Record:
    """One request's times, token counts and outcome. `cause` is None if it succeeded.

    Times are seconds on one clock. `start` is when the request was due, and `sent` is when it really left.
    """

    start: float
    sent: float
    end: float = 0.0
    chunks: list[float] = field(default_factory=list)  # When each chunk with text arrived.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    cause: str | None = None
    message: str = ""

    @property
    def output_tokens(self) -> int:
        """The server's count, or the number of chunks if it sent no usage."""
        return len(self.chunks) if self.completion_tokens is None else self.completion_tokens

    @property
    def ttft_ms(self) -> float:
        return 1000 * ((self.chunks[0] if self.chunks else self.end) - self.start)

    @property
    def tpot_ms(self) -> float | None:
        """The mean time per output token after the first, or None if there is no second.

        It runs to the end of the answer and not to its last text, since tokens after an ignored EOS often have none.
        """
        if not self.chunks or self.output_tokens < 2:
            return None
        return 1000 * (self.end - self.chunks[0]) / (self.output_tokens - 1)

    @property
    def itl_ms(self) -> list[float]:
        return [1000 * (later - earlier) for earlier, later in pairwise(self.chunks)]

    @property
    def total_ms(self) -> float:
        return 1000 * (self.end - self.start)
