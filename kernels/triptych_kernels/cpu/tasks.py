"""Atomic int64 counters, by which threads share out tasks and wait for each other."""

# mypy: allow-untyped-decorators

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from triptych_kernels.cpu.simd import I32, I64, Pointer, emit_call
from triptych_kernels.cpu.target import helper

TOKENS_PER_TASK = 8  # Of an operation that takes each token by itself.
_SPINS = 256  # Some microseconds. A longer wait means that the other thread has lost its core.


@intrinsic
def count(_: Any, counter: Any) -> Any:
    """Adds one, and gives the number before. Whoever reads the sum also sees this thread's earlier writes."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], I64(1), "release")

    return types.int64(counter), codegen


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda context, builder, signature, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def _pause(_: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if platform.machine() == "x86_64":
            emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.none(), codegen


@intrinsic
def _yield_core(_: Any) -> Any:
    return types.int32(), lambda context, builder, signature, args: emit_call(builder, "sched_yield", I32)


@helper
def task_tokens(task: int, tokens: int) -> Any:
    return range(task * TOKENS_PER_TASK, min(tokens, (task + 1) * TOKENS_PER_TASK))


@helper
def wait_for(counter: Pointer, least: int) -> None:
    spins = 0
    while _read(counter) < least:
        spins += 1
        if spins < _SPINS:
            _pause()
        else:
            _yield_core()
