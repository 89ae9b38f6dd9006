"""Seeds for the requests that bring none."""

import dataclasses
import hashlib
import zlib
from array import array
from collections.abc import Sequence

from triptych_common.rpc.tenants import cache_scope
from triptych_llm.request import SamplingParams
from triptych_llm.scheduler.encoder_inputs import EncoderInput

_NUM_COUNTERS = 1 << 20


class SeedSource:
    """Derives a request's seed from the server's, from its prompt, and from how often that prompt has come before.

    So a repeated prompt gets a new sample, and a second run of the server gives the same samples even if concurrent
    requests arrive in another order. Prompts share a fixed number of counters; two that share one still differ.
    Each named tenant has its own counter for a prompt, or its samples would show what the others have sent.
    """

    def __init__(self, server_seed: int | None) -> None:
        self._server_seed = server_seed
        self._counters = array("I", [0]) * (0 if server_seed is None else _NUM_COUNTERS)

    def seeded(
        self, params: SamplingParams, token_ids: Sequence[int], media: Sequence[EncoderInput], tenant: str = ""
    ) -> SamplingParams:
        """The parameters as they are, if they have a seed or the server has none."""
        if self._server_seed is None or params.seed is not None:
            return params
        prompt = hashlib.sha256(array("I", token_ids).tobytes() + b"".join(item.key for item in media)).digest()
        counter = (int.from_bytes(prompt) + zlib.crc32(cache_scope(tenant).encode())) % _NUM_COUNTERS
        self._counters[counter] += 1
        digest = hashlib.sha256(b"%d %d " % (self._server_seed, self._counters[counter]) + prompt).digest()
        return dataclasses.replace(params, seed=int.from_bytes(digest[:8]))
