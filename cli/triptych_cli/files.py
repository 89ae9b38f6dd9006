"""What a command says of a file that it cannot write."""

import contextlib
from collections.abc import Iterator

from triptych_common.errors import StartupError


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
