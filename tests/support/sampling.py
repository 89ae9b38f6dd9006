"""The sampler, for tests that need no worker."""

from support.backends import TWIN, make_kernels
from triptych_llm.worker.sampler import Sampler


def sampler_for(logits):
    return Sampler(make_kernels("gpu-float32") if logits.is_cuda else TWIN)


def sample(logits, states):
    return sampler_for(logits).launch(logits, states).collect()
