"""The capacity of the running service. It uses times that are already known, and runs nothing."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from triptych_llm.encoder.client import EncoderClient
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.serving.capacity.fit import Fit, Workload, fit_workload
from triptych_llm.serving.served_model import ServedModel
from triptych_llm.worker.step_times import StepAverage, StepWork


class Forecast(NamedTuple):
    """How many requests of a workload fit and, if any do, how fast each runs."""

    fit: Fit
    tokens_per_s: float | None = None
    first_token_s: float | None = None


class Forecaster:
    """Answers Capacity."""

    def __init__(self, model: ServedModel, engine: AsyncEngine, encoders: EncoderClient) -> None:
        self._model = model
        self._engine = engine
        self._encoders = encoders

    async def forecast(self, workload: Workload, concurrency: int = 0) -> Forecast:
        """The speeds are those of a steady load, in which each request that ends is followed by a new one."""
        model = self._model
        fit = await asyncio.to_thread(
            fit_workload, workload, model.processor, model.limits, self._engine.config.max_seqs
        )
        if not fit.requests:
            return Forecast(fit)
        streams = min(concurrency or fit.requests, fit.requests)
        encode_s = 0.0
        shares_cores = False
        if fit.encoder_tokens:
            encode_s = fit.encoder_tokens * await self._encoders.seconds_per_token()
            shares_cores = any(status.shares_cores for status in await self._encoders.statuses())
        return await asyncio.to_thread(
            self._speeds, fit, max(1, workload.output_tokens), streams, encode_s, shares_cores
        )

    def _speeds(self, fit: Fit, output_tokens: int, streams: int, encode_s: float, shares_cores: bool) -> Forecast:
        averages = self._engine.step_times.averages()
        cross_keys = fit.cross_embeddings / self._model.limits.cross_packing
        mean_keys = cross_keys + fit.sequence_tokens + output_tokens / 2
        chunk_size = self._engine.config.max_batched_tokens - (streams - 1)
        others = _decode_work(streams - 1, mean_keys)
        prefill_steps = [
            StepWork(*map(sum, zip(own, others, strict=True))) for own in _prefill_work(fit, cross_keys, chunk_size)
        ]
        prefill_s = predict_s(averages, prefill_steps)
        decode_step_s = predict_s(averages, [_decode_work(streams, mean_keys)])

        # While one request answers, each of the others starts once, and its prompt's steps carry a token each too.
        shared_steps = min((streams - 1) * len(prefill_steps), output_tokens)
        start_s = prefill_s + encode_s if shares_cores else prefill_s
        answer_s = shared_steps / len(prefill_steps) * start_s + (output_tokens - shared_steps) * decode_step_s
        return Forecast(fit, output_tokens / answer_s, encode_s + prefill_s)


def predict_s(averages: Sequence[StepAverage], steps: Sequence[StepWork]) -> float:
    """The total time of steps that are alike, by a linear fit to the steps that have run.

    The fit is of relative errors, and gives the most weight to shapes that are near these and have run often.
    """
    counts, work, seconds = (np.array(column, np.float64) for column in zip(*averages, strict=True))
    wanted = np.array(steps, np.float64)
    sizes = slice(1, 4)  # Tokens, samples and keys read.
    distance = np.square(np.log2((1 + work[:, sizes]) / (1 + wanted.mean(0)[sizes]))).sum(1)
    weights = np.sqrt(counts) / (1 + distance)
    system = work * (weights / seconds)[:, None]
    scales = system.max(0).clip(1e-12)  # The columns differ by many orders of magnitude.
    costs_s, _ = nnls(system / scales, weights)
    return float(wanted.sum(0) @ (costs_s / scales))


def _decode_work(num_sequences: int, keys_each: float) -> StepWork:
    keys = num_sequences * keys_each
    return StepWork(steps=1, tokens=num_sequences, samples=num_sequences, keys_read=keys, key_pairs=keys)


def _prefill_work(fit: Fit, cross_keys: float, chunk_size: int) -> list[StepWork]:
    """What each chunk of one prompt adds to its step. Cross-attention embeddings come before the tokens."""
    length = fit.cross_embeddings + fit.sequence_tokens
    chunks = []
    for start in range(0, length, chunk_size):
        end = min(start + chunk_size, length)
        context = max(0, end - fit.cross_embeddings)
        tokens = context - max(0, start - fit.cross_embeddings)
        keys = cross_keys + context
        chunks.append(StepWork(0, tokens, end == length, keys, tokens * (keys - tokens / 2), end - start - tokens))
    return chunks
