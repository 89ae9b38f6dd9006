"""The experts' kernels of every backend, against a formula that runs every expert on every token."""

import math

import pytest
import torch

from support.backends import assert_close, backends, make_kernels
from support.quantized_weights import ENCODINGS, act_order, in_groups, random_weight
from triptych_kernels import CannotLoad
from triptych_kernels.experts import ExpertWeights, Routing
from triptych_kernels.quantization import round_to_int8
from triptych_kernels.reference import ACTIVATIONS

BACKENDS = ["reference-float32", *backends(slow="interpreted")]
COUNT, WIDTH, INNER = 5, 72, 40


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def float_experts(count=COUNT):
    def matrix(outputs, inputs):
        return (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()

    return [ExpertWeights(matrix(2 * INNER, WIDTH), matrix(WIDTH, INNER)) for _ in range(count)]


def random_routing(tokens, top_k=2, count=COUNT):
    """The first expert is a favourite, and nobody takes the second."""
    scores = torch.rand(tokens, count)
    scores[:, :2] += torch.tensor([0.5, -2])
    return Routing(scores.topk(top_k).indices, torch.rand(tokens, top_k))


def formula(experts, x, routing, activation="swiglu"):
    def dense(weight):
        return (weight if torch.is_tensor(weight) else weight.dequantized()).double().T

    outputs = torch.stack([ACTIVATIONS[activation](x.double() @ dense(up)) @ dense(down) for up, down in experts], 1)
    return (outputs[torch.arange(len(x))[:, None], routing.expert_ids] * routing.weights[..., None]).sum(1)


def check(kernels, experts, tokens, activation="swiglu", expected=None):
    bank = kernels.expert_bank(iter(experts), len(experts), activation)
    x = kernels.place(torch.randn(tokens, WIDTH))
    routing = random_routing(tokens, count=len(experts))
    placed = Routing(*(each.to(kernels.device) for each in routing))
    wanted = formula(expected or experts, x.cpu(), routing, activation)
    assert_close(bank(x, placed), wanted, kernels.dtype, slack=2)
    residual = x.clone()
    assert bank(x, placed, residual) is residual
    assert_close(residual, wanted + x.cpu(), kernels.dtype, slack=2)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("tokens", "activation"), [(1, "swiglu"), (27, "geglu"), (170, "swiglu")])
def test_each_token_gets_the_weighted_sum_of_its_experts(backend, tokens, activation):
    check(make_kernels(backend), float_experts(), tokens, activation)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_expert_that_nobody_takes_is_not_read(backend):
    experts = float_experts()
    damaged = [experts[0], ExpertWeights(*(each * math.nan for each in experts[1])), *experts[2:]]
    check(make_kernels(backend), damaged, 9, expected=experts)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ranks", [0, 3], ids=["in-order", "act-order-slice"])
@pytest.mark.parametrize(("encoding", "scale_type", "symmetric"), ENCODINGS)
def test_quantized_experts(backend, ranks, encoding, scale_type, symmetric):
    """A rank's slice of act-order weights gives each expert other groups. One expert's zero points are all alike."""

    def matrix(outputs, inputs, expert):
        groups = act_order(inputs, 16, ranks) if ranks and expert else in_groups(inputs, 16)
        return random_weight(encoding, outputs, groups, scale_type, symmetric or expert == 2)

    experts = [ExpertWeights(matrix(2 * INNER, WIDTH, n), matrix(WIDTH, INNER, n)) for n in range(4)]
    check(make_kernels(backend), experts, 7)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_int8_rounds_the_experts(backend):
    experts = float_experts()
    check(make_kernels(backend, int8=True), experts, 5, expected=[tuple(map(round_to_int8, each)) for each in experts])


def test_experts_of_one_layer_may_be_stored_differently_except_in_triton():
    experts = float_experts(4)
    experts[2] = experts[2]._replace(down=random_weight("uint4", WIDTH, in_groups(INNER, 16)))
    check(make_kernels("cpu"), experts, 9)
    with pytest.raises(CannotLoad, match="experts in float and uint4"):
        make_kernels("interpreted-float32").expert_bank(experts, 4, "swiglu")


@pytest.mark.slow
@pytest.mark.parametrize("backend", backends(without="interpreted-float16"))
def test_more_choices_than_are_grouped_at_once(backend):
    check(make_kernels(backend), float_experts(3), 530)


def test_on_the_cpu_a_token_gets_the_same_bits_in_any_batch():
    kernels = make_kernels("cpu")
    experts = float_experts()
    experts[0] = experts[0]._replace(gate_up=random_weight("uint4", 2 * INNER, in_groups(WIDTH, 24)))
    bank = kernels.expert_bank(experts, COUNT, "swiglu")
    x = torch.randn(300, WIDTH)
    logits = torch.randn(300, COUNT)
    whole = bank(x, kernels.route(logits, 3, True))
    for size in (1, 7, 64):
        pieces = [bank(a, kernels.route(b, 3, True)) for a, b in zip(x.split(size), logits.split(size), strict=True)]
        assert torch.equal(torch.cat(pieces), whole)


def test_the_cpu_refuses_what_would_leave_its_memory():
    bank = make_kernels("cpu").expert_bank(float_experts(), COUNT, "swiglu")
    for expert in (-1, COUNT):
        with pytest.raises(ValueError, match="none of the 5 experts"):
            bank(torch.ones(1, WIDTH), Routing(torch.tensor([[0, expert]]), torch.ones(1, 2)))
    with pytest.raises(ValueError, match="cannot take"):
        bank(torch.ones(1, WIDTH), random_routing(2))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "normalize"), [(3, 6, 6, True), (2, 20, 3, False), (33, 9, 2, True)]
)
def test_routing_takes_the_likeliest_experts(backend, tokens, count, top_k, normalize):
    kernels = make_kernels(backend)
    logits = torch.rand(tokens, count).argsort() / 2 + 100  # No ties, and too large for a softmax that is not shifted.
    expert_ids, weights = kernels.route(kernels.place(logits), top_k, normalize)
    best, expected_ids = logits.topk(top_k)
    assert torch.equal(expert_ids.cpu(), expected_ids)
    assert_close(weights, best.softmax(1) if normalize else logits.softmax(1).gather(1, expected_ids), torch.float32)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_logits_route_to_different_experts_that_exist(backend):
    """A graph's padding may hold anything, and a request whose activations overflow must fail alone."""
    kernels = make_kernels(backend)
    logits = torch.tensor([[value] * 5 for value in (math.nan, math.inf, -math.inf, 0)] + [[0, math.nan, 1, 1, 1]])
    for chosen in kernels.route(kernels.place(logits), 3, True).expert_ids.tolist():
        assert len(set(chosen) & set(range(5))) == 3
