"""Each backend, and the plain PyTorch twin too, against float64 formulas, on shapes that leave every remainder.

The formulas share no code with any backend. The twin could not be the oracle, since Triton's backend inherits from it.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.backends import FALLBACK, assert_close, backends, make_kernels
from support.quantized_weights import ENCODINGS, act_order, in_groups, random_weight
from triptych_kernels import PAGE, Heads, PagedBatch, Run
from triptych_kernels.quantization import round_to_int8

BACKENDS_AND_TWIN = [*backends(slow="interpreted-float16"), "reference-float32", FALLBACK]

slow_when_interpreted = pytest.mark.parametrize(
    "kernels", [*backends(slow="interpreted"), "reference-float32", FALLBACK], indirect=True
)


def sigmoid(x):
    return 1 / (1 + torch.exp(-x))


def swiglu(x):
    gate, up = x.chunk(2, dim=1)
    return gate * sigmoid(gate) * up


ACTIVATIONS = {
    "none": lambda x: x,
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "swiglu": swiglu,
    "geglu": lambda x: ACTIVATIONS["gelu_tanh"](x.chunk(2, dim=1)[0]) * x.chunk(2, dim=1)[1],
}


def linear(x, weight, bias, activation):
    product = x @ weight.double().T
    return ACTIVATIONS[activation](product if bias is None else product + bias)


def rms_norm(x, weight, eps):
    return x / torch.sqrt((x**2).mean(-1, keepdim=True) + eps) * weight


def layer_norm(x, weight, bias, eps):
    return rms_norm(x - x.mean(-1, keepdim=True), weight, eps) + bias


def split_and_rotate(qkv, heads, angles=None):
    """Queries, keys and values as [tokens, heads, dim]. A rotated pair is a real and an imaginary part."""
    queries, keys, values = qkv.view(len(qkv), -1, heads.dim).split([heads.query, heads.kv, heads.kv], dim=1)

    def rotate(x):
        pairs = torch.arange(angles.shape[1])
        real, imaginary = (2 * pairs, 2 * pairs + 1) if heads.interleaved else (pairs, pairs + len(pairs))
        turned = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles[:, None])
        x = x.clone()
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x

    return (queries, keys, values) if angles is None else (rotate(queries), rotate(keys), values)


def attention(queries, keys, values, hidden=None, scale=None):
    """[tokens, heads, dim] in and [tokens, heads * dim] out. `hidden` is [queries, keys]."""
    _, query_heads, dim = queries.shape
    kv_head = torch.arange(query_heads) // (query_heads // keys.shape[1])
    weights = torch.exp(torch.einsum("qhd,khd->hqk", queries, keys[:, kv_head]) * (scale or dim**-0.5))
    if hidden is not None:
        weights[:, hidden] = 0
    return torch.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdim=True), values[:, kv_head]).flatten(1)


@pytest.fixture(params=BACKENDS_AND_TWIN)
def kernels(request):
    torch.manual_seed(0)
    return make_kernels(request.param)


def random(kernels, *shape):
    """Float64 values that the backend's dtype holds exactly."""
    return torch.randn(shape).to(kernels.dtype).double()


def random_angles(tokens, heads):
    return torch.rand(tokens, (heads.rotary_dim or heads.dim) // 2).double() * 6


def rotation_of(kernels, angles):
    """The angles as the kernels take them."""
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device, torch.float32)


def poisoned_cache(kernels, pages, heads):
    """A cache whose unwritten slots hold NaN."""
    cache = kernels.new_cache(pages, heads)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    return cache


@pytest.mark.parametrize("stored", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow), torch.float32])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("inputs", "outputs", "biased"), [(64, 608, False), (37, 50, True), (2500, 2, True)])
def test_linear(kernels, stored, activation, inputs, outputs, biased):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(stored)
    bias = random(kernels, outputs).float() if biased else None
    layer = kernels.linear(weight, bias, activation)
    for tokens in (1, 2, 3, 4, 5, 6, 7, 8, 17, 70):
        x = random(kernels, tokens, inputs)
        expected = linear(x, weight, bias, activation)
        assert_close(layer(kernels.place(x)), expected, kernels.dtype)
    residual = random(kernels, *expected.shape)
    target = kernels.place(residual)
    assert layer(kernels.place(x), add_to=target) is target
    assert_close(target, residual + expected, kernels.dtype)
    term = random(kernels, len(x), outputs)
    expected = linear(torch.hstack([x, term]), torch.hstack([weight, torch.eye(outputs)]), bias, activation)
    assert_close(layer(kernels.place(x), adapter_term=kernels.place(term)), expected, kernels.dtype, slack=2)


