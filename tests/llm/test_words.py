"""Words, and their times."""

import itertools
import json
import random
import shutil

import numpy as np
import pytest
import torch
from transformers import WhisperForConditionalGeneration
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

from support import oracle
from support.recordings import sound, wav
from support.stack import running_llm
from support.whisper import script_segment, timeline
from triptych_common.media import SAMPLE_RATE
from triptych_llm.layers.alignment import alignment_scores
from triptych_llm.serving.speech.whisper import window_decoder, word_alignment
from triptych_llm.serving.speech.words import estimated_words, speech_of, split_words, timed_words


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        (" And| so|,| Americ|ans|!", " And| so,| Americans!"),
        (" it|'s| well|-|known|:| 3|.|5|%", " it's| well-known:| 3.5%"),
        (' he| said| "|go|"| (|now|)| ¿|qué|?', ' he| said| "go"| (now)| ¿qué?'),
        (" Quoi| ?| Non| -| si| ...", " Quoi ?| Non -| si ..."),
        (" -| Yes", " - Yes"),
        ("我们|今天|，||讨|论|iPhone|。", "我们|今天，|讨|论|iPhone。"),
        ("「|コ|ー|ヒ|ー|」|を|ち|ょ|っ|と|「|はい|」", "「コー|ヒー」|を|ちょっ|と|「はい」"),
        ("ส|วั|ส|ด|ี|เ|ร|า|ไ|ป", "ส|วั|ส|ดี|เรา|ไป"),
        (" 안|녕| 하|세요", " 안녕| 하세요"),
        (" नम|स|्|ते| ||द|ो", " नमस्ते| दो"),
        ("a| |b|,| |(|c|)| |!", "a| b,| (c) !"),
        (" ...", " ..."),
    ],
)
def test_words_keep_their_punctuation_and_scripts_without_spaces_are_split(pieces, words):
    pieces = pieces.split("|")
    assert ["".join(pieces[each.start : each.stop]) for each in split_words(pieces)] == words.split("|")


def test_any_text_is_in_its_words_once_and_they_are_in_order():
    rng = random.Random(0)
    line = timeline(*[(rng.choice([0.1, 0.4, 1]), rng.choice([20, 30, 60])) for _ in range(40)])
    for _ in range(300):
        pieces = rng.choices(["", " ", "a", " b", ",", " (", "猫", "ー", "เ", "\u0301", "\n"], k=rng.randint(1, 12))
        times = sorted(rng.randrange(line.num_samples) for _ in range(len(pieces) + 1))
        words = timed_words(pieces, times, line)
        edges = [times[0] / SAMPLE_RATE, *(edge for word in words for edge in (word.start_s, word.end_s))]
        assert "".join(word.text for word in words) == "".join(pieces)
        assert edges == sorted(edges) and edges[-1] <= times[-1] / SAMPLE_RATE


def seconds(words):
    return [pytest.approx((word.start_s, word.end_s), abs=0.01) for word in words]


def test_a_word_has_neither_the_pause_before_it_nor_the_time_of_its_punctuation():
    line = timeline((1, 60), (0.5, 20), (1, 60), (1, 20), (1, 60))
    times = [round(each * SAMPLE_RATE) for each in (0, 1.4, 2.9, 3.2, 4.5)]
    assert seconds(timed_words([" one", " two", " three", "."], times, line)) == [
        (1, 1.4),
        (2.5, 2.9),
        (2.9, 3.2),
    ]


def test_a_word_after_music_is_no_longer_than_a_word():
    music = timeline(*[(0.2, 20), (0.2, 35)] * 30)
    assert seconds(timed_words([" And"], [0, 10 * SAMPLE_RATE], music)) == [(9.1, 10)]


