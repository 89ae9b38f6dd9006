"""Embedding tables."""

from torch import Tensor

from triptych_llm.layers.scope import Scope


class Embedding:
    """A table that stays in the checkpoint's type. A lookup widens only what it reads."""

    def __init__(self, module: Scope) -> None:
        self._table = module.tensor("weight").to(module.kernels.device, copy=True)
        self._dtype = module.kernels.dtype
        self.num_embeddings, self.width = self._table.shape

    def __call__(self, ids: Tensor) -> Tensor:
        return self._table.index_select(0, ids).to(self._dtype)
