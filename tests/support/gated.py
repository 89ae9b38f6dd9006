"""A service's process, with gates at which a test can hold its work."""

import ctypes
import multiprocessing
import os
import pkgutil
import sys
import time

_PLACES = {
    "encoder": {"tower": "triptych_encoder.towers.idefics3:Idefics3Tower.run"},
    "llm": {
        "step": "triptych_llm.worker.model_runner:ModelRunner.execute",
        "rows": "triptych_llm.engine.core:EngineCore.add_embeddings",
    },
    "gateway": {},
}
_NO_LIMIT = 2**62


class Gate:
    """Shared between two processes without a lock, since one of them may be killed at any moment."""

    def __init__(self):
        self._passed, self._limit, self._waiting = (multiprocessing.RawValue(ctypes.c_int64) for _ in range(3))
        self.open()

    @property
    def passed(self):
        return self._passed.value

    @property
    def holds(self):
        return bool(self._waiting.value) and self.passed >= self._limit.value

    def close(self, after=0):
        self._limit.value = self.passed + after

    def open(self):
        self._limit.value = _NO_LIMIT

    def guard(self, function):
        def guarded(*arguments):
            while self.passed >= self._limit.value:
                self._waiting.value = 1
                time.sleep(0.005)
            self._waiting.value = 0
            self._passed.value += 1
            return function(*arguments)

        return guarded


def new_gates(role):
    return {name: Gate() for name in _PLACES[role]}


def run(role, arguments, gates, log):
    from triptych_cli.main import main

    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    for name, gate in gates.items():
        owner, _, method = _PLACES[role][name].rpartition(".")
        kind = pkgutil.resolve_name(owner)
        setattr(kind, method, gate.guard(getattr(kind, method)))
    sys.argv = ["triptych", role, *arguments]
    main()
