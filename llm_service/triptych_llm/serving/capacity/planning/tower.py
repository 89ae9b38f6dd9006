"""An estimate of the encoder's working memory on a card."""

from triptych_common.models.families import media_processor
from triptych_common.settings import GIB, LlmSettings
from triptych_llm.serving.capacity.planning.backend import Backend
from triptych_llm.serving.capacity.planning.model import ModelOutline

_BATCH_BYTES = GIB  # The default of --encoder-batch-memory, which a batch exceeds only if it is one tile.
_ALLOCATOR_FACTOR = 1.4  # An allowance for the blocks that torch keeps beside the live tensors.

# A patch's values at the peak of a block, in multiples of the tower's width and of its MLP's.
_ATTENTION_WIDTHS = 9  # The residual, queries, keys and values, their rotations, and the result.
_MLP_WIDTHS = 6
_MLP_INNER_WIDTHS = 3  # The gates, ups and products.


def tower_working_bytes(model: ModelOutline, settings: LlmSettings, backend: Backend) -> int:
    """For a batch of tiles, or for the largest image if the tower takes that whole and it needs more."""
    processor = media_processor(model.checkpoint, settings.mm_processor_kwargs, settings.media_io_kwargs)
    if not (processor and processor.most_tile_pixels):
        return _BATCH_BYTES
    vision = model.config.vision_config
    width = getattr(vision, "embed_dim", None) or vision.hidden_size  # Qwen2-VL's hidden_size is its decoder's.
    if model.family.tower_chunks_mlp:
        deepstack_width = len(getattr(vision, "deepstack_visual_indexes", ())) * model.text_config.hidden_size
        patch_values = _ATTENTION_WIDTHS * width + deepstack_width / vision.spatial_merge_size**2
    else:
        patch_values = _MLP_WIDTHS * width + _MLP_INNER_WIDTHS * vision.intermediate_size
    num_patches = processor.most_tile_pixels / vision.patch_size**2
    return max(_BATCH_BYTES, int(_ALLOCATOR_FACTOR * num_patches * patch_values * backend.dtype.itemsize))
