"""KV caches that are narrower than the activations, on every backend. The oracle rounds by a table of all codes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support.backends import assert_close, backends, make_kernels
from triptych_kernels import PAGE, Heads, PagedBatch

FP8 = torch.float8_e4m3fn
SCALES = 0.0371, 0.0093  # Of an FP8 cache's keys and values.

# The CPU compiles its attention anew for each type, which takes seconds.
ALL_BACKENDS = [*backends(slow=("cpu", "interpreted")), "reference-float32", "reference-float16"]


@pytest.fixture(params=[torch.float16, torch.bfloat16, FP8], ids=["kv-float16", "kv-bfloat16", "kv-fp8"])
def kv_dtype(request):
    return request.param


@pytest.fixture(params=ALL_BACKENDS)
def kernels(request, kv_dtype, monkeypatch):
    torch.manual_seed(0)
    kernels = make_kernels(request.param, kv_dtype=kv_dtype)
    if request.param.startswith("interpreted"):
        monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert_as_a_card_does)
    return kernels


def convert_as_a_card_does(numbers, source, target, _rounding):
    """Gives the bits. Triton's interpreter truncates to bfloat16, and in FP8 rounds ties up and knows no NaN."""
    types = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": FP8}
    given = torch.frombuffer(bytearray(numbers.tobytes()), dtype=types[source.name])
    converted = given.to(types[target.name]).view(torch.uint8).numpy()
    return converted.view(f"uint{target.primitive_bitwidth}").reshape(numbers.shape)


def magnitudes(dtype):
    """Every finite value from zero up, at the index that is its code."""
    codes = torch.arange(1 << 8 * dtype.itemsize - 1).to(torch.int8 if dtype == FP8 else torch.int16)
    values = codes.view(dtype).double()
    return values[values.isfinite()]


def rounded(x, dtype, scale=1.0):
    """What a cache gives back: the nearest finite value, and of two the one with an even code."""
    table = magnitudes(dtype)
    size = (x.float() / scale).double().abs()
    above = torch.searchsorted(table, size.contiguous()).clamp(1, len(table) - 1)
    middle = (table[above - 1] + table[above]) / 2
    nearest = table[above - ((size < middle) | (size == middle) & (above % 2 == 1)).long()]
    return torch.where(x.isnan(), x, nearest.copysign(x) * scale)


def poisoned_cache(kernels, pages, heads, scales=SCALES):
    """Its unwritten slots hold NaN."""
    cache = kernels.new_cache(pages, heads)
    assert cache.keys.dtype == cache.values.dtype == kernels.kv_dtype
    cache.keys.view(torch.uint8).fill_(0xFF)
    cache.values.view(torch.uint8).fill_(0xFF)
    return replace(cache, key_scale=scales[0], value_scale=scales[1]) if kernels.kv_dtype == FP8 else cache


def attention(queries, keys, values, visible):
    """[tokens, heads, dim] in and [tokens, heads * dim] out. `visible` is [queries, keys]."""
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) / queries.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(2), values).flatten(1)


