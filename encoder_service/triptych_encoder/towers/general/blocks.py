"""The repeated blocks of a transformers encoder, between which a run can be watched and stopped."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from triptych_encoder.towers.base import Abandoned


class Blocks:
    """The members of a model's outermost module lists. Use it on the tower's thread alone."""

    def __init__(self, model: nn.Module) -> None:
        self._lists = list(_module_lists(model))
        self.count = max(map(len, self._lists), default=1)
        self.input_bytes = 0  # The most that a block was given in the last `trial`.

    @contextlib.contextmanager
    def while_wanted(self, wanted: Callable[[], bool]) -> Iterator[None]:
        """Within this, each block first calls `wanted`, and raises Abandoned if that returns false."""

        def check(block: nn.Module, arguments: Any) -> None:
            if not wanted():
                raise Abandoned

        with contextlib.ExitStack() as hooks:
            for block in (block for blocks in self._lists for block in blocks):
                hooks.enter_context(block.register_forward_pre_hook(check))
            yield

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Within this, blocks that are built alike repeat the first one's output, so a run is quick but wrong."""
        outputs: dict[tuple[int, str], Any] = {}

        def once(kind: tuple[int, str], forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            if kind not in outputs:
                x = next(each for each in (*arguments, *options.values()) if isinstance(each, Tensor))
                self.input_bytes = max(self.input_bytes, x.nbytes)
                outputs[kind] = forward(*arguments, **options)
            return outputs[kind]

        self.input_bytes = 0
        with contextlib.ExitStack() as undo:
            for number, blocks in enumerate(self._lists):
                for block in blocks:
                    undo.callback(setattr, block, "forward", block.forward)
                    block.forward = functools.partial(once, (number, repr(block)), block.forward)
            yield


def _module_lists(module: nn.Module) -> Iterator[nn.ModuleList]:
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _module_lists(child)
