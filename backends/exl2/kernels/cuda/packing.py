"""Moves a quantised matrix onto the card, in the layout that packed.cuh describes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backends.exl2.formats.matrix import Matrix
from backends.exl2.kernels.cuda.launcher import Launcher
from backends.exl2.kernels.cuda.packed import SLAB_ROWS, Packed
from backends.exl2.kernels.cuda.packers import packer_of

_SMALL_BYTES = 1 << 16  # below this, a copy to the card costs more than its bytes do


class DeviceMatrix(NamedTuple):
    """A packed matrix on the card."""

    layout: Packed
    memory: Tensor  # what `layout.data` points into


class Arena:
    """One allocation for many matrices. Torch would round each up, by a fifth for small experts."""

    def __init__(self, device: torch.device, matrices: Sequence[Matrix] = ()) -> None:
        size = sum(packer_of(matrix).layout().nbytes for matrix in matrices)
        self._memory = torch.empty(size, dtype=torch.uint8, device=device)
        self._taken = 0

    def take(self, size: int) -> Tensor:
        """The next `size` bytes, or an allocation of their own if too few are left."""
        if self._taken + size > self._memory.nbytes:
            return self._memory.new_empty(size)
        self._taken += size
        return self._memory[self._taken - size : self._taken]


def pack(
    launcher: Launcher, matrix: Matrix, column_sources: Tensor | None, arena: Arena | None = None
) -> DeviceMatrix:
    """Packs the matrix on the card. Column j of the result is its column `column_sources[j]`."""
    device, packer = launcher.device, packer_of(matrix)
    layout = packer.layout()
    memory = (arena or Arena(device)).take(layout.nbytes)
    layout.data, layout.gain = memory.data_ptr(), packer.gain()
    sources = [*packer.sources(device), None if column_sources is None else column_sources.int()]
    launcher.kernel(packer.kernel, **packer.coding().defines)(
        (layout.slabs, layout.strips, 1), SLAB_ROWS, layout, *_uploaded(sources, device)
    )
    return DeviceMatrix(layout, memory)


def _uploaded(tensors: Sequence[Tensor | None], device: torch.device) -> list[Tensor | None]:
    """The tensors' bytes on the device. The small ones on the host share one copy.

    No copy waits for the card: the driver has read memory that is not pinned when it returns.
    """
    moved, small = [*tensors], dict[int, bytes]()
    for index, tensor in enumerate(tensors):
        if tensor is not None and tensor.is_cpu and tensor.nbytes < _SMALL_BYTES:
            small[index] = tensor.numpy().tobytes() + bytes(-tensor.nbytes % 16)  # for alignment
        elif tensor is not None:
            moved[index] = tensor.contiguous().to(device, non_blocking=True)
    if small:
        joined = torch.frombuffer(bytearray().join(small.values()), dtype=torch.uint8)
        parts = joined.to(device, non_blocking=True).split_with_sizes([*map(len, small.values())])
        for index, part in zip(small, parts, strict=True):
            moved[index] = part
    return moved
