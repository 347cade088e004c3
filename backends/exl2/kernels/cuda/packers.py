"""For each layout of matrix, how it turns into the layout of packed.cuh."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.exl2.formats.exl2 import UNIT_ROWS, WIDTHS, Exl2Matrix
from backends.exl2.formats.exl3 import Exl3Matrix, padded
from backends.exl2.formats.grouped import GroupedMatrix, Levels, slices
from backends.exl2.formats.matrix import Matrix
from backends.exl2.kernels.cuda.packed import SLAB_ROWS, STRIP_COLUMNS, Coding, Packed
from common.errors import LoadError

_SLAB_UNITS = SLAB_ROWS // UNIT_ROWS

MatrixT = TypeVar("MatrixT", bound=Matrix)


class Packer(ABC, Generic[MatrixT]):
    """Describes one matrix to the kernels that pack it and read it."""

    kernel: str  # the one that writes the packed matrix from `sources`

    def __init__(self, matrix: MatrixT) -> None:
        self._matrix = matrix

    def fits(self) -> bool:
        """Whether the matrix can be packed."""
        return self._matrix.rows >= SLAB_ROWS and self._matrix.columns % STRIP_COLUMNS == 0

    @abstractmethod
    def coding(self) -> Coding:
        """How the packed matrix is decoded."""

    @abstractmethod
    def places(self) -> Tensor | None:
        """The row order, as int32 on the host: input i meets row places[i]. None is in order."""

    def order(self) -> Tensor | None:
        """The inverse of `places`: row j meets input order[j]."""
        if (places := self.places()) is None:
            return None
        order = np.empty(self._matrix.rows, np.int32)
        order[places.numpy().astype(np.intp)] = np.arange(len(order))  # far quicker than a sort
        return torch.from_numpy(order)

    @abstractmethod
    def layout(self) -> Packed:
        """The packed matrix's layout, without its address and gain."""

    def gain(self) -> float:
        """The factor by which the kernels scale the weights up while they decode them."""
        return 1

    @abstractmethod
    def sources(self, device: torch.device) -> list[Tensor | None]:
        """The packing kernel's inputs, each on the host or already on the device."""

    def _layout(self, slab_bits: list[int], header_bytes: int, scale_bytes: int) -> Packed:
        return Packed(
            strip_bytes=header_bytes + 512 * sum(slab_bits) + scale_bytes * len(slab_bits),
            header_bytes=header_bytes,
            strips=self._matrix.columns // STRIP_COLUMNS,
            rows=self._matrix.rows,
            ends=tuple(accumulate(map(slab_bits.count, WIDTHS))),
        )


