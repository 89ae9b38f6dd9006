"""Runs a table of operations in one native call. Between calls the memory would idle, and a decode is bound by it.

The tasks of all operations are numbered in one sequence. A thread takes the next number, waits until every task of the
earlier operations is done, and runs it. So there is no barrier, and a thread that is late to start holds up nobody.
"""

from typing import Any

import numpy as np
from numba import prange

from triptych_kernels.cpu import attention, delta_rule, gates, kv_store, low_rank, matmul, native_op, norms
from triptych_kernels.cpu.simd import Pointer, at, ceil_div, floats_at, pointer
from triptych_kernels.cpu.target import helper, kernel
from triptych_kernels.cpu.tasks import TOKENS_PER_TASK, count, task_tokens, wait_for

NORM, MATMUL, LOW_RANK, ADD, SCALE, MULTIPLY, ROTATE, ROTATE_AND_STORE, ATTEND, GATE, RECUR, NATIVE = range(12)
HIDDEN = -1  # The buffer that is the layers' input and output. The others are numbered from 0.

OP = np.dtype(
    [
        ("code", np.int64),
        ("source", np.int64),  # Buffers.
        ("target", np.int64),
        ("entry", np.int64),  # In the table of norms, matmuls, factors, plans or recurrences, by the code.
        ("adds", np.int64),  # Whether a matmul or a NativeOp adds to its target.
        ("cache", np.int64),  # In the table of KV caches, or of recurrent states.
        ("modules", np.int64),  # How many rows of the table of factors are a low-rank term's.
        ("weights", np.int64),  # In the table of Gated DeltaNet's weights.
        ("second", np.int64),  # A buffer: the gates, or a NativeOp's second input.
        ("gates_width", np.int64),  # Of a token's gates.
        ("function", np.int64),  # A NativeOp's two addresses, and its number of tasks if that is fixed.
        ("record", np.int64),
        ("tasks", np.int64),
        ("width", np.int64),  # Of a token's activations in the target.
        ("input", np.int64),  # In the table of inputs: a rotation, or what to multiply by.
        ("factor", np.float32),
    ],
    align=True,
)
NORM_ENTRY = np.dtype(
    [
        ("weight", np.int64),  # Addresses. RMSNorm has no bias, and so a zero.
        ("bias", np.int64),
        ("width", np.int64),  # Of a token's activations, of which `parts` of `size` each are normalised.
        ("parts", np.int64),
        ("size", np.int64),
        ("eps", np.float64),
    ]
)

_DONE = 16  # Where the second counter is, on a cache line of its own.


@helper
def _normalize(task: int, norm: Any, source: Pointer, target: Pointer, tokens: int) -> None:
    for token in task_tokens(task, tokens):
        for part in range(norm.parts):
            start = token * norm.width + part * norm.size
            weight = at(floats_at(norm.weight), part * norm.size)
            norms.normalize_vector(
                at(source, start), norm.size, weight, floats_at(norm.bias), norm.bias != 0, norm.eps, at(target, start)
            )


@helper
def _elementwise(task: int, op: Any, source: Pointer, target: Pointer, inputs: Any, tokens: int) -> None:
    start = task * TOKENS_PER_TASK * op.width
    size = len(task_tokens(task, tokens)) * op.width
    out = at(target, start)
    if op.code == ADD:
        for i in range(size):
            out[i] += source[start + i]
    elif op.code == SCALE:
        for i in range(size):
            out[i] *= op.factor
    else:
        factors = floats_at(inputs[op.input])
        for i in range(size):
            out[i] *= factors[start + i]


@helper
def _task_count(op: Any, matmuls: Any, groups: Any, plans: Any, recurrences: Any, tokens: int, threads: int) -> int:
    if op.code == MATMUL:
        return matmul.task_count(matmuls[op.entry], tokens, threads)
    if op.code == LOW_RANK:
        return op.modules * len(groups)
    if op.code == ATTEND:
        return attention.task_count(plans[op.entry])
    if op.code == RECUR:
        return delta_rule.task_count(recurrences[op.entry])
    return op.tasks or ceil_div(tokens, TOKENS_PER_TASK)


@helper
def _buffer(number: int, hidden: Any, buffers: Any) -> Pointer:
    return pointer(hidden) if number == HIDDEN else at(pointer(buffers), number * buffers.shape[1])


@helper
def _work(
    counters: Pointer, ops: Any, norm_table: Any, matmuls: Any, factors: Any, groups: Any, plans: Any, caches: Any,
    recurrences: Any, states: Any, delta_weights: Any, hidden: Any, inputs: Any, buffers: Any, threads: int,
) -> None:  # fmt: skip
    """One thread's loop."""
    tokens = len(hidden)
    number = count(counters)
    first = 0  # The number of the operation's first task.
    for index in range(len(ops)):
        op = ops[index]
        source = _buffer(op.source, hidden, buffers)
        target = _buffer(op.target, hidden, buffers)
        end = first + _task_count(op, matmuls, groups, plans, recurrences, tokens, threads)
        while number < end:
            task = number - first
            wait_for(at(counters, _DONE), first)
            if op.code == MATMUL:
                matmul.run_task(task, matmuls[op.entry], source, tokens, target, op.adds, threads)
            elif op.code == LOW_RANK:
                low_rank.run_task(task, factors, op.entry, groups, source, target)
            elif op.code == NORM:
                _normalize(task, norm_table[op.entry], source, target, tokens)
            elif ADD <= op.code <= MULTIPLY:
                _elementwise(task, op, source, target, inputs, tokens)
            elif op.code == ROTATE:
                rotation = floats_at(inputs[op.input])
                for token in task_tokens(task, tokens):
                    kv_store.rotate_queries(plans[op.entry], token, at(source, token * op.width), rotation, target)
            elif op.code == GATE:
                for token in task_tokens(task, tokens):
                    gates.gate_token(token, target, op.width, _buffer(op.second, hidden, buffers), op.gates_width)
            elif op.code == NATIVE:
                second = _buffer(op.second, hidden, buffers)
                native_op.run_task(task, op.function, op.record, source, second, target, tokens, op.adds)
            elif op.code == RECUR:
                conv, matrices = floats_at(states[op.cache, 0]), floats_at(states[op.cache, 1])
                weights = delta_weights[op.weights]
                delta_rule.run_task(task, recurrences[op.entry], weights, source, target, conv, matrices)
            else:
                plan = plans[op.entry]
                if op.code == ATTEND:
                    attention.run_task(task, plan, source, plan.heads * plan.dim, target, caches[op.cache])
                else:
                    rotation = floats_at(inputs[op.input])
                    for token in task_tokens(task, tokens):
                        kv_store.rotate_and_store_token(plan, token, source, rotation, target, caches[op.cache])
            count(at(counters, _DONE))
            number = count(counters)
        first = end


@kernel
def run(
    ops: Any, norm_table: Any, matmuls: Any, factors: Any, groups: Any, plans: Any, caches: Any,
    recurrences: Any, states: Any, delta_weights: Any, hidden: Any, inputs: Any, buffers: Any, threads: int,
) -> None:  # fmt: skip
    """Takes `hidden` through `ops`, in place.

    `states` has the addresses of each recurrent state's two tensors, and `inputs` those of the layers' other inputs.
    """
    counters = np.empty(_DONE + 1, np.int64)
    counters[0] = counters[_DONE] = 0
    for _ in prange(threads):
        _work(
            pointer(counters), ops, norm_table, matmuls, factors, groups, plans, caches,
            recurrences, states, delta_weights, hidden, inputs, buffers, threads,
        )  # fmt: skip
