"""Where Whisper's windows go, for loudness that is made up and a model that is scripted."""

import itertools
import random

import pytest

from support.whisper import timeline
from triptych_common.media import LOUDNESS_SAMPLES, SAMPLE_RATE, Description, Size
from triptych_llm.serving.speech.timeline import Timeline
from triptych_llm.serving.speech.whisper.passages import cut_passages
from triptych_llm.serving.speech.whisper.timestamps import TICK_SAMPLES

T = 100_000  # The first timestamp. Every token below it is a word.


def talk(seconds):
    """Syllables with no pause between them."""
    return [(0.3, 20), (0.2, 35)] * round(2 * seconds)


def settle(stretches, *heard):
    """Floats are times, and integers words. Gives the segments' times, and the start of the next window."""
    passage = next(cut_passages(timeline(*stretches)))
    spans = passage.settle([T + round(x * 50) if isinstance(x, float) else x for x in heard], T)
    following = passage.window and passage.window.samples.start / SAMPLE_RATE
    return [(span.start / SAMPLE_RATE, span.end / SAMPLE_RATE) for span in spans], following


def cuts(*stretches):
    return [passage.samples.stop / SAMPLE_RATE for passage in cut_passages(timeline(*stretches))][:-1]


def test_what_a_join_may_have_cut_is_heard_again():
    long = talk(70)
    assert settle(long, 0.0, 1, 12.0, 12.0, 2, 29.8) == ([(0, 12)], 12)
    assert settle(long, 0.0, 1, 12.0, 12.0, 2) == settle(long, 0.0, 1, 12.0, 14.0) == ([(0, 12)], 12)
    assert settle(long, 0.0, 1, 12.0) == ([(0, 12)], 12)
    assert settle(long, 0.0, 1, 30.0) == settle(long, 0.0, 1) == ([(0, 30)], 30)
    assert settle(long, 0.0) == ([], 25)
    assert settle(long, 0.0, 1, 0.02)[1] == 1


def test_a_join_that_just_misses_a_pause_moves_into_it():
    speech = [*talk(12), (0.3, 20), (0.7, 50), *talk(60)]
    assert settle(speech, 0.0, 1, 12.0, 12.0) == ([(0, 12)], 12.3)
    assert settle(speech, 0.0, 1, 13.3, 13.3) == ([(0, 13)], 13)
    assert settle(speech, 0.0, 1, 11.0, 11.0) == ([(0, 11)], 11)


def test_the_last_window_ends_a_passage_unless_speech_is_left():
    assert settle(talk(20), 0.0, 1, 12.0, 12.0, 2, 24.0) == ([(0, 12), (12, 20)], None)
    assert settle(talk(20), 0.0, 1, 12.0, 12.0) == settle(talk(20), 0.0, 1, 12.0) == ([(0, 12)], 12)
    assert settle(talk(20), 0.0, 1, 19.5, 19.5)[1] is settle(talk(20), 0.0, 1, 19.0)[1] is None
    assert settle([*talk(12), (8, 45)], 0.0, 1, 12.0)[1] is settle([*talk(12), (8, 45)])[1] is None
    assert settle([(17, 45), *talk(3)]) == ([], 15)


def test_only_a_model_that_says_it_has_finished_has_passed_the_rest_over():
    for heard, is_passed_over in [([T, 1, T + 600], True), ([T, 1, T + 600, T + 600], False)]:
        passage = next(cut_passages(timeline(*talk(20))))
        passage.settle(heard, T)
        assert passage.window.is_passed_over == is_passed_over


def test_a_passage_ends_in_a_late_or_a_long_pause():
    pause = (0.4, 55)
    assert cuts(*talk(20), (0.1, 20), pause, *talk(6), pause, *talk(20)) == [26.7]
    assert cuts(*talk(24), (0.1, 20), (1, 55), *talk(1.5), pause, *talk(20)) == [24.8]
    assert cuts(*talk(10), (60, 55), *talk(10)) == [29.7]
    assert cuts(*talk(10), pause, *talk(19)) == []


def test_without_a_pause_a_passage_goes_on():
    assert cuts(*talk(100)) == cuts((100, 30)) == []
    assert cuts(*talk(5), (0.4, 55), *talk(39.5), (0.4, 55), *talk(20)) == [45.1]


def test_weak_syllables_are_no_pause():
    assert cuts(*talk(25), (0.2, 35), (0.3, 5), *talk(20)) == []  # Not beside a loud word,
    assert cuts(*[(0.5, 24), (0.6, 30)] * 50) == []  # nor in loud noise.


