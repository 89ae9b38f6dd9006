"""Times what the host does in a card's decode step, with no card.

    python benchmarks/host_time.py [--sequences N ...] [--profile]

The engine runs Qwen2-7B's attention plans and vocabulary on torch's meta device, with graphs that replay nothing. The
time within each torch operation is left out, and the cost of intercepting it stays, in place of that of a launch.
"""

import argparse
import collections
import cProfile
import functools
import itertools
import pstats
import statistics
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import tokenizers
import torch
import triton
from decode_load import SAMPLING, decoding_engine
from random_decoder import RandomDecoder
from torch.utils._python_dispatch import TorchDispatchMode

from triptych_common.settings import DEFAULT_MODEL
from triptych_kernels import PAGE
from triptych_kernels.cuda import backend
from triptych_kernels.cuda.launch import Card
from triptych_llm.engine.core import EngineCore
from triptych_llm.scheduler.scheduler import Scheduler
from triptych_llm.tokenizer import Tokenizer
from triptych_llm.worker import sampler
from triptych_llm.worker.model_runner import ModelRunner

QWEN = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "vocab_size": 152064, "num_hidden_layers": 1}
QWEN |= {"hidden_size": 3584, "intermediate_size": 64, "num_attention_heads": 28, "num_key_value_heads": 4}
H100 = Card(132, is_hopper=True)
CONTEXT = 1000
STEPS = 48
PARTS = {
    "whole step": [(EngineCore, "step")],
    "scheduler": [(Scheduler, "schedule")],
    "batch": [(ModelRunner, "execute")],
    "sampler": [(sampler.Sampler, "launch"), (sampler.Draw, "collect")],
}


class HostClock(TorchDispatchMode):
    """Times methods, less the torch operations in them, which it counts."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.launches: dict[str, int] = collections.Counter()
        self._within_s = 0.0
        self._num_launches = 0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        started = time.perf_counter()
        result = operation(*arguments, **options or {})
        self._num_launches += not operation.is_view
        self._within_s += time.perf_counter() - started
        return result

    def watch(self, part: str, owner: type, name: str) -> None:
        method = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            self.launches[part] -= self._num_launches
            self.seconds[part] -= time.perf_counter() - self._within_s
            result = method(*arguments)
            self.seconds[part] += time.perf_counter() - self._within_s
            self.launches[part] += self._num_launches
            return result

        setattr(owner, name, timed)


class MadeUpDownload:
    """Stands in for the sampler's, since the meta device has no values."""

    starts = itertools.count(0, 257)

    def __init__(self, vocab_size: int, tensors: Sequence[torch.Tensor]) -> None:
        self._token_ids = (torch.arange(len(tensors[0])).numpy() + next(self.starts)) % vocab_size

    def lists(self) -> list[Any]:
        return [self._token_ids.tolist()] * 3


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    tokenizer = Tokenizer(tokenizers.Tokenizer.from_pretrained(DEFAULT_MODEL))
    mock.patch.object(triton.runtime.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None).start()
    mock.patch.object(backend, "card_of", lambda _: H100).start()
    mock.patch.object(sampler, "Download", functools.partial(MadeUpDownload, tokenizer.size)).start()
    decoder = RandomDecoder(QWEN, "bfloat16").load(backend.TritonKernels(torch.device("meta"), torch.bfloat16))
    clock = HostClock()
    for part, methods in PARTS.items():
        for method in methods:
            clock.watch(part, *method)

    for sequences, (name, params) in itertools.product(arguments.sequences, SAMPLING.items()):
        runner = ModelRunner(decoder, sequences * 2 * CONTEXT // PAGE, PAGE, True, functools.cache)
        step = decoding_engine(runner, tokenizer, params, sequences, CONTEXT, overlaps=True)
        rounds = []
        with clock:
            for _ in range(STEPS):
                clock.seconds.clear()
                clock.launches.clear()
                step()
                rounds.append(dict(clock.seconds))
        medians_ms = {part: statistics.median(each[part] for each in rounds) * 1e3 for part in PARTS}
        parts = (f"{part} {ms:.2f} ms ({clock.launches[part]} operations)" for part, ms in medians_ms.items())
        print(f"{sequences} with {name}: {', '.join(parts)}")
        if arguments.profile:
            with cProfile.Profile() as profile:
                for _ in range(STEPS):
                    step()
            pstats.Stats(profile).sort_stats("tottime").print_stats("triptych|tokenizers|numpy", 45)


if __name__ == "__main__":
    main()
