"""Layers with different heads and windows in one pool of blocks."""

import pytest
import torch

from support import oracle
from support.backends import BACKENDS, assert_close, make_kernels
from support.decoders import load_decoder
from triptych_common.errors import StartupError
from triptych_common.settings import GIB, MIB, LlmSettings
from triptych_kernels import DeltaHeads, Heads
from triptych_llm.layers.block_layout import BlockLayout
from triptych_llm.layers.cache_spec import FullAttention, KvCacheSpec, LayerCache, Recurrent, SlidingWindow
from triptych_llm.scheduler.holders import FREED
from triptych_llm.worker import sizing
from triptych_llm.worker.kv_cache import KvCacheMemory
from triptych_llm.worker.model_runner import ChunkInput, ModelRunner
from triptych_llm.worker.protocol import SequenceChunk


def spec_of(*kinds):
    """From kinds, each with its number of layers."""
    layers = [kind for kind, count in kinds for _ in range(count)]
    return KvCacheSpec([LayerCache(*each) for each in enumerate(layers)], max_positions=1 << 18)


def local_and_global(num_local, local, num_global, wide, window=1024):
    """Each kind's heads are (KV heads, their size)."""
    return spec_of(
        (SlidingWindow(Heads(local[0], *local), window), num_local), (FullAttention(Heads(wide[0], *wide)), num_global)
    )


@pytest.mark.parametrize("backend", ["cpu", "reference-float32"])
@pytest.mark.parametrize("block_size", [16, 32])
@pytest.mark.parametrize(
    "shape", [(5, (2, 32), 1, (1, 32)), (3, (1, 16), 2, (1, 48)), (1, (3, 16), 3, (1, 32)), (4, (1, 24), 1, (1, 48))]
)
def test_a_block_serves_either_table_and_no_layer_overwrites_another(backend, block_size, shape):
    kernels, spec = make_kernels(backend), local_and_global(*shape)
    layout = BlockLayout(spec)
    memory = KvCacheMemory(kernels, spec, layout, 6, block_size, 0)
    tables = [[5, 0], [1, 4]]

    def pages_of(cache, blocks):
        pages = memory.pages(cache.kind, blocks).tolist()
        return [half[page] for half in (memory.by_layer[cache].keys, memory.by_layer[cache].values) for page in pages]

    own = [(cache, layout.placements[cache.kind].table) for cache in spec.layers]
    written = [page for cache, table in own for page in pages_of(cache, tables[table])]
    for number, page in enumerate(written):
        page.fill_(number)
    memory.clear([2, 3], [])
    assert all(torch.all(page == number) for number, page in enumerate(written))
    memory.copy([5, 0, 1, 4], [0, 5, 2, 3])
    copied = [page for cache, table in own for page in pages_of(cache, [[0, 5], [2, 3]][table])]
    assert all(torch.all(page == number) for number, page in enumerate(copied))


@pytest.mark.slow
@pytest.mark.parametrize("backend", [*BACKENDS, "reference-float32"])
def test_replayed_steps_read_no_freed_block_and_go_on_in_copied_ones(tiny, backend):
    """With no GPU, a recording is the work itself."""
    folder, kernels = tiny("gemma4-text"), make_kernels(backend)
    record = None if kernels.device.type == "cuda" else lambda work: work
    runner = ModelRunner(load_decoder(folder, kernels), 12, 16, True, record, frees_windows=True)
    assert [each.window for each in runner.block_layout.tables] == [None, 20]
    tokens = list(range(40, 100))
    expected = oracle.logits(folder, {"input_ids": torch.tensor([tokens])})
    tables = [[0, 2, 4, 6], [1, 3, 5, 7]]

    def check(start, end):
        chunk = SequenceChunk(0, start, tokens[start:end], tables[0], True, other_tables=tables[1:])
        assert_close(runner.execute([ChunkInput(chunk)]), expected[[end - 1]], kernels.dtype, slack=5)

    check(0, 56)
    check(56, 57)
    for table, fresh, (window, packing) in zip(tables, (8, 9), runner.block_layout.tables, strict=True):
        last, freed = 57 // (16 * packing), (58 - window) // (16 * packing) if window else 0
        runner.copy_blocks([(table[last], fresh)])
        runner.clear_blocks([table[last], *table[:freed]], [])
        table[last], table[:freed] = fresh, [FREED] * freed
    assert FREED in tables[1]
    check(57, 58)
    check(58, 60)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((29, (4, 256), 5, (4, 256)), id="Gemma 3 4B"),
        pytest.param((52, (16, 128), 10, (16, 128)), id="Gemma 3 27B"),
        pytest.param((12, (1, 256), 3, (1, 512), 512), id="Gemma 4 E2B"),
        pytest.param((20, (2, 256), 4, (2, 512), 512), id="Gemma 4 E4B"),
        pytest.param((25, (8, 256), 5, (2, 512)), id="Gemma 4 26B"),
        pytest.param((50, (16, 256), 10, (4, 512)), id="Gemma 4 31B"),
    ],
)
def test_a_long_sequence_takes_little_more_than_its_layers_see(shape):
    spec = local_and_global(*shape)
    size = sizing.size_cache(LlmSettings(model="m"), spec, 2, GIB, on_cpu=True)
    held = size.blocks_for(100_000, step_tokens=1) * BlockLayout(spec).block_bytes(16, 2)
    kinds = [cache.kind for cache in spec.layers]
    seen = sum(4 * kind.heads.kv * kind.heads.dim * getattr(kind, "num_tokens", 100_000) for kind in kinds)
    spare = 1.25 if shape[0] == 25 else 1.06  # The five narrow layers of the 26B take three regions.
    assert seen <= held < spare * seen


def test_states_take_half_of_the_memory_but_leave_room_for_the_context():
    spec = spec_of((Recurrent(DeltaHeads(16, 32, 128, 128, 4)), 24), (FullAttention(Heads(16, 4, 256)), 8))

    def sized(memory, **settings):
        size = sizing.size_cache(LlmSettings(model="m", **settings), spec, 4, memory, on_cpu=True)
        assert size.total_states * spec.state_bytes + size.num_tokens * spec.token_bytes(4) <= memory
        return size

    assert sized(2 * GIB).total_states == 20
    assert sized(2 * GIB, max_num_seqs=2).total_states == 8
    assert sized(2 * GIB, max_model_len=30_000).longest_sequence() >= 30_000
    with pytest.raises(StartupError, match=r"2 recurrent states of 50\.2 MiB"):
        sized(100 * MIB)


@pytest.mark.parametrize(("family", "image_tokens"), [("gemma4-moe", 1120), ("gemma4", 0)])
def test_the_step_that_sizes_a_card_has_room_for_an_image_beyond_the_budget(tiny, monkeypatch, family, image_tokens):
    steps = []
    monkeypatch.setattr(sizing, "run_trial", lambda runner, inputs, params: steps.append(inputs))
    decoder = load_decoder(tiny(family), make_kernels("reference-float32"))
    sizing._run_largest_step(LlmSettings(max_num_batched_tokens=64, max_num_seqs=8), decoder)
    (step,) = steps
    assert len(step) == 64  # Drafts can bring that many rows of logits.
    assert sum(len(each.tokens) for each in step) - (64 + image_tokens) in range(len(step))
