"""Loads a picture in a child process, where Pillow would otherwise stop every thread of the service for long.

It holds the interpreter's lock while it decodes a JPEG 2000, and while it copies a WebP's or an AVIF's pixels. The
child runs this file as a script, and so imports only Pillow.
"""

import io
import pickle
import subprocess
import sys

from PIL import Image
from PIL.ImageFile import ImageFile

_LEAST_PIXELS = {"JPEG2000": 1 << 20, "WEBP": 1 << 25, "AVIF": 1 << 25}  # Smaller ones hold it only briefly.


def is_needed(file: ImageFile) -> bool:
    return file.format in _LEAST_PIXELS and file.width * file.height >= _LEAST_PIXELS[file.format]


def load(file: ImageFile) -> Image.Image:
    """The pixels and `info` of a file that was opened from memory. Raises OSError if it is damaged."""
    assert isinstance(file.fp, io.BytesIO)
    command = [sys.executable, "-P", __file__, str(file.format)]
    pipe = subprocess.PIPE
    # In a session of its own, since Ctrl-C lets open requests finish.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as child:
        assert child.stdin and child.stdout
        with child.stdin:
            child.stdin.write(file.fp.getvalue())
        try:
            result = pickle.load(child.stdout)
        except (EOFError, pickle.UnpicklingError):
            result = f"its decoder ended with status {child.wait()}"
    if isinstance(result, str):
        raise OSError(result)
    return result


def _serve(file_format: str) -> None:
    """Reads a file from standard input, and writes its pickled picture, or what is wrong with it, to the output."""
    Image.MAX_IMAGE_PIXELS = None  # The parent has checked the size.
    result: Image.Image | str
    try:
        result = Image.open(io.BytesIO(sys.stdin.buffer.read()), formats=[file_format]).copy()
    except Exception as error:  # Each plug-in fails in its own way.
        result = str(error)
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    _serve(sys.argv[1])
