"""Writes a grammar for arguments whose markup is not JSON. llguidance reads a schema only for JSON."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from triptych_llm.structured_output.calls.branches import Branch, Schemas, branches_of
from triptych_llm.structured_output.lark import ANY_TEXT, Tags, error_of, nested, text_without
from triptych_llm.structured_output.schema import patterns
from triptych_llm.structured_output.schema.equivalents import FORMATS
from triptych_llm.structured_output.schema.node import Json, SchemaError

NOTHING = '""'


class ArgumentsWriter(ABC):
    """Writes the grammar of one schema. A subclass says how its markup spells keys and values.

    A method that writes a part of it returns Lark, or None if no value fits there.
    """

    separator: str  # Between two members of an object.
    free_key: str  # A lexeme for the keys that need no escape.

    def __init__(self, schema: Json, tags: Tags) -> None:
        self.tags = tags
        self._schema = schema
        self._rules: list[str] = []
        self._lexemes: dict[str, str] = {}  # The name of each.
        self._closed: set[str] = set()  # Each has a lazy rule. llguidance panics if a token follows a greedy one.

    def write(self) -> str:
        """The body of a rule."""
        if (start := self.any_of(map(self.arguments, self.branches([self._schema])))) is None:
            raise SchemaError("No arguments that match the schema can be written in this model's markup for calls.")
        rules = (f"rule{number}: {body}" for number, body in enumerate(self._rules) if body)
        lexemes = (f"{name}: {body}" for body, name in self._lexemes.items())
        closed = (f"{name.lower()}[lazy]: {name}" for name in sorted(self._closed))
        return nested("\n".join([f"start: {start}", *rules, *closed, *lexemes]))

    @abstractmethod
    def arguments(self, branch: Branch) -> str | None:
        """The outermost object."""

    @abstractmethod
    def named_member(self, key: str, schemas: Schemas) -> str | None: ...

    @abstractmethod
    def unnamed_member(self, key_lexeme: str, schemas: Schemas) -> str | None: ...

    def ordered(self, keys: list[str]) -> list[str]:
        return keys

    def branches(self, schemas: Schemas) -> list[Branch]:
        return branches_of(schemas, self._schema.get("$defs", {}))

    def new_rule(self, body: str = "") -> str:
        """Its name. One that refers to itself gets its body from `define`."""
        self._rules.append(body)
        return f"rule{len(self._rules) - 1}"

    def define(self, name: str, body: str) -> None:
        self._rules[int(name.removeprefix("rule"))] = body

    def any_of(self, options: Iterable[str | None]) -> str | None:
        possible = list(dict.fromkeys(filter(None, options)))
        return self.new_rule(" | ".join(possible)) if possible else None

    def ending_in(self, lexeme: str, closer: str) -> str:
        """Where the closer is text, the two are one lexeme, or the first would run on into the second."""
        if self.tags.is_token(closer):
            return f"{self._lexeme(lexeme)} {self.tags(closer)}"
        name = self._lexeme(f"({lexeme}) {self.tags(closer)}")
        self._closed.add(name)
        return name.lower()

    def repeated(self, item: str | None, least: int, most: int | None, is_first: bool) -> str | None:
        """Items with separators. Unless they are the first, they begin with one."""
        least = max(least, 0)
        if most is not None and most < least:
            return None
        if item is None or most == 0:
            return None if least else NOTHING
        if not is_first:
            return f"({self.tags(self.separator)} {item}){{{least},{most or ''}}}"
        items = f"{item} {self.repeated(item, least - 1, most and most - 1, is_first=False)}"
        return items if least else f"({items})?"

    def members(self, branch: Branch) -> str | None:
        """What is within an object: the keys that the schema names, and then any others."""
        least, most = branch.bounds("Properties")
        ceiling = max(least, 1) if most is None else most + 1  # Larger counts need not be told apart.
        required = {key for keys in branch.values("required") for key in keys}
        keys = self.ordered(branch.keys())
        counts = [{0}]  # How many members there may be before each key.
        for key in keys:
            counts.append(
                {min(count + 1, ceiling) for count in counts[-1]} | (set() if key in required else counts[-1])
            )
        unnamed = self.any_of(self._unnamed_members(branch, keys, least))
        rests = {
            count: self.repeated(unnamed, least - count, None if most is None else most - count, is_first=not count)
            for count in counts.pop()
        }
        for key in reversed(keys):
            member = self.any_of([self.named_member(key, branch.member_schemas(key))])
            after = rests
            rests = {}
            for count in counts.pop():
                taken = self.followed(member, after[min(count + 1, ceiling)], is_first=not count)
                rests[count] = self.any_of([taken, None if key in required else after[count]])
        return rests[0]

    def followed(self, item: str | None, rest: str | None, is_first: bool) -> str | None:
        return item and rest and f"{'' if is_first else self.tags(self.separator)} {item} {rest}"

    def string_lexeme(self, branch: Branch, markup: Sequence[str], unlike: Sequence[str] = ()) -> str | None:
        """The characters of a string, unescaped. It contains none of `markup`, and matches no lexeme in `unlike`."""
        if "string" not in branch.types:
            return None
        if (literals := branch.literals()) is None:
            conditions = [text_without(markup), *_string_conditions(branch)]
        else:
            texts = [each for each in literals if isinstance(each, str) and not any(tag in each for tag in markup)]
            if not texts:
                return None
            conditions = [" | ".join(json.dumps(text, ensure_ascii=False) for text in texts)]
        lexeme = " & ".join([*(f"({each})" for each in conditions), *(f"~({each})" for each in unlike)])
        return lexeme if branch.has_only_types else _if_possible(lexeme)

    def _lexeme(self, body: str) -> str:
        return self._lexemes.setdefault(body, f"LEXEME{len(self._lexemes)}")

    def _unnamed_members(self, branch: Branch, keys: Sequence[str], least: int) -> Iterator[str | None]:
        """A schema that names keys gets others only if it says that it takes them, or needs them."""
        lexemes: dict[str | None, str] = {each: patterns.search_lexeme(each) for each in branch.key_patterns()}
        is_open = not keys or least > len(keys) or branch.values("additionalProperties")
        for pattern in [*lexemes, None] if is_open else lexemes:
            unlike = [*map(json.dumps, keys), *(lexeme for other, lexeme in lexemes.items() if other != pattern)]
            key = f"{self.free_key} & ({lexemes.get(pattern, ANY_TEXT)})"
            key += f" & ~({' | '.join(unlike)})" if unlike else ""
            if not lexemes or _if_possible(key):
                yield self.unnamed_member(key, branch.unnamed_member_schemas(pattern))


def _string_conditions(branch: Branch) -> Iterator[str]:
    yield from map(patterns.search_lexeme, branch.values("pattern"))
    yield from (f"/{FORMATS[name]}/" for name in branch.values("format"))
    least, most = branch.bounds("Length")
    if least or most is not None:
        yield f"/(?s:.){{{least},{'' if most is None else most}}}/" if most is None or least <= most else f"~{ANY_TEXT}"


def _if_possible(lexeme: str) -> str | None:
    """None if nothing matches it. Any other fault shows when the whole grammar is compiled."""
    error = error_of(f"LEXEME\nLEXEME: {lexeme}")
    return None if "NoExtension" in error or "Regex is empty" in error else lexeme
