"""Checks that models can start on this machine, before their weights are downloaded."""

import logging
import pickle
import subprocess
import sys
from collections.abc import Iterable, Sequence

from triptych_common.errors import StartupError, as_startup_error
from triptych_llm.ranks.placement import CPU, card_number
from triptych_llm.serving.capacity.planning.deployment import Deployment

logger = logging.getLogger(__name__)

_REFUSED = 3  # The child's exit status. Its standard output then has the reason.


def check(deployments: Sequence[Deployment]) -> None:
    """Raises StartupError. It imports torch and, unless all is for the CPU, starts the CUDA driver."""
    from triptych_llm.serving.capacity.planning.machine import this_machine
    from triptych_llm.serving.capacity.planning.preflight import check_deployments, devices_of

    devices = {device for deployment in deployments for device in devices_of(deployment)}
    check_devices(devices)
    check_deployments(deployments, this_machine(with_cards=devices != {CPU}))


def check_devices(devices: Iterable[str]) -> None:
    """Raises StartupError for a card that is there but cannot be used, which "auto" would quietly pass over."""
    from triptych_kernels import CannotLoad
    from triptych_kernels.selection import check_cards

    with as_startup_error(CannotLoad):
        if numbers := sorted({card_number(device) for device in devices if device != CPU}):
            check_cards(numbers)


def check_apart(deployments: Sequence[Deployment]) -> None:
    """Runs `check` in a process that ends with it, so that this one stays small and off the cards."""
    command = [sys.executable, "-P", "-m", __name__]
    child = subprocess.run(command, input=pickle.dumps(deployments), capture_output=True, start_new_session=True)
    if child.returncode == _REFUSED:
        raise StartupError(child.stdout.decode().splitlines()[-1])
    if child.returncode:  # The services decide, then.
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {child.returncode}"
        logger.warning("cannot check before the download whether the weights fit: %s", cause)


if __name__ == "__main__":
    try:
        check(pickle.load(sys.stdin.buffer))
    except StartupError as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.exit(_REFUSED)
