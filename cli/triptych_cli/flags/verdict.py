"""Decides which flags hold, and gathers everything that is wrong with them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from triptych_cli.flags import vllm
from triptych_cli.flags.fields import Texts, value_of
from triptych_cli.flags.source import Given, Source
from triptych_cli.flags.vllm.rules import Refused
from triptych_cli.flags.vocabulary import Vocabulary
from triptych_common.errors import StartupError
from triptych_common.settings.generation import OVERRIDABLE
from triptych_common.settings.speculation import what_is_ignored


class UsageError(StartupError):
    """Some flag is unknown, refused or incomplete, as opposed to having a bad value. The exit status is then 2."""


class Verdict:
    """The faults and warnings of one launch. Only a flag that holds is judged, so one source can mend another."""

    def __init__(self, vocabulary: Vocabulary, misuses: Iterable[str], warnings: Iterable[str]) -> None:
        self.misuses = list(misuses)
        self.warnings = list(warnings)
        self.bad_values: list[str] = []
        self._vocabulary = vocabulary

    def merge(self, sources: Iterable[Source]) -> dict[str, Given]:
        """The flags that hold, by name. A later source replaces a value, or sets single keys within it."""
        flags: dict[str, Given] = {}
        for source in sources:
            translated = filter(None, map(self._translated, source.flags))
            for given in sorted(translated, key=lambda each: bool(each.keys)):
                flags[given.name] = self._with_key(flags.get(given.name), given) if given.keys else given
        return flags

    def judge(self, flags: Mapping[str, Given]) -> Texts:
        """The texts of the command's own settings, less those that do not parse."""
        all_texts = {name: given.text for name, given in flags.items()}
        texts = {}
        for name, given in flags.items():
            try:
                if name in self._vocabulary.fields:
                    self._check_setting(given)
                    texts[name] = given.text
                elif name in vllm.RULES:
                    self.warnings.append(vllm.RULES[name].warning(given, all_texts))
            except Refused as refusal:
                self.misuses.append(str(refusal))
            except StartupError as error:
                self.bad_values.append(str(error))
        return texts

    def raise_faults(self) -> None:
        faults = list(dict.fromkeys([*self.misuses, *self.bad_values]))
        if not faults:
            return
        message = faults[0] if len(faults) == 1 else "\n  ".join([f"{len(faults)} flags cannot be used:", *faults])
        raise UsageError(message) if self.misuses else StartupError(message)

    def _check_setting(self, given: Given) -> None:
        value = value_of(self._vocabulary.fields[given.name], given.text, given.origin)
        if given.name == "override_generation_config" and (unused := sorted(set(value or ()) - set(OVERRIDABLE))):
            self.warnings.append(f"{given.origin} ignores {', '.join(unused)}; it takes {', '.join(OVERRIDABLE)}")
        if given.name == "speculative_config":
            self._check_speculation(value or {})

    def _check_speculation(self, config: dict[str, Any]) -> None:
        """Several flags set its keys, so only the whole can be judged."""
        try:
            if ignored := what_is_ignored(config):
                self.warnings.append(f"--speculative-config {ignored}")
        except ValueError as error:
            raise StartupError(f"--speculative-config: {error}") from None

    def _translated(self, given: Given) -> Given | None:
        """The flag under the name of the setting that it stands for. None if it sets nothing."""
        if given.name not in vllm.SYNONYMS:
            return given
        synonym = vllm.SYNONYMS[given.name]
        try:
            text = synonym.convert(given.text)
        except ValueError as error:
            self.bad_values.append(f"{given.origin}: {error}")
            return None
        return None if text is None else Given(synonym.setting, text, given.origin, (*synonym.keys, *given.keys))

    def _with_key(self, whole: Given | None, part: Given) -> Given:
        """A JSON flag with one more key set: to the text parsed as JSON if it is that, and otherwise to the text."""
        result = self._as_object(whole) if whole else {}
        *parents, last = part.keys
        target = result
        for key in parents:
            if not isinstance(target.get(key), dict):
                target[key] = {}
            target = target[key]
        try:
            target[last] = json.loads(part.text)
        except ValueError:
            target[last] = part.text
        return Given(part.name, json.dumps(result), part.origin.removesuffix(".".join(["", *part.keys])))

    def _as_object(self, given: Given) -> dict[str, Any]:
        field = self._vocabulary.fields.get(given.name)
        try:
            value = value_of(field, given.text, given.origin) if field else json.loads(given.text)
        except StartupError as error:
            self.bad_values.append(str(error))
            return {}
        except ValueError:
            return {}
        return value if isinstance(value, dict) else {}
