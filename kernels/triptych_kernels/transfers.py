"""Copies between the host and a device, with as little waiting for a card as there can be."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves it to the device, without waiting for the work that is queued there."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def upload_array(values: NDArray[Any], device: torch.device) -> Tensor:
    """Likewise. numpy copies it to pinned memory, since torch would wait for a team of threads to do that."""
    tensor = torch.from_numpy(values)
    if device.type != "cuda":
        return upload(tensor, device)
    pinned = torch.empty(values.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = values
    return pinned.to(device, non_blocking=True)


class Download:
    """Tensors of one device on their way to the host. To wait for them is not to wait for work that is queued later."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        """On a CPU, all but the first may be arrays."""
        self._tensors = tensors
        self._arrived: torch.cuda.Event | None = None
        if tensors[0].is_cuda:
            self._tensors = [each.to("cpu", non_blocking=True) for each in tensors]
            self._arrived = torch.cuda.current_stream(tensors[0].device).record_event()

    def lists(self) -> list[Any]:
        if self._arrived:
            self._arrived.synchronize()
        return [each.tolist() for each in self._tensors]
