"""Runs the CUDA kernels' own source on a CPU, so that CI tests their logic without a GPU.

It checks indexing, layouts, barriers and alignment. It cannot check the PTX in intrinsics.cuh,
or races between blocks and between kernels: the same tests do that when there is a GPU.
"""

import ctypes
import subprocess
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from backends.exl2.kernels.cuda.compiler import SOURCES
from backends.exl2.kernels.cuda.launcher import c_value
from backends.exl2.kernels.cuda.sums import Sums

FLAGS = [
    *("-std=c++20", "-O1", "-march=native", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions"),
    # A misaligned access is a fault on a GPU.
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
    "-U_FORTIFY_SOURCE",  # which would refuse a longjmp to another stack
    "-fno-gnu-unique",  # or a kernel's variants would share the shared memory of inline functions
]
# Not the C++ library, which would take as long to link as a small kernel does to compile.
LIBRARIES = ["-nodefaultlibs", "-lm", "-lc", "-lgcc"]


class EmulatedLauncher:
    device = torch.device("cpu")
    sums = Sums.FP32

    def __init__(self, card, folder):
        self.card = card
        self._folder = folder

    def kernel(self, name, **defines):
        library = _build(self._folder, name, tuple(defines.items()))

        def launch(grid, threads, *arguments, shared=0):
            assert min(grid) > 0 and threads % 32 == 0 and shared <= self.card.shared_bytes
            values = [c_value(argument) for argument in arguments]
            addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            assert library.launch((ctypes.c_uint * 5)(*grid, threads, shared), addresses) == 0

        return launch

    def host_tensor(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)


@cache
def _build(folder, name, defines):
    # Reading these headers would take longer than compiling most kernels.
    headers = _compile(folder / "standard.h", "#include <cmath>\n#include <utility>", ".gch")
    source = (
        f"#include <{name}.cu>\n"
        'extern "C" int launch(const u32* shape, void** arguments) '
        f"{{ return emulator::launch(::{name}, shape, arguments); }}"
    )
    options = ["-shared", "-include", headers.with_suffix(""), f"-I{Path(__file__).parent}"]
    options += [f"-I{SOURCES}", *(f"-D{key}={value}" for key, value in defines)]
    path = folder / "-".join([name, *(str(value) for _, value in defines), "kernel.cpp"])
    return ctypes.CDLL(str(_compile(path, source, ".so", *options, *LIBRARIES)))


def _compile(path, source, suffix, *options):
    """Once, though several processes run the tests."""
    built = path.with_name(path.name + suffix)
    with FileLock(f"{path}.lock"):
        if not built.exists():
            path.write_text(source, encoding="utf-8")
            subprocess.run(["g++", *FLAGS, path, *options, "-o", built], check=True)
    return built
