"""What a recording's loudness says about it: where it has sound, a voice, or a pause."""

import bisect
import functools
import itertools

import numpy as np
from numpy.typing import NDArray

from triptych_common.audio.silence import as_levels, is_steady_noise
from triptych_common.errors import MediaBudgetExceeded
from triptych_common.media import LOUDNESS_SAMPLES, SAMPLE_RATE, Description
from triptych_llm.serving.speech.activity import find_speech, has_syllables
from triptych_llm.serving.speech.pauses import SILENT_DB, find_pauses

_LEAST_WINDOW_SAMPLES = SAMPLE_RATE
_CUT_SEARCH_SAMPLES = 30 * SAMPLE_RATE
_CUT_WEIGHTS = (1, 2, 3, 2, 1)  # A cut is judged with its neighbours, since a word has brief silences too.
_MUTED_DB = -60
_NOISE_DB = -20  # Music may be as steady as noise, but is louder.
_BELOW_PEAK_DB = 30
_ABOVE_FLOOR_DB = 6
_BELOW_VOICE_DB = 20
_WORD_FRAMES = 3
_SLIVER_SAMPLES = 3 * LOUDNESS_SAMPLES


class Timeline:
    """A recording's loudness. Every position and range is in samples from its start."""

    def __init__(self, recording: Description) -> None:
        """Silence is absolute, or near the recording's floor and far below its peak, or a muted microphone's hiss."""
        self.num_samples = recording.size.samples
        self._loudness = recording.loudness
        self._voice_levels = as_levels(recording.voice_loudness or recording.loudness)
        self._levels = levels = as_levels(recording.loudness)
        quiet = min(np.percentile(levels, 10) + _ABOVE_FLOOR_DB, levels.max() - _BELOW_PEAK_DB)
        if levels.max() <= _MUTED_DB and is_steady_noise(recording.loudness, _MUTED_DB):
            quiet = _MUTED_DB
        self._sounds = np.flatnonzero(levels > max(SILENT_DB, quiet))

    def cut_at_pauses(self, most_samples: int) -> list[range]:
        """Windows that cover the recording exactly once. Each ends where the last part of its longest is quietest."""
        cuts = [0]
        while self.num_samples - cuts[-1] > most_samples:
            latest = min(cuts[-1] + most_samples, self.num_samples - _LEAST_WINDOW_SAMPLES)
            earliest = latest - min(most_samples // 2, _CUT_SEARCH_SAMPLES)
            cuts.append(self._quietest_in(range(earliest, latest)))
        return list(itertools.starmap(range, itertools.pairwise([*cuts, self.num_samples])))

    def phrases_in(self, window: range, most_samples: int) -> list[range]:
        """The window, cut in its longest pause or else where it is quietest, and so on until no part is too long."""
        if len(window) <= most_samples:
            return [window]
        middle = window[_LEAST_WINDOW_SAMPLES:-_LEAST_WINDOW_SAMPLES]
        pauses = (range(before.stop, after.start) for before, after in itertools.pairwise(self.speech_in(window)))
        longest = max((pause for pause in pauses if pause.stop in middle), key=len, default=None)
        cut = longest[-min(len(longest) // 2, _SLIVER_SAMPLES)] if longest else self._quietest_in(middle)
        halves = range(window.start, cut), range(cut, window.stop)
        return [phrase for half in halves for phrase in self.phrases_in(half, most_samples)]

    def speech_in(self, window: range) -> list[range]:
        """The stretches of it that stand out from the noise around them."""
        first = bisect.bisect_right(self._speech, window.start, key=lambda each: each.stop)
        end = bisect.bisect_left(self._speech, window.stop, key=lambda each: each.start)
        return [range(max(each.start, window.start), min(each.stop, window.stop)) for each in self._speech[first:end]]

    def speech_seconds(self, window: range) -> float:
        return sum(map(len, self.speech_in(window))) / SAMPLE_RATE

    def trim_to_speech(self, span: range) -> range:
        """Without the pauses at its ends, or slivers of its neighbours' speech beyond those. With no speech, whole."""
        speech = self.speech_in(span)
        slivers = [each for each in speech if each.start == span.start or each.stop == span.stop]
        for sliver in sorted(slivers, key=len):
            if len(speech) > 1 and len(sliver) <= _SLIVER_SAMPLES and self._is_mostly_outside(sliver):
                speech.remove(sliver)
        return range(speech[0].start, speech[-1].stop) if speech else span

    def sound_in(self, window: range) -> range:
        """The window without the silence at its ends. It is empty if there is nothing else."""
        frames = _frames(window)
        first, end = self._sounds.searchsorted([frames.start, frames.stop])
        if first == end or not window:
            return range(0)
        start = int(self._sounds[first]) * LOUDNESS_SAMPLES
        stop = int(self._sounds[end - 1] + 1) * LOUDNESS_SAMPLES
        return range(max(start, window.start), min(stop, window.stop))

    def pauses_in(self, window: range) -> list[range]:
        """Only those that are sure: in doubt, it finds none."""
        frames = _frames(window)
        pauses = find_pauses(self._levels[frames])
        return [range(_sample(frames, each.start), _sample(frames, each.stop)) for each in pauses]

    def last_word_in(self, window: range) -> int:
        """Where the last word's length of sound begins that is about as loud as the window's speech. Else its start."""
        frames = _frames(window)
        floor, voice = np.percentile(self._levels[frames], [10, 90])
        voiced = np.flatnonzero(self._levels[frames] > max(floor + _ABOVE_FLOOR_DB, voice - _BELOW_VOICE_DB))
        return _sample(frames, int(voiced[-_WORD_FRAMES])) if len(voiced) >= _WORD_FRAMES else window.start

    def is_noise(self, window: range) -> bool:
        """Whether the window's loudness shows no sign of a voice. One may still be buried in the noise."""
        return is_steady_noise(self._loudness[_frames(window)], _NOISE_DB)

    def has_syllables(self, window: range) -> bool:
        return has_syllables(self._voice_levels[_frames(window)])

    @functools.cached_property
    def _speech(self) -> list[range]:
        frames = find_speech(self._voice_levels)
        return [range(each.start * LOUDNESS_SAMPLES, each.stop * LOUDNESS_SAMPLES) for each in frames]

    @functools.cached_property
    def _quietness(self) -> NDArray[np.int64]:
        return np.convolve(np.frombuffer(self._loudness, np.uint8), _CUT_WEIGHTS, "same")

    def _is_mostly_outside(self, part: range) -> bool:
        """Whether this is the lesser part of its stretch of speech."""
        whole = self._speech[bisect.bisect_right(self._speech, part.start, key=lambda each: each.stop)]
        return 2 * len(part) < len(whole)

    def _quietest_in(self, window: range) -> int:
        """The middle of a frame. Of equally quiet ones, the last."""
        frames = range(window.stop // LOUDNESS_SAMPLES - 1, window.start // LOUDNESS_SAMPLES, -1)
        return max(frames, key=self._quietness.__getitem__) * LOUDNESS_SAMPLES + LOUDNESS_SAMPLES // 2


def check_budget(audio_tokens: int, max_mm_tokens: int | None) -> None:
    """The budget is for all of a recording's windows together."""
    if max_mm_tokens is not None and audio_tokens > max_mm_tokens:
        message = f"The audio needs {audio_tokens} tokens, but --max-mm-tokens is {max_mm_tokens}."
        raise MediaBudgetExceeded(message, "file")


def _frames(samples: range) -> slice:
    """The frames of loudness that these samples touch."""
    return slice(samples.start // LOUDNESS_SAMPLES, -(-samples.stop // LOUDNESS_SAMPLES))


def _sample(frames: slice, index: int) -> int:
    return int(frames.start + index) * LOUDNESS_SAMPLES
