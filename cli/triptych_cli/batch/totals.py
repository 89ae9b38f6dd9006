"""What a batch's results add up to."""

from collections import Counter
from typing import Any

from triptych_cli.batch.output_file import Result

_SIDES = {"prompt_tokens": "in", "input_tokens": "in", "completion_tokens": "out", "output_tokens": "out"}
_INPUT_DETAILS = ("prompt_tokens_details", "input_tokens_details", "input_token_details")  # Chat, Responses, speech.
_INPUT_KINDS = ("text", "image", "audio", "video", "cached")


class Totals:
    """Counts of results and of their tokens, in any route's spelling."""

    def __init__(self) -> None:
        self.succeeded = 0
        self.failed = 0
        self._cut_off = 0
        self._tokens: Counter[str] = Counter()
        self._audio_s = 0.0

    def add(self, result: Result) -> None:
        response = _object(result, "response")
        if result.get("error") or response.get("status_code") != 200:
            self.failed += 1
            return
        self.succeeded += 1
        body = _object(response, "body")
        self._cut_off += _is_cut_off(body)
        usage = _object(body, "usage")
        self._audio_s += _number(usage, "seconds")
        for name, side in _SIDES.items():
            self._tokens[side] += int(_number(usage, name))
        for details in _INPUT_DETAILS:
            for kind in _INPUT_KINDS:
                self._tokens[kind] += int(_number(_object(usage, details), f"{kind}_tokens"))

    def summary(self, num_lines: int) -> str:
        outcomes = [f"{self.succeeded:,} succeeded", f"{self.failed:,} failed"]
        if self._cut_off:
            outcomes[0] += f" ({self._cut_off:,} cut off at the token limit)"
        if left := num_lines - self.succeeded - self.failed:
            outcomes.append(f"{left:,} still to do")
        kinds = ", ".join(f"{self._tokens[kind]:,} {kind}" for kind in _INPUT_KINDS if self._tokens[kind])
        tokens = f"{self._tokens['in']:,} tokens in{f' ({kinds})' if kinds else ''}, {self._tokens['out']:,} out"
        if self._audio_s:
            tokens += f", and {self._audio_s:,.0f} s of audio reported without tokens"
        return f"{num_lines:,} request{'' if num_lines == 1 else 's'}: {', '.join(outcomes)}\n{tokens}"


def _is_cut_off(body: dict[str, Any]) -> bool:
    match body:
        case {"choices": [*choices]}:
            return any(isinstance(choice, dict) and choice.get("finish_reason") == "length" for choice in choices)
    return body.get("status") == "incomplete"


def _object(parent: dict[str, Any], name: str) -> dict[str, Any]:
    return value if isinstance(value := parent.get(name), dict) else {}


def _number(parent: dict[str, Any], name: str) -> float:
    return value if isinstance(value := parent.get(name), int | float) else 0
