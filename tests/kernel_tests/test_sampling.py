"""The Triton kernels of the sampler, beside their twins."""

import math

import numpy as np
import pytest
import torch

from support.backends import TWIN, make_kernels
from triptych_kernels.sampling.drawing import weights

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, of infinite logits.
on_triton = pytest.mark.parametrize(
    "backend",
    [pytest.param("interpreted-float32", marks=pytest.mark.slow), pytest.param("gpu-float32", marks=pytest.mark.gpu)],
)
SIZE = 9001
ANY = math.inf
SETTINGS = [  # Temperature, top-k, top-p, min-p.
    (1.0, ANY, 1.0, 0.0),
    (0.0, 5, 0.5, 0.0),
    (0.7, 20, 0.8, 0.0),
    (2.0, 256, 1.0, 0.0),
    (0.2, ANY, 0.5, 0.0),
    (1.0, ANY, 0.9, 0.0),
    (1.0, ANY, 0.0, 0.0),
    (1.0, 700, 1.0, 0.0),
    (1.5, 700, 0.6, 0.0),
    (1.0, 700, 0.1, 0.0),
    (1.0, 10**6, 0.99, 0.05),
    (1e30, 1, 1.0, 0.0),
    (1.0, ANY, 1.0, 1.0),
]


def chosen(kernels, logits, rows):
    padded = torch.zeros(len(logits), SIZE + 6, device=kernels.device)  # As the logits of several ranks may be.
    padded[:, :SIZE] = logits
    return kernels.choose(padded[:, :SIZE], rows).tolist()


@on_triton
@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("settings", [SETTINGS, SETTINGS[:1], SETTINGS[1:4]], ids=len)
def test_a_draw_is_the_twins(backend, has_ties, settings):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(len(settings), SIZE, generator=generator)
    if has_ties:  # And too few tokens are left for a top-k of 700.
        logits = (8 * logits).round().div(8).masked_fill(logits < 1.5, -torch.inf)
    for quantiles in (torch.rand(len(settings), generator=generator).tolist(), [1.0] * len(settings)):
        rows = np.column_stack([settings, quantiles])
        assert chosen(make_kernels(backend), logits, rows) == TWIN.choose(logits, rows).tolist()


@on_triton
@pytest.mark.parametrize("settings", [each for each in SETTINGS if each[0]], ids=str)
def test_the_last_token_that_can_be_drawn_is_the_least_likely_that_the_twin_keeps(backend, settings):
    logits = torch.randn(1, SIZE, generator=torch.Generator().manual_seed(1)).sort(descending=True).values
    rows = np.array([(*settings, 1.0)])
    assert chosen(make_kernels(backend), logits, rows) == [int(weights(logits, rows).count_nonzero()) - 1]


@on_triton
def test_logits_that_are_not_finite_give_a_token_that_the_next_step_can_look_up(backend):
    logits = torch.zeros(6, SIZE)
    logits[:2, 5000], logits[2:4, 5000], logits[4:] = torch.nan, torch.inf, -torch.inf
    rows = np.array([(1, 20, 0.8, 0, 0.5), (1, ANY, 1, 0, 1)] * 3)
    assert all(0 <= token_id < SIZE for token_id in chosen(make_kernels(backend), logits, rows))


@on_triton
def test_penalties_are_the_twins(backend):
    generator = torch.Generator().manual_seed(0)
    token_ids = torch.randperm(SIZE, generator=generator)[:3000]
    entries = torch.stack([token_ids, torch.randint(3, (3000,), generator=generator)], 1).int()
    rows = np.array([(0, 900, 2100, 1.3, 0.5, -0.25), (1, 7, 0, 2, 0, 0), (3, 0, 40, 0.5, 0, 0)])
    logits = torch.randn(4, SIZE, generator=generator)
    kernels = make_kernels(backend)
    actual, expected = logits.to(kernels.device, copy=True), logits.clone()
    kernels.penalize(actual, entries.to(kernels.device), rows)
    TWIN.penalize(expected, entries, rows)
    torch.testing.assert_close(actual.cpu(), expected)
    assert (expected != logits).sum(1).tolist() == [2100, 0, 0, 40]
