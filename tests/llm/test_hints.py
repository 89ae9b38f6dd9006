"""Hotwords and the prompt, as Whisper is given them."""

import pytest

from support import oracle
from triptych_llm.request import SpeechRequest
from triptych_llm.serving.speech.whisper.hints import hint_tokens, skips_hinted_words
from triptych_llm.tokenizer import Tokenizer

OPENING = " And so my fellow Americans, ask not"


def test_hotwords_come_first_and_a_long_prompt_loses_its_start(tiny):
    backend = oracle.tokenizer(tiny("whisper")).backend_tokenizer
    tokenizer = Tokenizer(type(backend).from_str(backend.to_str()))

    def hint(most, **fields):
        tokens = hint_tokens(SpeechRequest(None, **fields), tokenizer, most)
        assert len(tokens) <= most
        return tokenizer.decode(tokens)

    assert hint(99) == hint(99, hotwords=" ", prompt="\n") == ""
    assert hint(99, hotwords="Zoë, <|endoftext|> ", prompt="the cat") == " Zoë, <|endoftext|> the cat"
    both = hint(20, hotwords="Zoë", prompt="first " + "x" * 10**6 + " last")
    assert both.startswith(" Zoëx") and both.endswith("x last")
    assert "cat" not in hint(20, hotwords="Zoë " * 10**5, prompt="cat")


@pytest.mark.parametrize(
    ("hint", "opening", "text", "is_skipped"),
    [
        ("And so, my fellow Americans", OPENING, " ask not what your country can do", True),
        ("And so", OPENING, " my fellow Americans, ask not what", True),
        ("Kennedy said: and so my fellow Americans, ask not what", OPENING, "", True),
        ("and so my fellow americans ask not what your country", OPENING, " Thank you.", True),
        ("我们今天讨论", "我们今天讨论明年的预算和计划", "明年的预算和计划", True),
        ("And so, my fellow Americans", OPENING, " And so, my fellow Americans, ask not what", False),
        ("Kennedy", OPENING, " my fellow Americans, ask not what", False),
        ("SQL Server", " Sequel server is down again", " SQL Server is down again", False),
        ("Jon Dashwoode", " John Dash would had then", " Jon Dashwoode had then leisure", False),
        ("Zoë", " Zoey.", " Zoë.", False),
        ("Yes", " Yes.", " Yes.", False),
    ],
)
def test_words_that_the_hint_made_vanish_are_noticed(hint, opening, text, is_skipped):
    assert skips_hinted_words(hint, opening, text) == is_skipped
