"""Tokens and their log probabilities as JSON."""

from triptych.v1 import llm_pb2 as pb
from triptych_gateway.openai.types import Json


def token_text(token: pb.Logprob) -> str:
    """A token's text. Bytes that are only part of a character appear as backslash escapes."""
    return token.text.decode(errors="backslashreplace")


def logprobs_json(position: pb.TokenLogprobs) -> Json:
    """One position's entry in the chat format: the chosen token, and the most likely ones."""

    def entry(token: pb.Logprob) -> Json:
        return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.text)}

    return entry(position.chosen) | {"top_logprobs": list(map(entry, position.top))}
