"""The capacity of the running service. It uses times that are already known, and runs nothing."""

import asyncio
from typing import NamedTuple

from triptych_llm.encoder.client import EncoderClient
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.scheduler.branch_points import branch_points, snapshot_points
from triptych_llm.scheduler.encoder_inputs import EncoderInput
from triptych_llm.scheduler.scheduler import SchedulerConfig
from triptych_llm.scheduler.sequence import Sequence
from triptych_llm.serving.capacity.experts import DENSE, ExpertChoice
from triptych_llm.serving.capacity.fit import Fit, Workload, fit_workload
from triptych_llm.serving.capacity.simulation import Load, Services, Simulation
from triptych_llm.serving.capacity.step_model import StepModel
from triptych_llm.serving.served_model import ServedModel

_MOST_TILES = 32  # More are simulated as this many larger ones.
# On shared cores the decoder computes with half of its threads, which leaves the encoder half of the cores.
_SHARED_ENCODER_SPEED = 0.5
_SHARED_STEP_SLOWDOWN = 2.0  # Until such steps have been timed.


class Forecast(NamedTuple):
    """How many requests of a workload fit and, if any do, how fast each runs."""

    fit: Fit
    tokens_per_s: float | None = None
    first_token_s: float | None = None


class Forecaster:
    """Answers Capacity."""

    def __init__(
        self, model: ServedModel, engine: AsyncEngine, encoders: EncoderClient, experts: ExpertChoice = DENSE
    ) -> None:
        self._experts = experts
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
        load = Load(
            callers=min(concurrency or fit.requests, fit.requests),
            sequence_tokens=fit.sequence_tokens,
            output_tokens=max(2, fit.output_tokens),
            media_tokens=fit.encoder_tokens,
            cross_attends=bool(fit.cross_embeddings),
            cross_packing=model.limits.cross_packing,
            tiles=min(sum(map(model.processor.num_tiles, fit.sizes)), _MOST_TILES) if model.processor else 0,
            tables=model.limits.cache.tables,
            step_ends=await asyncio.to_thread(step_ends, self._engine.config, fit.sequence_tokens, fit.encoder_tokens),
        )
        steps = StepModel(self._engine.step_times.averages(), self._experts)
        services = Services(steps.predict_s, self._engine.config.max_batched_tokens)
        if model.processor and fit.sizes:
            encoded_tokens = sum(map(model.processor.num_encoded_tokens, fit.sizes))
            services = await self._with_encoders(services, steps, encoded_tokens, load.tiles)
        return Forecast(fit, *await asyncio.to_thread(lambda: Simulation(load, services).run()))

    async def _with_encoders(self, services: Services, steps: StepModel, num_tokens: int, tiles: int) -> Services:
        speed = await self._encoders.speed()
        serving = [each for each in await self._encoders.statuses() if not each.problem]
        undisturbed_s = speed.encode_s - speed.shared_s * (1 - _SHARED_ENCODER_SPEED)
        services = services._replace(
            tile_s=undisturbed_s * num_tokens / tiles,
            prepare_s=speed.preprocess_s * num_tokens,
            encoders=max(1, len(serving)),
        )
        if not any(each.shares_cores for each in serving):
            return services
        shared_steps = self._engine.shared_step_times.averages()
        slowdown = steps.slowdown(shared_steps) if shared_steps else _SHARED_STEP_SLOWDOWN
        return services._replace(shared_step_slowdown=slowdown, shared_encoder_speed=_SHARED_ENCODER_SPEED)


def step_ends(config: SchedulerConfig, sequence_tokens: int, media_tokens: int) -> list[int]:
    """Where the scheduler ends a step for a snapshot of recurrent state, in a new prompt whose media comes first."""
    if not (config.cache.total_states and config.prefix_caching):
        return []
    prompt = Sequence([0] * sequence_tokens, [EncoderInput(b"", range(media_tokens))] if media_tokens else [])
    block_size = config.cache.block_size
    return snapshot_points(branch_points(prompt, 0, 0, block_size), 0, block_size)
