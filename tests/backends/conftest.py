import os
import shutil
import subprocess
import sys

import pytest
import torch

from backends.exl2.kernels.cuda.launcher import Card, open_launcher
from tests.backends.exl2.kernels.emulator import EmulatedLauncher

# So few multiprocessors that small matrices take the launch shapes of large ones.
SMALL_TURING = Card(arch=75, multiprocessors=4, l2_bytes=1 << 20, shared_bytes=64 << 10)
HOPPER = Card(arch=90, multiprocessors=132, l2_bytes=50 << 20, shared_bytes=227 << 10)


@pytest.fixture(scope="session")
def emulator_folder(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the kernel emulator needs Linux and g++")
    if int(subprocess.check_output(["g++", "-dumpversion"]).split(b".")[0]) < 12:
        pytest.skip("the kernel emulator needs g++ 12 or newer")
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "emulator"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def gpu_launcher():
    return open_launcher(torch.device("cuda:0"))


@pytest.fixture(scope="session")
def emulated_turing(emulator_folder):
    return EmulatedLauncher(SMALL_TURING, emulator_folder)


@pytest.fixture(scope="session")
def emulated_hopper(emulator_folder):
    return EmulatedLauncher(HOPPER, emulator_folder)
