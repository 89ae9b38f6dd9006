"""The engine's part of gpu.py: the sampler, the model's steps beside transformers, and the engine's whole steps."""

import itertools
import statistics
import time
import timeit
from functools import partial
from typing import Any

import torch
from decode_load import SAMPLING, NoText, decoding_engine
from gpu_timing import GPU, Bench, error, queued_ms, step_ms
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen2Config

from triptych_common.models.families import FAMILIES
from triptych_kernels import PAGE
from triptych_kernels.weights import Index, Weights
from triptych_llm.layers.scope import Scope
from triptych_llm.models import Decoder, load_decoder
from triptych_llm.worker.model_runner import ChunkInput, ModelRunner
from triptych_llm.worker.protocol import SequenceChunk
from triptych_llm.worker.sampler import Sampler, SamplerConfig, SamplerState

REAL = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
REAL |= {"num_attention_heads": 28, "num_key_value_heads": 4}
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 128}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# Sequences, the new tokens of each, and their context. The one of 8 is a draft.
STEPS = [(1, 1, 1024), (32, 1, 1024), (128, 1, 1024), (1, 8, 1024), (1, 2048, 2048)]
TINY_STEPS = [(3, 1, 32), (1, 16, 16)]
PROMPT_TOKENS = 1000
ENGINE_STEPS = 48


class InMemory(Weights):
    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__(files=[])
        self._tensors = tensors
        self.names = tensors.keys()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def dtype(self, name: str) -> str:
        return {torch.bfloat16: "BF16", torch.float16: "F16"}[self._tensors[name].dtype]

    def shape(self, name: str) -> list[int]:
        return list(self._tensors[name].shape)

    def part(self, name: str, index: Index) -> torch.Tensor:
        self.read.add(name)
        return self._tensors[name][index]


def sampling(bench: Bench) -> None:
    vocab_size = (TINY if bench.tiny else REAL)["vocab_size"]
    sampler = Sampler(bench.kernels())
    for name, params in SAMPLING.items():
        for sequences in (3,) if bench.tiny else (1, 256):
            prompts = torch.randint(vocab_size, (sequences, PROMPT_TOKENS)).tolist()
            states = [SamplerState(SamplerConfig(params, prompt)) for prompt in prompts]
            logits = (5 * torch.randn(sequences, vocab_size, device=bench.device) for _ in range(15 if GPU else 2))
            rounds = [sampled_ms(sampler, each, states) for each in logits]
            whole_ms, host_ms = map(statistics.median, zip(*rounds, strict=True))
            print(f"sampling {sequences} with {name}: {whole_ms:.2f} ms, {host_ms:.2f} ms without its last wait")


def sampled_ms(sampler: Sampler, logits: Tensor, states: list[SamplerState]) -> tuple[float, float]:
    """On an idle card: the whole of it, and that less its wait for the results."""
    logits[0, 0].item()
    started = time.perf_counter()
    draw = sampler.launch(logits, states)
    launched = time.perf_counter()
    draw.token_ids.cpu()
    wait_s = time.perf_counter() - launched
    draw.collect()
    whole_s = time.perf_counter() - started
    return whole_s * 1e3, (whole_s - wait_s) * 1e3


def steps(bench: Bench) -> None:
    """A step's time includes building its batch on the host, and ends when its logits are there."""
    with bench.device:
        model = AutoModelForCausalLM.from_config(Qwen2Config(**TINY if bench.tiny else REAL), dtype=bench.dtype).eval()
    kernels = bench.kernels(quantization="int8" if bench.int8 else None)
    decoder = load_decoder(FAMILIES["Qwen2ForCausalLM"], model.config, Scope(InMemory(model.state_dict()), kernels))
    weight_bytes = sum(weight.nbytes for name, weight in model.named_parameters() if "embed" not in name)
    for sequences, new, context in TINY_STEPS if bench.tiny else STEPS:
        tokens = torch.randint(100, (context,)).tolist()
        pages = context // PAGE
        cached = context - new
        tables = [list(range(i * pages, (i + 1) * pages)) for i in range(sequences)]
        expected, their_ms = in_transformers(model, tokens, cached, sequences)
        read_bytes = weight_bytes + sequences * context * decoder.cache_spec.token_bytes(2)
        for graphs in (False, True) if GPU and cached else (False,):
            runner = ModelRunner(decoder, sequences * pages, PAGE, graphs)
            if cached:
                runner.execute([ChunkInput(SequenceChunk(0, 0, tokens[:cached], tables[0], False))])
            for blocks in tables[1:] if cached else ():
                runner.copy_blocks(list(zip(tables[0], blocks, strict=True)))
            inputs = [ChunkInput(SequenceChunk(0, cached, tokens[cached:], blocks, True)) for blocks in tables]
            ours = partial(runner.execute, inputs)
            ms = step_ms(ours)
            notes = [f"{ms:.2f} ms", error(ours(), expected, 0.2), f"{their_ms / ms:.2f}× transformers"]
            if new == 1:
                notes.append(f"{bench.share(read_bytes, ms)} for 16 bits")
            if new == 1 and graphs:
                card_ms = queued_ms(ours)
                notes.append(f"on the card alone {card_ms:.2f} ms and {bench.share(read_bytes, card_ms)}")
            print(f"step {sequences} × {new} of {context}, {'graph' if graphs else 'eager'}: {', '.join(notes)}")
    engine_steps(bench, decoder, weight_bytes)


def engine_steps(bench: Bench, decoder: Decoder, weight_bytes: int) -> None:
    """Decode as it is served, from scheduling to the sampled token, without the detokenizer and the network."""
    context, num_steps = (16, 2) if bench.tiny else (PROMPT_TOKENS, ENGINE_STEPS)
    for sequences, overlaps in itertools.product((2,) if bench.tiny else (1, 32, 128), (False, True)):
        runner = ModelRunner(decoder, sequences * 2 * context // PAGE, PAGE, cuda_graphs=GPU)
        params = SAMPLING["Qwen's defaults"]
        step = decoding_engine(runner, NoText(decoder.vocab_size), params, sequences, context, overlaps)
        ms = timeit.timeit(step, number=num_steps) / num_steps * 1e3
        read_bytes = weight_bytes + sequences * context * decoder.cache_spec.token_bytes(2)
        how = "overlapped" if overlaps else "in turn"
        print(f"engine, {sequences} of {context}, {how}: {ms:.2f} ms, {bench.share(read_bytes, ms)} for 16 bits")


def in_transformers(model: Any, tokens: list[int], cached: int, sequences: int) -> tuple[Tensor, float]:
    """The logits of so many copies of a sequence, and the milliseconds of its tokens after the `cached` ones."""
    ids = torch.tensor([tokens], device=model.device)
    past = None
    if cached:
        past = model(ids[:, :cached], logits_to_keep=1).past_key_values
        past.batch_repeat_interleave(sequences)

    def step() -> Tensor:
        logits = model(ids[:, cached:].expand(sequences, -1), past_key_values=past, logits_to_keep=1).logits[:, 0]
        if past is not None:
            past.crop(cached - len(tokens))
        return logits

    return step(), step_ms(step)
