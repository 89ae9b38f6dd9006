"""The registry of towers, by architecture."""

from triptych_encoder.towers.base import Abandoned, Tile, Tower
from triptych_encoder.towers.idefics3 import Idefics3Tower

__all__ = ["TOWERS", "Abandoned", "Tile", "Tower"]

TOWERS = {"Idefics3ForConditionalGeneration": Idefics3Tower}
