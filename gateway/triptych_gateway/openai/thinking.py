"""The tokens of a choice's thinking, told from those of its answer."""

from collections.abc import Sequence

from triptych.v1 import llm_pb2 as pb


class ThinkingCounter:
    """Follows the deltas of one choice, whose first tokens are its thinking."""

    def __init__(self) -> None:
        self._num_tokens = 0

    def answer_logprobs(self, delta: pb.Delta) -> Sequence[pb.TokenLogprobs]:
        """Those of the choice's next delta that are not the thinking's."""
        num_thought = max(0, delta.reasoning_tokens - self._num_tokens)
        self._num_tokens += len(delta.token_ids)
        return delta.logprobs[num_thought:]
