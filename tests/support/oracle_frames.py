"""The oracle's inputs for families that see a video as separate frames."""

import io

from PIL import Image

from support import oracle


def sampled_inputs(folder, parts, system, **processor_kwargs):
    """With 2 frames a second, from 4 to 32. The images are those of one conversation, as in `apply_chat_template`."""
    options = {}
    if images := [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]:
        options["images"] = [images]
    if videos := [part for part in parts if isinstance(part, oracle.Video)]:
        (count,) = {min(max(int(2 * len(each.frames) / each.fps), 4), 32, len(each.frames)) for each in videos}
        options["num_frames"] = count
    return oracle.processor_inputs(folder, parts, system, **options | processor_kwargs)
