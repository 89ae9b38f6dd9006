"""Checks a pattern's size, and restates the lookaheads with which validators begin theirs."""

import re

MAX_CHARS = 8192
MAX_OPTIONAL_PARTS = 1000  # llguidance takes quadratic time over a run of them, within one token's mask.

_ATOM = r"\\[pPxu]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]"  # An escape or a class.
_TOKEN = re.compile(rf"{_ATOM}|\(\?[:=!]?|\{{0?,\d*\}}|.", re.DOTALL)
_CHAR = r"(?:\\[^\w]|\\[sdw]|[\w ,;:/@#%=_-])"  # It means the same in a class.
_CHARS = rf"(?:(?P<char>{_CHAR})|\[(?!\^)(?P<chars>(?:\\.|[^\[\]\\])+)\])"

# What a negative lookahead at the start forbids, and a pattern that a string must then contain. X is the characters.
_COMPLEMENTS = (
    (re.compile(rf"\^?{_CHARS}"), "^(?:[^X]|$)"),
    (re.compile(rf"\^?{_CHARS}\*\$"), "[^X]"),
    (re.compile(rf"\.\*{_CHARS}"), "^[^X]*$"),
    (re.compile(rf"\.\*(?P<char>{_CHAR})(?P=char)"), "^[^X]*(?:[X][^X]+)*[X]?$"),
)


def size_problem(pattern: str) -> str | None:
    """What is wrong with a pattern that is over a limit."""
    if len(pattern) > MAX_CHARS:
        return f"has over {MAX_CHARS} characters"
    tokens = _TOKEN.findall(pattern)
    if sum(token in ("?", "*") or token.startswith(("{0,", "{,")) for token in tokens) > MAX_OPTIONAL_PARTS:
        return f"is too complex: it has over {MAX_OPTIONAL_PARTS} optional parts"
    return None


def without_lookaheads(pattern: str) -> list[str]:
    """Patterns that a string must all contain to match this one. It comes back as it is if it cannot be split."""
    if not pattern.startswith(("^(?=", "^(?!")):
        return [pattern]
    parts = _top_level_parts(pattern[1:])
    if "|" in parts:
        return [pattern]
    conditions = []
    while parts and (condition := _condition(parts[0])):
        conditions.append(condition)
        del parts[0]
    return ["^" + "".join(parts), *conditions]


def _top_level_parts(pattern: str) -> list[str]:
    """The tokens, with each group as one."""
    parts: list[str] = []
    depth = 0
    for token in _TOKEN.findall(pattern):
        if depth:
            parts[-1] += token
        else:
            parts.append(token)
        depth += token.startswith("(") - (token == ")")
    return parts


def _condition(group: str) -> str | None:
    """A pattern that says what a lookahead at the start says."""
    opener, body = group[:3], group[3:-1]
    if opener == "(?=":
        return f"^(?:{body})" if "|" in _top_level_parts(body) else f"^{body.removeprefix('^')}"
    if opener == "(?!":
        for forbidden, complement in _COMPLEMENTS:
            if found := forbidden.fullmatch(body):
                return complement.replace("X", found["char"] or found["chars"])
    return None
