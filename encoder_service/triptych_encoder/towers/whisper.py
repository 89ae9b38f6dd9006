"""Whisper's tower, which is also Qwen2-Audio's. A tile is up to 30 seconds of samples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.audio_utils import mel_filter_bank

from triptych_common.media import SAMPLE_RATE, Size
from triptych_common.models.families.audio import HOP_SAMPLES, WINDOW_POSITIONS, WINDOW_SAMPLES, AudioProcessor
from triptych_encoder.towers.base import Source, Tile, Tower
from triptych_encoder.towers.blocks import BlockKind, activation_of, by_tile, while_wanted, working_bytes
from triptych_kernels import CannotLoad, Heads, Kernels, Linear, Run
from triptych_kernels.layers import LayerNorm
from triptych_kernels.weights import Weights

_FFT_SAMPLES = 400
_EPS = 1e-5


class _Spectrogram:
    def __init__(self, bins: int, device: torch.device) -> None:
        bank = mel_filter_bank(1 + _FFT_SAMPLES // 2, bins, 0.0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney")
        self._filters = torch.from_numpy(bank).to(device, torch.float32)
        self._taper = torch.hann_window(_FFT_SAMPLES, device=device)

    def __call__(self, samples: Tile) -> Tensor:
        """Log-mel, [frames, bins], of a window filled up with silence. It keeps 80 dB below its peak."""
        window = functional.pad(torch.tensor(samples, device=self._taper.device), (0, WINDOW_SAMPLES - len(samples)))
        spectra = torch.stft(window, _FFT_SAMPLES, HOP_SAMPLES, window=self._taper, return_complex=True).T[:-1]
        levels = ((spectra.real.square() + spectra.imag.square()) @ self._filters).clamp_(min=1e-10).log10_()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


def _convolve(layer: Linear, x: Tensor, stride: int, add_to: Tensor | None = None) -> Tensor:
    """Each output takes three neighbouring frames, which lie side by side in memory."""
    padded, width = functional.pad(x, (0, 0, 1, 1)), x.shape[1]
    return layer(padded.flatten().unfold(0, 3 * width, stride * width).contiguous(), add_to)


class WhisperTower(Tower):
    _NAMES: tuple[str, ...] = ("model.encoder.",)

    def __init__(self, config: Any, processor: AudioProcessor, weights: Weights, kernels: Kernels) -> None:
        audio, self._root = getattr(config, "audio_config", config), weights.find(*self._NAMES)
        if audio.max_source_positions != WINDOW_POSITIONS:
            raise CannotLoad(f"only windows of {WINDOW_POSITIONS} positions are supported")
        self.hidden_size, heads = audio.d_model, audio.encoder_attention_heads
        self._processor, self._kernels, self._heads = processor, kernels, Heads(heads, heads, audio.d_model // heads)
        self._window_bytes = working_bytes(kernels, WINDOW_POSITIONS, audio.d_model, audio.encoder_ffn_dim)
        self._spectrogram = _Spectrogram(audio.num_mel_bins, kernels.device)
        self._first, self._second = (
            kernels.linear(filters.transpose(1, 2).flatten(1), bias, "gelu")
            for filters, bias in (weights.stacked(f"{self._root}conv{i}") for i in (1, 2))
        )
        self._positions = kernels.place(weights[f"{self._root}embed_positions.weight"])
        norms, activation = ("self_attn_layer_norm", "final_layer_norm"), activation_of(audio.activation_function)
        kind = BlockKind(norms, activation, _EPS, up=("fc1",), down="fc2")
        self._blocks = kind.load(kernels, weights, f"{self._root}layers", audio.encoder_layers)
        self.num_blocks = len(self._blocks)
        self._norm = LayerNorm(kernels, weights, f"{self._root}layer_norm", _EPS)

    def embeddings_per_tile(self, size: Size) -> list[int]:
        return [self._processor.window_tokens(len(window)) for window in self._processor.windows(size)]

    def cut(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Tile]:
        windows = self._processor.windows(size)
        return [source.samples(windows[number]) for number in numbers]

    def blank_tile(self, largest: bool) -> Tile:
        return np.zeros(WINDOW_SAMPLES if largest else SAMPLE_RATE, np.float32)

    def typical_tile(self) -> tuple[Tile, int]:
        return self.blank_tile(largest=True), self._processor.window_tokens(WINDOW_SAMPLES)

    def activation_bytes(self, tile: Tile) -> int:
        return self._window_bytes

    def run(self, tiles: Sequence[Tile], wanted: Callable[[], bool]) -> list[Tensor]:
        lengths = [self._processor.positions(len(tile)) for tile in tiles]
        x = torch.cat([self._positions[:length] for length in lengths])
        for samples, rows in zip(tiles, x.split_with_sizes(lengths), strict=True):
            frames = self._spectrogram(samples)[: 2 * len(rows) + 1].to(x.dtype)  # All that these positions reach.
            _convolve(self._second, _convolve(self._first, frames, 1)[: 2 * len(rows)], 2, add_to=rows)
        attend = self._kernels.plan_dense([Run(length) for length in lengths], self._heads)
        for block in while_wanted(self._blocks, wanted):
            block(x, attend)
        return by_tile(self._finish(x, lengths), [self._processor.window_tokens(len(tile)) for tile in tiles])

    def _finish(self, x: Tensor, lengths: list[int]) -> Tensor:
        return self._norm(x)


class Qwen2AudioTower(WhisperTower):
    _NAMES = ("audio_tower.", "model.audio_tower.")

    def __init__(self, config: Any, processor: AudioProcessor, weights: Weights, kernels: Kernels) -> None:
        super().__init__(config, processor, weights, kernels)
        self.hidden_size = config.text_config.hidden_size
        projector = self._root.replace("audio_tower.", "multi_modal_projector.linear")
        self._project = kernels.linear(*weights.stacked(projector))

    def _finish(self, x: Tensor, lengths: list[int]) -> Tensor:
        pairs = torch.cat([rows[: len(rows) // 2 * 2] for rows in x.split_with_sizes(lengths)])
        return self._project(self._norm(pairs.unflatten(0, (-1, 2)).mean(1)))
