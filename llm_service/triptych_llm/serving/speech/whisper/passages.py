"""Where each of Whisper's windows lies, and which of its segments stand.

A recording is cut into *passages*, which end in pauses. No word is in two of them, so they can be heard in any order.
Most are one window. Within a longer one, each window starts where the last whole segment ended.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from triptych_common.media import LOUDNESS_SAMPLES, SAMPLE_RATE
from triptych_common.models.families.audio import WINDOW_SAMPLES
from triptych_llm.serving.speech.timeline import Timeline
from triptych_llm.serving.speech.whisper.timestamps import Span, split_spans

_EDGE_SAMPLES = SAMPLE_RATE  # A segment that ends this near a join may have a word cut in two.
_STAMP_ERROR_SAMPLES = SAMPLE_RATE // 2  # The model often rounds its times to whole seconds.
_LEAST_ADVANCE = SAMPLE_RATE
_OVERLAP_SAMPLES = 5 * SAMPLE_RATE  # The model overlooks speech that starts at the end of a window with no other.
_LONG_PAUSE_SAMPLES = SAMPLE_RATE
_LEAD_SAMPLES = 3 * LOUDNESS_SAMPLES  # Of a pause, before the next word.
_LEAST_PASSAGE_SAMPLES = WINDOW_SAMPLES // 2  # A window costs the encoder the same, however little it holds.
_PAUSE_WORTH = 5  # Longer pauses lie between sentences. A second of one is worth so many seconds of a fuller window.


class Window(NamedTuple):
    """Samples to hear, and what is known of them."""

    samples: range
    is_noise: bool = False
    is_passed_over: bool = False  # The model has heard all of them before, and found no words there.
    unsaid_before: int = 0  # If it ends its passage: a text that stops before this sample has left speech out.
    has_syllables: bool = False


class Passage:
    """One passage, while it is heard: decode its `window` and `settle` that, until there is none."""

    def __init__(self, timeline: Timeline, samples: range) -> None:
        self.samples = samples
        self._timeline = timeline
        self._sound_end = timeline.sound_in(samples).stop
        self.window = self._window_from(samples.start)

    def settle(self, tokens: Sequence[int], first_timestamp: int, is_only_try: bool = False) -> list[Span]:
        """The segments that stand. What the window's end may have cut, or the model left out, is in the next window.

        With `is_only_try`, no window follows the one that reaches the passage's end.
        """
        window = self.window
        assert window
        heard = window.samples
        is_last = self._sound_end <= heard.stop
        least = heard.start + _LEAST_ADVANCE
        if not any(token < first_timestamp for token in tokens):
            overlap = heard.stop - _OVERLAP_SAMPLES
            goes_on = not is_last or (least <= overlap < window.unsaid_before and not is_only_try)
            self.window = self._window_from(overlap, is_passed_over=is_last) if goes_on else None
            return []
        spans, unfinished = split_spans(heard, tokens, first_timestamp)
        if is_last and (is_only_try or self._says_all(spans[-1], unfinished, window)):
            self.window = None
            return spans
        finished = spans[:-1] if unfinished else spans
        whole = [span for span in finished if is_last or span.end <= heard.stop - _EDGE_SAMPLES]
        *earlier, last = whole if whole and whole[-1].end >= least else spans
        join = max(self._into_pause(last.end, heard), least)
        self.window = self._window_from(join, is_passed_over=is_last and not unfinished)
        return [*earlier, last._replace(end=max(last.start, min(last.end, join)))]

    def split(self, position: int) -> tuple["Passage", "Passage"]:
        """What is still to be heard, as one passage before a sample of its window and one from there on."""
        assert self.window
        parts = range(self.window.samples.start, position), range(position, self.samples.stop)
        return Passage(self._timeline, parts[0]), Passage(self._timeline, parts[1])

    def _says_all(self, last: Span, is_unfinished: bool, window: Window) -> bool:
        """With an unfinished segment the model says that there is more, which counts wherever there is room for it."""
        if is_unfinished:
            return last.start >= max(window.unsaid_before, self._sound_end - _EDGE_SAMPLES)
        return last.end >= window.unsaid_before

    def _window_from(self, position: int, is_passed_over: bool = False) -> Window | None:
        timeline = self._timeline
        if not (rest := _after_silence(timeline, range(position, self.samples.stop))):
            return None
        samples = rest[:WINDOW_SAMPLES]
        is_last = self._sound_end <= samples.stop
        unsaid_before = timeline.last_word_in(samples) - _STAMP_ERROR_SAMPLES if is_last else 0
        return Window(
            samples, timeline.is_noise(samples), is_passed_over, unsaid_before, timeline.has_syllables(samples)
        )

    def _into_pause(self, position: int, heard: range) -> int:
        """A segment's end that just misses a pause means that pause, and would cut or repeat the word between."""
        nearest = (min(max(position, pause.start), pause.stop) for pause in self._timeline.pauses_in(heard))
        near = (each for each in nearest if abs(each - position) <= _STAMP_ERROR_SAMPLES)
        return min(near, key=lambda each: abs(each - position), default=position)


def cut_passages(timeline: Timeline) -> Iterator[Passage]:
    """In order. Together they have all of the recording's sound, once."""
    end = 0
    while rest := _after_silence(timeline, range(end, timeline.num_samples)):
        end = _passage_end(timeline, rest)
        yield Passage(timeline, range(rest.start, end))


def _after_silence(timeline: Timeline, rest: range) -> range:
    """Without a long pause at its start: after one, the model invents or misplaces words. Empty if it is all silent."""
    if not (sound := timeline.sound_in(rest)):
        return range(0)
    return range(sound.start - _LEAD_SAMPLES, rest.stop) if sound.start - rest.start >= _LONG_PAUSE_SAMPLES else rest


def _passage_end(timeline: Timeline, rest: range) -> int:
    """In a pause that the first window reaches, or else the second, and so on: a late one, or a long one."""
    sound_end = timeline.sound_in(rest).stop
    for reach in range(rest.start + WINDOW_SAMPLES, sound_end, WINDOW_SAMPLES - _OVERLAP_SAMPLES):
        latest = min(reach, sound_end - _OVERLAP_SAMPLES)  # The last words keep some context.
        worth = {}
        for pause in timeline.pauses_in(range(reach - WINDOW_SAMPLES, reach)):
            lead = min(len(pause) // 2, _LEAD_SAMPLES)
            cut = min(pause.stop - lead, latest)
            if cut >= max(pause.start + lead, rest.start + _LEAST_PASSAGE_SAMPLES):
                worth[cut] = cut + _PAUSE_WORTH * min(len(pause), _LONG_PAUSE_SAMPLES)
        if worth:
            return max(worth, key=worth.__getitem__)
    return rest.stop
