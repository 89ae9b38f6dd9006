"""How a transcript is divided into cues and lines, and written as subtitles."""

import itertools
import random
import unicodedata

import pytest

from support.transcripts import segment_of, spoken
from triptych.v1 import llm_pb2 as pb
from triptych_gateway.openai.audio import cues as cues_module
from triptych_gateway.openai.audio.cues import CueBuilder
from triptych_gateway.openai.audio.subtitles import Subtitles


def cues_of(*segments, duration_s=10_000):
    builder = CueBuilder(duration_s)
    return [cue for segment in segments for cue in builder.add(segment)] + builder.finish()


def texts_of(*segments):
    return [" / ".join(cue.lines) for cue in cues_of(*segments)]


def times_of(*segments, **options):
    return [(cue.start_ms, cue.end_ms) for cue in cues_of(*segments, **options)]


def is_mark(char):
    return unicodedata.category(char).startswith("M")


@pytest.mark.parametrize(
    "expected",
    [
        ["We start with last year's budget.", "Then we turn to the plan for hiring."],
        ["Yes. We can do that by Friday."],
        ["When the results came back / from the laboratory last week,",
         "nobody on the team could / believe what they said."],
        ["I asked them for it twice, / and in the end I went to get it."],
        ["The report was written by Dr. Smith today."],
        ["Nobody thought that it would / take as long as it did."],
    ],
)  # fmt: skip
def test_breaks_follow_the_punctuation_and_lines_are_balanced(expected):
    assert texts_of(spoken(" ".join(expected).replace(" / ", " "))) == expected


def test_without_punctuation_a_pause_decides():
    first, second = "so we went down to the river", "and there we found the boat that they had left behind for us"
    assert [text.replace(" / ", " ") for text in texts_of(spoken(f"{first} | {second}"))] == [first, second]


def test_a_word_too_many_is_not_left_alone():
    text = "the committee will meet again on the first day of next month to go over all of it, briefly."
    assert min(len(each.split()) for each in texts_of(spoken(text))) > 4


def test_a_cue_spans_segments_but_no_long_pause_or_change_of_language():
    first = spoken("and so", 14.5)
    assert texts_of(first, spoken("on", 15.2)) == ["and so on"]
    assert texts_of(first, spoken("weiter", 15.2, language="de")) == ["and so", "weiter"]
    assert times_of(first, spoken("on", 17)) == [(14_500, 15_100), (17_000, 17_300)]


def test_a_word_may_be_too_long_or_too_short():
    assert texts_of(segment_of([(" " + "a" * 100, 0, 3)])) in (
        [f"{'a' * 34} / {'a' * 34}", "a" * 32],
        ["a" * 34, f"{'a' * 34} / {'a' * 32}"],
    )
    assert times_of(segment_of([(" Oh", 2, 20)])) == [(2000, 9000)]
    assert times_of(segment_of([(" Oh", 2, 2)])) == [(2000, 2200)]
    assert times_of(segment_of([(" Oh", 2, 2)]), duration_s=2.05) == [(2000, 2050)]


def test_a_script_without_spaces_breaks_at_its_punctuation_and_gains_no_spaces():
    sentences = ["今日は来年の予算について話し合いたいと思います。", "その後で、採用の計画を見ていきましょう。"]
    words = [(char, number / 5, (number + 1) / 5) for number, char in enumerate("".join(sentences))]
    assert texts_of(segment_of(words, "ja")) == sentences


def test_marks_take_no_room():
    line = " ".join(["e\u0301" * 6] * 6)
    assert texts_of(spoken(line)) == [line]


def test_a_segment_without_words_shares_out_its_time():
    text = " We start with last year's budget. Then we turn to the plan for hiring."
    (start, middle), (_, end) = times_of(pb.Segment(start_s=1, end_s=11, text=text))
    assert (start, end) == (1000, 11_000) and 5500 < middle < 6500