def quarter_turns(kernels, tokens, heads):
    """A rotation that is exact, so that no backend's arithmetic moves a key across a boundary of rounding."""
    angles = torch.randint(4, (tokens, heads.rotated_dim // 2)) * (torch.pi / 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1).round().to(kernels.device)


def rotated(x, rotation):
    cos, sin = rotation.cpu()[:, None].chunk(2, dim=2)
    first, second, rest = x.tensor_split([cos.shape[2], rotation.shape[1]], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)


def hard_values(kernels):
    """Values of the cache's type, the ties between them, the neighbours of those, and what is out of range."""
    table = magnitudes(kernels.kv_dtype).float()
    picks = torch.randperm(len(table) - 1)[:126]
    ties = table[picks] + (table[picks + 1] - table[picks]) / 2
    near = [ties.nextafter(torch.tensor(towards)) for towards in (0.0, torch.inf)]
    beyond = table[-1] * torch.tensor([1, 1.001, 1.04, 1.1, 100, torch.inf])
    x = torch.cat([table[picks], ties, *near, beyond]).to(kernels.dtype).double()
    return torch.cat([x, -x])


def test_stored_keys_are_read_back_in_the_order_of_their_pages(kernels):
    heads = Heads(2, 2, 24)
    scales = (0.5, 2.0) if kernels.kv_dtype.itemsize == 1 else (1.0, 1.0)
    cache = poisoned_cache(kernels, 3, heads, scales=scales)
    kv = torch.randint(-7, 8, (2 * PAGE, 4 * 24), generator=torch.Generator().manual_seed(0)).float()
    kernels.store(kernels.place(kv), np.r_[2 * PAGE : 3 * PAGE, :PAGE].astype(np.int32), cache)
    assert kernels.stored_keys(cache, torch.tensor([2, 0], device=kernels.device), 1).cpu().equal(kv[:, 24:48])


@pytest.mark.parametrize("rotating", [False, True])
def test_a_store_rounds_to_nearest_even_and_saturates(kernels, rotating):
    if kernels.kv_dtype == kernels.dtype:
        pytest.skip("nothing is rounded")
    heads = Heads(1, 1, 24)
    x = hard_values(kernels)
    x = torch.cat([x, torch.full((PAGE * 3 * 24 - len(x),), torch.nan)]).view(-1, 24)
    keys = x.nan_to_num(torch.nan, 6e4, -6e4) if rotating else x  # A rotation multiplies by zero.
    cache = poisoned_cache(kernels, 3, heads, scales=(1.0, 1.0))
    cache.keys.view(torch.uint8).zero_()
    cache.values.view(torch.uint8).zero_()
    if rotating:
        keys = keys.nan_to_num(1.0).to(kernels.dtype).double()
        rotation = torch.tensor([1.0, 0.0]).repeat_interleave(12).repeat(len(x), 1).to(kernels.device)
        plan = kernels.plan(PagedBatch.build([(0, len(x), range(3))], PAGE), heads)
        plan.rotate_and_store(kernels.place(torch.hstack([keys, keys, x])), rotation, cache)
    else:
        kernels.store(kernels.place(torch.hstack([keys, x])), np.arange(len(x), dtype=np.int32), cache)
    for stored, given in ((cache.keys, keys), (cache.values, x)):  # Their layout is the backend's, and may be padded.
        actual, expected = stored.cpu().double(), rounded(given, kernels.kv_dtype)
        torch.testing.assert_close(
            actual[actual != 0].sort().values, expected[expected != 0].sort().values, atol=0, rtol=0, equal_nan=True
        )


@pytest.mark.parametrize("rows", [1, 13])
def test_attention_reads_each_code_exactly_and_nan_as_nan(kernels, rows):
    """Each sequence has one key, so its result is that key's value."""
    heads = Heads(1, 1, 32)
    table = magnitudes(kernels.kv_dtype)
    table = table[(table >= 2**-14) & (table < 6e4) | (kernels.kv_dtype == FP8)]  # What every `dtype` holds.
    picks = table[torch.randperm(len(table))[:127]]
    values = torch.cat([picks, -picks, torch.tensor([torch.nan, -torch.nan])]).to(kernels.dtype).view(8, 32)
    cache = poisoned_cache(kernels, 8, heads, scales=(1.0, 1.0))
    kernels.store(
        kernels.place(torch.hstack([torch.ones_like(values), values])), np.arange(8, dtype=np.int32) * PAGE, cache
    )
    plan = kernels.plan(PagedBatch.of_views([(rows, range(1), np.array([page])) for page in range(8)]), heads)
    actual = plan.attend(kernels.place(torch.ones(8 * rows, 32)), cache).cpu().double()
    expected = rounded(values.double(), kernels.kv_dtype).repeat_interleave(rows, dim=0)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("heads", "window"), [(Heads(9, 3, 64), 300), (Heads(2, 2, 24, rotary_dim=16), 21), (Heads(2, 1, 136), 300)]
)
def test_self_attention_sees_the_rounded_keys_and_values(kernels, heads, window):
    qkv = torch.randn(290, heads.qkv_width).to(kernels.dtype).double()
    rotation = quarter_turns(kernels, 290, heads)
    blocks = torch.randperm(19).tolist()

    def attend(cuts):
        cache = poisoned_cache(kernels, 19, heads)
        results = []
        for start, end in zip([0, *cuts], [*cuts, 290], strict=True):
            plan = kernels.plan(PagedBatch.build([(start, end - start, blocks)], PAGE).windowed(window), heads)
            queries = plan.rotate_and_store(kernels.place(qkv[start:end]), rotation[start:end], cache)
            results.append(plan.attend(queries, cache))
        return torch.cat(results), cache

    actual, cache = attend([7, 250, 251, 257, 289])
    queries, keys, values = qkv.view(290, -1, heads.dim).split([heads.query, heads.kv, heads.kv], dim=1)
    keys = rounded(rotated(keys, rotation), kernels.kv_dtype, cache.key_scale)
    values = rounded(values, kernels.kv_dtype, cache.value_scale)
    ages = torch.arange(290)[:, None] - torch.arange(290)
    expected = attention(rotated(queries, rotation), keys, values, (ages >= 0) & (ages < window))
    assert_close(actual, expected, kernels.dtype)
    if kernels.name == "cpu":  # Whose results do not depend on how a prompt is split.
        assert torch.equal(actual, attend([])[0])


def test_cross_attention_sees_the_rounded_keys_and_values(kernels):
    heads = Heads(4, 2, 24)
    pages = torch.randperm(50).int().numpy()
    views = [(1, range(790)), (1, range(15, 16)), (20, range(37, 300)), (3, range(32, 40))]
    kv = torch.randn(790, 4, 24).to(kernels.dtype).double()
    queries = torch.randn(25, 4, 24).to(kernels.dtype).double()
    cache = poisoned_cache(kernels, 50, heads, scales=(0.0371, 0.004))  # Some values saturate.
    positions = np.arange(790, dtype=np.int32)
    kernels.store(kernels.place(kv.flatten(1)), pages[positions // PAGE] * PAGE + positions % PAGE, cache)
    plan = kernels.plan(PagedBatch.of_views([(*view, pages) for view in views]), heads)
    visible = torch.tensor([[key in seen for key in range(790)] for tokens, seen in views for _ in range(tokens)])
    keys = rounded(kv[:, :2], kernels.kv_dtype, cache.key_scale)
    values = rounded(kv[:, 2:], kernels.kv_dtype, cache.value_scale)
    actual = plan.attend(kernels.place(queries.flatten(1)), cache)
    assert_close(actual, attention(queries, keys, values, visible), kernels.dtype)
