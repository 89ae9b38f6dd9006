"""Times decode on any backend and any card, with as many of Qwen2-7B's layers as fit."""

from functools import partial

from gpu_steps import REAL, TINY
from gpu_timing import GPU, Bench, step_ms
from random_decoder import RandomDecoder

from triptych_common.settings import GIB
from triptych_kernels import PAGE
from triptych_llm.worker.model_runner import ModelRunner
from triptych_llm.worker.trials import StepShape, trial_inputs

QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
SPARE_BYTES = 4 * GIB  # For the KV cache, the activations and a weight that is being loaded.


def decode(bench: Bench) -> None:
    """A step's time includes building its batch on the host, and ends when its logits are there."""
    model = RandomDecoder(QWEN2 | (TINY if bench.tiny else REAL), "int8" if bench.int8 else "bfloat16")
    if GPU:
        model = model.with_layers(model.layers_within(bench.free_bytes - SPARE_BYTES))
    decoder = model.load(bench.kernels(quantization="int8" if bench.int8 else None))
    counts, context = ((1, 3), 32) if bench.tiny else ((1, 32), 1024)
    runner = ModelRunner(decoder, max(counts) * context // PAGE, PAGE, cuda_graphs=GPU)
    for sequences in counts:
        ms = step_ms(partial(runner.execute, trial_inputs(runner, StepShape(sequences, 1, context - 1))))
        read_bytes = model.token_bytes + sequences * context * decoder.cache_spec.token_bytes(bench.dtype.itemsize)
        shape = f"{sequences} × 1 of {context}, {model.num_layers} layers"
        print(f"decode {shape}: {ms:.2f} ms, {bench.share(read_bytes, ms)}")