def random_segments(rng):
    """Words of every awkward kind, in which only German ones have an ß."""

    def text(language):
        letters = "ß" if language == "de" else rng.choice(["abcdefg", "日本語", ["e\u0301", "ที่", "कि"]])
        length = rng.choice([1, 2, 3, 4, 5, 7, 9] * 9 + [42, 43, 200])
        space = "" if letters == "日本語" else rng.choice([" "] * 9 + ["", "\n\n", " \t"])
        return space + "".join(rng.choices(letters, k=length)) + rng.choice([""] * 12 + [",", ".", "。", "?", " "])

    now_ms = 0
    pauses_ms = rng.choice([[0], [0] * 20 + [100, 400, 999, 1000, 5000]])
    lengths_ms = rng.choice([[0], [50], [0, 10, 200, 300, 300, 500] * 9 + [6999, 9000]])
    language = "en"
    for _ in range(rng.randint(1, 20)):
        language = rng.choice([language] * 20 + ["en", "de"])
        words = []
        for _ in range(rng.randint(1, 50)):
            start_ms = now_ms + rng.choice(pauses_ms)
            now_ms = start_ms + rng.choice(lengths_ms)
            words.append((text(language), start_ms / 1000, now_ms / 1000))
        yield segment_of(words, language)


@pytest.mark.parametrize("seed", range(30))
def test_the_rules_hold_for_any_words(seed):
    segments = list(random_segments(random.Random(seed)))
    spoken_text = " ".join("".join(segment.text for segment in segments).split())
    word_of_char = [word for each in segments for word in each.words for char in word.text if not char.isspace()]
    offset = num_chars = shown_until_ms = 0
    for cue in cues_of(*segments):
        assert shown_until_ms <= cue.start_ms < cue.end_ms <= cue.start_ms + 7000 and 1 <= len(cue.lines) <= 2
        for line in cue.lines:
            assert 0 < sum(not is_mark(char) for char in line) <= 42 and not is_mark(line[0]) and line == line.strip()
            offset += spoken_text[offset] == " "
            assert spoken_text.startswith(line, offset)
            offset += len(line)
        letters = "".join(cue.lines).replace(" ", "")
        assert len({char == "ß" for char in letters if char.isalpha()}) <= 1
        words = word_of_char[num_chars : (num_chars := num_chars + len(letters))]
        assert all(round(after.start_s - before.end_s, 3) < 1 for before, after in itertools.pairwise(words))
        first, last = words[0], words[-1]
        assert round(first.start_s * 1000) <= cue.start_ms <= max(round(first.end_s * 1000), shown_until_ms)
        assert round(last.start_s * 1000) <= cue.end_ms <= max(round(last.end_s * 1000), cue.start_ms + 200)
        shown_until_ms = cue.end_ms
    assert offset == len(spoken_text)


def test_speech_without_a_pause_gives_cues_as_it_goes_for_a_constant_work_per_word(monkeypatch):
    sizes = []
    real = cues_module._Stretch
    monkeypatch.setattr(cues_module, "_Stretch", lambda pieces: sizes.append(len(pieces)) or real(pieces))
    sentence = "This is one of very many sentences."
    builder = CueBuilder(1000)
    early = [cue for number in range(300) for cue in builder.add(spoken(sentence, number * 2.1))]
    assert len(early) > 250 and [cue.lines for cue in early + builder.finish()] == [(sentence,)] * 300
    assert max(sizes) <= 256 and sum(sizes) < 1.2 * 7 * 300


def written(response_format, *segments):
    subtitles = Subtitles(response_format, 4000)
    return "".join(map(subtitles.add, segments)) + subtitles.finish()


def test_speech_stays_text():
    first = segment_of([(" a <b>\n\n{\\an8} & c ", 0, 2)])
    second = segment_of([(" d", 3599.9996, 3600), (" --", 3600, 3601), ("> e", 3601, 3601.5)])
    assert written("srt", first, second) == (
        "1\n00:00:00,000 --> 00:00:02,000\na <\u2060b> {\u2060\\an8} & c\n\n2\n01:00:00,000 --> 01:00:01,500\nd → e\n\n"
    )
    assert written("vtt", first, second) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:02.000\na &lt;b&gt; {\\an8} &amp; c\n\n"
        "01:00:00.000 --> 01:00:01.500\nd → e\n\n"
    )
    assert written("vtt", segment_of([("&" * 42, 0, 2)])).endswith(f"\n{'&amp;' * 42}\n\n")


def test_silence_has_no_cues():
    assert (written("srt"), written("vtt")) == ("", "WEBVTT\n\n")
