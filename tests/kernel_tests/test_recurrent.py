"""Gated DeltaNet on each backend, against its definition in float64, which shares no code with any of them."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from support.backends import assert_close, backends, make_kernels
from triptych_kernels import NO_SLOT, DeltaHeads, DeltaWeights, StateBatch

every_backend = pytest.mark.parametrize("backend", [*backends(slow="interpreted"), "reference-float32"])

SMALL = DeltaHeads(key=2, value=2, key_dim=16, value_dim=16, conv_size=4)
UNEVEN = DeltaHeads(key=1, value=3, key_dim=22, value_dim=41, conv_size=3)
REAL = DeltaHeads(key=1, value=2, key_dim=128, value_dim=128, conv_size=4)


def definition(projected, weights, heads):
    """One sequence from its start, token by token and head by head."""
    x, z, b, a = projected.double().split([heads.conv_width, heads.value_width, heads.value, heads.value], 1)
    padded = functional.pad(x, (0, 0, heads.conv_size - 1, 0))
    x = functional.silu(sum(padded[tap : tap + len(x)] * weights.conv[tap] for tap in range(heads.conv_size)))
    q, k, v = x.split([heads.key_width, heads.key_width, heads.value_width], 1)
    q, k = (each.view(len(x), heads.key, -1) for each in (q, k))
    q, k = (each / ((each**2).sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    v = v.view(len(x), heads.value, -1)
    decays = (1 + (a + weights.dt_bias).exp()) ** -weights.rates.double()
    read = torch.empty_like(v)
    for head in range(heads.value):
        matrix = x.new_zeros(heads.key_dim, heads.value_dim)
        for token in range(len(x)):
            key = k[token, head // heads.group]
            matrix *= decays[token, head]
            matrix += key.outer(b[token, head].sigmoid() * (v[token, head] - key @ matrix))
            read[token, head] = q[token, head // heads.group] @ matrix / heads.key_dim**0.5
    normed = read / ((read**2).mean(2, keepdim=True) + weights.eps).sqrt() * weights.norm
    return normed.flatten(1) * functional.silu(z)


class Layer:
    """Random weights, and slots full of NaN, which would show in whatever read one by mistake."""

    def __init__(self, backend, heads, slots=6):
        torch.manual_seed(0)
        self.kernels = make_kernels(backend)
        self.heads = heads
        rates = torch.logspace(-2, 0, heads.value)  # A long memory and a short one.
        tensors = torch.randn(heads.conv_size, heads.conv_width), rates, torch.randn(heads.value)
        tensors += (torch.randn(heads.value_dim),)
        self.weights = DeltaWeights(*tensors, 1e-3)
        self.placed = DeltaWeights(*(tensor.to(self.kernels.device) for tensor in tensors), 1e-3)
        self.state = self.kernels.new_state(slots, heads)
        self.state.conv.fill_(torch.nan)
        self.state.matrices.fill_(torch.nan)

    def inputs(self, tokens):
        return torch.randn(tokens, self.heads.input_width).to(self.kernels.dtype)

    def step(self, *sequences):
        """Each is (inputs, read slot, write slot). Gives each one's outputs."""
        inputs, read_slots, write_slots = zip(*sequences, strict=True)
        counts = [len(each) for each in inputs]
        batch = StateBatch(*(np.array(each, np.int32) for each in (np.cumsum([0, *counts]), read_slots, write_slots)))
        plan = self.kernels.plan_recurrent(batch, self.heads)
        return plan(self.kernels.place(torch.cat(inputs)), self.placed, self.state).split(counts)

    def check(self, outputs, inputs):
        assert_close(torch.cat(outputs), definition(inputs, self.weights, self.heads), self.kernels.dtype)


