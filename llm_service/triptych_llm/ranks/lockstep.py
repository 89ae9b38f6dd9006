"""The ranks' model runners, which do the same things in the same order."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from triptych_llm.ranks.group import Group
from triptych_llm.ranks.steps import Step, StepReader, StepWriter, with_embeddings
from triptych_llm.ranks.watch import Watch
from triptych_llm.worker.cuda_graphs import Work
from triptych_llm.worker.model_runner import ChunkInput, ModelRunner
from triptych_llm.worker.protocol import Alignment

_PATIENCE = 0.25  # The part of --peer-timeout for which a rank that has failed waits for the others to fail too.


class LeadRunner(ModelRunner):
    """Rank 0's model runner, whose calls the other ranks repeat. The worker uses it like any other.

    A call that returns or raises leaves the ranks in step, so the worker may try a failed step's chunks again. A call
    that fails on only some ranks does neither: it ends the replica.
    """

    def __init__(self, *as_for_any_runner: Any, group: Group, watch: Watch, **options: Any) -> None:
        super().__init__(*as_for_any_runner, **options)
        self._group = group
        self._watch = watch
        self._writer = StepWriter()

    def hidden_states(self, inputs: Sequence[ChunkInput]) -> Tensor:
        with self._computing("hidden_states", inputs) as own:
            return super().hidden_states(own)

    def align(self, each: ChunkInput, alignment: Alignment) -> Tensor:
        with self._computing("align", [each], alignment) as (own,):
            return super().align(own, alignment)

    def logits(self, hidden: Tensor, adapters: Sequence[int]) -> Tensor:
        with _together(self._group, self._watch):
            self._tell("logits", [hidden], adapters)
            return super().logits(hidden, adapters)

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        with _together(self._group, self._watch):
            self._tell("copy_blocks", [], copies)
            super().copy_blocks(copies)

    def clear_blocks(self, blocks: Sequence[int], state_slots: Sequence[int]) -> None:
        with _together(self._group, self._watch):
            self._tell("clear_blocks", [], blocks, state_slots)
            super().clear_blocks(blocks, state_slots)

    def share_cores(self, sharing: bool) -> None:
        with _together(self._group, self._watch):
            self._tell("share_cores", [], sharing)
            super().share_cores(sharing)

    @contextlib.contextmanager
    def _computing(self, method: str, inputs: Sequence[ChunkInput], *arguments: Any) -> Iterator[list[ChunkInput]]:
        """A call that takes chunks. It gives them with their embeddings on the device, as the other ranks have them."""
        media = [piece for each in inputs for piece in each.own_media()]
        embeddings = self._upload_embeddings(media) if media else None
        drawn = next((each.pending.drawn for each in inputs if each.pending), None)
        with _together(self._group, self._watch):
            step = self._writer.write(inputs)
            self._tell(method, [embeddings, drawn], step, *arguments)
            yield with_embeddings(inputs, step, embeddings)

    def _tell(self, method: str, tensors: Sequence[Tensor | None], *arguments: Any) -> None:
        """`tensors` go from card to card. Each has token ids, or rows of the kernels' type."""
        kinds = [None if each is None else (tuple(each.shape), each.is_floating_point()) for each in tensors]
        self._group.send((method, kinds, arguments))
        for each in tensors:
            if each is not None:
                self._group.broadcast(each.contiguous())


def follow(runner: ModelRunner, group: Group, watch: Watch) -> NoReturn:
    """Repeats each call of rank 0's LeadRunner, and sleeps between them."""
    reader = StepReader()
    kernels = runner.decoder.kernels
    calls: dict[str, Callable[..., object]] = {
        "hidden_states": lambda rows, drawn, step: runner.hidden_states(reader.read(Step(*step), rows, drawn)),
        "align": lambda rows, _, step, wanted: runner.align(reader.read(Step(*step), rows)[0], Alignment(*wanted)),
        "logits": runner.logits,
        "copy_blocks": runner.copy_blocks,
        "clear_blocks": runner.clear_blocks,
        "share_cores": runner.share_cores,
    }

    def receive(shape: Sequence[int], is_float: bool) -> Tensor:
        dtype = kernels.dtype if is_float else torch.int64
        return group.broadcast(torch.empty(shape, dtype=dtype, device=kernels.device))

    while True:
        method, kinds, arguments = group.receive()
        with contextlib.suppress(Exception), _together(group, watch):  # Rank 0 has failed too, and deals with it.
            calls[method](*(receive(*kind) if kind else None for kind in kinds), *arguments)


@contextlib.contextmanager
def _together(group: Group, watch: Watch) -> Iterator[None]:
    """One call, which every rank makes. An error gets out only if all have one at the same place, as with no memory."""
    try:
        with group.progress.step():
            yield
    except Exception as error:
        if not group.all_failed_here(watch.timeout_s * _PATIENCE):
            watch.fail(error)
        raise


def on_all_ranks_or_none(record: Callable[[Work], Work], group: Group) -> Callable[[Work], Work]:
    """A recorder of CUDA graphs that fails on every rank if it fails on one.

    NCCL needs a collective to be replayed by all ranks or launched by all. Recording runs none, so they stay in step.
    """

    def record_together(work: Work) -> Work:
        try:
            replay = record(work)
        except RuntimeError:
            group.least(False)
            raise
        if not group.least(True):
            raise RuntimeError("another rank could not record the step")
        return replay

    return record_together
