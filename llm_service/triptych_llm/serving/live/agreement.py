"""The text of audio that grows: which of it will not change."""

import os

import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
# A word has the space before it and the punctuation after it. Without spaces, it is one character with its marks.
_WORD = regex.compile(rf"\s*(?:(?={_UNSPACED})\X\p{{P}}*|(?:(?!{_UNSPACED})\S)+)")
_JOINS_DIRECTLY = regex.compile(rf"{_UNSPACED}\p{{M}}*\p{{P}}*$")
_SPELLING = regex.compile(r"[\s\p{P}]")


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
        words = _WORD.findall(self._after_said(heard))
        num_agreed = len(os.path.commonprefix([_bare(words[:-1]), _bare(self._unsettled)]))
        self._add("".join(words[:num_agreed]))
        self._unsettled = words[num_agreed:]

    def settle(self, heard: str) -> None:
        """Takes a text of the window that stands."""
        self._add(self._after_said(heard).rstrip())
        self._unsettled = []

    def trim(self, num_characters: int) -> None:
        """The window has lost the audio of so much of `said`."""
        self._window_start = min(len(self.text) - len(self.said) + num_characters, len(self.text))

    def _after_said(self, heard: str) -> str:
        return heard.lstrip()[len(self.said) :]

    def _add(self, text: str) -> None:
        if text and not self.said and self.text and not _JOINS_DIRECTLY.search(self.text[-8:]):
            text = " " + text
        self.text += text


def _bare(words: list[str]) -> list[str]:
    return [_SPELLING.sub("", word).casefold() for word in words]
