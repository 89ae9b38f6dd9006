"""`triptych batch`'s files and server."""

import pytest

from support.batches import Files, Mock
from triptych_cli.batch import sender


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
async def mock():
    async with Mock().running() as server:
        yield server


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_BACKOFF_S", 0.001)
    monkeypatch.setattr(sender, "_LONGEST_BACKOFF_S", 0.004)
