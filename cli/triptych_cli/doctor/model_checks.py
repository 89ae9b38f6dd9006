"""The checks of just the kernels that a model would use. Its own code names them, by running on a recorder."""

import functools
from collections.abc import Iterable, Iterator

import torch

from triptych_cli.doctor.weights import OutlinedWeights
from triptych_common.models.families import media_processor
from triptych_common.settings import LlmSettings
from triptych_encoder.towers import load_tower
from triptych_kernels import PAGE
from triptych_kernels.checks.attention import AttentionCheck, CrossAttentionCheck
from triptych_kernels.checks.check import Check
from triptych_kernels.checks.fused import FusedCheck
from triptych_kernels.checks.matmuls import AdapterCheck, ExpertsCheck, LinearCheck
from triptych_kernels.checks.recorder import Recorder
from triptych_kernels.checks.recurrent import DeltaNetCheck
from triptych_kernels.checks.sampling import SamplingCheck
from triptych_llm.layers.adapters import DecoderAdapters
from triptych_llm.layers.cache_spec import CacheKind, CrossAttention, Recurrent, SlidingWindow
from triptych_llm.layers.parallel import TensorParallel
from triptych_llm.layers.scope import Scope
from triptych_llm.models import Decoder, load_decoder
from triptych_llm.serving.capacity.planning.adapters import AdapterOutline
from triptych_llm.serving.capacity.planning.model import ModelOutline
from triptych_llm.worker.model_runner import ModelRunner
from triptych_llm.worker.trials import run_smallest_step


class ModelChecks:
    def __init__(self, model: ModelOutline, settings: LlmSettings) -> None:
        self._model = model
        self._settings = settings

    @torch.inference_mode()
    def of_rank(self, rank: int, on_cpu: bool) -> list[Check]:
        recorder = Recorder()
        size = self._settings.tensor_parallel_size
        parallel = TensorParallel(rank, size, all_gather=lambda own: own.repeat(1, size))
        scope = Scope(self._weights, recorder, parallel, DecoderAdapters(self._model.adapters, recorder))
        decoder = load_decoder(self._model.family, self._model.config, scope)
        run_smallest_step(ModelRunner(decoder, total_blocks=2, block_size=PAGE, total_states=1))

        checks = [*recorder.checks, *(_check_of(cache.kind) for cache in decoder.cache_spec.layers)]
        checks += self._adapters_to_come(recorder.checks)
        if on_cpu and size == 1:  # Ranks' layers are not fused.
            checks.append(_fused_check(decoder, checks))
        return _distinct([*checks, SamplingCheck(decoder.vocab_size)])

    @torch.inference_mode()
    def of_encoder(self) -> list[Check]:
        model = self._model
        recorder = Recorder()
        processor = media_processor(model.checkpoint, self._settings.mm_processor_kwargs)
        assert processor
        load_tower(model.family, model.config, processor, self._weights, recorder, model.adapters).warm_up()
        return _distinct(recorder.checks)

    @functools.cached_property
    def _weights(self) -> OutlinedWeights:
        return OutlinedWeights(self._model)

    def _adapters_to_come(self, checks: Iterable[Check]) -> Iterator[Check]:
        """As in a plan, flags for adapters without any adapter mean some of the layers' linear modules."""
        if rank := AdapterOutline(self._model.adapters, self._settings).assumed_rank:
            matrices = [check.matrix for check in checks if isinstance(check, LinearCheck)]
            for matrix in matrices[:-1]:  # The head is loaded last.
                yield AdapterCheck(matrix.inputs, (matrix.outputs,), rank)


def _check_of(kind: CacheKind) -> Check:
    if isinstance(kind, Recurrent):
        return DeltaNetCheck(kind.heads)
    if isinstance(kind, CrossAttention):
        return CrossAttentionCheck(kind.heads)
    return AttentionCheck(kind.heads, kind.num_tokens if isinstance(kind, SlidingWindow) else None, kind.two_way_media)


def _fused_check(decoder: Decoder, checks: list[Check]) -> FusedCheck:
    spec = decoder.cache_spec
    delta_heads = next((cache.kind.heads for cache in spec.recurrent_layers), None)
    kinds = set(map(type, checks))
    return FusedCheck(decoder.hidden_size, spec.heads, delta_heads, ExpertsCheck in kinds, AdapterCheck in kinds)


def _distinct(checks: Iterable[Check]) -> list[Check]:
    return sorted(dict.fromkeys(checks), key=lambda check: check.kernel.lower())
