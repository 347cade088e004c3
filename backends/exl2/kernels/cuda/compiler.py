"""Compiles the .cu files beside this one with NVRTC, and keeps the results on disk."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backends.exl2.kernels.code_cache import cached_code

SOURCES = Path(__file__).parent
OPTIONS = ("-std=c++17",)


def checked(result: tuple[Any, ...]) -> Any:
    """Unwraps the (status, value) of a cuda-bindings call. Raises RuntimeError if it failed."""
    status, *values = result
    if int(status):
        raise RuntimeError(f"CUDA reports {status!r}")
    return values[0] if len(values) == 1 else values


def compile_kernel(name: str, arch: int, defines: Mapping[str, int], ptx: bool = False) -> bytes:
    """Compiles `name`.cu to a cubin, or to PTX, which newer cards can run too. Needs no GPU.

    `arch` is a compute capability, such as 86.
    """
    from cuda.bindings import nvrtc

    headers = sorted(SOURCES.glob("*.cuh"))
    program = checked(
        nvrtc.nvrtcCreateProgram(
            (SOURCES / f"{name}.cu").read_bytes(),
            f"{name}.cu".encode(),
            len(headers),
            [header.read_bytes() for header in headers],
            [header.name.encode() for header in headers],
        )
    )
    target = "90a" if arch == 90 else arch  # with the instructions that only Hopper has
    options = [f"-arch={'compute' if ptx else 'sm'}_{target}", *OPTIONS]
    options += [f"-D{key}={value}" for key, value in defines.items()]
    size_of, read = nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
    if ptx:
        size_of, read = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])[0]):
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            message = log.decode(errors="replace").rstrip("\0\n")
            raise RuntimeError(f"NVRTC cannot compile {name}.cu for sm_{arch}: {message}")
        code = bytearray(checked(size_of(program)))
        checked(read(program, code))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(code)


def cached_kernel(name: str, arch: int, defines: Mapping[str, int], ptx: bool = False) -> bytes:
    """`compile_kernel` with a cache on disk."""
    from cuda.bindings import nvrtc

    sources = [SOURCES / f"{name}.cu", *sorted(SOURCES.glob("*.cuh"))]
    version = checked(nvrtc.nvrtcVersion())
    inputs = version, OPTIONS, arch, dict(defines), ptx, [source.read_bytes() for source in sources]
    return cached_code(name, inputs, lambda: compile_kernel(name, arch, defines, ptx))
