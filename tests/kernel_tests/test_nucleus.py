"""Where top-k and top-p cut, on every backend."""

import pytest
import torch

from support.backends import backends, make_kernels

SIZE = 1100
CUTS = [(SIZE, 0.9), (SIZE, 0.0), (SIZE, 0.05), (20, 0.8), (700, 1.0), (700, 0.6), (300, 0.0), (SIZE - 1, 0.999)]


def by_sorting_all(row, top_k, top_p):
    best = row.sort(descending=True).values[:top_k]
    sums = best.double().cumsum(0)
    return best[(sums < top_p * sums[-1]).sum()]


@pytest.mark.parametrize("backend", [each for each in backends(slow="interpreted") if "float16" not in str(each)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_the_cut_is_that_of_the_sorted_row(backend, has_ties):
    logits = torch.randn(len(CUTS), SIZE, generator=torch.Generator().manual_seed(0))
    if has_ties:  # And too few tokens are left for a top-k of 700.
        logits = (4 * logits).round().div(4).masked_fill(logits < 0, -torch.inf)
    weights = (logits - logits.amax(1, keepdim=True)).exp()
    top_k, top_p = torch.tensor(CUTS, dtype=torch.float64).T[..., None]
    kernels = make_kernels(backend)
    least = kernels.least_kept(*(each.to(kernels.device) for each in (weights, top_k.long(), top_p.contiguous())), SIZE)
    assert least[:, 0].tolist() == [by_sorting_all(row, *cut) for row, cut in zip(weights, CUTS, strict=True)]