def test_only_real_pauses_are_skipped():
    def first_second(*stretches):
        passage = next(cut_passages(timeline(*stretches)), None)
        return passage and passage.window.samples.start / SAMPLE_RATE

    assert first_second((5, 250)) is first_second((5, 90)) is None
    assert first_second((40, 60), (5, 20)) == 39.7
    assert first_second((0.5, 250), (5, 20)) == first_second((5, 55)) == 0
    assert first_second((10, 50), (3, 70), (1, 3)) == 0  # A quiet voice, a pause and a bang.
    assert first_second((2, 76)) is first_second((1, 250), (2, 68), (2, 63)) is None  # A muted microphone.
    assert first_second((0.5, 78), (1, 64)) == first_second((0.5, 76), (0.2, 30), (1, 76)) == 0  # Faint, and brief.


def test_steady_noise_is_told_from_a_voice():
    def is_noise(*stretches):
        return timeline((30, 10), *stretches).is_noise(range(30 * SAMPLE_RATE, 60 * SAMPLE_RATE))

    assert is_noise((5, 40)) and is_noise((5, 250), (5, 30), (5, 35)) and is_noise((1, 70), (0.1, 20), (1, 70))
    assert not is_noise((20, 40), (0.4, 25), (9, 40)) and not is_noise((30, 12))  # One word, and loud music.


def test_speech_is_found_against_a_floor_that_changes():
    def speech(*stretches):
        line = timeline(*stretches)
        return [(each.start / SAMPLE_RATE, each.stop / SAMPLE_RATE) for each in line.speech_in(range(line.num_samples))]

    words = [(0.3, 20), (0.2, 38)] * 2
    assert speech((5, 70), *words, (5, 70), (9, 38), *words, (5, 38)) == [(5, 6), (20, 20.8)]  # A fan starts.
    assert speech((5, 250), (9, 30), (5, 250)) == speech(*[(0.2, 40), (0.2, 42)] * 20) == []
    assert speech((1, 60), (0.1, 10), (1, 60), (0.5, 20)) == [(2.1, 2.6)]  # A click, and speech to the very end.


def test_a_span_loses_its_pauses_and_a_sliver_of_its_neighbour():
    line = timeline((1, 20), (1, 60), (0.2, 20), (0.5, 60), (1, 20), (1, 60), (1, 20))

    def trimmed(start_s, end_s):
        found = line.trim_to_speech(range(round(start_s * SAMPLE_RATE), round(end_s * SAMPLE_RATE)))
        return found.start / SAMPLE_RATE, found.stop / SAMPLE_RATE

    assert trimmed(0.8, 4.9) == trimmed(1.5, 4.5) == trimmed(2, 3.7) == (2, 3.7)
    assert trimmed(0.5, 4.5) == (0.5, 3.7) and trimmed(1.2, 1.8) == (1.2, 1.8)


def made_up_speech(rng, floor, pause_frames):
    """Five minutes of loudness, and the samples of each sentence. Its words have silences of their own."""
    levels, sentences = [], []
    while len(levels) < 3000:
        start = len(levels)
        for _ in range(rng.randint(3, 16)):
            levels += [rng.randint(15, 24), *[floor] * rng.choice([0, 0, 1, 2]), rng.randint(15, 24), 22]
        sentences.append(range(start * LOUDNESS_SAMPLES, len(levels) * LOUDNESS_SAMPLES))
        levels += [floor + rng.randint(0, 1) for _ in range(rng.choice(pause_frames))]
    return Timeline(Description(Size(samples=len(levels) * LOUDNESS_SAMPLES), bytes(levels))), sentences


def scripted_tokens(rng, sentences, window):
    """A sentence is its number, or -1 if its start is cut off. As Whisper does, it sometimes stops early."""
    tokens = []
    for number, sentence in enumerate(sentences):
        if sentence.stop <= window.start or sentence.start >= window.stop:
            continue
        start, end = (T + max(0, each - window.start) // TICK_SAMPLES for each in (sentence.start, sentence.stop))
        if sentence.stop > window.stop or (tokens and rng.random() < 0.05):
            return tokens + [start] * rng.randint(0, 1)
        tokens += [start, number if sentence.start >= window.start else -1, end]
    return tokens


@pytest.mark.parametrize("floor", [250, 55, 40])
@pytest.mark.parametrize("pause_frames", [[0], [0, 0, 0, 0, 0, 6], [0, 2, 4, 6, 12], [5, 30, 400]], ids=str)
def test_no_sentence_is_lost_or_doubled(floor, pause_frames):
    rng = random.Random(floor)
    line, sentences = made_up_speech(rng, floor, pause_frames)
    passages = list(cut_passages(line))
    spans = []
    for passage in passages:
        while window := passage.window:
            spans += passage.settle(scripted_tokens(rng, sentences, window.samples), T)
    assert [token for span in spans for token in span.tokens if token < T] == list(range(len(sentences)))
    assert all(a.start <= a.end <= b.start for a, b in itertools.pairwise(spans))
    for span in spans:
        spoken = sentences[span.tokens[1]]
        assert abs(span.start - spoken.start) <= TICK_SAMPLES and abs(span.end - spoken.stop) <= TICK_SAMPLES
    assert len(passages) > 4 if any(pause_frames) else len(passages) == 1