class Exl2Packer(Packer[Exl2Matrix]):
    kernel = "repack"

    def coding(self) -> Coding:
        return Coding()

    def places(self) -> Tensor:
        return self._matrix.places

    def layout(self) -> Packed:
        slab_bits = self._matrix.unit_bits[::_SLAB_UNITS].tolist()  # a slab's first unit is widest
        header_bytes = -(-len(slab_bits) * _SLAB_UNITS * 2 // 64) * 64
        return self._layout(slab_bits, header_bytes, scale_bytes=64)

    def gain(self) -> float:
        # As exl2.cuh explains. The gain must itself be a half, which holds for scales up to 64.
        _, exponent = math.frexp(abs(self._matrix.scale_max.numpy()).max())
        return 2.0 ** min(exponent + 24 - 15, 15)

    def sources(self, device: torch.device) -> list[Tensor | None]:
        matrix, bits = self._matrix, self._matrix.unit_bits
        units = np.array([bits.cumsum() - bits, bits, matrix.unit_groups.numpy()], np.int32).T
        return [matrix.words, matrix.codes, matrix.scale_max, torch.from_numpy(units)]


class Exl3Packer(Packer[Exl3Matrix]):
    """Packs Q alone, with its padding. rotated.py does the rest."""

    kernel = "pack_exl3"

    def fits(self) -> bool:
        return self._matrix.rows % 8 == self._matrix.columns % 8 == 0  # they move 16 bytes at once

    def coding(self) -> Coding:
        return Coding(8, pair_bits=int(2 * self._matrix.rate), codebook=self._matrix.codebook)

    def places(self) -> None:
        return None

    def layout(self) -> Packed:
        rows, strips = padded(self._matrix.rows), padded(self._matrix.columns) // STRIP_COLUMNS
        return Packed(
            strip_bytes=self._matrix.trellis.nbytes // strips,
            strips=strips,
            rows=rows,
            ends=(rows // SLAB_ROWS,) * len(WIDTHS),
        )

    def sources(self, device: torch.device) -> list[Tensor | None]:
        return [self._matrix.trellis.to(device, copy=True)]  # the file does not align it


class GroupedPacker(Packer[GroupedMatrix]):
    kernel = "regroup"

    def fits(self) -> bool:
        # Once the rows are sorted by group, no unit may span two groups.
        return super().fits() and not (np.bincount(self._matrix.row_groups) % UNIT_ROWS).any()

    def coding(self) -> Coding:
        return Coding(self._matrix.bits, self._set_groups().shape[1], self._matrix.levels)

    def places(self) -> Tensor | None:
        groups = self._matrix.row_groups
        return None if (np.diff(groups) >= 0).all() else groups.argsort(stable=True).argsort().int()

    def layout(self) -> Packed:
        (slabs, sets), levels = self._set_groups().shape, self._matrix.levels
        header_bytes = 32 if levels == Levels.TABLE else 0
        scale_bytes = sets * (96 if levels == Levels.INTEGERS else 64)
        return self._layout([self._matrix.bits] * slabs, header_bytes, scale_bytes)

    def sources(self, device: torch.device) -> list[Tensor | None]:
        matrix, table = self._matrix, self._matrix.table
        return [
            *_unpacked(matrix, device, 256 if matrix.levels == Levels.FP8 else 1),
            None if table is None else table.half(),
            torch.from_numpy(self._set_groups()).int(),
            self.order(),
        ]

    def _set_groups(self) -> NDArray[np.int64]:
        """The group of each set of scales, [slabs, sets], with as few sets as will do.

        Units that the last slab repeats are -1.
        """
        sizes = np.bincount(self._matrix.row_groups) // UNIT_ROWS
        units = np.repeat(np.arange(len(sizes)), sizes)
        whole = len(units) // _SLAB_UNITS * _SLAB_UNITS
        slabs = np.insert(units, whole, [-1] * (-len(units) % _SLAB_UNITS)).reshape(-1, _SLAB_UNITS)
        return next(slabs[:, ::n] for n in (4, 2, 1) if (slabs[:, ::n].repeat(n, 1) == slabs).all())


class Fp4Packer(Packer[GroupedMatrix]):
    """Packs NVFP4 and MXFP4, whose groups are in order and of one size. fp4.cuh has the factors."""

    kernel = "pack_fp4"

    def fits(self) -> bool:
        return super().fits() and self._matrix.rows % UNIT_ROWS == 0

    def coding(self) -> Coding:
        return Coding(4, int(self._matrix.row_groups[SLAB_ROWS - 1]) + 1, Levels.FP4)

    def places(self) -> None:
        return None

    def layout(self) -> Packed:
        slab_bits = [4] * -(-self._matrix.rows // SLAB_ROWS)
        return self._layout(slab_bits, 32, scale_bytes=self.coding().sets * STRIP_COLUMNS)

    def gain(self) -> float:
        return 2.0 ** math.ceil(math.log2(self._matrix_scale()))

    def sources(self, device: torch.device) -> list[Tensor | None]:
        codes, scales, _ = _unpacked(self._matrix, device, 128)
        if not (scales.isfinite() & (scales >= 0)).all():
            raise LoadError(
                "An FP4 matrix has a scale outside 0 to 448, which the cuda kernel cannot hold. "
                "Set model.kernel to torch."
            )
        return [codes, scales, scales.new_tensor(self._matrix_scale() / self.gain())]

    def _matrix_scale(self) -> float:
        assert self._matrix.table is not None
        return float(self._matrix.table[2]) * 2**14 / 128  # that entry stands for 1


def _unpacked(matrix: GroupedMatrix, device: torch.device, factor: int) -> list[Tensor]:
    """All its codes, its scales times `factor` in FP16, and its zeros."""
    moved, groups = matrix.to(device), int(matrix.row_groups.max()) + 1
    codes = torch.empty(matrix.rows, matrix.columns, dtype=torch.uint8, device=device)
    scales = codes.new_empty(groups, matrix.columns, dtype=torch.half)
    zeros = codes.new_zeros(groups, matrix.columns)
    for start, end in slices(matrix.rows, matrix.columns):
        some, part = slice(start, end), moved.unpack(start, end)
        codes[:, some] = part.codes
        scales[:, some] = part.scales[:groups] * factor
        if part.zeros is not None:
            zeros[:, some] = part.zeros[:groups]
    return [codes, scales, zeros]


_PACKERS: dict[str, Callable[[Any], Packer[Any]]] = {
    Exl2Matrix.layout: Exl2Packer,
    Exl3Matrix.layout: Exl3Packer,
    GroupedMatrix.layout: lambda it: (Fp4Packer if it.levels == Levels.FP4 else GroupedPacker)(it),
}


def can_pack(matrix: Matrix) -> bool:
    return matrix.layout in _PACKERS and packer_of(matrix).fits()


def packer_of(matrix: Matrix) -> Packer[Any]:
    """The packer of a matrix that `can_pack` has accepted."""
    return _PACKERS[matrix.layout](matrix)
