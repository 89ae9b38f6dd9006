"""An engine with nothing to do but decode, for timing its steps."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

from triptych_llm.engine.core import EngineCore
from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.engine.sequence_state import SequenceState
from triptych_llm.engine.stop_checker import StopChecker
from triptych_llm.request import SamplingParams, Stopping
from triptych_llm.scheduler.scheduler import Scheduler, SchedulerConfig
from triptych_llm.worker.layout import Layout
from triptych_llm.worker.model_runner import ModelRunner
from triptych_llm.worker.sampler import SamplerConfig
from triptych_llm.worker.worker import Worker

SAMPLING = {
    "greedy": SamplingParams(temperature=0),
    "Qwen's defaults": SamplingParams(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05),
    "top-p alone": SamplingParams(temperature=0.6, top_p=0.9),
}
STEP_TOKENS = 4096


class NoText(NamedTuple):
    """Stands in for a tokenizer."""

    size: int

    def has_text(self, *_: object) -> bool:
        return False

    def decode(self, *_: object) -> str:
        return ""


def decoding_engine(
    runner: ModelRunner, tokenizer: Any, params: SamplingParams, sequences: int, context: int, overlaps: bool
) -> Callable[[], bool]:
    """The step of an engine that has computed so many random prompts. Their answers never end."""
    size = runner.block_layout.size(runner.block_size, runner.total_blocks, runner.total_states, STEP_TOKENS)
    core = EngineCore(Scheduler(SchedulerConfig(size, sequences, async_scheduling=overlaps)), Worker(runner))
    rng = random.Random(0)
    for _ in range(sequences):
        prompt = rng.choices(range(tokenizer.size), k=context)
        stop_checker = StopChecker(Stopping(), frozenset(), max_tokens=1 << 30)
        detokenizer = Detokenizer(tokenizer, prompt)
        core.add(SequenceState(prompt, [], Layout(), SamplerConfig(params, prompt), detokenizer, stop_checker))

    def step() -> bool:
        return core.step(lambda outputs: None)

    while min(each.num_output_tokens for each in core.sequences.values()) < 3:
        step()
    return step
