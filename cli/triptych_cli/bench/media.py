"""Images and audio for requests. Servers hash what they decode, so a distinct item differs in pixels or samples."""

import io
import wave
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import Image, ImageOps

from triptych_common.errors import StartupError

_SAMPLE_RATE = 16_000
_NOTE_SAMPLES = _SAMPLE_RATE // 5

pillow_heif.register_heif_opener()


class Media(NamedTuple):
    """An encoded file, and its format's name as in a media type, such as "jpeg"."""

    format: str
    data: bytes


def generated_image(size: tuple[int, int], rng: np.random.Generator) -> Media:
    """A random JPEG: smooth colour under fine grain, so that the file is about as large as a photograph's."""
    colour = _noise((16, 12), rng).resize(size, Image.Resampling.BICUBIC)
    return _encoded(Image.blend(colour, _noise(size, rng), 0.08), "jpeg")


def image_file(path: str, rng: np.random.Generator | None) -> Media:
    """A user's image. With `rng`, it is faintly tinted all over so that no cache knows any tile of it."""
    data = _read(path)
    try:
        with Image.open(io.BytesIO(data)) as image:
            kind = str(image.format).lower().replace("mpo", "jpeg")
            if rng is None:
                return Media(kind, data)
            upright = ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError):
        raise StartupError(f"cannot read {path} as an image") from None
    tint = _noise((32, 32), rng).resize(upright.size, Image.Resampling.NEAREST)
    return _encoded(Image.blend(upright, tint, 0.03), "png" if kind == "png" else "jpeg")


def generated_audio(seconds: float, rng: np.random.Generator) -> Media:
    """A WAV of a random tune."""
    count = max(1, round(seconds * _SAMPLE_RATE))
    time = np.arange(_NOTE_SAMPLES) / _SAMPLE_RATE
    pitches = rng.uniform(100, 800, count // _NOTE_SAMPLES + 1)
    envelope = 8000 * np.hanning(_NOTE_SAMPLES)
    notes = [(envelope * np.sin(2 * np.pi * pitch * time)).astype(np.int16) for pitch in pitches]
    return _dithered_wav(np.concatenate(notes)[:count], rng)


def audio_file(path: str, rng: np.random.Generator | None) -> Media:
    """A user's recording. With `rng`, a WAV with inaudible noise that defeats caches; without, it is unchanged."""
    data = _read(path)
    if rng is None:
        return Media(Path(path).suffix[1:].lower() or "wav", data)
    resampler = av.AudioResampler("s16", "mono", _SAMPLE_RATE)
    try:
        with av.open(io.BytesIO(data), "r") as container:
            frames = [part for frame in container.decode(audio=0) for part in resampler.resample(frame)]
        samples = np.concatenate([frame.to_ndarray()[0] for frame in frames + resampler.resample(None)])
    except (av.FFmpegError, IndexError, ValueError):
        raise StartupError(f"cannot read {path} as audio") from None
    return _dithered_wav(samples, rng)


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def _noise(size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    return Image.frombytes("RGB", size, rng.bytes(3 * size[0] * size[1]))


def _encoded(image: Image.Image, kind: str) -> Media:
    image.save(file := io.BytesIO(), kind, quality=90)
    return Media(kind, file.getvalue())


def _dithered_wav(samples: NDArray[np.int16], rng: np.random.Generator) -> Media:
    dithered = samples ^ rng.integers(0, 2, len(samples), np.int16)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, _SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(dithered.tobytes())
    return Media("wav", file.getvalue())
