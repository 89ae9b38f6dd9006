"""The memory that this machine really has."""

from typing import NamedTuple

import torch

from triptych_common.cpus import most_memory_bytes


class Gpu(NamedTuple):
    """A card that torch sees."""

    name: str
    memory_bytes: int
    capability: tuple[int, int]


class Machine(NamedTuple):
    """The devices that a service could use."""

    gpus: list[Gpu]
    cpu_bytes: float


def this_machine(with_cards: bool = True) -> Machine:
    """`with_cards` starts the CUDA driver in this process, but makes no context on any card."""
    count = torch.cuda.device_count() if with_cards and torch.cuda.is_available() else 0
    cards = map(torch.cuda.get_device_properties, range(count))
    return Machine([Gpu(card.name, card.total_memory, (card.major, card.minor)) for card in cards], most_memory_bytes())
