"""Finds turns of speech in audio as it comes, by its loudness.

A voice rises and falls again within a second or two. The *floor* is what is left of the loudness when every such rise
is cut off, which is its morphological opening. So the floor follows noise that starts or stops, and needs no quiet lead
to learn from. The latest frames' floor depends on audio that has not come. A turn therefore starts only on a sound that
has fallen again, and ends only on a pause that no later audio could turn into a voice.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from triptych_llm.serving.live.audio import FRAME_S, AudioFormat
from triptych_llm.serving.live.options import MOST_MS, TurnDetection

_STEP_FRAMES = 5
_RISE_FRAMES = 101  # A sound that does not fall for so long is noise.
_CLICK_FRAMES = 2
_ONSET_FRAMES = 5  # A turn starts with so many loud ones in a row.
_TAIL_FRAMES = 15  # Of its last pause, which a turn keeps for the faint end of a word.
_KEPT_FRAMES = 2 * _RISE_FRAMES + round(MOST_MS / 1000 / FRAME_S)
_SILENT_DB = -100
# At the thresholds 0 and 1:
_ONSET_RISE_DB = (3, 12)
_LEAST_FLOOR_DB = (-100, -65)
_HOLD_SHARE = 0.55  # A turn goes on while the sound rises by this share of what starts one.
_BELOW_PEAK_DB = 38  # The floor is never further below the last loud sound, so that a breath or an echo is no voice.


class Turn(NamedTuple):
    """A turn of speech so far. Its positions count the session's bytes."""

    start: int  # With its padding.
    end: int
    is_paused: bool  # Unless the voice comes back, `end` is final.
    is_over: bool


class TurnDetector:
    """Judges the audio every tenth of a second, so how it is cut into pieces makes no difference."""

    def __init__(self, audio_format: AudioFormat, position: int, options: TurnDetection) -> None:
        """`position` is that of the first byte that it will be given."""
        self.options = options
        self._format = audio_format
        self._step = bytearray()
        self._levels = np.full(_KEPT_FRAMES, _SILENT_DB, np.float32)
        self._position = position  # The end of the last of `_levels`.
        self._earliest = position  # Of the next turn's voice.
        self._start: int | None = None  # Of the turn that goes on.

    @property
    def wanted_bytes(self) -> int:
        """What the current step still lacks."""
        return _STEP_FRAMES * self._format.frame_bytes - len(self._step)

    @property
    def first_needed(self) -> int:
        """No turn that has yet to start will start before this."""
        return self._position - self._bytes(_RISE_FRAMES + _STEP_FRAMES) - self._padding_bytes()

    def add(self, audio: bytes) -> Turn | None:
        """Takes at most `wanted_bytes`. If they end a step within a turn, it gives that."""
        self._step += audio
        if self.wanted_bytes:
            return None
        self._levels = np.concatenate([self._levels[_STEP_FRAMES:], self._format.levels(self._step)])
        self._position += len(self._step)
        self._step.clear()
        if self._start is None:
            self._start = self._onset(future_db=0)
        if self._start is None:
            return None
        turn = self._turn(self._start)
        if turn.is_over:
            self.restart(turn.end)
        return turn

    def restart(self, position: int) -> None:
        """Forgets the turn that goes on. Any voice after `position` starts another."""
        self._start = None
        self._earliest = position

    def last_start(self) -> int | None:
        """If the audio ends here: the start of a turn whose first sound has had no time to fall."""
        return self._onset(future_db=_SILENT_DB)

    def _onset(self, future_db: float) -> int | None:
        num_frames = min(_RISE_FRAMES + _STEP_FRAMES, (self._position - self._earliest) // self._format.frame_bytes)
        if num_frames < _ONSET_FRAMES:
            return None
        rises = self._rises(future_db)[-num_frames:]
        runs = np.flatnonzero(np.convolve(rises > 1, np.ones(_ONSET_FRAMES), "valid") == _ONSET_FRAMES)
        if not len(runs):
            return None
        first = runs[0]
        for frame in np.flatnonzero(rises[:first] > _HOLD_SHARE)[::-1]:  # Fainter words may lead up to it.
            if first - frame <= self._silence_frames():
                first = frame
        return self._position - self._bytes(num_frames - first) - self._padding_bytes()

    def _turn(self, start: int) -> Turn:
        is_voice = self._rises(future_db=_SILENT_DB)[_RISE_FRAMES:] > _HOLD_SHARE
        pause_frames = int(is_voice[::-1].argmax()) if is_voice.any() else len(is_voice)
        silence_frames = self._silence_frames()
        beyond_frames = pause_frames - min(_TAIL_FRAMES, silence_frames)
        end = self._position - self._bytes(max(0, beyond_frames))
        return Turn(start, end, is_paused=beyond_frames >= 0, is_over=pause_frames >= silence_frames)

    def _rises(self, future_db: float) -> NDArray[np.float64]:
        """How far each frame is above the floor if all later audio is that loud. At 1 it can start a turn."""
        levels = ndimage.median_filter(self._levels.clip(min=_SILENT_DB), 2 * _CLICK_FRAMES + 1, mode="mirror")
        with_future = np.concatenate([levels, np.full(_RISE_FRAMES, future_db)])
        floor = ndimage.grey_opening(with_future, _RISE_FRAMES)[: len(levels)]
        peak = ndimage.maximum_filter1d(levels, _RISE_FRAMES, origin=_RISE_FRAMES // 2)
        floor = np.maximum(floor, peak - _BELOW_PEAK_DB).clip(min=self._at_threshold(_LEAST_FLOOR_DB))
        rises: NDArray[np.float64] = (levels - floor) / self._at_threshold(_ONSET_RISE_DB)
        return rises

    def _at_threshold(self, ends: tuple[int, int]) -> float:
        return ends[0] + self.options.threshold * (ends[1] - ends[0])

    def _silence_frames(self) -> int:
        return max(_STEP_FRAMES, round(self.options.silence_duration_ms / 1000 / FRAME_S))

    def _padding_bytes(self) -> int:
        return self._format.size_bytes(self.options.prefix_padding_ms / 1000)

    def _bytes(self, num_frames: int) -> int:
        return int(num_frames) * self._format.frame_bytes
