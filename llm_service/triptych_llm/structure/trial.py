"""Compiles a grammar in a process of its own, before the service does.

llguidance follows `$ref` by recursion and intersects patterns without a deadline, so a schema can overflow its stack
or occupy it for hours. This file is also the program that makes the attempt.
"""

import resource
import subprocess
import sys
import threading

import llguidance

_CPU_S = 5
_STACK_BYTES = 2 << 20  # A quarter of what the service's threads have.


def survives(grammar: str) -> bool:
    """Whether compiling it ends in time, be it with an error. Blocks."""
    done = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True)
    if done.returncode > 0:
        raise RuntimeError(f"the trial of a grammar could not run: {done.stderr.decode(errors='replace')}")
    return not done.returncode


def _attempt() -> None:
    llguidance.LLMatcher(
        llguidance.LLTokenizer("byte"), sys.stdin.buffer.read().decode(), log_level=0
    ).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_S, _CPU_S))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_attempt).start()
