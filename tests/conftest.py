import gc
import os
import textwrap
from collections import defaultdict
from pathlib import Path

import psutil
import pytest
from loguru import logger

# The models are tiny, and threads that spin while they wait would starve the servers under test.
os.environ.setdefault("OMP_NUM_THREADS", "1")
from huggingface_hub import constants

from common.runtime.heap import lasting
from tests.hub import running_hub

pytest_plugins = ["tests.root_folder"]

WORKER_BYTES = 3 << 30  # an xdist worker with the servers that it starts


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the Hub, to which this process's downloads go."""
    with running_hub() as hub:
        # The client read HF_ENDPOINT into these when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        for variable in hub.environment().items():
            monkeypatch.setenv(*variable)
        yield hub


@pytest.fixture
def leave_free(worker_id):
    """Takes all but so many bytes of the GPU, so no other test may run beside this one."""
    import torch

    if worker_id != "master":
        pytest.skip("needs the whole GPU; run `python3 start.py test -m gpu` without -n")
    ballast = []

    def take_all_but(size):
        gc.collect()
        torch.cuda.empty_cache()
        taken = torch.cuda.mem_get_info()[0] - int(size)
        ballast.append(torch.empty(taken, dtype=torch.uint8, device="cuda"))

    yield take_all_but
    ballast.clear()
    torch.cuda.empty_cache()


def _asks_for_gpu_tests(config):
    return "gpu" in config.option.markexpr.replace("not gpu", "")


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    """One for each core, as far as the memory goes. With 0, the tests run in this process."""
    workers = min((yield), psutil.virtual_memory().available // WORKER_BYTES)
    files = {argument.partition("::")[0] for argument in config.args}
    one_file = len(files) == 1 and files.pop().endswith(".py")
    shows_output = config.option.capture == "no"  # -s, which workers cannot honour
    return 0 if workers < 2 or one_file or shows_output or _asks_for_gpu_tests(config) else workers


def pytest_configure(config):
    # Every server takes the GPU if it sees one, and the servers of many workers would not fit.
    if hasattr(config, "workerinput") and not _asks_for_gpu_tests(config):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with lasting():  # the tests import torch, Transformers and several SDKs
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU; with one, run `python3 start.py test -m gpu`")


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    """Lists the skipped tests by reason. pytest's own list names only where skip() was called."""
    files_by_reason = defaultdict(list)
    for report in terminalreporter.stats.get("skipped", []):
        *_, reason = report.longrepr
        files_by_reason[reason.removeprefix("Skipped: ")].append(Path(report.fspath).name)
    for reason, files in files_by_reason.items():
        terminalreporter.line(f"Skipped {len(files)}: {reason}", yellow=True)
        names = textwrap.fill(", ".join(sorted(set(files))))
        terminalreporter.line(textwrap.indent(names, "    "))


def _messages_from(level):
    messages = []
    sink = logger.add(lambda message: messages.append(message.record["message"]), level=level)
    yield messages
    logger.remove(sink)


@pytest.fixture
def log():
    """The messages logged in this process during the test."""
    yield from _messages_from("INFO")


@pytest.fixture
def warnings():
    """Those at WARNING or above."""
    yield from _messages_from("WARNING")
