"""A transcript's text in the pieces between which a subtitle may break, and how good a place each break is."""

import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from triptych.v1 import llm_pb2 as pb

LINE_CHARS = 42

_SENTENCE_END = re.compile(r"[.!?…。！？｡؟۔।॥։።။។][\"'”’»)\]」』）]*$")
_CLAUSE_END = re.compile(r"[,;:–—、，；：､،؛][\"'”’»)\]」』）]*$")
_ABBREVIATION = re.compile(r"(?:^|\.)[A-Z][b-df-hj-np-tv-xz]{0,2}\.$")  # Such as Mrs., J. and U.S.
_CLOSERS = tuple(".,;:!?…%”’»)]。、，！？；：」』）ー")
_OPENERS = tuple("¿¡“‘«([「『（")


@dataclass(frozen=True)
class Piece:
    """A word, or a part of one that is too long for a line. Its text has no whitespace."""

    text: str
    follows_space: bool
    start_ms: int
    end_ms: int


def _is_visible(char: str) -> bool:
    """Whether it takes room of its own, unlike a combining mark or a joiner."""
    return unicodedata.category(char) not in ("Mn", "Mc", "Me", "Cf")


def width(text: str) -> int:
    """The number of visible characters."""
    return sum(map(_is_visible, text))


def pieces_of(segment: pb.Segment) -> Iterator[Piece]:
    """The segment's text in pieces that fit a line. Those of one word share its time by their lengths."""
    whole = pb.Word(text=segment.text, start_s=segment.start_s, end_s=segment.end_s)  # An older replica has no words.
    words = segment.words or [whole]
    text = "".join(word.text for word in words)
    times_ms: list[tuple[int, int]] = []  # The start and the end of each character.
    word_starts = set()
    for word in words:
        word_starts.add(len(times_ms))
        times_ms += _character_times_ms(word)
    for start, end in _spans(text, word_starts):
        yield Piece(text[start:end], text[start - 1 : start].isspace(), times_ms[start][0], times_ms[end - 1][1])


def _character_times_ms(word: pb.Word) -> Iterator[tuple[int, int]]:
    start_ms, end_ms = round(word.start_s * 1000), round(word.end_s * 1000)
    shares = [_is_visible(char) and not char.isspace() for char in word.text]
    each_ms = (end_ms - start_ms) / max(sum(shares), 1)
    before = 0
    for share in shares:
        yield start_ms + round(before * each_ms), start_ms + round((before + share) * each_ms)
        before += share


def _spans(text: str, word_starts: set[int]) -> Iterator[tuple[int, int]]:
    """Cuts at whitespace, where a word starts, and evenly within a long word, but never before a combining mark."""
    for run in re.finditer(r"\S+", text):
        visible = [index for index in range(*run.span()) if _is_visible(text[index])]
        words = [visible[:1]]  # The indexes of each one's visible characters.
        for index in visible[1:]:
            if index in word_starts:
                words.append([])
            words[-1].append(index)
        starts = [start for word in words if word for start in word[:: _even_length(len(word))]]
        yield from zip([run.start(), *starts[1:]], [*starts[1:], run.end()], strict=True)


def _even_length(length: int) -> int:
    """The length of the fewest equal parts that each fit a line."""
    return math.ceil(length / math.ceil(length / LINE_CHARS))


def break_cost(before: Piece, after: Piece) -> float:
    """How bad it is to end a cue between two pieces. Below zero, it is better than going on."""
    if after.text.startswith(_CLOSERS) or before.text.endswith(_OPENERS) or not _is_visible(after.text[0]):
        return 40
    if _ends_sentence(before, after):
        return -2
    cost = 3 if _CLAUSE_END.search(before.text) else 10 if after.follows_space else 13
    return max(cost - (after.start_ms - before.end_ms) / 70, -1)


def _ends_sentence(before: Piece, after: Piece) -> bool:
    is_within_word = before.text.endswith(".") and not after.follows_space  # As in 3.5.
    goes_on = is_within_word or after.text[0].islower() or _ABBREVIATION.search(before.text)
    return bool(_SENTENCE_END.search(before.text)) and not goes_on
