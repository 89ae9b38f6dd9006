"""Flags and TRIPTYCH_* variables, both made from the fields of settings classes."""

import argparse
import dataclasses
import difflib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from triptych_common.errors import StartupError

Settings = TypeVar("Settings")
Field = dataclasses.Field[Any]

_SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_NEEDLESS = {  # Flags of vLLM's that have no use here, each with the reason.
    "--enable-auto-tool-choice": "tool calls are always on",
    "--tool-call-parser": "the format of calls is read from the chat template",
    "--enable-chunked-prefill": "prefill is always chunked",
    "--enable-prompt-tokens-details": "usage always has the details",
    "--trust-remote-code": "no code from a checkpoint is run",
    "--chat-template-content-format": "it is read from the chat template",
    "--swap-space": "a preempted request is recomputed",
    "--disable-log-requests": "prompts are never logged",
}


class Parser(argparse.ArgumentParser):
    """An argument parser with one-line errors and no abbreviated flags."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses an unknown flag in the subcommand's own parser, which knows what could have been meant."""
        arguments, rest = super().parse_known_args(args, namespace)
        if unknown := next((word.partition("=")[0] for word in rest if word.startswith("--")), None):
            if unknown in _NEEDLESS:
                self.error(f"leave out {unknown}: {_NEEDLESS[unknown]}")
            close = difflib.get_close_matches(unknown, self._option_string_actions, n=1, cutoff=0.8)
            self.error(f"`{self.prog}` has no flag {unknown}" + (f"; did you mean {close[0]}?" if close else ""))
        return arguments, rest

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"triptych: {message} (see --help)\n")


def flag(name: str) -> str:
    """The flag of a setting: max_model_len gives --max-model-len."""
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    """The environment variable of a setting: max_model_len gives TRIPTYCH_MAX_MODEL_LEN."""
    return f"TRIPTYCH_{name.upper()}"


def with_dashes(arguments: Sequence[str]) -> list[str]:
    """Rewrites vLLM's other spellings of flags into the ones that argparse knows.

    --max_model_len becomes --max-model-len, and --flag.key 1 becomes --flag='{"key": 1}'.
    """
    result: list[str] = []
    objects: dict[str, Any] = {}  # By flag, the JSON object that its dotted spellings add up to.
    rest = iter(arguments)
    for argument in rest:
        if argument == "--":
            rest = iter([argument, *rest])
            break
        spelling, equals, value = argument.partition("=")
        name, *keys = spelling.split(".")
        if not argument.startswith("--"):
            result.append(argument)
        elif keys:
            _put(objects, [name.replace("_", "-"), *keys], value if equals else next(rest, ""))
        else:
            result.append(name.replace("_", "-") + equals + value)
    return [*result, *(f"{name}={json.dumps(value)}" for name, value in objects.items()), *rest]


def _put(target: dict[str, Any], keys: Sequence[str], text: str) -> None:
    """Sets a value in nested dicts: the text parsed as JSON if it is that, and otherwise the text itself."""
    for key in keys[:-1]:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    try:
        target[keys[-1]] = json.loads(text)
    except ValueError:
        target[keys[-1]] = text


def fields_of(*classes: Any, without: Iterable[str] = ()) -> list[Field]:
    """The fields of several settings classes. Where two have the same name, the first class's is used."""
    fields: dict[str, Field] = {}
    for each in classes:
        for field in dataclasses.fields(each):
            fields.setdefault(field.name, field)
    return [field for name, field in fields.items() if name not in without]


def add_flags(parser: argparse.ArgumentParser, fields: Iterable[Field]) -> None:
    """Adds a flag for each field. The parser leaves values as text, for `chosen` and `build`."""
    for field in fields:
        metavar = field.metadata["metavar"]
        description = field.metadata["help"]
        if field.default:
            description += f" Default: {_shown(field.default, metavar)}."
        options: dict[str, Any] = {"metavar": metavar}
        if field.metadata["parse"] is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif metavar.endswith("…"):
            options = {"action": "extend", "nargs": "+", "metavar": metavar[:-1]}
        short = ["-tp"] if field.name == "tensor_parallel_size" else []
        parser.add_argument(flag(field.name), *short, help=description, **options)


def _shown(default: Any, metavar: str) -> str:
    """A default value as the help shows it."""
    if metavar == "SIZE":
        return f"{default >> 20}MiB"
    if isinstance(default, tuple):
        return ",".join(default)
    return "on" if default is True else str(default)


def chosen(arguments: argparse.Namespace, fields: Iterable[Field]) -> dict[str, str]:
    """The text of each setting that was given. A flag overrides its variable, and an empty variable is unset."""
    texts = {}
    for field in fields:
        value = getattr(arguments, field.name)
        if value is not None:
            texts[field.name] = " ".join(value) if isinstance(value, list) else str(value)
        elif text := os.environ.get(variable(field.name)):
            texts[field.name] = text
    return texts


def build(kind: type[Settings], texts: Mapping[str, str]) -> Settings:
    """Builds a settings class from the texts of its own fields. A bad value is a StartupError that names the flag."""
    values = {}
    for field in fields_of(kind):
        if (text := texts.get(field.name)) is None:
            continue
        try:
            parse = field.metadata["parse"]
            values[field.name] = _switch(text) if parse is bool else parse(text)
        except (ValueError, OverflowError) as error:
            shown = "" if field.metadata["metavar"].startswith("KEY") else f" {text!r}"  # It could reach a log.
            raise StartupError(f"{flag(field.name)}{shown}: {error}") from None
    return kind(**values)


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH_WORDS:
        raise ValueError("expected true or false")
    return _SWITCH_WORDS[text.lower()]
