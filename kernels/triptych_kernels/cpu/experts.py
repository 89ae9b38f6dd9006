"""A layer's experts in one native call, and the choice of each token's experts.

A *choice* is one of a token's experts. The choices are sorted by expert, so that each expert multiplies all its rows
at once, with the tasks of `matmul`. A token's sum then runs in the order of its own choices, whatever its batch is.
"""

import math
from typing import Any

import numpy as np
from numba import prange

from triptych_kernels.cpu import matmul
from triptych_kernels.cpu.simd import Pointer, at, ceil_div, pointer
from triptych_kernels.cpu.target import helper, kernel
from triptych_kernels.cpu.tasks import count, wait_for

_TOKENS_PER_TASK = 8
_TASKS_PER_THREAD = 8  # At least, in each of the two matmuls. With fewer, threads would wait long for the last one.
_THREADED_TOKENS = 32
_DONE = 16  # Where the second counter is, on a cache line of its own.


@helper
def _route_token(logits: Any, normalize: bool, expert_ids: Any, weights: Any) -> None:
    """Keeps the best so far in order. Ties go to the first expert, and NaNs still give experts that exist."""
    top_k = len(expert_ids)
    for expert in range(len(logits)):
        place = min(expert, top_k)
        while place > 0 and logits[expert] > logits[expert_ids[place - 1]]:
            if place < top_k:
                expert_ids[place] = expert_ids[place - 1]
            place -= 1
        if place < top_k:
            expert_ids[place] = expert
    best = logits[expert_ids[0]]
    total = 0.0
    for i in range(top_k if normalize else len(logits)):
        total += math.exp(logits[expert_ids[i] if normalize else i] - best)
    for i in range(top_k):
        weights[i] = math.exp(logits[expert_ids[i]] - best) / total


@kernel
def route(logits: Any, normalize: bool, expert_ids: Any, weights: Any) -> None:
    if len(logits) < _THREADED_TOKENS:
        for token in range(len(logits)):
            _route_token(logits[token], normalize, expert_ids[token], weights[token])
    else:
        for token in prange(len(logits)):
            _route_token(logits[token], normalize, expert_ids[token], weights[token])


@helper
def _sort(expert_ids: Any, ends: Any, rows: Any) -> int:
    """Gives each choice its row, and each expert the end of its rows. Returns how many experts have any, or -1."""
    for expert in range(len(ends)):
        ends[expert] = 0
    for expert in expert_ids.flat:
        if not 0 <= expert < len(ends):
            return -1
        ends[expert] += 1
    start = chosen = 0
    for expert in range(len(ends)):
        chosen += ends[expert] > 0
        ends[expert], start = start, start + ends[expert]
    for token in range(len(rows)):
        for choice in range(rows.shape[1]):
            rows[token, choice] = ends[expert_ids[token, choice]]
            ends[expert_ids[token, choice]] += 1
    return chosen


@helper
def _spread(x: Any, token: int, rows: Any, wide: Any) -> None:
    for row in rows[token]:
        for i in range(x.shape[1]):
            wide[row, i] = x[token, i]


@helper
def _combine(wide: Any, token: int, rows: Any, weights: Any, out: Any, add: int) -> None:
    """The sum gathers in the row of the token's first choice."""
    total = wide[rows[token, 0]]
    for choice in range(rows.shape[1]):
        row = wide[rows[token, choice]]
        weight = weights[token, choice]
        for i in range(len(total)):
            total[i] = total[i] + row[i] * weight if choice else row[i] * weight
    for i in range(len(total)):
        out[token, i] = out[token, i] + total[i] if add else total[i]


@helper
def _next_task(counters: Pointer) -> int:
    count(at(counters, _DONE))
    return count(counters)


@helper
def _work(
    counters: Pointer, matmuls: Any, ends: Any, rows: Any, weights: Any, x: Any, wide: Any, inner: Any, out: Any,
    add: int, splits: int,
) -> None:  # fmt: skip
    """One thread's loop. The tasks of all four stages are numbered in one sequence, as in `fused_loop`."""
    number = count(counters)
    token_tasks = end = ceil_div(len(x), _TOKENS_PER_TASK)
    while number < end:
        for token in range(number * _TOKENS_PER_TASK, min(len(x), (number + 1) * _TOKENS_PER_TASK)):
            _spread(x, token, rows, wide)
        number = _next_task(counters)

    for stage in range(2):
        source, target = (inner, wide) if stage else (wide, inner)
        earlier_tasks = end
        for expert in range(len(ends)):
            start = ends[expert - 1] if expert else 0
            height = ends[expert] - start
            if not height:
                continue
            weight = matmuls[stage, expert]
            first, end = end, end + matmul.task_count(weight, height, splits)
            while number < end:
                wait_for(at(counters, _DONE), earlier_tasks)
                own_source = at(pointer(source), start * source.shape[1])
                own_target = at(pointer(target), start * target.shape[1])
                matmul.run_task(number - first, weight, own_source, height, own_target, 0, splits)
                number = _next_task(counters)

    while number < end + token_tasks:
        wait_for(at(counters, _DONE), end)
        first_token = (number - end) * _TOKENS_PER_TASK
        for token in range(first_token, min(len(x), first_token + _TOKENS_PER_TASK)):
            _combine(wide, token, rows, weights, out, add)
        number = _next_task(counters)


@kernel
def run(
    matmuls: Any, expert_ids: Any, weights: Any, x: Any, wide: Any, inner: Any, out: Any, add: int, threads: int
) -> bool:
    """out (+)= the weighted sum of each token's experts. False, with nothing done, if one of those does not exist.

    `matmuls` is [2, experts]: gate and up, and then down. `wide` and `inner` are scratch, with a row for each choice.
    """
    ends = np.empty(matmuls.shape[1], np.int64)
    rows = np.empty(expert_ids.shape, np.int64)
    chosen = _sort(expert_ids, ends, rows)
    if chosen < 0:
        return False
    splits = ceil_div(_TASKS_PER_THREAD * threads, max(1, chosen))
    counters = np.empty(_DONE + 1, np.int64)
    counters[0] = counters[_DONE] = 0
    for _ in prange(threads):
        _work(pointer(counters), matmuls, ends, rows, weights, x, wide, inner, out, add, splits)
    return True
