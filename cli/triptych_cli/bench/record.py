"""What happened to one request."""

from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class Record:
    """Times are seconds on one clock. `start` is when the request was due, and `sent` when it really left."""

    start: float
    sent: float
    end: float = 0.0
    chunks: list[float] = field(default_factory=list)  # Only those with text.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    cause: str | None = None
    message: str = ""

    @property
    def output_tokens(self) -> int:
        return len(self.chunks) if self.completion_tokens is None else self.completion_tokens

    @property
    def ttft_ms(self) -> float:
        return 1000 * ((self.chunks[0] if self.chunks else self.end) - self.start)

    @property
    def tpot_ms(self) -> float | None:
        """To the end, not to the last text: tokens after an ignored EOS often have none."""
        if not self.chunks or self.output_tokens < 2:
            return None
        return 1000 * (self.end - self.chunks[0]) / (self.output_tokens - 1)

    @property
    def itl_ms(self) -> list[float]:
        return [1000 * (later - earlier) for earlier, later in pairwise(self.chunks)]

    @property
    def total_ms(self) -> float:
        return 1000 * (self.end - self.start)
