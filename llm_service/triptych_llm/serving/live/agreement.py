"""The text of audio that grows: which of it will not change."""

import itertools
import operator

from triptych_llm.serving.speech.words import bare, split_words

_LAST_WORD_CHARS = 32


class StableText:
    """An item's text. A word is settled once two passes in a row have it, and more after it: *local agreement*.

    Each pass hears the item's current window, and is made to begin with `said`.
    """

    def __init__(self) -> None:
        self.text = ""
        self._window_start = 0  # In `text`.
        self._unsettled: list[str] = []  # The last pass's words after `said`.

    @property
    def said(self) -> str:
        """The settled text of the current window."""
        return self.text[self._window_start :].lstrip()

    def agree(self, heard: str) -> None:
        """Takes the text of a pass whose audio may end within a word. Case and punctuation need not agree."""
        words = _words(heard[len(self.said) :])
        agreements = map(operator.eq, map(bare, words[:-1]), map(bare, self._unsettled))
        num_agreed = sum(itertools.takewhile(bool, agreements))
        self._add("".join(words[:num_agreed]))
        self._unsettled = words[num_agreed:]

    def settle(self, heard: str) -> None:
        """Takes a text of the window that stands."""
        self._add(heard[len(self.said) :])
        self._unsettled = []

    def trim(self, num_chars: int) -> None:
        """The window has lost the audio of so much of `said`."""
        self._window_start = len(self.text) - len(self.said[num_chars:])

    def _add(self, text: str) -> None:
        """A window's first word comes with no space. It gets one if it would otherwise run into the last."""
        if text and self.text and not self.said:
            last = _words(self.text[-_LAST_WORD_CHARS:])[-1]
            text = " " + text if len(_words(last + _words(text)[0])) == 1 else text
        self.text += text


def _words(text: str) -> list[str]:
    return [text[each.start : each.stop] for each in split_words(text) if each]
