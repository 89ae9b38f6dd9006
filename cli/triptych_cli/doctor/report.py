"""The text of a report, which is meant to be pasted in public."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from triptych_common.errors import StartupError

_NAME_WIDTH = 11
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)S?$")
_SHORTEST_SECRET = 8  # Of a variable. A shorter value is a number or a switch, as in TRIPTYCH_MAX_MM_TOKENS.
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_HIDDEN = "***"


class Report:
    """Prints each line at once, without the home folder, keys or tokens that a library's error may quote."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        variables = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
        self._secrets = [*filter(None, secrets), *(value for value in variables if len(value) >= _SHORTEST_SECRET)]
        self.num_problems = 0

    def fact(self, name: str, text: str) -> None:
        lines = self._public(text).replace("\n", "\n" + " " * _NAME_WIDTH)
        print(f"{name:{_NAME_WIDTH}}{lines}", flush=True)

    def problem(self, text: str) -> None:
        self.num_problems += 1
        self.fact("FAILED", text)

    @contextlib.contextmanager
    def noting_errors(self, subject: str) -> Iterator[None]:
        """An error ends the block, and becomes a problem."""
        try:
            yield
        except StartupError as error:
            self.problem(str(error))
        except Exception as error:
            self.problem(f"{subject}: {type(error).__name__}: {error}")

    def _public(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, _HIDDEN)
        if home := os.path.expanduser("~").rstrip("/"):
            text = re.sub(rf"(?<![\w/]){re.escape(home)}(?=/)", "~", text)
        return _URL_CREDENTIALS.sub(_HIDDEN, text)
