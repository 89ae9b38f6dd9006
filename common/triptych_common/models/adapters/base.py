"""The base of an adapter: the names of its modules, and whether the adapter fits it."""

import functools
import re

from safetensors import SafetensorError

from triptych_common.errors import StartupError
from triptych_common.models.adapters.config import CannotApply, unsupported
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of
from triptych_common.models.tensors import StoredTensor, stored_tensors

HEADS = ("lm_head", "proj_out")
TOKEN_TABLES = ("embed_tokens", "decoder.embed_tokens")

_WRAPPERS = re.compile(r"^((base_model|_orig_mod|model|language_model|text_model|thinker)\.)*")
_TOWER_WRAPPER = re.compile(r"(?<=^vision_tower\.)vision_model\.")  # Of CLIP and SigLIP, before transformers 5.
_NEVER_RENAMED = (
    "Idefics3ForConditionalGeneration",
    "SmolVLMForConditionalGeneration",
    "WhisperForConditionalGeneration",
)
_MLLAMA_EXTRA_ROWS = 8


def canonical(name: str) -> str:
    """A name without the wrappers in which peft and the versions of transformers differ: `layers.0.mlp.up_proj`."""
    return _TOWER_WRAPPER.sub("", _WRAPPERS.sub("", name))


class Base:
    """What is known of a checkpoint's modules, by their canonical names. It judges by the files that are at hand."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._family = family_of(checkpoint)

    def is_in_tower(self, module: str) -> bool:
        return self._family.is_tower_tensor(module)

    def spellings(self, saved_name: str) -> tuple[str, ...]:
        """The names that an adapter's config may have for a module: the saved one, and that in transformers 5."""
        module = canonical(saved_name)
        if not self._family.tower or self._checkpoint.architecture in _NEVER_RENAMED:
            return (saved_name,)
        prefix = "" if module in HEADS else "model." if self.is_in_tower(module) else "model.language_model."
        return saved_name, prefix + module

    def check_matrix(self, module: str, shape: tuple[int, ...]) -> None:
        """Refuses a term of this shape, unless the base has a matrix of that name and shape."""
        if ".experts." in module:
            raise unsupported(f"adapted experts ({module})")
        self._check_vocabulary(module, shape[0])
        stored_as = self._stored_as(module)
        if self._modules and stored_as not in self._modules:
            raise CannotApply(f"adapts {module}, which {self._checkpoint.name} does not have; is that its base?")
        weight = self._tensors.get(f"{stored_as}.weight")
        if weight and weight.shape != shape:
            shapes = f"{list(shape)}, which is {list(weight.shape)} in {self._checkpoint.name}"
            raise CannotApply(f"adapts {module} with the shape {shapes}; is that its base?")

    def check_copy(self, module: str, copy: StoredTensor, was_frozen: bool) -> None:
        """Refuses a table or head that peft saved along, unless it is the base's own."""
        self._check_vocabulary(module, copy.shape[0])
        stored_as = self._stored_as(module)
        weight = self._tensors.get(f"{stored_as}.weight")
        if weight and weight.is_float:
            is_own = copy.is_copy_of(weight)
        else:  # Its file has not come, or it is quantized and cannot be compared.
            is_own = was_frozen or not any(name.startswith(f"{stored_as}.") for name in self._tensors)
        if not is_own:
            raise unsupported(f"its own weights for {module}, unlike those of {self._checkpoint.name}")

    def _check_vocabulary(self, module: str, rows: int) -> None:
        config = self._checkpoint.config
        size = (config.get("text_config") or config).get("vocab_size")
        if size and module in TOKEN_TABLES and config.get("model_type") == "mllama":
            size += _MLLAMA_EXTRA_ROWS
        if size and module in (*HEADS, *TOKEN_TABLES) and rows != size:
            raise unsupported(f"a resized vocabulary ({rows} tokens in {module}, where the base has {size})")

    def _stored_as(self, module: str) -> str:
        """A tied head has no tensor of its own."""
        if module in HEADS and module not in self._modules:
            return TOKEN_TABLES[HEADS.index(module)]
        return module

    @functools.cached_property
    def _modules(self) -> set[str]:
        """Empty if neither an index nor the weights are at hand."""
        names = self._checkpoint.read_json("model.safetensors.index.json").get("weight_map") or self._tensors
        return {canonical(name).rpartition(".")[0] for name in names}

    @functools.cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for path in (self._checkpoint.folder / name for name in self._checkpoint.weight_file_names()):
            try:
                tensors |= stored_tensors(path) if path.is_file() else {}
            except (SafetensorError, OSError):
                raise StartupError(f"{path} is damaged or incomplete; download it again") from None
        return {canonical(name): tensor for name, tensor in tensors.items()}
