"""Trial steps, which belong to no request. They compile the kernels, measure the model and test the device."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from triptych_llm.request import SamplingParams
from triptych_llm.worker.layout import CrossView, Layout
from triptych_llm.worker.model_runner import ChunkInput, MediaEmbeddings, ModelRunner
from triptych_llm.worker.protocol import NO_STATE, SequenceChunk, StateSlots
from triptych_llm.worker.sampler import Sampler, SamplerConfig, SamplerState

GREEDY = SamplerConfig(SamplingParams(temperature=0))


class StepShape(NamedTuple):
    """A step of equal sequences."""

    num_sequences: int
    num_new_tokens: int
    num_cached_tokens: int = 0
    num_new_embeddings: int = 0  # For cross-attention, before a sequence's first token.
    adapter: int = 0
    num_draft_tokens: int = 0  # Among the new ones.


def run_smallest_step(runner: ModelRunner, block: int = 0) -> None:
    """Runs the smallest step that meets every kernel. It overwrites that one block."""
    cross_attends = bool(runner.decoder.cache_spec.cross_layers)
    run_trial(runner, trial_inputs(runner, StepShape(1, 1, num_new_embeddings=int(cross_attends)), [block]))


def trial_inputs(runner: ModelRunner, shape: StepShape, blocks: Sequence[int] = ()) -> list[ChunkInput]:
    """Sequences in blocks that it clears: `blocks`, or else any. Where those are too few, they share them.

    Given `blocks`, it leaves all else as it is, and so keeps no recurrent state. The tokens differ, so that they
    choose different experts, as real ones do.
    """
    layout = _trial_layout(runner, max(1, shape.num_new_embeddings))
    end = layout.cross_len + shape.num_cached_tokens + shape.num_new_tokens
    start = 0 if shape.num_new_embeddings else end - shape.num_new_tokens
    media = []
    if shape.num_new_embeddings:
        media.append(
            MediaEmbeddings(range(layout.cross_len), torch.zeros(layout.cross_len, runner.decoder.hidden_size))
        )
    num_blocks = -(-(end - layout.cross_len + layout.cross_slots) // runner.block_size)
    slots = range(0 if blocks else min(shape.num_sequences, runner.total_states))
    blocks = (blocks or range(runner.total_blocks))[: shape.num_sequences * num_blocks]
    runner.clear_blocks(blocks, slots)
    supply = itertools.cycle(blocks)
    token_ids = itertools.cycle(range(runner.decoder.vocab_size))
    inputs = []
    for number in range(shape.num_sequences):
        block_table = list(itertools.islice(supply, num_blocks))
        tokens = list(itertools.islice(token_ids, end - start))
        chunk = SequenceChunk(number, start, tokens, block_table, True, adapter=shape.adapter)
        chunk = chunk._replace(num_draft_tokens=shape.num_draft_tokens)
        slot = number if number in slots else NO_STATE
        other_tables = [block_table] * (len(runner.block_layout.tables) - 1)
        chunk = chunk._replace(other_tables=other_tables, state_slots=StateSlots(slot, slot))
        inputs.append(ChunkInput(chunk, layout, media))
    return inputs


def run_trial(runner: ModelRunner, inputs: list[ChunkInput], samplers: Sequence[SamplerConfig] = (GREEDY,)) -> float:
    """Runs one step, whose rows take those samplers in turn, and gives its seconds."""
    num_rows = sum(each.chunk.num_logits for each in inputs)
    states = list(map(SamplerState, itertools.islice(itertools.cycle(samplers), num_rows)))
    started = time.perf_counter()
    Sampler(runner.decoder.kernels).launch(runner.execute(inputs), states).collect()
    return time.perf_counter() - started


def _trial_layout(runner: ModelRunner, num_embeddings: int) -> Layout:
    """If the model cross-attends, every token sees this many embeddings."""
    spec = runner.decoder.cache_spec
    if not spec.cross_layers:
        return Layout()
    views = [CrossView(0, range(num_embeddings))]
    return Layout.for_cross_attention(num_embeddings, runner.block_size, spec.cross_packing, views)
