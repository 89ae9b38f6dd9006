"""How a card's attention is divided: into tasks for Triton, and into calls of torch where there is no Triton."""

import random

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from support.backends import TWIN, assert_close, make_kernels
from triptych_kernels import PAGE, Heads, PagedBatch
from triptych_kernels.cuda.attention_tasks import Task, divide
from triptych_kernels.reference import attention

QWEN2_7B = Heads(28, 4, 128)


def batch_of(spans):
    """Sequences of (cached tokens, new tokens), all in the first pages."""
    return PagedBatch.build([(cached, new, range(-(-(cached + new) // PAGE))) for cached, new in spans], PAGE)


def attending(kernels, heads, spans):
    """A function that attends, over a cache of random numbers that is alike on every backend."""
    generator = torch.Generator().manual_seed(0)
    cache = kernels.new_cache(max(map(sum, spans)) // PAGE + 1, heads)
    for half in (cache.keys, cache.values):
        half.copy_(torch.randn(half.shape, generator=generator).half())
    queries = kernels.place(torch.randn(sum(new for _, new in spans), heads.query_width, generator=generator).half())
    return lambda: kernels.plan(batch_of(spans), heads).attend(queries, cache)


def test_tasks_cover_each_key_once_and_fit_a_graph_whatever_the_lengths():
    rng = random.Random(0)
    for _ in range(200):
        lengths = [int(2 ** rng.uniform(0, 15)) for _ in range(rng.choice((1, 3, 40)))]
        places = rng.choice((1, 13, 66, 264))
        batch = batch_of([(length - 1, 1) for length in lengths])
        tasks = divide(batch, np.arange(len(lengths)), 7, 16, rng.choice((32, 128)), places)
        columns = Task(*tasks.attends.T)
        assert np.bincount(columns.start, columns.end_key - columns.first_key).tolist() == lengths
        assert (columns.part[columns.splits > 1] < places).all() and not (columns.first_key % PAGE).any()
        roomy = tasks.for_any_keys(len(lengths), places)
        assert all(len(table) <= len(room) for table, room in zip(tasks, roomy, strict=True))


def test_a_long_context_among_many_short_ones_is_split():
    tasks = divide(batch_of([(999, 1)] * 100 + [(29_999, 1)]), np.arange(101), 7, 16, 32, places=66)
    columns = Task(*tasks.attends.T)
    assert len(tasks.merges) == 1 and (columns.end_key - columns.first_key).max() < 2500


class CountedOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.count += 1
        return operation(*arguments, **options or {})


def test_the_twins_decode_takes_as_many_operations_for_any_batch():
    counts = set()
    for size in (2, 60):
        attend = attending(TWIN, Heads(4, 2, 8), [(100 + 5 * number, 1) for number in range(size)])
        with CountedOperations() as operations:
            attend()
        counts.add(operations.count)
    assert len(counts) == 1


def test_the_twins_result_does_not_depend_on_how_it_is_divided(monkeypatch):
    attend = attending(TWIN, Heads(4, 2, 8), [(700, 1), (3, 1), (20, 50), (90, 1), (80, 1), (600, 1)])
    whole = attend()
    monkeypatch.setattr(attention, "_MASK_SIZE", 500)
    monkeypatch.setattr(attention, "_GATHERED_VALUES", 3000)
    assert_close(attend(), whole, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spans",
    [[(0, 8192)], [(28672, 4096), (0, 129)], [(4000, 1)] * 255 + [(32000, 1)]],
    ids=["prompt", "late chunk", "decodes"],
)
def test_the_fallback_agrees_with_triton_in_little_memory_and_with_only_a_v100s_attention(spans):
    attend = attending(make_kernels("fallback-float16"), QWEN2_7B, spans)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        actual = attend()
    assert torch.cuda.max_memory_allocated() - before < 300 << 20
    assert_close(actual, attending(make_kernels("gpu-float16"), QWEN2_7B, spans)().cpu(), torch.float16)