@every_backend
@pytest.mark.parametrize("heads", [UNEVEN, pytest.param(REAL, marks=pytest.mark.slow)], ids=["uneven", "real"])
def test_prefills_and_decodes_share_steps(backend, heads):
    layer = Layer(backend, heads)
    long, short, single = layer.inputs(135), layer.inputs(6), layer.inputs(2)
    first = layer.step((short[:1], NO_SLOT, 4), (long[:131], NO_SLOT, 0), (single[:1], NO_SLOT, 5))
    second = layer.step((short[1:5], 4, 4), (long[131:133], 0, 0))
    third = layer.step((short[5:], 4, 4), (long[133:], 0, 0), (single[1:], 5, 5))
    layer.check([first[0], second[0], third[0]], short)
    layer.check([first[1], second[1], third[1]], long)
    layer.check([first[2], third[2]], single)


@every_backend
def test_a_slot_that_is_only_read_is_a_snapshot(backend):
    layer = Layer(backend, SMALL)
    prefix, prompt, token, last = (layer.inputs(tokens) for tokens in (9, 5, 1, 1))
    (start,) = layer.step((prefix, NO_SLOT, 2))
    forks = layer.step((prompt, 2, 0), (token, 2, 1), (prompt, 2, NO_SLOT), (token, NO_SLOT, NO_SLOT))
    ends = layer.step((last, 0, 0), (last, 1, 1), (last, 2, NO_SLOT))
    layer.check([start, forks[0], ends[0]], torch.cat([prefix, prompt, last]))
    layer.check([start, forks[1], ends[1]], torch.cat([prefix, token, last]))
    layer.check([start, ends[2]], torch.cat([prefix, last]))
    assert layer.state.conv[3:].isnan().all()
    assert layer.state.matrices[3:].isnan().all()


@every_backend
def test_extreme_gates_and_repeated_keys(backend):
    """A token that wipes the state, then a run of equal ones that it keeps whole: the worst case for the WY form."""
    layer = Layer(backend, SMALL)
    inputs = layer.inputs(60)
    inputs[3, -SMALL.value :] = 600
    inputs[10:, : 2 * SMALL.key_width] = inputs[10, : 2 * SMALL.key_width]
    inputs[10:, -2 * SMALL.value :] = torch.tensor([100, 100, -100, -100])
    layer.check(layer.step((inputs, NO_SLOT, 0)), inputs)


@every_backend
def test_a_slot_takes_the_bytes_that_its_heads_say(backend):
    state = make_kernels(backend).new_state(3, REAL)
    assert state.conv.nbytes + state.matrices.nbytes == 3 * REAL.state_bytes


def test_on_the_cpu_no_split_or_batch_changes_a_bit():
    layer = Layer("cpu", UNEVEN)
    inputs = layer.inputs(150)
    (whole,) = layer.step((inputs, NO_SLOT, 0))
    pieces = [
        layer.step((layer.inputs(3), NO_SLOT, 2), (piece, 1 if number else NO_SLOT, 1))[1]
        for number, piece in enumerate(inputs.split([1, 2, 70, 1, 1, 75]))
    ]
    assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize("backend", backends(slow="interpreted-float16", without="cpu"))
def test_a_plan_for_a_graph_can_be_pointed_at_other_slots(backend):
    layer = Layer(backend, SMALL)
    inputs = layer.inputs(2)
    first = layer.step((inputs[:1], NO_SLOT, 3))
    starts, padding = np.arange(3, dtype=np.int32), np.full(2, NO_SLOT, np.int32)
    plan = layer.kernels.plan_recurrent(StateBatch(starts, padding, padding), SMALL)
    slots = np.array([NO_SLOT, 3], np.int32)
    layer.kernels.replan_recurrent(plan, StateBatch(starts, slots, slots))
    layer.check([*first, plan(layer.kernels.place(inputs), layer.placed, layer.state)[1:]], inputs)


@every_backend
@pytest.mark.parametrize("gates_width", [1, 1061])
def test_sigmoid_gate(backend, gates_width):
    torch.manual_seed(0)
    kernels = make_kernels(backend)
    x = torch.randn(3, 1061).to(kernels.dtype)
    gates = (4 * torch.randn(3, gates_width)).to(kernels.dtype)
    gates[1:, 0] = torch.tensor([-300, 300])
    actual = kernels.sigmoid_gate(kernels.place(x), kernels.place(gates))
    assert_close(actual, x.double() / (1 + (-gates.double()).exp()), kernels.dtype)
