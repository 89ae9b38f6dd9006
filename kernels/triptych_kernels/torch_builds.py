"""Torch's builds, and the cards and drivers that each can use."""

import platform
import re
import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

Version = tuple[int, int]
"""Of CUDA, or a card's compute capability."""

_INDEX_URL = "https://download.pytorch.org/whl"
_FIRST_DRIVERS = {12: 525, 13: 580}  # By CUDA's major version. Any minor version runs on them.
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")

# What torch 2.11 to 2.14 publish, the preferred build first.
_PUBLISHED = {
    "x86_64": {(13, 0): "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", (12, 6): "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"},
    "aarch64": {(13, 0): "sm_80 sm_90 sm_100 sm_110 sm_120", (12, 6): "sm_80 sm_90"},
}


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


class TorchBuild(NamedTuple):
    """One wheel of torch."""

    release: str  # "2.13.0"
    cuda: Version | None  # None in the CPU build.
    architectures: Sequence[str] = ()  # "sm_90" is machine code, and "compute_90" PTX. Empty if they are not known.

    def __str__(self) -> str:
        return f"torch {self.release} for {f'CUDA {dotted(self.cuda)}' if self.cuda else 'the CPU'}"

    @property
    def tag(self) -> str:
        """Its name in torch's index, and for `make run TORCH=`."""
        return f"cu{self.cuda[0]}{self.cuda[1]}" if self.cuda else "cpu"

    @property
    def needed_driver(self) -> str:
        assert self.cuda
        first = _FIRST_DRIVERS.get(self.cuda[0])
        return f"driver {first} or newer" if first else f"a driver for CUDA {self.cuda[0]}"

    @property
    def install_command(self) -> str:
        """Without the tag in the version, pip would keep whichever build of the release is installed."""
        pip = f"{shlex.quote(sys.executable)} -m pip"
        return f"{pip} install torch=={self.release}+{self.tag} --index-url {_INDEX_URL}/{self.tag}"

    def runs_on_driver(self, driver_cuda: Version) -> bool:
        return self.cuda is not None and self.cuda[0] <= driver_cuda[0]

    def has_code_for(self, capability: Version) -> bool:
        """A build that does not list its architectures gets the benefit of the doubt."""
        return not self.architectures or any(_runs_on(name, capability) for name in self.architectures)


def _runs_on(architecture: str, capability: Version) -> bool:
    if not (match := _ARCHITECTURE.fullmatch(architecture)):
        return True  # ROCm's, of which nothing is known here.
    kind, major, minor, suffix = match.groups()
    built_for = int(major), int(minor)
    if suffix == "a":  # It uses what only that one card has.
        return capability == built_for
    if kind == "compute" and not suffix:  # The driver compiles PTX for any later card.
        return capability >= built_for
    return capability >= built_for and capability[0] == built_for[0]


def installed_build() -> TorchBuild:
    release = torch.__version__.partition("+")[0]
    if not torch.version.cuda:
        return TorchBuild(release, None)
    major, minor, *_ = map(int, torch.version.cuda.split("."))
    return TorchBuild(release, (major, minor), torch.cuda.get_arch_list())


def published_builds(release: str) -> list[TorchBuild]:
    """The CUDA builds for this machine's processor, the preferred one first."""
    builds = _PUBLISHED.get(platform.machine(), _PUBLISHED["x86_64"])
    return [TorchBuild(release, cuda, architectures.split()) for cuda, architectures in builds.items()]
