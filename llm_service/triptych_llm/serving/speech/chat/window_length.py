"""How much of a recording a model that also chats hears at a time."""

import bisect
from typing import NamedTuple

from triptych_common.media import SAMPLE_RATE, Size
from triptych_common.models.families import MediaProcessor

LEAST_WINDOW_S = 4
# More than fast speech needs in a script that tokenizes badly. The context keeps this room, and a loop ends with it.
_TEXT_TOKENS_PER_S = 20
_SPARE_TOKENS = 32


class WindowCost(NamedTuple):
    """The context that a window takes, in a prompt with `frame_tokens` of text."""

    processor: MediaProcessor
    frame_tokens: int

    def num_tokens(self, seconds: int) -> int:
        samples = seconds * SAMPLE_RATE
        return self.frame_tokens + self.processor.num_tokens(Size(samples=samples)) + most_text_tokens(samples)

    def longest_s(self, most_s: int, max_model_len: int) -> int:
        """`most_s`, or less if the context would not hold such a window with its text. Zero if it holds none."""
        choices = range(LEAST_WINDOW_S, most_s + 1)
        num_fitting = bisect.bisect_right(choices, max_model_len, key=self.num_tokens)
        return choices[num_fitting - 1] if num_fitting else 0


def most_text_tokens(samples: int) -> int:
    return samples * _TEXT_TOKENS_PER_S // SAMPLE_RATE + _SPARE_TOKENS