@pytest.mark.parametrize("backend", BACKENDS_AND_TWIN)
@pytest.mark.parametrize(
    ("inputs", "outputs", "activation"), [(128, 96, "none"), (37, 50, "gelu"), (450, 140, "swiglu"), (40, 70, "geglu")]
)
def test_int8_linear(backend, inputs, outputs, activation):
    torch.manual_seed(0)
    kernels = make_kernels(backend, int8=True)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    weight[3] = 0
    rounded = round_to_int8(weight).dequantized()
    assert ((rounded - weight).abs() <= weight.float().abs().amax(1, keepdim=True) / 253).all()
    bias = random(kernels, outputs).float() if activation == "gelu" else None
    layer = kernels.linear(weight, bias, activation)
    for tokens in (1, 2, 5, 7, 13, 64, 200):
        x = random(kernels, tokens, inputs)
        assert_close(layer(kernels.place(x)), linear(x, rounded, bias, activation), kernels.dtype)


GROUPINGS = {
    "one group": lambda: in_groups(1100, 1100),
    "groups of 16": lambda: in_groups(96, 16),
    "groups of 256": lambda: in_groups(512, 256),
    "a slice": lambda: in_groups(224, 128, first=96),
    "a slice of odd length": lambda: in_groups(75, 32, first=27),
    "act-order": lambda: act_order(256, 64),
    "an act-order slice": lambda: act_order(200, 16, ranks=8),
}


@pytest.mark.parametrize(
    "kernels", [*backends(slow="interpreted", without="interpreted-float32"), "reference-float32"], indirect=True
)
@pytest.mark.parametrize(("encoding", "scale_type", "symmetric"), ENCODINGS, ids=str)
@pytest.mark.parametrize(("number", "grouping"), [*enumerate(GROUPINGS)])
def test_quantized_linear(kernels, encoding, scale_type, symmetric, number, grouping):
    activation = [*ACTIVATIONS][number % len(ACTIVATIONS)]
    outputs = (2, 330, 64, 100)[number % 4]
    weight = random_weight(encoding, outputs, GROUPINGS[grouping](), scale_type, symmetric)
    bias = random(kernels, outputs).float() if number % 3 != 1 else None
    layer = kernels.linear(weight, bias, activation)
    dense = weight.dequantized()
    for tokens in (1, 2, 3, 4, 5, 6, 13, 530, 150) if kernels.name == "cpu" else (1, (530, 150)[number % 2], 20):
        x = random(kernels, tokens, len(weight.groups))
        assert_close(layer(kernels.place(x)), linear(x, dense, bias, activation), kernels.dtype, slack=2)
    assert len(layer(kernels.place(x[:0]))) == 0
    term = random(kernels, len(x), outputs)
    expected = ACTIVATIONS[activation](linear(x, dense, bias, "none") + term)
    residual = random(kernels, *expected.shape)
    target = kernels.place(residual)
    assert layer(kernels.place(x), target, kernels.place(term)) is target
    assert_close(target, residual + expected, kernels.dtype, slack=2)


@slow_when_interpreted
@pytest.mark.parametrize(("encoding", "scale_type", "symmetric"), ENCODINGS, ids=str)
def test_every_code_is_widened_exactly(kernels, encoding, scale_type, symmetric):
    weight = random_weight(encoding, 160, in_groups(64, 32), scale_type, symmetric)
    weight = replace(weight, scales=torch.ones_like(weight.scales), scale_divisors=None)
    widened = kernels.linear(weight)(kernels.place(torch.eye(64)))
    assert torch.equal(widened.T.float().cpu(), weight.dequantized())


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu", "swiglu", "geglu"])
def test_activations_at_extreme_values(kernels, activation):
    x = torch.tensor([-200.0, -90, -20, -1, 0, 1e-3, 1, 20, 90, 200])[:, None].to(kernels.dtype).double()
    weight = torch.ones(2, 1)
    expected = linear(x, weight, None, activation)
    assert_close(kernels.linear(weight, None, activation)(kernels.place(x)), expected, kernels.dtype)


