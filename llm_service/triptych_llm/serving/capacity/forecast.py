"""The capacity of the running service."""

import asyncio
import contextlib
import functools
import io
import os
import wave
from typing import NamedTuple

from triptych_common.media import SAMPLE_RATE, Detail, Modality
from triptych_llm.encoder.client import EncoderPool
from triptych_llm.encoder.session import MediaFeed
from triptych_llm.engine.async_engine import EngineLoop
from triptych_llm.loading import LoadedModel
from triptych_llm.request import MediaPart
from triptych_llm.scheduler.encoder_inputs import RowRange
from triptych_llm.serving.capacity.fit import Fit, Workload, fit_workload
from triptych_llm.serving.capacity.step_times import Work

_PROBE_CONTEXT, _PROBE_SIDE, _PROBE_SECONDS = 1024, 448, 10


class Forecast(NamedTuple):
    fit: Fit
    tokens_per_s: float | None = None
    first_token_s: float | None = None


class Forecaster:
    def __init__(self, model: LoadedModel, engine: EngineLoop, encoders: EncoderPool) -> None:
        self._model, self._engine, self._encoders = model, engine, encoders
        self._probing, self._probed = asyncio.Lock(), False

    async def forecast(self, workload: Workload, concurrency: int = 0) -> Forecast:
        """The speeds are those of a steady load, in which each request that ends is followed by a new one."""
        model = self._model
        fit = await asyncio.to_thread(
            fit_workload, workload, model.processor, model.limits, model.engine.scheduler.limits.max_seqs
        )
        if not fit.requests:
            return Forecast(fit)
        async with self._probing:
            if not self._probed:
                await self._probe_decoder()
                self._probed = True
            if fit.encoder_tokens and not self._encoders.seconds_per_token:
                await self._probe_tower()
        streams = min(concurrency or fit.requests, fit.requests)
        return await asyncio.to_thread(self._speeds, fit, max(1, workload.output_tokens), streams)

    def _speeds(self, fit: Fit, output_tokens: int, streams: int) -> Forecast:
        engine = self._model.engine
        predict_s, cross_keys = engine.step_times.predict_s, fit.cross_rows / self._model.limits.packing

        def decoding(count: int) -> Work:
            keys = count * (cross_keys + fit.sequence_tokens + output_tokens / 2)
            return Work(1, count, count, keys, keys)

        others, chunks = decoding(streams - 1), []
        length, size = fit.cross_rows + fit.sequence_tokens, engine.scheduler.limits.max_batched_tokens - streams + 1
        for start in range(0, length, size):
            first, end = (max(0, at - fit.cross_rows) for at in (start, min(start + size, length)))
            tokens, keys = end - first, cross_keys + end
            own = Work(
                0,
                tokens,
                start + size >= length,
                keys,
                tokens * (keys - tokens / 2),
                min(size, length - start) - tokens,
            )
            chunks.append(Work(*map(sum, zip(own, others, strict=True))))
        prefill_s, tower_s = predict_s(chunks), fit.encoder_tokens * self._encoders.seconds_per_token

        # While one request answers, each of the others starts once, and its prompt's steps carry a token each too.
        shared = min((streams - 1) * len(chunks), output_tokens)
        answer_s = shared / len(chunks) * prefill_s + (output_tokens - shared) * predict_s([decoding(streams)])
        if engine.encoder_is_local:
            answer_s += shared / len(chunks) * tower_s
        return Forecast(fit, output_tokens / answer_s, tower_s + prefill_s)

    async def _probe_decoder(self) -> None:
        """A few steps of each kind, between those of any requests."""
        limits = self._model.engine.scheduler.limits
        context = min(_PROBE_CONTEXT, self._model.limits.max_model_len // 2)
        wide, chunk = max(1, limits.max_seqs // 2), max(1, min(limits.max_batched_tokens // 2, context))
        for shape in (
            (1, 1, 0),
            (1, 1, context),
            (min(wide, 8), 1, context),
            (wide, 1, 0),
            (1, chunk, 0),
            (1, chunk, context),
        ):
            await self._engine.call(functools.partial(self._model.engine.probe, *shape))

    async def _probe_tower(self) -> None:
        assert self._model.processor
        modality = self._model.processor.modalities[0]
        part = MediaPart(modality, _noise(modality), Detail.LOW, "images")
        with contextlib.closing(MediaFeed(self._encoders, [part], "capacity")) as feed:
            (description,) = await feed.describe()
            size = self._model.processor.sizes(
                description.size, Detail.HIGH if modality == Modality.AUDIO else Detail.LOW
            )[0]
            await feed.fetch([RowRange(0, 0, self._model.processor.num_embeddings(size))], [size], lambda *_: None)


def _noise(modality: Modality) -> bytes:
    """A file that no cache has seen."""
    if modality == Modality.IMAGE:
        return b"P5 %d %d 255 " % (_PROBE_SIDE, _PROBE_SIDE) + os.urandom(_PROBE_SIDE**2)
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(os.urandom(2 * SAMPLE_RATE * _PROBE_SECONDS))
    return buffer.getvalue()
