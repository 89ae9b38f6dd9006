"""The tasks of a mixture of experts: three `NativeOp`s, which route, group and multiply.

A *choice* is one of a token's experts. The choices are sorted by expert, so that each expert multiplies all its rows
at once, with the tasks of `matmul`. A token's sum then runs in the order of its own choices, whatever its batch is.

- A routing has for each token its experts and then their weights. Like the rows below, those are whole floats.
- A workspace has four parts in turn, each with an entry for every choice: its row, its weight, and by row the
  expert's input, which its output replaces, and its inner activations.
"""

import math
from typing import Any

import numpy as np

from triptych_kernels.cpu import matmul
from triptych_kernels.cpu.simd import Pointer, at, ceil_div, longs_at, record_reader
from triptych_kernels.cpu.target import helper
from triptych_kernels.cpu.tasks import TOKENS_PER_TASK, count, task_tokens, wait_for

ROUTER = np.dtype([(name, np.int64) for name in ("experts", "top_k", "normalize")])
LAYER = np.dtype([(name, np.int64) for name in ("matmuls", "state", "experts", "top_k", "width", "inner", "threads")])
"""The first two are addresses: of `matmul.MATMUL` [2, experts], for gate and up and then for down, and of the state."""

# A call's state, in int64s. The counters of tasks taken and done have a cache line each.
_TAKEN, _DONE, _SPLITS, BOUNDS = 0, 16, 32, 33  # Expert i has the rows from BOUNDS + i to BOUNDS + i + 1.

_TASKS_PER_THREAD = 8  # At least, in each of the two matmuls. With fewer, threads would wait long for the last one.

_matmul_at = record_reader(matmul.MATMUL)


@helper
def _choose(logits: Pointer, experts: int, top_k: int, chosen: Pointer) -> None:
    """Keeps the best so far in order. Ties go to the first expert, and NaNs still give experts that exist."""
    for expert in range(experts):
        place = min(expert, top_k)
        while place > 0 and logits[expert] > logits[int(chosen[place - 1])]:
            if place < top_k:
                chosen[place] = chosen[place - 1]
            place -= 1
        if place < top_k:
            chosen[place] = expert


def route(task: int, router: Any, logits: Pointer, _: Pointer, routing: Pointer, tokens: int, add: int) -> None:
    top_k = router.top_k
    for token in task_tokens(task, tokens):
        scores = at(logits, token * router.experts)
        chosen = at(routing, token * 2 * top_k)
        _choose(scores, router.experts, top_k, chosen)
        best = scores[int(chosen[0])]
        total = 0.0
        for i in range(top_k if router.normalize else router.experts):
            total += math.exp(scores[int(chosen[i]) if router.normalize else i] - best)
        for i in range(top_k):
            chosen[top_k + i] = math.exp(scores[int(chosen[i])] - best) / total


def group(task: int, layer: Any, routing: Pointer, _: Pointer, workspace: Pointer, tokens: int, add: int) -> None:
    """The one task of a counting sort, which also readies the state for `multiply`."""
    top_k = layer.top_k
    state = longs_at(layer.state)
    ends = at(state, BOUNDS + 1)
    for expert in range(layer.experts):
        ends[expert] = 0
    for token in range(tokens):
        for i in range(top_k):
            ends[int(routing[token * 2 * top_k + i])] += 1
    start = num_chosen = 0
    for expert in range(layer.experts):
        height = ends[expert]
        ends[expert] = start
        start += height
        num_chosen += height > 0
    for token in range(tokens):
        for i in range(top_k):
            expert = int(routing[token * 2 * top_k + i])
            workspace[token * top_k + i] = ends[expert]
            workspace[(tokens + token) * top_k + i] = routing[(2 * token + 1) * top_k + i]
            ends[expert] += 1
    state[_TAKEN] = state[_DONE] = 0
    state[_SPLITS] = ceil_div(_TASKS_PER_THREAD * layer.threads, max(1, num_chosen))


@helper
def _spread(x: Pointer, layer: Any, rows: Pointer, wide: Pointer) -> None:
    width = layer.width
    for choice in range(layer.top_k):
        row = at(wide, int(rows[choice]) * width)
        for i in range(width):
            row[i] = x[i]


@helper
def _combine(wide: Pointer, layer: Any, rows: Pointer, weights: Pointer, out: Pointer, add: int) -> None:
    """The sum gathers in the row of the token's first choice."""
    width = layer.width
    total = at(wide, int(rows[0]) * width)
    for choice in range(layer.top_k):
        row = at(wide, int(rows[choice]) * width)
        weight = weights[choice]
        for i in range(width):
            total[i] = total[i] + row[i] * weight if choice else total[i] * weight
    for i in range(width):
        out[i] = out[i] + total[i] if add else total[i]


@helper
def _next_task(state: Pointer) -> int:
    count(at(state, _DONE))
    return count(at(state, _TAKEN))


def multiply(thread: int, layer: Any, x: Pointer, workspace: Pointer, out: Pointer, tokens: int, add: int) -> None:
    """One thread's loop. The tasks of its four stages are numbered in one sequence, as in `fused_loop`."""
    state = longs_at(layer.state)
    choices = tokens * layer.top_k
    wide = at(workspace, 2 * choices)
    inner = at(wide, choices * layer.width)
    number = count(at(state, _TAKEN))
    token_tasks = end = ceil_div(tokens, TOKENS_PER_TASK)
    while number < end:
        for token in task_tokens(number, tokens):
            _spread(at(x, token * layer.width), layer, at(workspace, token * layer.top_k), wide)
        number = _next_task(state)

    for stage in range(2):
        earlier_tasks = end
        for expert in range(layer.experts):
            start = state[BOUNDS + expert]
            height = state[BOUNDS + expert + 1] - start
            if not height:
                continue
            weight = _matmul_at(layer.matmuls, stage * layer.experts + expert)
            source = at(inner if stage else wide, start * weight.inputs)
            target = at(wide if stage else inner, start * weight.outputs)
            first = end
            end += matmul.task_count(weight, height, state[_SPLITS])
            while number < end:
                wait_for(at(state, _DONE), earlier_tasks)
                matmul.run_task(number - first, weight, source, height, target, 0, state[_SPLITS])
                number = _next_task(state)

    while number < end + token_tasks:
        wait_for(at(state, _DONE), end)
        for token in task_tokens(number - end, tokens):
            rows = at(workspace, token * layer.top_k)
            _combine(wide, layer, rows, at(rows, choices), at(out, token * layer.width), add)
        number = _next_task(state)
