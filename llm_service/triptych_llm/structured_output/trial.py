"""Compiles grammars in a process of their own, before the service does.

llguidance follows `$ref` by recursion and intersects patterns without a deadline, so a schema can overflow its stack
or occupy it without end. This file is also the program that makes the attempt.
"""

import contextlib
import hashlib
import json
import resource
import subprocess
import sys
import threading
from collections.abc import Sequence

import llguidance

_LIMITS = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: 5, resource.RLIMIT_DATA: 1 << 30}
_STACK_BYTES = 2 << 20  # A quarter of what the service's threads have.
_REMEMBERED = 4096


class Trials:
    """Runs the trials, and remembers the grammars that passed. Safe on any thread."""

    def __init__(self) -> None:
        self._passed: set[bytes] = set()

    def passes(self, grammars: Sequence[str]) -> bool:
        """Whether compiling them ends within the limits, be it with an error. They may name no token. Blocks."""
        message = json.dumps(grammars).encode()
        if (digest := hashlib.sha256(message).digest()) in self._passed:
            return True
        done = subprocess.run([sys.executable, "-P", __file__], input=message, capture_output=True)
        if done.returncode > 0:
            raise RuntimeError(f"the trial of a grammar could not run: {done.stderr.decode(errors='replace')}")
        if done.returncode:  # A signal ended it.
            return False
        if len(self._passed) >= _REMEMBERED:
            self._passed.clear()
        self._passed.add(digest)
        return True


def _attempt(grammars: Sequence[str]) -> None:
    for grammar in grammars:
        llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    for kind, most in _LIMITS.items():
        with contextlib.suppress(ValueError):  # It is lower already, or the system has no such limit.
            resource.setrlimit(kind, (most, most))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_attempt, args=[json.load(sys.stdin)]).start()
