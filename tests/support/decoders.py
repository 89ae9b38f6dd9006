"""A checkpoint's decoder by itself, with no engine around it."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from support import oracle
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of
from triptych_common.models.quantization import quantization_of
from triptych_kernels.tensors import _Entry
from triptych_kernels.weights import Weights
from triptych_llm import models
from triptych_llm.layers.parallel import TensorParallel
from triptych_llm.layers.scope import Scope
from triptych_llm.worker.layout import CrossView, Layout
from triptych_llm.worker.model_runner import ChunkInput, MediaEmbeddings, ModelRunner
from triptych_llm.worker.protocol import NO_STATE, SequenceChunk, StateSlots

TOKENS = list(range(30, 70))


def open_folder(folder):
    checkpoint = Checkpoint("tiny", folder)
    weights = Weights(checkpoint.weight_files(), quantization_of(checkpoint))
    return checkpoint, AutoConfig.from_pretrained(folder), weights


def load_decoder(folder, kernels, **scope):
    checkpoint, config, weights = open_folder(folder)
    return models.load_decoder(family_of(checkpoint), config, Scope(weights, kernels, **scope))


def cache_spec(folder):
    checkpoint, config, _ = open_folder(folder)
    return models.decoder_class(family_of(checkpoint), config).kv_cache_spec(config)


class EmptyWeights(Weights):
    """Tensors of these shapes on the meta device. Only the layers' scalars have values."""

    def __init__(self, tensors):
        super().__init__([])
        self._entries |= {name: _Entry(None, list(tensor.shape), "BF16") for name, tensor in tensors.items()}

    def part(self, name, index):
        self.read.add(name)
        device = "cpu" if name.endswith("layer_scalar") else "meta"
        return torch.ones(self.shape(name), dtype=torch.bfloat16, device=device)[index]


def chunk(start, token_ids, block_table, needs_logits=True, layout=None, media=(), adapter=0):
    """The model runner's input for one sequence. Any recurrent state is in the slot with its first block's number."""
    slots = StateSlots(block_table[0] if start else NO_STATE, block_table[0])
    own = SequenceChunk(0, start, token_ids, block_table, needs_logits, adapter=adapter, state_slots=slots)
    return ChunkInput(own, layout or Layout(), media)


def logits_of(decoder, adapter=0):
    """Of a prefill and a decode beside a second prompt. A model that cross-attends gets 20 embeddings."""
    layout = Layout()
    media = []
    if decoder.cache_spec.cross_layers:
        layout = Layout.for_cross_attention(20, 16, decoder.cache_spec.cross_packing, [CrossView(0, range(20))])
        embeddings = torch.randn(20, decoder.hidden_size, generator=torch.Generator().manual_seed(0))
        media.append(MediaEmbeddings(range(20), embeddings))
    tokens = [0] * layout.cross_len + TOKENS
    runner = ModelRunner(decoder, 16, 16)
    first = runner.execute([chunk(0, tokens[:-1], range(8), True, layout, media, adapter)])
    decode = chunk(len(tokens) - 1, tokens[-1:], range(8), True, layout, (), adapter)
    second = chunk(0, tokens[:-30], range(8, 16), True, layout, media, adapter)
    return torch.cat([first, runner.execute([decode, second])])


def expected_logits(folder):
    return oracle.logits(folder, {"input_ids": torch.tensor([TOKENS])})[[-2, -1, -31]]


def is_fused(decoder):
    """For each call that runs the decoder's layers."""
    return [type(each).__name__ == "FusedLayers" for each in decoder.run_layers.layers]


def with_tensors(folder, copy, change):
    """A copy of a checkpoint in one file, whose tensors `change` has edited."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("model*.safetensors*"))
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def on_ranks(size, work):
    """Calls `work(parallel)` for each rank, on a thread of its own, and gives the results."""
    meeting = threading.Barrier(size, timeout=60)
    parts = [None] * size

    def run(rank):
        def collective(join):
            def call(tensor):
                parts[rank] = tensor
                meeting.wait()
                joined = join(parts)
                meeting.wait()
                return joined

            return call

        return work(TensorParallel(rank, size, collective(sum), collective(torch.hstack)))

    with ThreadPoolExecutor(size) as ranks:
        return list(ranks.map(run, range(size)))
