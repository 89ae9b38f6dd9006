"""How much of a mixture of experts a step reads."""

from typing import Any, NamedTuple


class ExpertChoice(NamedTuple):
    """Each token takes a few of a layer's experts. By default there is one, as for any other matrix."""

    num_experts: int = 1
    per_token: int = 1

    @classmethod
    def of(cls, text_config: Any) -> "ExpertChoice":
        count = getattr(text_config, "num_experts", None)
        per_token = getattr(text_config, "num_experts_per_tok", None) or getattr(text_config, "top_k_experts", None)
        return cls(count, per_token) if count and per_token else DENSE

    def share_read(self, num_tokens: float) -> float:
        """Of the experts' weights in a step, if tokens choose at random. Real ones have favourites, and read less."""
        return float(1 - (1 - self.per_token / self.num_experts) ** num_tokens)


DENSE = ExpertChoice()
