"""Two or more media items of different sizes for each family, as files and as the oracle takes them."""

from support import oracle, recordings
from support.calls import File
from support.families import TABLE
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
    """Each modality that the family takes is among them."""
    takes = TABLE[family].media
    found = []
    if "video" in takes:
        found += [noise(seed, 200, 150), video(seed, 100, 60, frames=15), noise(seed + 1, 50, 90)]
    elif "image" in takes:
        found += [noise(seed, 100, 40), noise(seed + 1, 90, 100)]
    if "audio" in takes:
        found += [audio(seed, 1.37), audio(seed + 1, 3.01)]
    return found


def modality(item):
    return item.modality if isinstance(item, File) else "image"


def prompt(family, seed=0):
    """A message's parts, in which one item comes twice and some follow each other directly. The last is text."""
    if not TABLE[family].media:
        return [f"Take a careful look: {'the cat sat on the mat, and then a dog came by. ' * 2}Describe it, in detail."]
    first, *rest = items(family, seed)
    return ["Take a careful look:", first, " then", first, *rest, "Describe what is in all of them, in detail."]


# For tests of features that see no more of a family than how it places media: these have every way of doing so.
CHAT_FAMILIES = ["smolvlm", "qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen2-audio", "mllama"]
