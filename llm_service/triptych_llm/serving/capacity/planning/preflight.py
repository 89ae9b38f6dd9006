"""The check before a download. It refuses only what could not run: the weights alone must be too large."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterable

import torch

from triptych_common.errors import StartupError
from triptych_common.models.families import family_of
from triptych_common.settings import LlmSettings
from triptych_llm.ranks.placement import CPU, card_number, exact_device, own_ranks, rank_devices
from triptych_llm.serving.capacity.planning.advice import amount, either, remedy_on_cards, smaller_weights
from triptych_llm.serving.capacity.planning.backend import Backend, card_backend, cpu_backend
from triptych_llm.serving.capacity.planning.deployment import Deployment
from triptych_llm.serving.capacity.planning.machine import Gpu, Machine
from triptych_llm.serving.capacity.planning.memory import Hardware, MemoryPlan
from triptych_llm.serving.capacity.planning.model import CannotCount, ModelOutline
from triptych_llm.serving.capacity.planning.weights import rank_weights, total_bytes, tower_weights
from triptych_llm.worker.sizing import context_length

logger = logging.getLogger(__name__)

_MOST_GROWTH = 2  # Of weights as they load, to float32 or by a tied head's copy.


def check_deployments(deployments: Iterable[Deployment], machine: Machine) -> None:
    """Raises StartupError if the models cannot start on this machine together."""
    held = Counter[str]()
    for deployment in deployments:
        check = _Check(deployment, machine)
        check.check_flags()
        if deployment.has_weights and check.is_plainly_small():
            continue
        try:
            held += check.check_weights(held)
        except CannotCount as error:
            logger.debug("%s", error)


def devices_of(deployment: Deployment) -> list[str]:
    """What its services ask for on this machine. "auto" asks for a card."""
    encoder_device = _encoder_device(deployment)
    return rank_devices(deployment.settings) + ([exact_device(encoder_device)] if encoder_device else [])


def _encoder_device(deployment: Deployment) -> str | None:
    has_encoder = family_of(deployment.checkpoint).tower and not deployment.settings.node_rank
    return deployment.encoder_device if has_encoder else None


class _Check:
    """One model on one machine."""

    def __init__(self, deployment: Deployment, machine: Machine) -> None:
        self._machine = machine
        self._model = ModelOutline(deployment.checkpoint)
        self._settings = dataclasses.replace(deployment.settings, device=self._found(deployment.settings.device))
        self._devices = rank_devices(self._settings)
        encoder_device = _encoder_device(deployment)
        self._encoder_device = self._found(encoder_device) if encoder_device else None

    def check_flags(self) -> None:
        settings = self._settings
        positions = self._model.cache_spec(settings.tensor_parallel_size).max_positions
        context_length(settings, positions, kv_tokens=positions)
        seen = f"torch sees {len(self._machine.gpus)} CUDA devices"
        if len(self._devices) > 1 and not self._exists(self._devices[-1]):
            needs = f"{len(self._devices)} cards on this machine, {self._devices[0]} to {self._devices[-1]}"
            raise StartupError(f"--tensor-parallel-size {settings.tensor_parallel_size} needs {needs}, but {seen}")
        for device in filter(None, (*self._devices, self._encoder_device)):
            if not self._exists(device):
                raise StartupError(f"cannot use {device}: {seen}")
            self._backend(device)  # It refuses a type that the card does not have.

    def is_plainly_small(self) -> bool:
        """Whether its files show it. Counting imports transformers' models, which takes seconds."""
        stored_bytes = sum(file.stat().st_size for file in self._model.checkpoint.weight_files())
        return _MOST_GROWTH * stored_bytes <= min(map(self._memory_bytes, self._devices))

    def check_weights(self, held: Counter[str]) -> Counter[str]:
        """Gives the bytes of its weights on each device, where other models' are `held`."""
        needs = self._weight_bytes(self._settings)
        for device, own_bytes in needs.most_common():
            usable_bytes = min(self._share_bytes(device), self._memory_bytes(device) - held[device])
            if own_bytes > usable_bytes:
                raise StartupError(
                    f"the weights of {self._model.checkpoint.name} do not fit: they take {amount(own_bytes)} on "
                    f"{self._room(device, usable_bytes)}; {self._remedy(device, held[device])}"
                )
        return needs

    def _weight_bytes(self, settings: LlmSettings) -> Counter[str]:
        needs = Counter[str]()
        for rank, device in zip(own_ranks(settings), rank_devices(settings), strict=True):
            needs[device] += total_bytes(rank_weights(self._model, settings, self._backend(device), rank))
        if device := self._encoder_device or "":
            needs[device] += total_bytes(tower_weights(self._model, settings, self._backend(device)))
        return needs

    def _room(self, device: str, usable_bytes: float) -> str:
        name = "the CPU" if device == CPU else f"{device} ({self._gpu(device).name})"
        whole = amount(self._memory_bytes(device))
        if usable_bytes == self._memory_bytes(device):
            return f"{name}, which has {whole}"
        return f"{name}, where they may use {amount(usable_bytes)} of {whole}"

    def _remedy(self, device: str, others_bytes: int) -> str:
        if others_bytes:
            return f"other models' weights take {amount(others_bytes)} there, so give each a device of its own"
        if device not in self._devices:
            return "choose another --encoder-device"
        return self._remedy_on_cpus() if device == CPU else self._remedy_on_cards(self._gpu(device))

    def _remedy_on_cards(self, gpu: Gpu) -> str:
        moved_encoder = None if self._encoder_device == self._devices[0] else self._encoder_device
        memory = MemoryPlan(
            self._model, self._settings, Hardware(gpu.memory_bytes, gpu.name, gpu.capability, moved_encoder)
        )
        remedy = remedy_on_cards(memory)
        count = len(self._machine.gpus)
        if (memory.smallest_parallel_size() or 0) > count * self._settings.nnodes:
            others = ["more machines (--nnodes)", *smaller_weights(self._model, self._settings)]
            return f"{remedy}, but this machine has {count} {'card' if count == 1 else 'cards'}; try {either(others)}"
        return remedy

    def _remedy_on_cpus(self) -> str:
        """Ranks on one machine share its memory."""
        others = either(["more memory", *smaller_weights(self._model, self._settings)])
        for size in self._model.parallel_sizes:
            spread = dataclasses.replace(self._settings, tensor_parallel_size=size, nnodes=size, node_rank=0)
            if self._weight_bytes(spread)[CPU] <= self._machine.cpu_bytes:
                return f"the smallest that would fit is -tp {size} with --nnodes {size} such machines; or try {others}"
        return f"no -tp would fit; try {others}"

    def _found(self, device: str) -> str:
        return CPU if device == "auto" and not self._machine.gpus else exact_device(device)

    def _exists(self, device: str) -> bool:
        return device == CPU or card_number(device) < len(self._machine.gpus)

    def _gpu(self, device: str) -> Gpu:
        return self._machine.gpus[card_number(device)]

    def _backend(self, device: str) -> Backend:
        """Whatever the config says, weights may take only 16 bits: in their files, or on a CPU if that is exact."""
        if device == CPU:
            return cpu_backend(self._settings.dtype, torch.bfloat16)
        gpu = self._gpu(device)
        return card_backend(self._settings, torch.bfloat16, self._model.family, gpu.name, gpu.capability)

    def _memory_bytes(self, device: str) -> float:
        return self._machine.cpu_bytes if device == CPU else self._gpu(device).memory_bytes

    def _share_bytes(self, device: str) -> float:
        """Weights beyond --gpu-memory-utilization leave nothing for a cache that takes what is left of it."""
        has_share = device != CPU and device in self._devices and not self._settings.kv_cache_memory
        return self._memory_bytes(device) * (self._settings.gpu_memory_utilization if has_share else 1)
