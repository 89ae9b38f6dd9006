"""Divides a transcript into words, and gives each its time."""

import itertools
import unicodedata
from collections.abc import Sequence

import numpy as np
import regex

from triptych_common.media import SAMPLE_RATE
from triptych_llm.serving.speech.events import Word
from triptych_llm.serving.speech.timeline import Timeline

_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}\p{Tibetan}]")
# Marks, Japanese small kana and length signs, and the vowels that Thai and Lao write after a consonant.
_NEVER_FIRST = regex.compile(r"[\p{M}\p{Line_Break=CJ}\p{Line_Break=NS}ะาำๆະາຳ]")
_NEVER_LAST = regex.compile(r"[\p{Logical_Order_Exception}\p{Indic_Syllabic_Category=Invisible_Stacker}]")
_OPENS = regex.compile(r"\s*[\p{Ps}¿¡]|\s+[\p{Pi}\"']")
_LONGEST_WORD_S = 0.6  # Beyond this, and so much for each letter, a word's time has the gap before it.
_LONGEST_LETTER_S = 0.1
_FASTEST_CHARS_PER_S = 35


def split_words(pieces: Sequence[str]) -> list[range]:
    """The pieces of each word, given a text in pieces such as tokens. Punctuation stays with its word.

    Where a script has no spaces, each piece is a word, unless a line could not break there. A piece with no text is
    the start of a character that the next one completes.
    """
    starts = [0]
    word = ""
    gap = 0  # The first piece since the word's last letter that may belong to the next word.
    between = ""  # The text from there on.
    for index, piece in enumerate(pieces):
        if not _is_spoken(piece):
            if not between and piece.strip() and not _OPENS.match(piece):
                word += piece
                gap = index + 1
            elif between.isspace() and piece.strip() and not _OPENS.match(between + piece):
                word += between + piece
                gap, between = index + 1, ""
            else:
                between += piece
            continue
        if _is_spoken(word) and _is_break(word, between + piece):
            starts.append(gap)
            word = ""
        word += between + piece
        gap, between = index + 1, ""
    return list(itertools.starmap(range, itertools.pairwise([*starts, len(pieces)])))


def timed_words(pieces: Sequence[str], times: Sequence[int], timeline: Timeline) -> list[Word]:
    """`times` has the sample at which each piece begins, and one for the end. A word is cut down to its speech."""
    words = []
    for own in split_words(pieces):
        text = "".join(pieces[own.start : own.stop])
        end = next((index + 1 for index in reversed(own) if _is_spoken(pieces[index])), own.stop)
        spoken = timeline.trim_to_speech(range(times[own.start], times[end]))
        end_s = spoken.stop / SAMPLE_RATE
        longest_s = _LONGEST_WORD_S + _LONGEST_LETTER_S * len(text.strip().encode())
        words.append(Word(text, max(spoken.start / SAMPLE_RATE, end_s - longest_s), end_s))
    return words


def speech_of(text: str, span: range, timeline: Timeline) -> list[range]:
    """The stretches in which a text is spoken. Where noise seems to hide much of the speech, all of `span`."""
    speech = timeline.speech_in(timeline.trim_to_speech(span))
    is_enough = len(text) * SAMPLE_RATE < _FASTEST_CHARS_PER_S * sum(map(len, speech))
    return speech if is_enough else [span]


def estimated_words(text: str, speech: Sequence[range], timeline: Timeline) -> list[Word]:
    """For a model that gives no times: every letter takes as much of the speech as any other."""
    elapsed = np.cumsum([0, *map(len, speech)])
    edges = [edge for each in speech for edge in (each.start, each.stop)]
    letters = np.cumsum([0, *map(_is_spoken, text)]) if _is_spoken(text) else np.arange(len(text) + 1)
    times = np.interp(letters * elapsed[-1] / letters[-1], elapsed.repeat(2)[1:-1], edges)
    return timed_words(text, times.round().astype(int).tolist(), timeline)


def bare(text: str) -> str:
    """Without case, spaces or punctuation, in which two hearings of the same words may differ."""
    return "".join(filter(str.isalnum, text.casefold()))


def _is_spoken(text: str) -> bool:
    return any(unicodedata.category(character)[0] in "LNM" for character in text)


def _is_break(word: str, following: str) -> bool:
    if word[-1].isspace() or following[0].isspace():
        return True
    has_no_spaces = _UNSPACED.search(word) or _UNSPACED.search(following)
    return bool(has_no_spaces and not _NEVER_FIRST.match(following) and not _NEVER_LAST.match(word[-1]))
