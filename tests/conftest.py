import functools
import os

from triptych_cli.process import configure_process

configure_process("test", "warning")

import pytest  # noqa: E402
import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined.

from support import checkpoints  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a family's tiny checkpoint."""
    return functools.cache(lambda family: checkpoints.tiny(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return checkpoints.write_idefics3(tmp_path_factory.mktemp("tiny-vlm"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return checkpoints.write_text_model(tmp_path_factory.mktemp("tiny-llama"), "llama")


@pytest.fixture(autouse=True, scope="module")
def pillows_own_limit():
    """An encoder sets it for its whole process."""
    from PIL import Image

    before = Image.MAX_IMAGE_PIXELS
    yield
    Image.MAX_IMAGE_PIXELS = before
