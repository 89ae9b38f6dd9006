"""A checkpoint's decoder by itself, with no engine around it."""

from transformers import AutoConfig

from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of
from triptych_kernels.weights import Weights
from triptych_llm import models
from triptych_llm.layers.scope import Scope
from triptych_llm.worker.layout import Layout
from triptych_llm.worker.model_runner import ChunkInput
from triptych_llm.worker.protocol import SequenceChunk


def open_folder(folder):
    checkpoint = Checkpoint("tiny", folder)
    return checkpoint, AutoConfig.from_pretrained(folder), Weights(checkpoint.weight_files())


def load_decoder(folder, kernels, **scope):
    checkpoint, config, weights = open_folder(folder)
    return models.load_decoder(family_of(checkpoint), config, Scope(weights, kernels, **scope))


def cache_spec(folder):
    checkpoint, config, _ = open_folder(folder)
    return models.decoder_class(family_of(checkpoint), config).kv_cache_spec(config)


def chunk(start, token_ids, block_table, needs_logits=True, layout=None, media=()):
    """The model runner's input for one sequence."""
    return ChunkInput(SequenceChunk(0, start, token_ids, block_table, needs_logits), layout or Layout(), media)
