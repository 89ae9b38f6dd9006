"""NVIDIA's driver and cards, and whether this torch can use them.

What CUDA says decides. NVML, which needs no CUDA, finds the cards that CUDA does not show, and the reason.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from triptych_kernels.interface import CannotLoad
from triptych_kernels.torch_builds import TorchBuild, Version, dotted, installed_build, published_builds

_USE_THE_CPU = "`--device cpu` serves without the card."


class Card(NamedTuple):
    """One GPU."""

    name: str
    capability: Version
    uuid: str = ""
    uses_mig: bool = False


class Driver(NamedTuple):
    """NVIDIA's driver."""

    version: str  # "535.183.01"
    cuda: Version  # The newest that it was made for.
    cards: list[Card]  # Those that CUDA_VISIBLE_DEVICES leaves.


class DriverMismatch(CannotLoad):
    """The driver's libraries are not of the version of the kernel's module, so that nothing can be read."""


def read_driver() -> Driver | None:
    """None where no driver answers. It raises DriverMismatch, and does not start CUDA."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibRmVersionMismatch:
        raise DriverMismatch(
            "NVIDIA's libraries are not of the version of the driver that is loaded, as happens after an upgrade; "
            "reboot, or in a container use the host's libraries"
        ) from None
    except pynvml.NVMLError:
        return None
    try:
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()  # 12020 is 12.2.
        cards = _visible(list(_nvml_cards()))
        return Driver(pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10), cards)
    except pynvml.NVMLError:
        return None
    finally:
        pynvml.nvmlShutdown()


def _nvml_cards() -> Iterator[Card]:
    import pynvml

    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError_NoPermission, pynvml.NVMLError_GpuIsLost):  # Another job's, or dead.
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uses_mig = False
            with contextlib.suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
                uses_mig = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
            capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            yield Card(pynvml.nvmlDeviceGetName(handle), capability, pynvml.nvmlDeviceGetUUID(handle), uses_mig)


def _visible(cards: list[Card]) -> list[Card]:
    """As for CUDA, CUDA_VISIBLE_DEVICES ends at the first entry that names no card."""
    if (entries := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    visible = []
    for entry in map(str.strip, entries.split(",")):
        named = [card for index, card in enumerate(cards) if _names(entry, index, card)]
        if not named:
            break
        visible.append(named[0])
    return visible


def _names(entry: str, index: int, card: Card) -> bool:
    if entry.startswith("MIG-"):
        return card.uses_mig
    return card.uuid.startswith(entry) if entry.startswith("GPU-") else entry == str(index)


def why_unusable(numbers: Sequence[int] = (0,)) -> str | None:
    """The verdict on this torch for the cards `cuda:N`: one line on what is wrong and what to do.

    None if it can use them, or if there are no such cards. It starts CUDA, but makes no context.
    """
    build = installed_build()
    seen, complaints = _cuda_cards()
    cards = [seen[number] for number in numbers if number < len(seen)]
    if seen and _has_code(build, cards):
        return None
    try:
        driver = read_driver()
    except DriverMismatch as error:
        return f"{error}. {_USE_THE_CPU}"
    if seen:  # CUDA runs, even if only by forward compatibility. Its order of the cards may not be NVML's.
        return _wrong_build(build, cards, driver, driver_works=True)
    if not driver or not driver.cards:
        return None
    cards = [driver.cards[number] for number in numbers if number < len(driver.cards)] or driver.cards
    driver_works = build.runs_on_driver(driver.cuda)
    if driver_works and _has_code(build, cards):
        return _cuda_does_not_start(build, cards[0], driver, complaints)
    return _wrong_build(build, cards, driver, driver_works)


def _cuda_cards() -> tuple[list[Card], list[str]]:
    """The cards that torch sees, and its complaints, most of which it gives only as warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            numbers = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
            cards = [Card(torch.cuda.get_device_name(n), torch.cuda.get_device_capability(n)) for n in numbers]
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            return [], [str(error)]
    return cards, [str(each.message) for each in caught]


def _has_code(build: TorchBuild, cards: Sequence[Card]) -> bool:
    return all(build.has_code_for(card.capability) for card in cards)


def _in_words(card: Card, driver: Driver | None) -> str:
    words = f"{card.name} (compute capability {dotted(card.capability)})"
    return f"{words} on driver {driver.version}" if driver else words


def _wrong_build(build: TorchBuild, cards: Sequence[Card], driver: Driver | None, driver_works: bool) -> str:
    lacking = [card for card in cards if not build.has_code_for(card.capability)]
    faults = ["has no code for that card"] if lacking else []
    if not driver_works:
        faults.append(f"needs {build.needed_driver}" if build.cuda else "has no CUDA")
    problem = f"cannot use {_in_words((lacking or cards)[0], driver)}: {build} {' and '.join(faults)}."
    return f"{problem} {_remedy(build, cards, driver)} {_USE_THE_CPU}"


def _remedy(installed: TorchBuild, cards: Sequence[Card], driver: Driver | None) -> str:
    """Another build where one would do, since not everyone may change the driver."""
    fitting = [build for build in published_builds(installed.release) if _has_code(build, cards)]
    if not fitting and len({card.capability for card in cards}) > 1:
        return "No build of torch has code for all of these cards; choose among them with CUDA_VISIBLE_DEVICES."
    if not fitting:
        return f"No published build of torch {installed.release} has code for it."
    if running := [build for build in fitting if not driver or build.runs_on_driver(driver.cuda)]:
        return f"Install {_with_commands(running[0])}."
    if installed.cuda and _has_code(installed, cards):
        return f"Install {installed.needed_driver}."
    return f"Install {fitting[0].needed_driver}, and {_with_commands(fitting[0])}."


def _with_commands(build: TorchBuild) -> str:
    return f"{build}, with `{build.install_command}` or `make run TORCH={build.tag}`"


def _cuda_does_not_start(build: TorchBuild, card: Card, driver: Driver, complaints: Sequence[str]) -> str:
    problem = f"cannot use {_in_words(card, driver)}: {build} suits both, but CUDA does not start"
    if complaints:  # Torch ends one with where in its source it arose.
        problem += f" ({complaints[0].splitlines()[0].partition(' (Triggered internally')[0]})"
    if card.uses_mig:
        hint = "The card is in MIG mode: create an instance, and name it in CUDA_VISIBLE_DEVICES."
    else:
        hint = "It needs libcuda.so.1 and /dev/nvidia-uvm; in a container, NVIDIA_DRIVER_CAPABILITIES=compute,utility."
    return f"{problem}. {hint} {_USE_THE_CPU}"
