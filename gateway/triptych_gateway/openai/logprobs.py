"""Tokens and their log probabilities as JSON."""

from collections.abc import Iterator
from dataclasses import dataclass

from triptych.v1 import llm_pb2 as pb
from triptych_gateway.openai.types import Json


def token_text(token: pb.Logprob) -> str:
    """A token's text. Bytes that are only part of a character appear as backslash escapes."""
    return token.text.decode(errors="backslashreplace")


@dataclass(frozen=True)
class LogprobsArray:
    """The positions' entries in the chat format: for each, the chosen token and the most likely ones.

    As dicts they would take many times the memory, so `json_pieces` makes each one only as it writes it.
    """

    positions: list[pb.TokenLogprobs]

    def __iter__(self) -> Iterator[Json]:
        for position in self.positions:
            yield _token_json(position.chosen) | {"top_logprobs": list(map(_token_json, position.top))}


def _token_json(token: pb.Logprob) -> Json:
    return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.text)}
