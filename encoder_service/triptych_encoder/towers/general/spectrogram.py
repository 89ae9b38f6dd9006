"""The general tower for models that take Whisper's spectrogram of a whole recording, and encode it window by window."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from triptych_common.media import Size
from triptych_common.models.families.audio import HOP_SAMPLES
from triptych_encoder.towers.base import Source
from triptych_encoder.towers.general.tower import GeneralTower, Inputs

_FFT_SAMPLES = 400
_MARGIN = _FFT_SAMPLES // 2  # A frame reaches this far to either side.


class SpectrogramTower(GeneralTower):
    """Gives each window the frames that the feature extractor would give it, without holding the whole recording.

    The extractor cannot be given a window alone: frames reach across a window's ends, and it keeps the 80 dB below
    the peak of the whole.
    """

    stacks = True

    def inputs(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Inputs]:
        peak = -np.inf
        kept = []
        for number, levels in enumerate(self._levels(source, size)):
            peak = max(peak, levels.max().item())
            if number in numbers:
                kept.append(levels)
        return [self.spectrogram_inputs((levels.clamp_(min=peak - 8) + 4) / 4) for levels in kept]

    def spectrogram_inputs(self, spectrogram: Tensor) -> Inputs:
        """The model's inputs for a window's [bins, frames]."""
        return {"input_features": spectrogram[None]}

    def _levels(self, source: Source, size: Size) -> Iterator[Tensor]:
        """Each window's logarithms of power. The source is read once, forward."""
        filters = torch.from_numpy(self.feature_extractor.mel_filters).float().T
        taper = torch.hann_window(_FFT_SAMPLES)
        sound_end = size.first_sample + size.samples
        end = size.first_sample + self.processor.padded(size.samples)
        for window in self.processor.windows(size):
            reach = range(max(size.first_sample, window.start - _MARGIN), min(end, window.stop + _MARGIN))
            samples = source.samples(range(reach.start, min(reach.stop, sound_end)))
            samples = np.pad(samples, (0, len(reach) - len(samples)))
            beyond = reach.start - (window.start - _MARGIN), window.stop + _MARGIN - reach.stop
            mirrored = torch.from_numpy(np.pad(samples, beyond, "reflect"))
            spectra = torch.stft(mirrored, _FFT_SAMPLES, HOP_SAMPLES, window=taper, center=False, return_complex=True)
            yield (filters @ spectra[:, :-1].abs().square()).clamp_(min=1e-10).log10_()
