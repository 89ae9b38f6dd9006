"""The audio towers of Whisper and Qwen2-Audio. A tile is up to 30 seconds of samples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.audio_utils import mel_filter_bank

from triptych_common.media import SAMPLE_RATE, Size
from triptych_common.models.families.audio import HOP_SAMPLES, WINDOW_POSITIONS, WINDOW_SAMPLES, WhisperTowerProcessor
from triptych_encoder.towers.base import Source, Tile, Tower
from triptych_encoder.towers.blocks import (
    BlockSpec,
    activation_of,
    clamp_overflow,
    split_by_tile,
    while_wanted,
    working_bytes,
)
from triptych_encoder.towers.scope import Scope
from triptych_kernels import CannotLoad, Heads, Run

_FFT_SAMPLES = 400
_EPS = 1e-5


class _Spectrogram:
    """Whisper's log-mel spectrogram, which keeps the 80 dB below a window's peak."""

    def __init__(self, bins: int, device: torch.device) -> None:
        bank = mel_filter_bank(1 + _FFT_SAMPLES // 2, bins, 0.0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney")
        self._filters = torch.from_numpy(bank).to(device, torch.float32)
        self._taper = torch.hann_window(_FFT_SAMPLES, device=device)

    def __call__(self, samples: Tile) -> Tensor:
        """Returns [frames, bins] for a whole window, padding the samples with silence."""
        window = functional.pad(torch.tensor(samples, device=self._taper.device), (0, WINDOW_SAMPLES - len(samples)))
        spectra = torch.stft(window, _FFT_SAMPLES, HOP_SAMPLES, window=self._taper, return_complex=True).T[:-1]
        levels = ((spectra.real.square() + spectra.imag.square()) @ self._filters).clamp_(min=1e-10).log10_()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


class _Convolution:
    """A convolution over three neighbouring frames, and a GELU. It is a matmul, as those lie side by side in memory."""

    def __init__(self, scope: Scope, module: str, inputs: int, outputs: int, stride: int) -> None:
        filters = (outputs, inputs, 3)
        self._linear = scope.convolution(module, filters, input_axes=(2, 1), activation="gelu")  # Frame, channel.
        self._stride = stride

    def __call__(self, frames: Tensor, add_to: Tensor | None = None) -> Tensor:
        width = frames.shape[1]
        padded = functional.pad(frames, (0, 0, 1, 1))
        return self._linear(padded.flatten().unfold(0, 3 * width, self._stride * width).contiguous(), add_to)


class WhisperTower(Tower):
    """A spectrogram, two convolutions that halve its frames, and a transformer."""

    _TOP_MODULE = "encoder"

    def __init__(self, config: Any, processor: WhisperTowerProcessor, scope: Scope) -> None:
        kernels = scope.kernels
        audio = getattr(config, "audio_config", config)
        if audio.max_source_positions != WINDOW_POSITIONS:
            raise CannotLoad(f"only windows of {WINDOW_POSITIONS} positions are supported")
        self.hidden_size = width = audio.d_model
        self.num_blocks = audio.encoder_layers
        self._processor = processor
        self._kernels = kernels
        num_heads = audio.encoder_attention_heads
        self._heads = Heads(num_heads, num_heads, width // num_heads)
        self._window_bytes = working_bytes(kernels, WINDOW_POSITIONS, width, audio.encoder_ffn_dim)

        model = scope.top(self._TOP_MODULE)
        self._spectrogram = _Spectrogram(audio.num_mel_bins, kernels.device)
        self._conv1 = _Convolution(model, "conv1", audio.num_mel_bins, width, stride=1)
        self._conv2 = _Convolution(model, "conv2", width, width, stride=2)
        self._embed_positions = kernels.place(model.tensor("embed_positions.weight", WINDOW_POSITIONS, width))
        spec = BlockSpec(
            activation=activation_of(audio.activation_function),
            eps=_EPS,
            attention_norm="self_attn_layer_norm",
            mlp_norm="final_layer_norm",
            up_proj=("fc1",),
            down_proj="fc2",
        )
        self._blocks = spec.load(model / "layers", self.num_blocks, width)
        self._layer_norm = model.layer_norm("layer_norm", width, _EPS)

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
        x = torch.cat([self._embed_positions[:length] for length in lengths])
        for samples, tokens in zip(tiles, x.split_with_sizes(lengths), strict=True):
            num_frames = 2 * len(tokens)
            frames = self._spectrogram(samples)[: num_frames + 1].to(x.dtype)  # The last one's neighbour counts too.
            self._conv2(self._conv1(frames)[:num_frames], add_to=tokens)
        attend = self._kernels.plan_dense([Run(length) for length in lengths], self._heads)
        for block in while_wanted(self._blocks, wanted):
            block(x, attend)
            clamp_overflow(x)
        embeddings = self._to_embeddings(x, lengths)
        return split_by_tile(embeddings, [self._processor.window_tokens(len(tile)) for tile in tiles])

    def _to_embeddings(self, x: Tensor, lengths: list[int]) -> Tensor:
        """Turns the last block's output into embeddings. `lengths` has each window's number of tokens."""
        return self._layer_norm(x)


class Qwen2AudioTower(WhisperTower):
    """Whisper's tower, whose tokens are then averaged in pairs and projected to the decoder's width."""

    _TOP_MODULE = "audio_tower"

    def __init__(self, config: Any, processor: WhisperTowerProcessor, scope: Scope) -> None:
        super().__init__(config, processor, scope)
        self.hidden_size = config.text_config.hidden_size
        shape = (self.hidden_size, config.audio_config.d_model)
        self._projector = scope.top("multi_modal_projector").linear("linear", shape=shape)

    def _to_embeddings(self, x: Tensor, lengths: list[int]) -> Tensor:
        paired = torch.cat([tokens[: len(tokens) // 2 * 2] for tokens in x.split_with_sizes(lengths)])
        return self._projector(self._layer_norm(paired.unflatten(0, (-1, 2)).mean(1)))