@pytest.mark.parametrize("shape", [(1, 576), (40, 70), (3, 5)])
def test_norms(kernels, shape):
    x = random(kernels, *shape) + 2
    weight = random(kernels, shape[1])
    bias = random(kernels, shape[1])
    placed = [kernels.place(tensor) for tensor in (x, weight, bias)]
    assert_close(kernels.rms_norm(*placed[:2], 1e-2), rms_norm(x, weight, 1e-2), kernels.dtype)
    assert_close(kernels.layer_norm(*placed, 1e-2), layer_norm(x, weight, bias, 1e-2), kernels.dtype)


def test_head_norms(kernels):
    x = random(kernels, 5, 7 * 24)
    weights = random(kernels, 5, 24)
    placed = kernels.place(x)
    assert kernels.rms_norm_heads(placed, kernels.place(weights), 1e-2) is placed
    normed = rms_norm(x.view(5, 7, 24)[:, :5], weights, 1e-2)
    assert_close(placed, torch.cat([normed.flatten(1), x[:, 5 * 24 :]], dim=1), kernels.dtype)


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize(
    ("runs", "heads"), [([Run(300)], Heads(2, 2, 64)), ([Run(21), Run(21), Run(4), Run(40, 23)], Heads(2, 2, 72))]
)
def test_dense_attention(kernels, runs, heads, rotated):
    run_of_token = torch.tensor([number for number, (length, _) in enumerate(runs) for _ in range(length)])
    is_padding = torch.tensor([i >= length - padding for length, padding in runs for i in range(length)])
    hidden = (run_of_token[:, None] != run_of_token) | (is_padding[:, None] & is_padding)
    qkv = random(kernels, len(hidden), 3 * heads.query * heads.dim)
    angles = random_angles(len(qkv), heads) if rotated else None
    mixed = kernels.plan_dense(runs, heads)(kernels.place(qkv), rotation_of(kernels, angles) if rotated else None)
    assert_close(mixed, attention(*split_and_rotate(qkv, heads, angles), hidden), kernels.dtype)