def test_estimated_words_lie_in_the_speech():
    line, text = timeline((1, 60), (0.8, 20), (5, 60), (0.4, 20), (1, 60)), " one two six"
    speech = speech_of(text, range(line.num_samples), line)
    assert seconds(estimated_words(text, speech, line)) == [(1, 1.4), (1.4, 1.8), (6.8, 7.2)]
    assert speech_of(text * 9, range(line.num_samples), line) == [range(line.num_samples)]


def reference_scores(weights):
    """From attention's [heads, tokens, embeddings], as transformers has them."""
    weights = weights / weights.sum(-1, keepdim=True)
    deviation, mean = torch.std_mean(weights, -2, keepdim=True, correction=0)
    return _median_filter((weights - mean) / deviation, 7).mean(0)


@pytest.mark.parametrize("num_embeddings", [2, 3, 4, 50])
def test_a_heads_scores_are_those_of_transformers(num_embeddings):
    queries, keys = torch.randn(9 + num_embeddings, 16, generator=torch.Generator().manual_seed(0)).split(
        [9, num_embeddings]
    )
    expected = reference_scores((queries @ keys.T / 4).softmax(1)[None])
    torch.testing.assert_close(alignment_scores(queries, keys), expected)


def test_the_path_is_that_of_transformers():
    scores = np.random.default_rng(0).normal(size=(12, 40)).astype(np.float32)
    tokens, ticks = _dynamic_time_warping(-scores.astype(np.float64))
    assert word_alignment.first_ticks(scores).tolist() == [ticks[tokens == token][0] for token in range(12)]


@pytest.mark.parametrize(
    ("named", "heads", "flags"),
    [
        ([[0, 1], [1, 0], [7, 0]], [(0, 1), (1, 0)], {"max_num_batched_tokens": 24}),
        pytest.param(None, [(1, 0), (1, 1)], {"enable_prefix_caching": False}, marks=pytest.mark.slow),
    ],
)
async def test_the_engine_aligns_by_the_checkpoints_heads(tiny, tmp_path, monkeypatch, named, heads, flags):
    """The text is longer than a step or a block, and the second request finds all of it in the prefix cache."""
    folder = shutil.copytree(tiny("whisper"), tmp_path / "model")
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"alignment_heads": named}))
    tokenizer, samples, text = oracle.tokenizer(folder), sound(0, 2), " the cat sat on the mat, and then" * 3
    tokens = tokenizer.encode(text, add_special_tokens=False)
    script_segment(monkeypatch, tokens, end_s=2)
    monkeypatch.setattr(window_decoder, "_FALLBACK_TEMPERATURES", (0.0,))
    seen, real_first_ticks = [], word_alignment.first_ticks
    monkeypatch.setattr(word_alignment, "first_ticks", lambda scores: seen.append(scores) or real_first_ticks(scores))
    async with running_llm(folder, **flags) as llm:
        replies = [await llm.transcribe(wav(samples), language="de", word_times="WORD_TIMES_ALIGNED") for _ in range(2)]
        plain = await llm.transcribe(wav(samples), language="de")
        assert await llm.is_idle()
    lead = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"])
    with torch.no_grad():
        attention = WhisperForConditionalGeneration.from_pretrained(folder, attn_implementation="eager")(
            oracle.processor(folder)(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features,
            decoder_input_ids=torch.tensor([[*lead, *tokens, tokenizer.eos_token_id]]),
            output_attentions=True,
        ).cross_attentions
    expected = reference_scores(torch.stack([attention[layer][0, head, :, :100] for layer, head in heads]))[3:-1]
    for scores in seen[-2:]:
        np.testing.assert_allclose(scores, expected, atol=2e-3)
    (segment,) = replies[0].segments
    assert len(tokens) > 24 and [word.text for word in segment.words] == [f" {word}" for word in text.split()]
    assert (segment.start_s, segment.end_s) == (segment.words[0].start_s, segment.words[-1].end_s)
    assert all(a.start_s <= a.end_s <= b.start_s for a, b in itertools.pairwise(segment.words))
    assert not plain.segments[0].words and plain.finished.usage == replies[0].finished.usage
