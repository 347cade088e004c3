"""Starts the tests' servers and their workers as forks of a process that has done their imports.

Imports are nearly all that a start with a tiny model costs. A fork is still a process of its own,
with the same sockets, pipes, signals and exit status. What differs is that a server's workers are
its grandchildren, and that what a library reads at its import is read only once.
"""

import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys
from contextlib import chdir
from itertools import pairwise
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

# Only for speed: what is missing here is imported as usual.
PRELOADED = [
    __name__,
    "endpoints.server",
    "backends.engine.core",
    "backends.exl2.executor.loader",
    "backends.exl2.lora.adapter_loader",
]
if "PYTEST_XDIST_WORKER" in os.environ:  # these take seconds, which only a long run wins back
    PRELOADED += ["backends.embeddings.encoder", "backends.exl2.vision.tower"]


def can_fork():
    """Only under pytest, since benchmarks time their starts, and never with a GPU."""
    if sys.platform != "linux" or "PYTEST_CURRENT_TEST" not in os.environ:
        return False
    import torch

    return not torch.cuda.is_available()  # CUDA does not survive a fork


class ForkedProcess:
    """Runs the command `python SCRIPT ARGUMENTS`, with the part of Popen that the tests use."""

    def __init__(self, command, *, cwd, env, stdout, stderr):
        self.args = command
        forkserver.set_forkserver_preload(PRELOADED)
        with chdir(Path(__file__).parent.parent):  # where it finds those modules
            forkserver.ensure_running()
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_run, args=(command[1:], Path(cwd).absolute(), env, stdout.name, stderr.name)
        )
        self._process.start()
        self.pid = self._process.pid
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()


def _run(argv, folder, environment, *outputs):
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        with Path(path).open("ab") as file:
            os.dup2(file.fileno(), stream.fileno())
        stream.reconfigure(encoding="utf-8", errors=stream.errors)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # The Hub's client reads its variables at its import. Tests point them at a stand-in.
    hub_settings = importlib.reload(importlib.import_module("huggingface_hub.constants"))

    # The workers come from a fork server of this server's own, made before it has any threads.
    with (
        patch("multiprocessing.util.spawnv_passfds", _fork_in_place_of_python),
        patch.object(hub_settings, "HF_HUB_OFFLINE", True),  # a worker would set it too late
    ):
        forkserver.set_forkserver_preload([])
        forkserver.ensure_running()
    context = multiprocessing.get_context("forkserver")

    sys.modules["torch"] = None  # a server must never import it, and now cannot
    with patch("multiprocessing.get_context", lambda _: context), patch("sys.argv", argv):
        runpy.run_path(argv[0], run_name="__main__")


def _fork_in_place_of_python(_executable, arguments, kept_descriptors):
    """Runs the code of `python -c CODE` in a fork, and returns its id."""
    if pid := os.fork():
        return pid
    try:
        for kept, next_kept in pairwise([2, *sorted(kept_descriptors), os.sysconf("SC_OPEN_MAX")]):
            os.closerange(kept + 1, next_kept)
        exec(arguments[arguments.index("-c") + 1], {})
    finally:
        os._exit(0)
