"""The reply to a text completion request."""

import codecs
from collections.abc import Sequence

from triptych.v1 import llm_pb2 as pb
from triptych_gateway.openai.choices.reply import ChoicesReply
from triptych_gateway.openai.completions.schema import CompletionRequest
from triptych_gateway.openai.logprobs import token_text
from triptych_gateway.openai.types import GenerateStream, Json


class CompletionReply(ChoicesReply):
    """Builds a text completion, with `n` choices for each prompt."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, streams: Sequence[GenerateStream], fetch_ms: float) -> None:
        super().__init__(body, streams, fetch_ms)
        self._echoes = [prompt if body.echo else "" for prompt in body.prompts for _ in range(self._n)]
        self._wants_logprobs = body.logprobs is not None
        self._offsets = [0 for _ in self._choices]
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in self._choices]

    def _choice_fields(self, index: int, deltas: Sequence[pb.Delta]) -> Json:
        text = self._echoes[index] + "".join(delta.text for delta in deltas)
        return {"text": text} | (self._logprobs(deltas) if self._wants_logprobs else {})

    def _first_chunk_fields(self, index: int) -> Json | None:
        return {"text": self._echoes[index]} if self._echoes[index] else None

    def _chunk_fields(self, delta: pb.Delta) -> Json:
        return {"text": delta.text} | (self._logprobs([delta]) if delta.logprobs else {})

    def _logprobs(self, deltas: Sequence[pb.Delta]) -> Json:
        """The log probabilities of one choice's deltas. Call it in order, since it advances the text offset."""
        index = deltas[0].index
        offsets = []
        positions = [position for delta in deltas for position in delta.logprobs]
        for position in positions:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].decode(position.chosen.text))
        table = {
            "tokens": [token_text(each.chosen) for each in positions],
            "token_logprobs": [each.chosen.logprob for each in positions],
            "top_logprobs": ({token_text(t): t.logprob for t in (*each.top, each.chosen)} for each in positions),
            "text_offset": offsets,
        }
        return {"logprobs": table}
