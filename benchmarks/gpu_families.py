"""Checks a family's tiny checkpoint, tower and decoder, against the twins in float32 on the CPU.

The tests compare the twins with transformers.
"""

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from transformers import AutoConfig

from triptych_cli import tiny
from triptych_common.media import SAMPLE_RATE, Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of, media_processor
from triptych_encoder.towers import load_tower
from triptych_kernels import PAGE, Kernels
from triptych_kernels.checks.backend import Backend
from triptych_kernels.checks.check import dtype_name, relative_error
from triptych_kernels.reference import ReferenceKernels
from triptych_kernels.weights import Weights
from triptych_llm.layers.scope import Scope
from triptych_llm.models import load_decoder
from triptych_llm.worker.layout import CrossView, Layout
from triptych_llm.worker.model_runner import ChunkInput, MediaEmbeddings, ModelRunner
from triptych_llm.worker.protocol import NO_STATE, SequenceChunk, StateSlots

# In float32 a card's convolutions round to TF32. A tiny random model magnifies the rounding of 16 bits.
TOLERANCES = {torch.float32: 1e-2, torch.float16: 0.05, torch.bfloat16: 0.25}
ITEMS = {
    Modality.IMAGE: Size(100, 60),
    Modality.VIDEO: Size(64, 48, frames=4, duration_s=1.0),
    Modality.AUDIO: Size(samples=SAMPLE_RATE),
}
PROMPT = list(range(30, 70))
MOST_EMBEDDINGS = 12
BLOCKS = 8  # Of each sequence.


@dataclass
class Noise:
    """A media item."""

    original: Size

    def picture(self, frame: int = 0) -> Image.Image:
        width, height = self.original.sides
        return Image.fromarray(np.random.default_rng(frame).integers(256, size=(height, width, 3), dtype=np.uint8))

    def samples(self, window: range) -> NDArray[np.float32]:
        return np.random.default_rng(window.start).normal(0, 0.1, len(window)).astype(np.float32)


class TinyModel:
    def __init__(self, folder: Path) -> None:
        self._checkpoint = Checkpoint("tiny", folder)
        self._config = self._checkpoint.parsed_config(AutoConfig.for_model)
        self.family = family_of(self._checkpoint)

    def embeddings(self, kernels: Kernels) -> Iterator[Tensor]:
        """Of an item of each modality that it takes."""
        if not (processor := media_processor(self._checkpoint)):
            return
        tower = load_tower(self.family, self._config, processor, self._weights(), kernels)
        for item in map(ITEMS.__getitem__, processor.modalities):
            size = processor.sizes(item, Detail.HIGH)[0]
            tiles = tower.cut(Noise(item), size, range(len(tower.embeddings_per_tile(size))))
            yield torch.cat(tower.run(tiles, lambda: True))

    def logits(self, kernels: Kernels, embeddings: Sequence[Tensor]) -> Tensor:
        """Of a prefill, of its decode beside another prefill, and of decodes alone, which a card replays as a graph."""
        decoder = load_decoder(self.family, self._config, Scope(self._weights(), kernels))
        spec = decoder.cache_spec
        first = [item[:MOST_EMBEDDINGS] for item in embeddings[:1]]
        media = [MediaEmbeddings(range(len(rows)), rows) for rows in first]
        layout = Layout()
        if spec.cross_layers:
            rows = range(len(first[0]))
            layout = Layout.for_cross_attention(len(rows), PAGE, spec.cross_packing, [CrossView(0, rows)])
        tokens = [0] * layout.cross_len + PROMPT

        def chunk(sequence: int, start: int, end: int) -> ChunkInput:
            blocks = range(sequence * BLOCKS, (sequence + 1) * BLOCKS)
            slots = StateSlots(sequence if start else NO_STATE, sequence)
            own = SequenceChunk(sequence, start, tokens[start:end], blocks, True, state_slots=slots)
            return ChunkInput(own, layout, () if start else media)

        long, short = len(tokens) - 3, len(tokens) - 20
        steps = [[chunk(0, 0, long)], [chunk(0, long, long + 1), chunk(1, 0, short)]]
        steps += [[chunk(0, long + n, long + n + 1), chunk(1, short + n - 1, short + n)] for n in (1, 2)]
        runner = ModelRunner(decoder, 2 * BLOCKS, PAGE, cuda_graphs=kernels.device.type == "cuda")
        return torch.cat([runner.execute(step).cpu() for step in steps])

    def _weights(self) -> Weights:
        return Weights(self._checkpoint.weight_files())


def verify(name: str, backends: Sequence[Backend]) -> tuple[bool | None, str]:
    """Whether it passed on all of them, or None if it needs a library that is missing, and why."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            model = TinyModel(tiny.write(name, Path(folder)))
            errors = errors_of(model, backends)
    except ModuleNotFoundError as error:
        return None, f"it needs {error.name or error}"
    passed = all(error <= TOLERANCES[dtype] for dtype, error in errors.items())
    return passed, "error " + ", ".join(f"{error:.1e} in {dtype_name(dtype)}" for dtype, error in errors.items())


@torch.inference_mode()
def errors_of(model: TinyModel, backends: Sequence[Backend]) -> dict[torch.dtype, float]:
    twin = ReferenceKernels(torch.device("cpu"), torch.float32)
    embeddings = list(model.embeddings(twin))
    expected = [*embeddings, model.logits(twin, embeddings)]
    errors = {}
    for backend in backends:
        kernels = replace(backend, overflows_float16=model.family.overflows_float16).build()
        actual = [*model.embeddings(kernels), model.logits(kernels, embeddings)]
        errors[kernels.dtype] = max(error_of(*pair, kernels.dtype) for pair in zip(actual, expected, strict=True))
    return errors


def error_of(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """In 16 bits it is the median row's, since rounding may send a token to another expert."""
    if dtype == torch.float32 or not actual.isfinite().all():
        return relative_error(actual, expected)
    return statistics.median(map(relative_error, actual[:, None], expected[:, None]))
