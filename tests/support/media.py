"""Two or more media items of different sizes for each family, as files and as the oracle takes them."""

from support import oracle, recordings
from support.calls import File
from support.pictures import noise


def audio(seed, seconds):
    samples = recordings.sound(seed, seconds)
    return File("audio", recordings.wav(samples), oracle.Audio(samples))


def video(seed, width=64, height=48, frames=12, fps=4):
    decoded = oracle.Video(recordings.clip_frames(seed, width, height, frames), fps)
    return File("video", recordings.clip(seed, width, height, frames, fps), decoded)


def decoded(parts):
    return [part.decoded if isinstance(part, File) else part for part in parts]


def items(family, seed=0):
    if family == "qwen2-audio":
        return [audio(seed, 1.37), audio(seed + 1, 3.01)]
    if family.startswith("qwen"):
        return [noise(seed, 200, 150), video(seed, 100, 60, frames=15), noise(seed + 1, 50, 90)]
    return [noise(seed, 100, 40), noise(seed + 1, 90, 100)]


def prompt(family, seed=0):
    """A message's parts, in which one item comes twice and some follow each other directly."""
    first, *rest = items(family, seed)
    return ["Take a careful look:", first, " then", first, *rest, "Describe what is in all of them, in detail."]


CHAT_FAMILIES = ["smolvlm", "qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen2-audio", "mllama"]
