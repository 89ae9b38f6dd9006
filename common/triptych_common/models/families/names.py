"""The names of architectures: what a bare model's stands for, and how to list many in a message."""

import difflib
import re
from collections.abc import Collection

_HEADS = ("ForConditionalGeneration", "ForCausalLM")


def with_head(architecture: str, known: Collection[str]) -> str | None:
    """The known architecture that has this bare model within it, as `Qwen3VLModel` is in its family's."""
    if not (bare := re.fullmatch(r"(\w+?)(Text)?Model", architecture)):
        return None
    heads = _HEADS[1:] if bare[2] else _HEADS
    return next((bare[1] + head for head in heads if bare[1] + head in known), None)


def describe_known(known: Collection[str], wanted: str) -> str:
    """The known names with each ending said once, and then the one that is most like `wanted`, if any is."""
    stems = {head: [name.removesuffix(head) for name in known if name.endswith(head)] for head in _HEADS}
    text = "; and ".join(f"{', '.join(own)} (each with {head})" for head, own in stems.items())
    stem = re.sub(r"For[A-Z]\w*$", "", wanted)
    alike = difflib.get_close_matches(stem, [each for own in stems.values() for each in own], n=1, cutoff=0.8)
    nearest = [alike[0] + head for head, own in stems.items() if alike and alike[0] in own]
    return text + (f". The nearest name is {' or '.join(nearest)}" if nearest else "")
