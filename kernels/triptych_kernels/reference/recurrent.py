"""Gated DeltaNet in plain PyTorch, in float32. All decodes go at once, and each prefill in chunks."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triptych_kernels.recurrent import L2_EPS, NO_SLOT, DeltaHeads, DeltaWeights, RecurrentState, StateBatch

_CHUNK = 64


def new_state(slots: int, heads: DeltaHeads, device: torch.device) -> RecurrentState:
    conv = torch.empty(slots, heads.conv_size - 1, heads.conv_width, device=device, dtype=torch.float32)
    return RecurrentState(conv, conv.new_empty(slots, heads.value, heads.key_dim, heads.value_dim))


class ReferenceRecurrence:
    """A step's `RecurrentPlan`."""

    def __init__(self, batch: StateBatch, heads: DeltaHeads, device: torch.device) -> None:
        counts = np.diff(batch.query_starts)
        groups = [np.flatnonzero(counts == 1), *np.flatnonzero(counts > 1)[:, None]]
        self._groups = [_Group(batch, members, device) for members in groups if len(members)]
        self._heads = heads

    def __call__(self, projected: Tensor, weights: DeltaWeights, state: RecurrentState) -> Tensor:
        out = projected.new_empty(len(projected), self._heads.value_width)
        for group in self._groups:
            out[group.rows] = self._run(group, projected[group.rows].float(), weights, state).to(out.dtype)
        return out

    def _run(self, group: "_Group", projected: Tensor, weights: DeltaWeights, state: RecurrentState) -> Tensor:
        """Takes and gives [sequences, tokens, width]."""
        heads = self._heads
        tokens = projected.shape[1]
        inputs, z, b, a = projected.split_with_sizes([heads.conv_width, heads.value_width, heads.value, heads.value], 2)

        inputs = torch.cat([group.read(state.conv), inputs], dim=1)
        group.write(state.conv, inputs[:, tokens:])
        convolved = functional.silu((inputs.unfold(1, heads.conv_size, 1) * weights.conv.T).sum(-1))
        q, k, v = convolved.split_with_sizes([heads.key_width, heads.key_width, heads.value_width], 2)

        queries = self._unit_heads(q) * heads.key_dim**-0.5
        keys = self._unit_heads(k)
        values = v.unflatten(2, (heads.value, -1)).transpose(1, 2)
        betas = b.sigmoid().mT[..., None]
        log_decays = (-weights.rates * functional.softplus(a + weights.dt_bias)).mT[..., None]
        rule = _one_token if tokens == 1 else _in_chunks
        read, matrices = rule(queries, keys, values, betas, log_decays, group.read(state.matrices))
        group.write(state.matrices, matrices)

        normed = functional.rms_norm(read, [heads.value_dim], weights.norm, weights.eps)
        return normed.transpose(1, 2).flatten(2) * functional.silu(z)

    def _unit_heads(self, x: Tensor) -> Tensor:
        """Queries or keys of unit length, as [sequences, value heads, tokens, key_dim]."""
        x = x.unflatten(2, (self._heads.key, -1)).transpose(1, 2)
        unit = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)
        return unit.repeat_interleave(self._heads.group, dim=1)


class _Group:
    """Sequences of a batch that have equally many tokens."""

    def __init__(self, batch: StateBatch, members: np.ndarray, device: torch.device) -> None:
        starts = batch.query_starts[members]
        tokens = batch.query_starts[members[0] + 1] - starts[0]
        read_slots = batch.read_slots[members]
        write_slots = batch.write_slots[members]
        self.rows = torch.tensor(starts[:, None] + np.arange(tokens), device=device)
        self._read_slots = torch.tensor(read_slots, device=device)
        self._fresh = torch.tensor(np.flatnonzero(read_slots == NO_SLOT), device=device)
        self._kept = torch.tensor(np.flatnonzero(write_slots != NO_SLOT), device=device)
        self._write_slots = torch.tensor(write_slots[write_slots != NO_SLOT], device=device)

    def read(self, slots: Tensor) -> Tensor:
        return slots[self._read_slots].index_fill_(0, self._fresh, 0)

    def write(self, slots: Tensor, states: Tensor) -> None:
        slots[self._write_slots] = states[self._kept]


def _one_token(
    queries: Tensor, keys: Tensor, values: Tensor, betas: Tensor, log_decays: Tensor, matrices: Tensor
) -> tuple[Tensor, Tensor]:
    """The delta rule as it is defined, on [sequences, heads, 1, ...]. Gives what the queries read, and the matrices."""
    matrices = matrices * log_decays.exp()
    matrices = torch.addcmul(matrices, keys.mT, betas * (values - keys @ matrices))
    return queries @ matrices, matrices


def _in_chunks(
    queries: Tensor, keys: Tensor, values: Tensor, betas: Tensor, log_decays: Tensor, matrices: Tensor
) -> tuple[Tensor, Tensor]:
    """The same for many tokens, in the WY form: a chunk's updates solve a triangular system, and the rest is matmuls.

    Only what depends on the matrices is done chunk after chunk.
    """
    tokens = queries.shape[2]
    queries, keys, values, betas, log_decays = map(_chunks, (queries, keys, values, betas, log_decays))
    # Each stretch is summed by itself. A difference of running sums would lose small decays that follow a large one.
    between = log_decays.expand(*log_decays.shape[:-1], _CHUNK).tril(-1).cumsum(-2).exp().tril()
    since_start = log_decays.cumsum(-2).exp()
    system = betas * (keys @ keys.mT) * between
    solved = torch.linalg.solve_triangular(
        system, betas * torch.cat([values, keys * since_start], -1), upper=False, unitriangular=True
    )
    updates_from_zero, recall = solved.split_with_sizes([values.shape[-1], keys.shape[-1]], -1)
    scores = (queries @ keys.mT) * between
    queries = queries * since_start
    keys_at_end = keys.mT * between[..., -1:, :]

    read = []
    for chunk in range(len(queries)):
        updates = updates_from_zero[chunk] - recall[chunk] @ matrices
        read.append(queries[chunk] @ matrices + scores[chunk] @ updates)
        matrices = matrices * since_start[chunk, ..., -1:, :] + keys_at_end[chunk] @ updates
    return torch.cat(read, dim=2)[:, :, :tokens], matrices


def _chunks(x: Tensor) -> Tensor:
    """[chunks, sequences, heads, _CHUNK, ...]. The padding is tokens that change nothing."""
    return functional.pad(x, (0, 0, 0, -x.shape[2] % _CHUNK)).unflatten(2, (-1, _CHUNK)).movedim(2, 0)
