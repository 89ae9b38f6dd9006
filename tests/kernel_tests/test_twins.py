"""Each backend against the plain PyTorch twin, on shapes that leave every kind of remainder."""

import numpy as np
import pytest
import torch

from support.backends import BACKENDS, TWIN, assert_close, make_kernels
from triptych_kernels import PAGE, Heads, PagedBatch, Run
from triptych_kernels.quantization import Quantized


@pytest.fixture(params=BACKENDS)
def kernels(request):
    torch.manual_seed(0)
    return make_kernels(request.param)


def random(kernels, *shape):
    """Float32 values that the backend's dtype holds exactly."""
    return torch.randn(shape).to(kernels.dtype).float()


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("activation", ["none", "gelu", "gelu_tanh", "quick_gelu", "swiglu"])
@pytest.mark.parametrize(("inputs", "outputs", "biased"), [(64, 96, False), (37, 50, True), (2500, 2, True)])
def test_linear(kernels, stored, activation, inputs, outputs, biased):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(stored)
    bias = random(kernels, outputs) if biased else None
    layer, twin = kernels.linear(weight, bias, activation), TWIN.linear(weight, bias, activation)
    for rows in (1, 2, 3, 4, 5, 6, 7, 8, 17, 70):
        x = random(kernels, rows, inputs)
        expected = twin(x)
        assert_close(layer(kernels.place(x)), expected, kernels.dtype)
    residual = random(kernels, *expected.shape)
    target = kernels.place(residual)
    assert layer(kernels.place(x), add_to=target) is target
    assert_close(target, residual + expected, kernels.dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("inputs", "outputs", "activation"), [(128, 96, "none"), (37, 50, "gelu"), (450, 140, "swiglu")]
)
def test_int8_linear(backend, inputs, outputs, activation):
    torch.manual_seed(0)
    kernels, weight = make_kernels(backend, int8=True), (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    weight[3] = 0
    rounded = Quantized.of(weight).widened(inputs, torch.float32)
    assert ((rounded - weight).abs() <= weight.float().abs().amax(1, keepdim=True) / 253).all()
    bias = random(kernels, outputs) if activation == "gelu" else None
    layer, twin = kernels.linear(weight, bias, activation), TWIN.linear(rounded, bias, activation)
    for rows in (1, 2, 5, 7, 13, 64, 200):
        x = random(kernels, rows, inputs)
        assert_close(layer(kernels.place(x)), twin(x), kernels.dtype)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu", "swiglu"])
def test_activations_at_extreme_values(kernels, activation):
    x = torch.tensor([-200.0, -90, -20, -1, 0, 1e-3, 1, 20, 90, 200])[:, None].to(kernels.dtype).float()
    weight = torch.ones(2, 1)
    expected = TWIN.linear(weight, None, activation)(x)
    assert_close(kernels.linear(weight, None, activation)(kernels.place(x)), expected, kernels.dtype)


@pytest.mark.parametrize("shape", [(1, 576), (40, 70), (3, 5)])
def test_norms(kernels, shape):
    x, weight, bias = random(kernels, *shape) + 2, random(kernels, shape[1]), random(kernels, shape[1])
    placed = [kernels.place(tensor) for tensor in (x, weight, bias)]
    assert_close(kernels.rms_norm(*placed[:2], 1e-2), TWIN.rms_norm(x, weight, 1e-2), kernels.dtype)
    assert_close(kernels.layer_norm(*placed, 1e-2), TWIN.layer_norm(x, weight, bias, 1e-2), kernels.dtype)


def test_head_norms(kernels):
    x, weights = random(kernels, 5, 7 * 24), random(kernels, 5, 24)
    normed = kernels.rms_norm_heads(kernels.place(x), kernels.place(weights), 1e-2)
    heads = torch.nn.functional.rms_norm(x.view(5, 7, 24)[:, :5], [24], eps=1e-2) * weights
    assert_close(normed, torch.cat([heads.flatten(1), x[:, 5 * 24 :]], dim=1), kernels.dtype)


def random_rotation(tokens, heads):
    angles = torch.rand(tokens, heads.dim // 2) * 6
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize(
    ("runs", "heads"), [([Run(300)], Heads(2, 2, 64)), ([Run(21), Run(21), Run(4), Run(40, 23)], Heads(2, 2, 72))]
)
def test_dense_attention(kernels, runs, heads, rotated):
    qkv = random(kernels, sum(run.rows for run in runs), 3 * heads.query * heads.dim)
    rotation = [random_rotation(len(qkv), heads)] * rotated
    mixed = kernels.plan_dense(runs, heads)(kernels.place(qkv), *(each.to(kernels.device) for each in rotation))
    assert_close(mixed, TWIN.plan_dense(runs, heads)(qkv, *rotation), kernels.dtype)


def test_cross_attention_sees_only_its_range_of_keys(kernels):
    heads, pages = Heads(4, 2, 24), torch.randperm(50).int().numpy()
    views = [(1, range(790)), (1, range(15, 16)), (20, range(37, 300)), (3, range(32, 40)), (1, range(250, 790))]
    kv, queries = random(kernels, 790, 2 * 48), random(kernels, 26, 96)
    cache, rows = kernels.new_cache(50, heads), np.arange(790, dtype=np.int32)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    kernels.store(kernels.place(kv), pages[rows // PAGE] * PAGE + rows % PAGE, cache)
    plan = kernels.plan(PagedBatch.of_views([(*view, pages) for view in views]), heads)
    expected = []
    for (_, keys), rows in zip(views, queries.split([tokens for tokens, _ in views]), strict=True):
        q, k, v = (x.unflatten(1, (-1, 24)).transpose(0, 1) for x in (rows, *kv[keys].chunk(2, dim=1)))
        expected.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(0, 1))
    assert_close(plan.attend(kernels.place(queries), cache), torch.cat(expected).flatten(1), kernels.dtype)


def run_steps(kernels, heads, block_size, steps):
    """Each step gives every sequence some new tokens. Blocks are shuffled, and unwritten slots hold NaN."""
    totals = [sum(counts) for counts in zip(*steps, strict=True)]
    needed = [-(-total // block_size) for total in totals]
    tables = [part.tolist() for part in torch.randperm(sum(needed)).split(needed)]
    caches = [backend.new_cache(sum(needed) * block_size // PAGE, heads) for backend in (kernels, TWIN)]
    for cache in caches:
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
    cached = [0] * len(totals)
    for counts in steps:
        batch = PagedBatch.build([each for each in zip(cached, counts, tables, strict=True) if each[1]], block_size)
        cached = [a + b for a, b in zip(cached, counts, strict=True)]
        qkv = random(kernels, sum(counts), (heads.query + 2 * heads.kv) * heads.dim)
        rotation = random_rotation(sum(counts), heads)
        plan, twin = kernels.plan(batch, heads), TWIN.plan(batch, heads)
        queries = plan.rotate_and_store(kernels.place(qkv), rotation.to(kernels.device), caches[0])
        twin_queries = twin.rotate_and_store(qkv, rotation, caches[1])
        assert_close(queries, twin_queries, kernels.dtype)
        assert_close(plan.attend(queries, caches[0]), twin.attend(twin_queries, caches[1]), kernels.dtype)
    return plan


@pytest.mark.parametrize(
    ("heads", "block_size"),
    [(Heads(9, 3, 64), 16), (Heads(2, 2, 24), 32), (Heads(7, 1, 128), 48), (Heads(20, 1, 8), 16)],
)
def test_paged_attention_of_mixed_batches(kernels, heads, block_size):
    run_steps(kernels, heads, block_size, [(37, 1, 16, 0), (1, 33, 1, 2), (1, 1, 0, 1)])


def test_long_decode_beside_a_short_one(kernels):
    last_plan = run_steps(kernels, Heads(2, 1, 16), 16, [(500, 3), (280, 0), (1, 1)])
    assert getattr(last_plan, "splits", 3) == 3  # Triton splits the keys, and two of the short one's are empty.


def test_batch_layout():
    batch = PagedBatch.build([(30, 4, [5, 2]), (0, 1, [1])], block_size=32)
    assert batch.page_table.tolist() == [[10, 11, 4, 5], [2, 3, 0, 1]]
    assert batch.slots.tolist() == [190, 191, 64, 65, 32]
    assert (batch.query_starts.tolist(), batch.context_lens.tolist()) == ([0, 4, 5], [34, 1])
