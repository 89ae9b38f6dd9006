"""A model as its config describes it."""

import functools
import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
import transformers

from triptych_common.errors import StartupError, as_startup_error
from triptych_common.models.adapters import Adapter
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of
from triptych_common.models.quantization import Scheme, quantization_of
from triptych_kernels import CannotLoad
from triptych_llm.layers.cache_spec import KvCacheSpec
from triptych_llm.layers.parallel import TensorParallel, parallel_sizes
from triptych_llm.models import decoder_class
from triptych_llm.serving.capacity.experts import DENSE, ExpertChoice


class CannotCount(StartupError):
    """transformers builds no model from the config. The services, which do not ask it to, may still load one."""


class Kind(Enum):
    """What a parameter is."""

    LINEAR = auto()
    CONVOLUTION = auto()
    BIAS = auto()  # Of a linear module.
    TABLE = auto()
    OTHER = auto()  # Norms and gates.


class Parameter(NamedTuple):
    """One tensor of the model, seen as a matrix."""

    module: str  # As transformers names it in memory.
    kind: Kind
    rows: int
    columns: int
    scheme: Scheme | None  # None unless the checkpoint stores it quantized.
    experts: ExpertChoice = DENSE  # There is such a matrix for each.

    @property
    def layer(self) -> int | None:
        number = re.search(r"\.layers\.(\d+)\.", f"{self.module}.")
        return int(number[1]) if number else None


class ModelOutline:
    """The shapes of a checkpoint's weights and caches. It reads only the small files."""

    def __init__(self, checkpoint: Checkpoint, adapters: Sequence[Adapter] = ()) -> None:
        self.checkpoint = checkpoint
        self.adapters = adapters
        self.family = family_of(checkpoint)
        self.quantization = quantization_of(checkpoint)
        self.config = checkpoint.parsed_config(transformers.AutoConfig.for_model)
        self.text_config: Any = self.config if self.config.is_encoder_decoder else self.config.get_text_config()
        self.experts = ExpertChoice.of(self.text_config)
        self.stored_dtype: torch.dtype = self.config.dtype or self.text_config.dtype or torch.bfloat16

    def cache_spec(self, num_ranks: int = 1) -> KvCacheSpec:
        """That of each rank. Raises StartupError, with the numbers that work, if the heads do not divide."""
        with as_startup_error(CannotLoad):
            return decoder_class(self.family, self.config).kv_cache_spec(self.config, TensorParallel(0, num_ranks))

    @property
    def parallel_sizes(self) -> list[int]:
        return [size for size in parallel_sizes(self.cache_spec().heads) if self._divides_among(size)]

    def _divides_among(self, num_ranks: int) -> bool:
        """Its other layers may have other heads than the first with attention."""
        try:
            self.cache_spec(num_ranks)
        except StartupError:
            return False
        return True

    @property
    def decoder_parameters(self) -> list[Parameter]:
        return [each for each in self._parameters if self.family.is_decoder_tensor(each.module)]

    @property
    def tower_parameters(self) -> list[Parameter]:
        return [each for each in self._parameters if self.family.is_tower_tensor(each.module)]

    @functools.cached_property
    def on_meta(self) -> transformers.PreTrainedModel:
        """transformers' model, built without memory. Raises CannotCount."""
        try:
            with torch.device("meta"):
                return getattr(transformers, self.checkpoint.architecture)(self.config)
        except Exception as error:  # Its modules raise errors of many kinds.
            cause = " ".join(str(error).split())[:300]
            raise CannotCount(f"cannot count the weights of {self.checkpoint.name}: {cause}") from None

    @functools.cached_property
    def _parameters(self) -> list[Parameter]:
        """A tied head is a second copy, as it is in the LLM service."""
        return list(self._parameters_of(self.on_meta))

    def _parameters_of(self, model: transformers.PreTrainedModel) -> Iterator[Parameter]:
        stored_as: dict[torch.Tensor, str] = {}  # A tied head is read from its table, and so is quantized if that is.
        for module_name, module in model.named_modules():
            for name, tensor in module.named_parameters(recurse=False):
                if module_name.endswith(".experts"):
                    yield from self._expert_parameters(module_name, name, tensor)
                    continue
                kind = _kind_of(module, name)
                scheme = self._scheme_of(stored_as.setdefault(tensor, module_name), kind)
                owner = name if module is model.base_model else module_name  # As for OneVision's image_newline.
                yield Parameter(owner, kind, tensor.shape[:1].numel(), tensor.shape[1:].numel(), scheme)

    def _expert_parameters(self, experts: str, name: str, fused: torch.Tensor) -> Iterator[Parameter]:
        """transformers holds them fused, but a quantization_config names each expert's own modules."""
        _, rows, columns = fused.shape
        projections = name.removesuffix("_proj").split("_")
        for module in (f"{experts}.0.{projection}_proj" for projection in projections):
            scheme = self._scheme_of(module, Kind.LINEAR)
            yield Parameter(module, Kind.LINEAR, rows // len(projections), columns, scheme, self.experts)

    def _scheme_of(self, module: str, kind: Kind) -> Scheme | None:
        return self.quantization.scheme_of(module) if self.quantization and kind in (Kind.LINEAR, Kind.TABLE) else None


def _kind_of(module: torch.nn.Module, parameter: str) -> Kind:
    if isinstance(module, torch.nn.Linear):
        return Kind.LINEAR if parameter == "weight" else Kind.BIAS
    if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d) and parameter == "weight":
        return Kind.CONVOLUTION
    return Kind.TABLE if isinstance(module, torch.nn.Embedding) else Kind.OTHER
