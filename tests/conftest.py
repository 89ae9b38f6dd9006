"""The tests' process, how they are spread over pytest-xdist's workers, and the fixtures that all of them share.

torch is imported late, so that xdist's controller, which runs no test, starts its workers at once.
"""

import asyncio
import functools
import gc
import json
import logging
import os
import signal

import pytest

from triptych_cli.process import configure_process
from triptych_common import cpus
from triptych_common.telemetry.logs import USAGE_LOGGER

configure_process("test", "warning")
# A shell's background job ignores Ctrl-C, and the commands that tests start and interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

MAX_WORKERS = 4  # Each holds its own models and compiles the kernels that it finds missing.

# Workers take files in this order, and then the rest. On a new machine, two that need the same CPU kernel at the same
# time both compile it. So one compiles them in test_twins.py, while the other runs files that need none.
FIRST_FILES = [
    "kernel_tests/test_twins.py",
    "llm/test_scheduler.py",
    "stack/test_tiny.py",
    "stack/test_bench.py",
    "gateway/test_fetching.py",
    "llm/test_text.py",
    "kernel_tests/test_cpu.py",
    "kernel_tests/test_whole_models.py",
    # Long files, which would leave the other workers idle if they came last.
    "llm/test_real_weights.py",
    "stack/test_packaging.py",
    "stack/test_faults.py",
    "stack/test_serve.py",
]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """One worker a core. `-m gpu` runs in pytest's own process, which then has the card to itself."""
    if config.getoption("markexpr").startswith("gpu"):
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(cores, cpus.max_threads() or cores, MAX_WORKERS)
    return workers if workers > 1 else 0


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Keeps the imports' millions of objects from the garbage collector, whose every full pass would walk them."""
    if session.config.pluginmanager.has_plugin("dsession"):  # The controller collects nothing.
        return (yield)
    gc.disable()
    try:
        import torch

        if not torch.cuda.is_available():
            os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined.
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report their frozen objects as leaks.


def pytest_collection_modifyitems(items):
    ranks = {file: rank for rank, file in enumerate(FIRST_FILES)}
    items.sort(key=lambda item: ranks.get(f"{item.path.parent.name}/{item.path.name}", len(ranks)))


def pytest_runtest_setup(item):
    import torch

    torch.default_generator.manual_seed(0)  # For the libraries that draw from it, as peft does for a new adapter.
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True, scope="session")
def one_grpc_poller():
    """Holds an idle channel, so that grpc.aio's poller lasts from one test to the next.

    It stops when its last channel or server is freed. If a model's thread collects that one, it closes the poller's
    socket while the tests' loop reads it, and the error is logged in whichever test runs then.
    """
    import grpc

    async def idle_channel():
        return grpc.aio.insecure_channel("127.0.0.1:0")

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        channel = runner.run(idle_channel())
        yield
        runner.run(channel.close())


@pytest.fixture(autouse=True, scope="module")
def workers_share_of_threads(request):
    """Divides the compute threads among the workers, since teams that outnumber the cores starve each other.

    The kernels' own tests keep every thread, as do services that a test starts as processes.
    """
    import torch

    threads = torch.get_num_threads()
    if request.path.parent.name != "kernel_tests":
        torch.set_num_threads(max(1, threads // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def no_real_time_scheduling():
    """Fails a test that leaves its thread with a real-time priority, as SVT-AV1 does for root.

    Every later thread and process would inherit it. Those that spin while they wait for each other, as a matmul's do,
    would then keep the cores from each other and from the whole machine, for good.
    """
    yield
    if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) in (os.SCHED_FIFO, os.SCHED_RR):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        pytest.fail("the test left its thread with a real-time priority")


@pytest.fixture(autouse=True, scope="module")
def pillows_own_limit():
    """Restores Pillow's limit on pixels, which an encoder sets for its whole process."""
    from PIL import Image

    before = Image.MAX_IMAGE_PIXELS
    yield
    Image.MAX_IMAGE_PIXELS = before


@pytest.fixture
def usage_log(caplog):
    """A function that gives the usage lines of the services in this process."""
    caplog.set_level(logging.INFO, USAGE_LOGGER)
    return lambda: [json.loads(record.getMessage()) for record in caplog.records if record.name == USAGE_LOGGER]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function from a family's name to the folder of its tiny checkpoint."""
    from support import checkpoints

    return functools.cache(lambda family: checkpoints.tiny(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """The folder of a tiny SmolVLM."""
    from support import checkpoints

    return checkpoints.write_idefics3(tmp_path_factory.mktemp("tiny-vlm"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny Llama, which takes only text."""
    from support import checkpoints

    return checkpoints.write_text_model(tmp_path_factory.mktemp("tiny-llama"), "llama")
