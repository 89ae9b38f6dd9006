"""Watches Whisper's windows, or scripts them."""

from collections import defaultdict

import numpy as np
import torch

from triptych_common.media import LOUDNESS_SAMPLES, Description, Size
from triptych_llm.serving.speech.timeline import Timeline
from triptych_llm.serving.speech.whisper import window_decoder
from triptych_llm.serving.speech.whisper.logits_processor import WhisperLogitsProcessor


def timeline(*stretches):
    """Of (seconds, decibels below full scale)."""
    loudness = b"".join(bytes([level]) * round(seconds * 10) for seconds, level in stretches)
    return Timeline(Description(Size(samples=len(loudness) * LOUDNESS_SAMPLES), loudness))


def record_windows(monkeypatch):
    """Gives each attempt's logits, by its processor, which gains the attempt's `language`."""
    logits, languages = defaultdict(list), {}
    real_restrict, real_prompt = WhisperLogitsProcessor.restrict_own, window_decoder.WindowDecoder._prompt

    def prompt(decoder, written):
        languages[id(written)] = decoder.language
        return real_prompt(decoder, written)

    def restrict(rules, row):
        rules.language = languages[id(rules.tokens)]
        logits[rules].append(torch.tensor(row))
        real_restrict(rules, row)

    monkeypatch.setattr(window_decoder.WindowDecoder, "_prompt", prompt)
    monkeypatch.setattr(WhisperLogitsProcessor, "restrict_own", restrict)
    return logits


def script_segment(monkeypatch, tokens, end_s):
    """Makes each window one segment, of these tokens. For a None, the model chooses one."""

    def restrict(rules, logits):
        vocabulary = rules._vocabulary
        forced = [vocabulary.first_timestamp, *tokens, vocabulary.first_timestamp + round(50 * end_s), vocabulary.end]
        logits[vocabulary.end :] = -np.inf
        if (token := forced[len(rules.tokens)]) is not None:
            logits[token] = 1000

    monkeypatch.setattr(WhisperLogitsProcessor, "restrict_own", restrict)
