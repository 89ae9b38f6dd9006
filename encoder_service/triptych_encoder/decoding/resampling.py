"""Resamples sound as it is decoded, to the samples that `librosa.load` gives for the whole of it."""

from collections.abc import Iterable, Iterator

import numpy as np

from triptych_common.media import SAMPLE_RATE, resampled_length
from triptych_encoder.decoding.channels import Samples


def resample(blocks: Iterable[Samples], rate: int) -> Iterator[Samples]:
    """From `rate` to SAMPLE_RATE. librosa's own call needs all the samples at once, so this uses its engine."""
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    import soxr  # Only for audio, like librosa.

    stream = soxr.ResampleStream(rate, SAMPLE_RATE, num_channels=1, dtype="float32", quality="HQ")
    num_taken = num_given = 0
    for block in blocks:
        resampled = stream.resample_chunk(block)
        num_taken += len(block)
        num_given += len(resampled)
        yield resampled
    rest = stream.resample_chunk(np.empty(0, np.float32), last=True)
    num_left = resampled_length(num_taken, rate) - num_given  # soxr may give one fewer.
    yield np.pad(rest, (0, num_left - len(rest)))
