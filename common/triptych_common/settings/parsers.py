"""The parsers of settings. Each turns text into a value, or raises a ValueError that says what it expected."""

import json
import os
import re
from collections.abc import Callable
from typing import Any

from triptych_common.media import Size

ENDLESS = 1 << 60  # More bytes or pixels than there will ever be, yet within the 64 bits of protobuf and the system.
_LEAST_REQUEST_BYTES = 64  # A health check has to fit.
_PATH_SEGMENT = re.compile(r"(?:[\w.~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})+", re.ASCII)


def byte_size(text: str) -> int:
    """Parses a number of bytes, with an optional decimal (MB) or binary (MiB) unit."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise ValueError("expected a size such as 512MiB or 2GiB")
    number, prefix, binary = match.groups()
    return int(min(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "), ENDLESS))


def request_size(text: str) -> int:
    if byte_size(text) < _LEAST_REQUEST_BYTES:
        raise ValueError("no request is that small; expected a size such as 512MiB or 2GiB")
    return byte_size(text)


def token_count(text: str) -> int:
    """Parses a number of tokens as vLLM does: 8k is 8000 and 8K is 8192."""
    scale = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}.get(text[-1:])
    return whole(1)(str(int(float(text[:-1]) * scale)) if scale else text)


def context_size(text: str) -> int | None:
    """Parses a number of tokens. `auto` and -1 give None, which means the longest context that fits."""
    return None if text.lower() in ("auto", "-1") else token_count(text)


def whole(least: int, most: int | None = None) -> Callable[[str], int]:
    """A parser of integers from `least` to `most`, inclusive."""

    def parse(text: str) -> int:
        if not re.fullmatch(r"-?\d+(_\d+)*", text) or int(text) < least or (most is not None and int(text) > most):
            raise ValueError(f"expected a whole number from {least}" + (f" to {most}" if most else " up"))
        return int(text)

    return parse


def capped(parse: Callable[[str], int], most: int) -> Callable[[str], int]:
    """A parser of a limit that may be set as high as anyone likes, though all values from `most` up mean the same."""
    return lambda text: min(parse(text), most)


def positive(most: float) -> Callable[[str], float]:
    """A parser of numbers above 0 and at most `most`."""

    def parse(text: str) -> float:
        if not 0 < float(text) <= most:
            raise ValueError(f"expected a number above 0 and at most {most:g}")
        return float(text)

    return parse


def one_of(*choices: str, **aliases: str) -> Callable[[str], str]:
    """A parser that accepts only `choices`, and the `aliases` that stand for them."""

    def parse(text: str) -> str:
        if aliases.get(text, text) not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return aliases.get(text, text)

    return parse


def kv_cache_dtype(text: str) -> str:
    """vLLM has more types, of which these are the usual ones. `fp8` is its `fp8_e4m3`."""
    aliases = {"fp8_e4m3": "fp8", "half": "float16"} | dict.fromkeys(("", "none", "null", "{}", "[]"), "auto")
    return one_of("auto", "float16", "bfloat16", "fp8", **aliases)(text.lower())


def log_level(text: str) -> str:
    return one_of("debug", "info", "warning", "error", critical="error")(text.lower())


def names(text: str) -> tuple[str, ...]:
    """Parses a list separated by commas or spaces."""
    return tuple(text.replace(",", " ").split())


def addresses(text: str) -> tuple[str, ...]:
    matches = [re.fullmatch(r"(?:[^:/]+|\[.+\]):(\d{1,5})", address) for address in names(text)]
    if not matches or not all(match and 0 < int(match[1]) < 65536 for match in matches):
        raise ValueError("expected HOST:PORT, or several joined by commas")
    return names(text)


def keys(text: str) -> tuple[str, ...]:
    """Parses API keys separated by spaces."""
    if not text.split():  # An unset shell variable must not open the server.
        raise ValueError("expected a key")
    if not re.fullmatch(r"[!-~\s]+", text, re.ASCII):
        raise ValueError("expected printable ASCII, which is all that a header can carry")
    return tuple(text.split())


def one_key(text: str) -> tuple[str, ...]:
    if len(keys(text)) > 1:
        raise ValueError("expected one key")
    return keys(text)


def key_file(text: str) -> str:
    if not text.strip():  # An unset shell variable must not open the server.
        raise ValueError("expected a file")
    return os.path.expanduser(text)


def hub_token(text: str) -> str | None:
    """Parses a token. `true` and `false` give None, which means the one that the hub's client finds by itself."""
    return None if text.lower() in ("true", "false") else one_key(text)[0]


def parser_name(text: str) -> str | None:
    """Parses vLLM's name for a parser of thinking or of calls. The ways to write that there is none give None."""
    return None if text.lower() in ("", "none", "null") else text


def url_prefix(text: str) -> str:
    """Parses the path that stands before every route, into "" or "/prefix" with no slash at its end."""
    segments = [segment for segment in text.split("/") if segment]
    is_path = all(_PATH_SEGMENT.fullmatch(segment) and segment not in (".", "..") for segment in segments)
    if not is_path or "://" in text or text.startswith("//"):
        raise ValueError("expected the path of a URL, such as /llm, with no host, query or spaces")
    return "".join(f"/{segment}" for segment in segments)


def device_name(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise ValueError("expected auto, cpu, cuda or cuda:N")
    return text


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"expected a JSON object ({error})") from None
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object")
    return value


def json_names(text: str) -> tuple[str, ...]:
    """Parses a JSON list of strings, as vLLM takes it, or a list as `names` does."""
    if not text.lstrip().startswith("["):
        return names(text)
    if not all(isinstance(name, str) for name in json.loads(text)):
        raise ValueError("expected a list of strings")
    return tuple(json.loads(text))


def media_limits(text: str) -> dict[str, int]:
    """Parses the most items of each modality, in either of vLLM's spellings: {"image": 4} or image=4."""
    limits = json_object(text) if "=" not in text else dict(pair.partition("=")[::2] for pair in names(text))
    counts = {kind: n.get("count") if isinstance(n, dict) else n for kind, n in limits.items()}
    return {one_of("image", "audio", "video")(kind): whole(0)(str(n)) for kind, n in counts.items() if n is not None}


def block_size(text: str) -> int:
    if whole(1)(text) % 16:
        raise ValueError("expected a multiple of 16")
    return int(text)


def image_size(text: str) -> Size:
    if not (match := re.fullmatch(r"([1-9]\d{0,6})[x×]([1-9]\d{0,6})", text.strip().lower(), re.ASCII)):
        raise ValueError("expected a size such as 1280x720")
    return Size(int(match[1]), int(match[2]))


def metrics_prefix(text: str) -> str:
    if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*:?", text):
        raise ValueError("expected a name such as vllm")
    return text.removesuffix(":")
