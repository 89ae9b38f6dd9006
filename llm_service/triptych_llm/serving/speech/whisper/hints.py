"""Hotwords and the prompt. Whisper is given them as the text that came before each window."""

from difflib import SequenceMatcher

from triptych_llm.request import SpeechRequest
from triptych_llm.serving.speech.words import bare
from triptych_llm.tokenizer import Tokenizer

_LEAST_MATCH_CHARS = 6
_LEAST_LOST_CHARS = 3
_ECHOED_SHARE = 0.6


def hint_tokens(request: SpeechRequest, tokenizer: Tokenizer, most: int) -> list[int]:
    """All of the hotwords that fit in `most` tokens, and then the end of the prompt, in the room that is left."""
    most_chars = most * tokenizer.longest_token
    hotwords = text_tokens(request.hotwords.strip()[:most_chars], tokenizer)[:most]
    prompt = text_tokens(request.prompt.strip()[-most_chars:], tokenizer)
    return hotwords + prompt[max(0, len(hotwords) + len(prompt) - most) :]


def text_tokens(text: str, tokenizer: Tokenizer) -> list[int]:
    """As Whisper would write the text. Control tokens spelled in it stay text."""
    return tokenizer.encode(tokenizer.escape(" " + text)) if text else []


def skips_hinted_words(hint: str, opening: str, text: str) -> bool:
    """Whether the model left out a window's first words because the hint has them, so that they seemed written already.

    `text` is what it wrote with the hint, and `opening` how it begins without.
    """
    hint, opening, text = map(bare, (hint, opening, text))
    start, text_start, size = SequenceMatcher(None, opening, text[: len(opening)], autojunk=False).find_longest_match()
    if size < min(_LEAST_MATCH_CHARS, len(opening), len(text) or 1):
        start, text_start = len(opening), 0
    if start - text_start < _LEAST_LOST_CHARS:
        return False
    echoed = SequenceMatcher(None, opening[:start], hint, autojunk=False).get_matching_blocks()
    return sum(each.size for each in echoed if each.size >= _LEAST_LOST_CHARS) >= _ECHOED_SHARE * min(start, len(hint))
