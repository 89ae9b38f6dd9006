"""Lets a test disturb any rank. A rank's process runs this at its start if this folder is on PYTHONPATH.

A file named for a place and a rank, such as `forward-1`, in the folder RANK_FAULTS, says what happens there: a line
for each of the next times.
"""

import atexit
import os
import pathlib
import signal
import subprocess
import sys
import time


def happen(what, seconds="0"):
    until = time.monotonic() + float(seconds)
    if what == "raise":
        raise RuntimeError("a made-up fault")
    if what == "sleep":
        time.sleep(float(seconds))
    if what == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if what == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if what == "run":
        subprocess.run(["sleep", seconds], check=True)
    while what == "compute" and time.monotonic() < until:
        pass


def disturb(owner, name, place):
    from torch import distributed

    real = getattr(owner, name)

    def disturbed(*arguments):
        order = pathlib.Path(os.environ["RANK_FAULTS"], f"{place}-{distributed.get_rank()}")
        if order.exists():
            now, _, later = order.read_text().partition("\n")
            if later:
                order.write_text(later)
            else:
                order.unlink()
            happen(*now.split())
        return real(*arguments)

    setattr(owner, name, disturbed)


def install():
    from triptych_llm.models.llama import Llama, LlamaDecoderLayer
    from triptych_llm.worker.sampler import Sampler

    disturb(Llama, "__init__", "load")
    disturb(LlamaDecoderLayer, "__call__", "forward")
    disturb(Sampler, "launch", "sample")
    atexit.register(time.sleep, 1000)  # As NCCL's teardown may.


if "triptych_llm.ranks" in sys.orig_argv:
    install()
