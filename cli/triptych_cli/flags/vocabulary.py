"""The flags that one command knows, and their spellings."""

import difflib
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from triptych_cli.flags import vllm
from triptych_cli.flags.fields import Field, flag, switch
from triptych_cli.flags.source import Given
from triptych_cli.flags.vllm.rules import Takes

CONFIG = "config"

_SHARE = re.compile(r"[01]?\.\d*|1")


class UnknownFlag(Exception):
    """The message names the flag, and what may have been meant."""


class Spelling(NamedTuple):
    """A flag's name as it was written, taken apart."""

    name: str
    negated: bool = False  # --no-name
    keys: tuple[str, ...] = ()  # --name.key.key


class Vocabulary:
    """A command's settings, with --config.

    `all_launch_fields` is given for a command that takes launch lines. That one also knows vLLM's flags, and passes
    over those of a config file's keys that are for other commands.
    """

    def __init__(self, command: str, fields: Iterable[Field], all_launch_fields: Iterable[Field] = ()) -> None:
        self.command = command
        self.fields = {field.name: field for field in fields}
        self.others = {field.name: field for field in all_launch_fields if field.name not in self.fields}
        self.takes_launch_lines = bool(self.others)
        self._takes = {name: _takes(field) for name, field in (self.fields | self.others).items()} | {CONFIG: Takes.ONE}
        if self.takes_launch_lines:
            self._takes |= vllm.TAKES

    def has(self, name: str) -> bool:
        """Whether the command line may have this flag, as opposed to only a file that other commands share."""
        setting = vllm.SYNONYMS[name].setting if name in vllm.SYNONYMS else name
        return name in self._takes and (setting not in self.others or name in vllm.RULES)

    def takes(self, spelling: Spelling) -> Takes:
        return Takes.ONE if spelling.keys else self._takes[spelling.name]

    def find(self, written: str, value: str = "") -> Spelling:
        """Looks up a flag with its dashes. A launch line may shorten a flag to any start that no other flag has."""
        if len(words := written.split()) > 1:
            raise UnknownFlag(f"{words[0]} and its value must be separate arguments")
        head, *keys = written.split(".")
        name = vllm.SHORT.get(head, "") if not head.startswith("--") else head[2:].replace("-", "_")
        # With a share as its value, --gpu is short for --gpu-memory-utilization, and no card for `triptych plan`.
        if name in self._takes and not (name == "gpu" and name in self.others and _SHARE.fullmatch(value)):
            return Spelling(name, keys=tuple(keys))
        if self._takes.get(name.removeprefix("no_")) is Takes.NOTHING and not keys:
            return Spelling(name.removeprefix("no_"), negated=True)
        longer = [known for known in self._takes if known.startswith(name) and self.has(known)]
        if self.takes_launch_lines and name and len(longer) == 1:
            return Spelling(longer[0], keys=tuple(keys))
        raise self.unknown(head)

    def unknown(self, written: str) -> UnknownFlag:
        known = [flag(name) for name in self._takes if self.has(name)]
        dashed = flag(written.lstrip("-"))
        is_for_others = dashed[2:].replace("-", "_") in self.others
        close = [] if is_for_others else difflib.get_close_matches(dashed, known, n=1, cutoff=0.8)
        return UnknownFlag(f"`{self.command}` has no flag {written}" + (f"; did you mean {close[0]}?" if close else ""))

    def given(self, spelling: Spelling, words: Sequence[str], origin: str) -> Given:
        """The flag with its words as one text. Raises ValueError for --no-name with a word that is no truth value."""
        field = self.fields.get(spelling.name)
        may_have_spaces = field and field.metadata["metavar"].endswith(("FILE…", "PATH…"))
        text = shlex.join(words) if may_have_spaces else " ".join(words)
        if spelling.negated:
            text = str(not switch(text)).lower()
        return Given(spelling.name, text, origin, spelling.keys)


def _takes(field: Field) -> Takes:
    if field.metadata["parse"] is bool:
        return Takes.NOTHING
    return Takes.MANY if field.metadata["metavar"].endswith("…") else Takes.ONE
