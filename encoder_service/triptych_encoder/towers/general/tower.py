"""Runs a model's own `get_image_features` or `get_audio_features` on what its own processor makes of a tile."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from triptych_common.media import SAMPLE_RATE, Detail, Modality, Size
from triptych_common.models.families import family_of
from triptych_common.models.families.general.pretrained import load_pretrained
from triptych_encoder.towers.base import Source, Tower
from triptych_encoder.towers.blocks import split_by_tile
from triptych_encoder.towers.general.blocks import Blocks
from triptych_encoder.towers.general.loading import load_encoder
from triptych_encoder.towers.scope import Scope
from triptych_kernels import CannotLoad

Inputs = Mapping[str, Any]
"""What a processor gives for one tile, by the names that the model takes, as a batch of one."""

_WORKING_COPIES = 24  # Of a block's input: its attention, its MLP, and the hidden states that are kept.
_TYPICAL = {
    Modality.IMAGE: Size(640, 480),
    Modality.AUDIO: Size(samples=30 * SAMPLE_RATE),
    Modality.VIDEO: Size(640, 480, frames=1, duration_s=1.0),
}
_SMALLEST = _TYPICAL | {Modality.IMAGE: Size(64, 64), Modality.AUDIO: Size(samples=SAMPLE_RATE)}
_LARGEST = _TYPICAL | {Modality.IMAGE: Size(4096, 4096)}


@dataclass(frozen=True)
class GeneralTile:
    modality: Modality
    inputs: Inputs
    num_tokens: int  # By the media processor's count.

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.inputs.values() if isinstance(value, Tensor))

    @property
    def form(self) -> object:
        """Equal for tiles that can be stacked."""
        return self.modality, self.num_tokens, [getattr(value, "shape", value) for value in self.inputs.values()]


class GeneralTower(Tower):
    """Any transformers model's encoder and projector. By default a tile is a whole image, a frame or a window.

    A family overrides `inputs` to cut otherwise, and `features` if the model is called otherwise. Every tile must give
    just the embeddings that the media processor counts.
    """

    stacks: ClassVar[bool] = False  # Whether tiles of one shape may be joined along their first axis, as one batch.
    unused_outputs: ClassVar[tuple[str, ...]] = ("last_hidden_state", "hidden_states", "attentions")  # By the decoder.
    has_deepstack: ClassVar[bool] = False  # Whether the family's decoder takes `deepstack_features`.
    renamings: ClassVar[Mapping[str, str]] = {}  # From stored prefixes that transformers does not know to its own.

    def __init__(self, config: Any, processor: Any, scope: Scope) -> None:
        checkpoint = processor.checkpoint
        processor.prepare()
        self.processor = processor
        self.model = load_encoder(config, scope, family_of(checkpoint).is_tower_tensor, self.renamings)
        if Modality.IMAGE in processor.modalities:
            self.image_processor = self.load_image_processor()
        if Modality.AUDIO in processor.modalities:
            self.feature_extractor = load_pretrained(checkpoint, "feature_extractor")
        self._kernels = scope.kernels
        self._blocks = Blocks(self.model)
        self._working_ratios: dict[Modality, float] = {}  # Of a run's memory to that of its tile.
        self.hidden_size = config.get_text_config().hidden_size
        self.num_blocks = self._blocks.count

    def load_image_processor(self) -> Any:
        return load_pretrained(self.processor.checkpoint, "image_processor")

    def inputs(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Inputs]:
        """The model's inputs for these tiles of an item at `size`. Safe on any thread."""
        if size.modality == Modality.AUDIO:
            windows = self.processor.windows(size)
            return [self.audio_inputs(source.samples(windows[number])) for number in numbers]
        frames = self.processor.frame_indices(source.original, size) if size.frames else [0]
        return [self.image_inputs(self.resized(source.picture(frames[number]), size)) for number in numbers]

    def resized(self, picture: Image.Image, size: Size) -> Image.Image:
        """The picture at that size, resampled as the image processor would."""
        return picture if picture.size == size.sides else picture.resize(size.sides, self.image_processor.resample)

    def image_inputs(self, picture: Any, **settings: Any) -> Inputs:
        """What the image processor makes of a picture, with `settings` over its own."""
        return dict(self.image_processor(picture, return_tensors="pt", **{**self.processor.image_kwargs, **settings}))

    def audio_inputs(self, samples: NDArray[np.float32], **settings: Any) -> Inputs:
        """What the feature extractor makes of some samples, with `settings` over its own."""
        usual = {"sampling_rate": SAMPLE_RATE, "return_attention_mask": True, "return_tensors": "pt"}
        inputs = dict(self.feature_extractor(samples, **usual | settings))
        if "attention_mask" in inputs:
            inputs["input_features_mask"] = inputs.pop("attention_mask")
        return inputs

    def features(self, modality: Modality, inputs: Inputs) -> Any:
        """The model's output, whose `pooler_output` has the embeddings. The model gets the inputs that it names."""
        method = self.model.get_audio_features if modality == Modality.AUDIO else self.model.get_image_features
        named = inspect.signature(method).parameters
        return method(**{name: value for name, value in inputs.items() if name in named}, return_dict=True)

    def embeddings_per_tile(self, size: Size) -> list[int]:
        return list(self.processor.tile_tokens(size))

    def cut(self, source: Source, size: Size, numbers: Sequence[int]) -> list[GeneralTile]:
        counts = self.embeddings_per_tile(size)
        inputs = self.inputs(source, size, numbers)
        return [GeneralTile(size.modality, own, counts[number]) for own, number in zip(inputs, numbers, strict=True)]

    def blank_tile(self, largest: bool) -> GeneralTile:
        return self._blank((_LARGEST if largest else _SMALLEST)[self.processor.modalities[0]])

    def typical_tile(self) -> tuple[GeneralTile, int]:
        tile = self._blank(_TYPICAL[self.processor.modalities[0]])
        return tile, tile.num_tokens

    def warm_up(self) -> None:
        """Also learns the model's outputs and its need of memory. Raises CannotLoad if the outputs cannot be served."""
        for modality in self.processor.modalities:
            try:
                tile = self._blank(_TYPICAL[modality])
                with self._blocks.trial():
                    names = tuple(self._encode([tile]))
            except (ValueError, TypeError, RuntimeError) as error:
                raise CannotLoad(f"cannot encode a blank {modality}: {' '.join(str(error).split())[:400]}") from error
            if self._working_ratios and names != self.tensor_names:
                raise CannotLoad("the model's encoders give different kinds of features, which is not supported")
            self.tensor_names = names
            self._working_ratios[modality] = _WORKING_COPIES * max(self._blocks.input_bytes / tile.nbytes, 0.1)

    def activation_bytes(self, tile: GeneralTile) -> int:
        if not self._working_ratios:
            self.warm_up()
        return int(tile.nbytes * self._working_ratios.get(tile.modality, max(self._working_ratios.values())))

    def run(self, tiles: Sequence[GeneralTile], wanted: Callable[[], bool]) -> list[Tensor]:
        stacks = self.stacks and self._kernels.name != "cpu"  # There, no answer may depend on the batch.
        results: list[Tensor] = []
        with self._blocks.while_wanted(wanted):
            for _, alike in itertools.groupby(tiles, (lambda tile: tile.form) if stacks else lambda _: object()):
                batch = list(alike)
                side_by_side = torch.cat([*self._encode(batch).values()], dim=1).to(self._kernels.dtype)
                results += split_by_tile(side_by_side, [tile.num_tokens for tile in batch])
        return results

    @torch.no_grad()
    def _encode(self, batch: Sequence[GeneralTile]) -> dict[str, Tensor]:
        """All that the model gives for its decoder, by the protocol's names, each [tokens, hidden_size]."""
        inputs = {name: self._joined([tile.inputs[name] for tile in batch]) for name in batch[0].inputs}
        given = self.features(batch[0].modality, inputs)
        output = {**given, **getattr(given, "__dict__", {})}  # What a model adds to its output's fields is no key.
        features = {"embeddings": output.pop("pooler_output")}
        if self.has_deepstack:
            features |= {f"deepstack_{number}": each for number, each in enumerate(output.pop("deepstack_features"))}
        if left := [name for name, value in output.items() if value is not None and name not in self.unused_outputs]:
            raise CannotLoad(f"the encoder also gives {', '.join(left)}, which its decoder would not get")
        needed = [sum(tile.num_tokens for tile in batch), self.hidden_size]
        matrices = {name: _as_matrix(each) for name, each in features.items()}
        for name, matrix in matrices.items():
            if list(matrix.shape) != needed:
                raise CannotLoad(
                    f"the encoder gives {len(matrix)} {name} of width {matrix.shape[1]}, but the processor counts "
                    f"{needed[0]} and the decoder's width is {needed[1]}; do the checkpoint's configs agree?"
                )
        return matrices

    def _joined(self, values: Sequence[Any]) -> Any:
        """One input of a batch, on the device. One that is no tensor is the same for all tiles."""
        if not isinstance(values[0], Tensor):
            return values[0]
        joined = self._kernels.upload(torch.cat([*values]) if len(values) > 1 else values[0])
        return joined.to(self._kernels.dtype) if joined.is_floating_point() else joined

    def _blank(self, original: Size) -> GeneralTile:
        size = self.processor.sizes(original, Detail.HIGH)[0]
        return self.cut(_Blank(original), size, [0])[0]


@dataclass
class _Blank(Source):
    original: Size

    def picture(self, frame: int = 0) -> Image.Image:
        return Image.new("RGB", self.original.sides, "gray")

    def samples(self, window: range) -> NDArray[np.float32]:
        return np.zeros(len(window), np.float32)


def _as_matrix(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Models give a batch's embeddings as one tensor of any rank, or as one for each item."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])
