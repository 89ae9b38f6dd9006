"""Checks a pattern's size, and restates its anchors and the lookaheads with which validators begin theirs."""

import itertools
import re

import llguidance

MAX_CHARS = 8192
MAX_OPTIONAL_PARTS = 1000  # llguidance takes quadratic time over a run of them, within one token's mask.

_ATOM = r"\\[pPxu]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]"  # An escape or a class.
_TOKEN = re.compile(rf"{_ATOM}|\(\?[:=!]?|\{{0?,\d*\}}|.", re.DOTALL)
_GROUP = re.compile(r"\((?:\?:|(?!\?))(.*)\)", re.DOTALL)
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


def search_lexeme(pattern: str) -> str:
    """A lexeme for the texts that contain a match, which is what a schema's pattern asks for."""
    whole = _open_ended(_open_ended(pattern, "^", 0), "$", -1)
    return f"/{llguidance.regex_to_lark(whole, use_ascii='dw') or '(?:)'}/"


def _open_ended(pattern: str, anchor: str, end: int) -> str:
    """Lets any text stand at one end of each alternative, unless the anchor does, which is removed."""
    alternatives: list[list[str]] = [[]]
    for part in _top_level_parts(pattern):
        if part == "|":
            alternatives.append([])
        else:
            alternatives[-1].append(part)
    for parts in alternatives:
        outermost = parts[end] if parts else ""
        is_repeated = end == 0 and any(part[0] in "?*+{" for part in itertools.islice(parts, 1, 2))
        group = _GROUP.fullmatch(outermost)
        if outermost == anchor:
            parts[end] = ""
        elif group and not is_repeated and anchor in _TOKEN.findall(outermost):
            parts[end] = f"(?:{_open_ended(group[1], anchor, end)})"
        else:
            parts.insert(0 if end == 0 else len(parts), "(?s:.*)")
    return "|".join(map("".join, alternatives))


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
