"""The general tower, which runs any transformers model's own encoder."""

from triptych_encoder.towers.general.grid import GridTower
from triptych_encoder.towers.general.spectrogram import SpectrogramTower
from triptych_encoder.towers.general.tower import GeneralTower, Inputs

__all__ = ["GeneralTower", "GridTower", "Inputs", "SpectrogramTower"]
