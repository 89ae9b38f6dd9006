"""A *raw mode* is Pillow's name for how a file lays out its samples, such as "RGB;16B". It can change until `load`."""

from collections.abc import Callable
from typing import Any

from PIL.ImageFile import ImageFile


def raw_mode(image: ImageFile) -> str:
    """The raw mode of a PNG, TIFF or PNM that is not yet loaded."""
    arguments: Any = image.tile[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


def change_raw_modes(image: ImageFile, changed: Callable[[str], str]) -> None:
    """Replaces the raw mode of each strip or tile of the file."""
    for index, tile in enumerate(image.tile):
        arguments: Any = (tile.args,) if isinstance(tile.args, str) else tile.args
        image.tile[index] = tile._replace(args=(changed(arguments[0]), *arguments[1:]))