def test_cross_attention_sees_only_its_range_of_keys(kernels):
    heads = Heads(4, 2, 24)
    pages = torch.randperm(50).int().numpy()
    views = [(1, range(790)), (1, range(15, 16)), (20, range(37, 300)), (3, range(32, 40)), (1, range(250, 790))]
    kv = random(kernels, 790, 2 * 48)
    queries = random(kernels, 26, 96)
    cache = poisoned_cache(kernels, 50, heads)
    positions = np.arange(790, dtype=np.int32)
    kernels.store(kernels.place(kv), pages[positions // PAGE] * PAGE + positions % PAGE, cache)
    plan = kernels.plan(PagedBatch.of_views([(*view, pages) for view in views]), heads)
    hidden = torch.tensor([[key not in seen for key in range(790)] for tokens, seen in views for _ in range(tokens)])
    expected = attention(queries.view(26, 4, 24), *kv.view(790, 4, 24).chunk(2, dim=1), hidden)
    assert_close(plan.attend(kernels.place(queries), cache), expected, kernels.dtype)


def run_steps(kernels, heads, block_size, steps):
    """Checks steps that each give every sequence some new tokens, in shuffled blocks. Returns the last plan."""
    totals = [sum(counts) for counts in zip(*steps, strict=True)]
    needed = [-(-total // block_size) for total in totals]
    tables = [part.tolist() for part in torch.randperm(sum(needed)).split(needed)]
    cache = poisoned_cache(kernels, sum(needed) * block_size // PAGE, heads)
    cached = [0] * len(totals)
    owners, all_keys, all_values = [], [], []  # Of every token so far, in the order that they came.
    for counts in steps:
        batch = PagedBatch.build([each for each in zip(cached, counts, tables, strict=True) if each[1]], block_size)
        cached = [a + b for a, b in zip(cached, counts, strict=True)]
        qkv = random(kernels, sum(counts), (heads.query + 2 * heads.kv) * heads.dim)
        angles = random_angles(len(qkv), heads)
        plan = kernels.plan(batch, heads)
        rotated = plan.rotate_and_store(kernels.place(qkv), rotation_of(kernels, angles), cache)

        queries, keys, values = split_and_rotate(qkv, heads, angles)
        assert_close(rotated, queries.flatten(1), kernels.dtype)
        bare = kernels.place(qkv[:, : heads.query_width])
        assert torch.equal(plan.rotate(bare, rotation_of(kernels, angles)), rotated)
        owners += [sequence for sequence, count in enumerate(counts) for _ in range(count)]
        all_keys.append(keys)
        all_values.append(values)
        owner = torch.tensor(owners)
        order = torch.arange(len(owners))
        hidden = (owner[-len(qkv) :, None] != owner) | (order[-len(qkv) :, None] < order)
        expected = attention(queries, torch.cat(all_keys), torch.cat(all_values), hidden, heads.scale)
        assert_close(plan.attend(rotated, cache), expected, kernels.dtype)
    return plan


MIXED_STEPS = [(37, 1, 16, 0), (1, 33, 1, 2), (1, 1, 0, 1)]


def test_paged_attention_of_mixed_batches(kernels):
    run_steps(kernels, Heads(9, 3, 64), 16, MIXED_STEPS)


@slow_when_interpreted
@pytest.mark.parametrize(
    ("heads", "block_size"),
    [
        (Heads(2, 2, 24), 32),
        (Heads(7, 1, 128), 48),
        (Heads(20, 1, 8), 16),
        (Heads(2, 1, 512, scale=0.02), 16),
        (Heads(4, 2, 48, rotary_dim=12), 16),
        (Heads(2, 1, 24, rotary_dim=16, interleaved=True), 16),
    ],
)
def test_paged_attention_with_other_heads_and_blocks(kernels, heads, block_size):
    run_steps(kernels, heads, block_size, MIXED_STEPS)


@slow_when_interpreted
def test_long_decode_beside_a_short_one(kernels):
    last_plan = run_steps(kernels, Heads(2, 1, 16), 16, [(500, 3), (280, 0), (1, 1)])
    if kernels.name == "triton":
        assert np.count_nonzero(last_plan.launches[0].tasks.merges.any(1)) == 1  # Only the long one is split.


@slow_when_interpreted
@pytest.mark.parametrize("window", [5, 70, 290])
def test_windows_and_images_that_attend_both_ways(kernels, window):
    """The blocks that have left the window are replaced by one that holds NaN."""
    heads = Heads(2, 1, 16)
    images = [range(3, 20), range(20, 30), range(250, 330)]
    cache = poisoned_cache(kernels, 40, heads)
    qkv = random(kernels, 600, heads.qkv_width)
    angles = random_angles(600, heads)
    index = torch.arange(600)
    hidden = index[:, None] < index
    for image in images:
        hidden[image.start : image.stop, image.start : image.stop] = False
    hidden |= index[:, None] - index >= window
    expected = attention(*split_and_rotate(qkv, heads, angles), hidden)
    for start, end in itertools.pairwise([0, 30, 340, 341, 599, 600]):
        blocks = [39 if (block + 1) * PAGE <= start + 1 - window else block for block in range(38)]
        rows = [range(image.start - start, image.stop - start) for image in images if start <= image.start < end]
        plan = kernels.plan(
            PagedBatch.build([(start, end - start, blocks)], PAGE).two_way(rows).windowed(window), heads
        )
        queries = plan.rotate_and_store(kernels.place(qkv[start:end]), rotation_of(kernels, angles[start:end]), cache)
        assert_close(plan.attend(queries, cache), expected[start:end], kernels.dtype)


def test_batch_layout():
    batch = PagedBatch.build([(30, 4, [5, 2]), (0, 1, [1])], block_size=32)
    assert batch.page_table.tolist() == [[10, 11, 4, 5], [2, 3, 0, 1]]
    assert batch.slots.tolist() == [190, 191, 64, 65, 32]
    assert (batch.query_starts.tolist(), batch.end_keys.tolist()) == ([0, 4, 5], [31, 32, 33, 34, 1])
    assert batch.windowed(32).first_keys.tolist() == [0, 0, 1, 2, 0]
