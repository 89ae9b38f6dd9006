"""The sampler, for tests that need no worker."""

from triptych_llm.worker.sampler import Sampler


def sample(logits, states):
    return Sampler().launch(logits, states).collect()
