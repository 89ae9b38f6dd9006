"""The meaning of --speculative-config, which has vLLM's keys."""

from typing import Any, NamedTuple

_NGRAM_METHODS = ("ngram", "ngram_gpu", "[ngram]")
_MAX_SIZE = 1024


class NgramConfig(NamedTuple):
    """How drafts are taken from a request's own text."""

    num_speculative_tokens: int = 5
    prompt_lookup_min: int = 3
    prompt_lookup_max: int = 8

    @classmethod
    def of(cls, config: dict[str, Any] | None) -> "NgramConfig | None":
        """None unless the method is n-grams. One bound of the look-up, given alone, is also the other."""
        if not config or not _is_ngram(config):
            return None
        given = {key: config[key] for key in cls._fields if config.get(key) is not None}
        for key, value in given.items():
            if type(value) is not int or not 1 <= value <= _MAX_SIZE:
                raise ValueError(f"{key} must be a whole number from 1 to {_MAX_SIZE}")
        if bound := given.get("prompt_lookup_min") or given.get("prompt_lookup_max"):
            given = {"prompt_lookup_min": bound, "prompt_lookup_max": bound} | given
        result = cls(**given)
        if result.prompt_lookup_min > result.prompt_lookup_max:
            raise ValueError("prompt_lookup_min must be at most prompt_lookup_max")
        return result


def what_is_ignored(config: dict[str, Any]) -> str:
    """The end of a sentence about the flag, or empty if all of it holds. Raises ValueError for a bad value."""
    if not NgramConfig.of(config):
        advice = 'the only method is {"method": "ngram"}, and the answers are the same without another'
        return f"is ignored: {advice}" if config else ""
    unused = sorted(config.keys() - {"method", "model", *NgramConfig._fields})
    return f"ignores {', '.join(unused)}; it takes method, {', '.join(NgramConfig._fields)}" if unused else ""


def _is_ngram(config: dict[str, Any]) -> bool:
    """Older launch lines name the method as the draft model."""
    return (config.get("method") or config.get("model")) in _NGRAM_METHODS
