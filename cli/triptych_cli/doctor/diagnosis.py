"""The steps of `triptych doctor`. Only another process runs a kernel, or makes a CUDA context."""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial

from triptych_cli.doctor import machine
from triptych_cli.doctor.fit import describe_fit
from triptych_cli.doctor.model_checks import ModelChecks
from triptych_cli.doctor.report import Report
from triptych_common.cpus import max_threads
from triptych_common.errors import as_startup_error
from triptych_common.models.adapters import adapters_of, resolve_model
from triptych_common.settings import LlmSettings
from triptych_kernels import CannotLoad
from triptych_kernels.checks.backend import Backend, verify_apart
from triptych_kernels.checks.catalogue import every_kernel
from triptych_kernels.checks.check import Check
from triptych_kernels.checks.isolation import Workers
from triptych_kernels.selection import check_cards
from triptych_llm.ranks.placement import CPU, card_number, exact_device, own_ranks, rank_devices
from triptych_llm.serving.capacity.planning.machine import this_machine
from triptych_llm.serving.capacity.planning.model import ModelOutline


def diagnose(report: Report, settings: LlmSettings, encoder_device: str, has_model: bool) -> None:
    with _step(report, "this machine"):
        for name, text in machine.facts():
            report.fact(name, text)
    with _step(report, "the devices"), Workers() as workers:
        diagnosis = _Diagnosis(report, workers, settings, encoder_device)
        if has_model:
            diagnosis.check_model()
        else:
            diagnosis.check_every_kernel()


@contextlib.contextmanager
def _step(report: Report, subject: str) -> Iterator[None]:
    """An error ends the block, and becomes one of the report's problems."""
    with report.noting_errors(subject), as_startup_error(CannotLoad):
        yield


class _Diagnosis:
    def __init__(self, report: Report, workers: Workers, settings: LlmSettings, encoder_device: str) -> None:
        """Raises CannotLoad if torch or Triton cannot use a card that the launch asks for."""
        cards = [card_number(device) for device in (*rank_devices(settings), encoder_device) if device != CPU]
        if cards:
            check_cards(cards)
        self._report = report
        self._workers = workers
        self._machine = this_machine(with_cards=bool(cards))
        self._settings = dataclasses.replace(settings, device=self._found(settings.device))
        self._encoder_device = self._found(encoder_device)
        self._done: set[tuple[Backend, Check]] = set()

    def check_every_kernel(self) -> None:
        for device in dict.fromkeys([*rank_devices(self._settings), self._encoder_device]):
            with _step(self._report, device):
                backend = self._described("backend", self._backend(device))
                self._verify(self._workers.call(partial(every_kernel, backend)))

    def check_model(self) -> None:
        settings, checkpoint = resolve_model(self._settings)
        model = ModelOutline(checkpoint, adapters_of(settings, checkpoint))
        quantized = f", quantized with {model.quantization.method}" if model.quantization else ""
        self._report.fact("model", f"{checkpoint.name}, a {checkpoint.architecture}{quantized}")
        model.cache_spec(settings.tensor_parallel_size)  # It refuses ranks among which the heads do not divide.
        with _step(self._report, "the model's memory"):
            self._report.fact("memory", describe_fit(model, settings, self._encoder_device, self._machine))

        checks = ModelChecks(model, settings)
        for rank, device in zip(own_ranks(settings), rank_devices(settings), strict=True):
            name = f"rank {rank}" if settings.tensor_parallel_size > 1 else "decoder"
            with _step(self._report, name):
                backend = self._described(name, self._backend(device, model))
                self._verify([(backend, check) for check in checks.of_rank(rank, on_cpu=device == CPU)])
        if model.family.tower and not settings.node_rank:
            with _step(self._report, "encoder"):
                backend = dataclasses.replace(self._backend(self._encoder_device, model), kv_dtype_name="auto")
                self._described("encoder", backend)
                self._verify([(backend, check) for check in checks.of_encoder()])

    def _found(self, device: str) -> str:
        return CPU if device == "auto" and not self._machine.gpus else exact_device(device)

    def _backend(self, device: str, model: ModelOutline | None = None) -> Backend:
        settings = self._settings
        return Backend(
            device,
            settings.dtype,
            model.stored_dtype if model else None,
            settings.quantization,
            max_threads(),
            bool(model and model.family.overflows_float16),
            settings.kv_cache_dtype,
            settings.activations if device == CPU else None,
        )

    def _described(self, name: str, backend: Backend) -> Backend:
        """Raises CannotLoad if it cannot be built."""
        self._report.fact(name, self._workers.call(partial(machine.describe, backend)))
        return backend

    def _verify(self, checks: list[tuple[Backend, Check]]) -> None:
        """Leaves out what has been checked on that device already, as for another rank on a CPU."""
        checks = [each for each in checks if each not in self._done]
        self._done.update(checks)
        for passed, line in verify_apart(self._workers, checks):
            if passed:
                self._report.fact("  ok", line)
            else:
                self._report.problem(line)
