"""The shape of the embeddings that a checkpoint's encoder gives."""

from typing import NamedTuple

from transformers import AutoConfig

from triptych_common.models.checkpoint import Checkpoint


class EmbeddingShape(NamedTuple):
    """What a decoder takes for each media token: these tensors, each of this width."""

    tensor_names: list[str]
    hidden_size: int

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "EmbeddingShape":
        deepstack = checkpoint.config.get("vision_config", {}).get("deepstack_visual_indexes") or ()
        names = ["embeddings", *(f"deepstack_{number}" for number in range(len(deepstack)))]
        return cls(names, checkpoint.parsed_config(AutoConfig.for_model).get_text_config().hidden_size)

    @property
    def most_bytes(self) -> int:
        """In float32, which is the widest type that an encoder sends."""
        return 4 * self.hidden_size * len(self.tensor_names)
