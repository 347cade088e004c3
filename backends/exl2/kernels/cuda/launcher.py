"""Loads kernels onto a card and launches them on torch's current stream."""

import ctypes
import math
import os
import weakref
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from backends.exl2.kernels.cuda.compiler import cached_kernel, checked
from backends.exl2.kernels.cuda.sums import MOST_PACKED_TOKENS, Sums
from backends.exl2.kernels.devices import OLDEST_ARCH, arch_of
from backends.exl2.kernels.matrices import KernelUnavailable
from common.errors import LoadError

WARP = 32

# A tensor is passed as its address, None as a null pointer, and numbers in 32 bits.
Argument = Tensor | ctypes.Structure | ctypes.c_void_p | int | float | None


class CannotPin(RuntimeError):
    """The system refuses to pin so much host memory, as WSL may."""


@dataclass(frozen=True, slots=True)
class Card:
    """The GPU properties that launch shapes depend on. Nothing is tuned by timing, so every start
    computes alike."""

    arch: int  # the compute capability, such as 86
    multiprocessors: int
    l2_bytes: int
    shared_bytes: int  # the most that a block may have
    most_packed_tokens: int = MOST_PACKED_TOKENS  # in a step; cuBLAS takes longer ones

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel starts before the one before it ends. Blackwell could, but lacks the
        guard that keeps early blocks evenly spread: `claim_128_registers` in multiply.cu."""
        return self.arch == 90

    def holds_two(self, shared_bytes: int) -> bool:
        """Whether a multiprocessor has the shared memory for two such blocks."""
        reserved = 1 << 10 if self.arch >= 80 else 0  # by the system, for each block
        return 2 * shared_bytes + reserved <= self.shared_bytes


# With TORTIE_IMITATE_CARD set to one of these, a newer GPU runs that card's code and launch shapes.
_IMITABLE = {
    "T4": Card(75, multiprocessors=40, l2_bytes=4 << 20, shared_bytes=64 << 10),
    "RTX3090": Card(86, multiprocessors=82, l2_bytes=6 << 20, shared_bytes=99 << 10),
}


class Kernel(Protocol):
    """A loaded kernel, which a call launches. `shared` is its dynamic shared memory, in bytes."""

    def __call__(
        self, grid: tuple[int, int, int], threads: int, *arguments: Argument, shared: int = 0
    ) -> None: ...


class Launcher(Protocol):
    """Compiles and loads kernels for one device."""

    device: torch.device
    card: Card
    sums: Sums

    def kernel(self, name: str, **defines: int) -> Kernel:
        """Returns the kernel `name` of `name`.cu, compiled with `defines` as macros."""

    def host_tensor(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Allocates a tensor in host memory that kernels can read. Raises CannotPin."""


def c_value(argument: Argument) -> Any:
    """Converts a kernel's argument to its ctypes value."""
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_int(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return ctypes.c_void_p() if argument is None else argument


def open_launcher(device: torch.device, sums: Sums = Sums.FP32) -> Launcher:
    """Returns the device's launcher. Raises KernelUnavailable if our kernels cannot run there."""
    if device.type == "meta":
        return _ImaginedLauncher(device)
    if (arch := arch_of(device)) is None:
        raise KernelUnavailable("it needs an NVIDIA GPU, and a CUDA build of torch")
    properties = torch.cuda.get_device_properties(device)
    if arch < OLDEST_ARCH:
        raise KernelUnavailable(f"the {properties.name} is older than Turing (RTX 20, T4)")
    card = Card(
        arch,
        properties.multi_processor_count,
        properties.L2_cache_size,
        properties.shared_memory_per_block_optin,  # type: ignore[attr-defined, unused-ignore]
        MOST_PACKED_TOKENS * (2 if arch == 90 else 1),  # Hopper has a faster product
    )
    imitated = _imitated_card()
    try:
        launcher = _DriverLauncher(device, imitated or card, sums, as_ptx=imitated is not None)
        torch.cuda.synchronize(device)  # makes the context in which a kernel can be loaded
        launcher.kernel("activate", CLAMPED=0)
    except (ImportError, OSError, RuntimeError) as error:
        raise KernelUnavailable(
            f"NVRTC does not work ({error}). Install the cuda-bindings that matches torch's CUDA "
            f"{torch.version.cuda}"
        ) from error
    return launcher


def _imitated_card() -> Card | None:
    name = os.environ.get("TORTIE_IMITATE_CARD")
    if name and name not in _IMITABLE:
        raise LoadError(f"TORTIE_IMITATE_CARD is {name}, but must be {' or '.join(_IMITABLE)}.")
    return _IMITABLE[name] if name else None


@dataclass(slots=True)
class _ImaginedLauncher:
    """Lets the kernels say how much memory they would take on an `imagined_card`."""

    device: torch.device
    card: Card = _IMITABLE["RTX3090"]
    sums: Sums = Sums.FP32

    def kernel(self, name: str, **defines: int) -> Kernel:
        raise TypeError("An imagined card runs no kernel.")

    def host_tensor(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


class _DriverLauncher:
    """A Launcher on the CUDA driver API. Its device must be torch's current one when it is used."""

    def __init__(self, device: torch.device, card: Card, sums: Sums, as_ptx: bool) -> None:
        from cuda.bindings import driver

        self.device = device
        self.card = card
        self.sums = sums
        self._as_ptx = as_ptx
        self._driver = driver
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def kernel(self, name: str, **defines: int) -> Kernel:
        key = name, *defines.items()
        if key not in self._kernels:
            code = cached_kernel(name, self.card.arch, defines, self._as_ptx)
            self._kernels[key] = self._load(name, code)
        return self._kernels[key]

    def host_tensor(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        # Not torch's pinned memory, which is rounded up to a power of two.
        driver, size = self._driver, math.prod(shape) * dtype.itemsize
        flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
        try:
            address = int(checked(driver.cuMemHostAlloc(size, flags)))
        except RuntimeError as error:
            raise CannotPin(error) from None
        buffer = (ctypes.c_byte * size).from_address(address)
        weakref.finalize(buffer, driver.cuMemFreeHost, address)
        return torch.frombuffer(buffer, dtype=dtype).view(shape)

    def _load(self, name: str, code: bytes) -> Kernel:
        driver, device = self._driver, self.device
        module = checked(driver.cuModuleLoadData(code))
        function = checked(driver.cuModuleGetFunction(module, name.encode()))
        names = driver.CUfunction_attribute
        fixed = checked(
            driver.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        )
        limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, self.card.shared_bytes - fixed))

        config = driver.CUlaunchConfig()
        config.blockDimY = config.blockDimZ = 1
        if self.card.overlaps_launches:  # see begin_overlap in intrinsics.cuh
            overlap = driver.CUlaunchAttribute()
            overlap.id = (
                driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1

        def launch(
            grid: tuple[int, int, int], threads: int, *arguments: Argument, shared: int = 0
        ) -> None:
            values = [c_value(argument) for argument in arguments]
            addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            config.gridDimX, config.gridDimY, config.gridDimZ = grid
            config.blockDimX, config.sharedMemBytes = threads, shared
            config.hStream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
            checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(addresses), 0))

        return launch
