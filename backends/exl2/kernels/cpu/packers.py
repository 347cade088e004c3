"""Brings each format into the layout of layout.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from backends.exl2.formats import DenseMatrix, Exl2Matrix, Exl3Matrix, GroupedMatrix, Matrix
from backends.exl2.formats.exl2 import UNIT_ROWS, WIDTHS
from backends.exl2.formats.exl3 import TILE
from backends.exl2.formats.grouped import Levels, slices
from backends.exl2.kernels.cpu.compiler import Compiler
from backends.exl2.kernels.cpu.ir import LINE
from backends.exl2.kernels.cpu.layout import (
    PAIR_COLUMNS,
    SCALE_BYTES,
    STRIP_COLUMNS,
    HostCoding,
    HostLayout,
    Kind,
)
from backends.exl2.kernels.cpu.units import repack

M = TypeVar("M", bound=Matrix)
_FLOAT_KINDS = {torch.float16: Kind.HALF, torch.bfloat16: Kind.BFLOAT}
_FLOAT_ROWS = 16  # in a unit
_LARGEST_SCALE = 1 << 14  # of a column, once its gain is taken out


class HostMatrix(NamedTuple):
    """A packed matrix in host memory."""

    layout: HostLayout
    memory: Tensor  # uint8
    widths: tuple[int, ...]  # that its kernel must know

    def table(self, name: str, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """The start of one of the tables that its `Header` names."""
        start = getattr(self.layout.header, name)
        return self.memory[start : start + 4 * count].view(dtype)

    def strips(self, start: int = 0, end: int | None = None) -> Tensor:
        """The bytes of the strips that hold those columns, one in each row."""
        header, count = self.layout.header, self.layout.padded_columns // STRIP_COLUMNS
        whole = self.memory[header.strips :][: count * header.strip_bytes].view(count, -1)
        return whole[start // STRIP_COLUMNS : end and -(-end // STRIP_COLUMNS)]


class HostPacker(ABC, Generic[M]):
    """Packs one matrix. Its `layout` reads no weight."""

    def __init__(self, matrix: M) -> None:
        self.matrix = matrix

    @cached_property
    @abstractmethod
    def layout(self) -> HostLayout: ...

    @abstractmethod
    def _fill(self, packed: HostMatrix, compiler: Compiler) -> None:
        """Writes the strips and the gains."""

    def _order(self) -> NDArray[np.int64]:
        order = np.arange(len(self.layout.widths) * self.layout.coding.unit_rows)
        return np.where(order < self.matrix.rows, order, -1)

    def _widths(self) -> tuple[int, ...]:
        return (int(self.layout.widths[0]),)

    def pack(self, memory: Tensor, compiler: Compiler) -> HostMatrix:
        layout, header, bias = self.layout, self.layout.header, self.matrix.bias
        packed, words = HostMatrix(layout, memory, self._widths()), memory.numpy().view(np.int32)
        words[: header.strips // 4] = 0
        tables: dict[int, NDArray[Any]] = {
            0: np.array(header),
            header.unit_table: layout.unit_table.ravel(),
            header.order: self._order(),
        }
        for start, table in tables.items():
            words[start // 4 :][: len(table)] = table
        if bias is not None:
            packed.table("bias", len(bias)).copy_(bias)
        self._fill(packed, compiler)
        return packed

    def _one_width(self, coding: HostCoding, width: int, groups: NDArray[np.int64]) -> HostLayout:
        columns = self.matrix.columns
        padded = columns + -columns % PAIR_COLUMNS
        return HostLayout(coding, columns, padded, np.full(len(groups), width), groups)


def _write_groups(
    packed: HostMatrix, start: int, scales: Tensor, zeros: Tensor | None = None, gain: float = 1
) -> None:
    """Writes the scales [groups, columns] and any zeros of the columns from `start` on."""
    columns = scales.shape[1]
    gains = scales.abs().amax(0).clamp_(min=1e-30) / _LARGEST_SCALE
    packed.table("gains", start + columns)[start:] = gains * gain
    places = torch.from_numpy(np.unique(packed.layout.unit_table[:, 1]) // SCALE_BYTES).long()
    sets = packed.strips(start, start + columns).view(torch.int16).unflatten(1, (-1, STRIP_COLUMNS))
    for index, values in enumerate([(scales / gains).half().view(torch.int16), zeros]):
        if values is not None:
            sets[:, places + index] = values.unflatten(1, (-1, STRIP_COLUMNS)).transpose(0, 1)


def _repack(packed: HostMatrix, start: int, source: Tensor, compiler: Compiler) -> None:
    layout, columns = packed.layout, source.shape[1]
    strips, table = packed.strips(start, start + columns), torch.from_numpy(layout.unit_table)
    compiler.kernel(repack, layout.coding, packed.widths)(
        len(strips), source.contiguous(), columns, len(table), table, strips, strips.stride(0)
    )


def _by_strip(rows: Tensor, unit_rows: int) -> Tensor:
    """[rows, columns] as [strips, units, the bytes of a unit's rows]."""
    units: Tensor = rows.unflatten(1, (-1, STRIP_COLUMNS)).transpose(0, 1).contiguous()
    return units.view(torch.uint8).view(len(units), len(rows) // unit_rows, -1)


class _Exl2(HostPacker[Exl2Matrix]):
    @cached_property
    def layout(self) -> HostLayout:
        matrix, coding = self.matrix, HostCoding(Kind.CENTRED, UNIT_ROWS)
        groups = matrix.unit_groups.numpy()
        return HostLayout(coding, matrix.columns, matrix.columns, matrix.unit_bits, groups)

    def _order(self) -> NDArray[np.int64]:
        order = np.empty(self.matrix.rows, np.int64)
        order[self.matrix.places.numpy()] = np.arange(len(order))
        return order

    def _widths(self) -> tuple[int, ...]:
        return WIDTHS  # so one kernel serves every matrix

    def _fill(self, packed: HostMatrix, compiler: Compiler) -> None:
        _write_groups(packed, 0, self.matrix.scales())
        _repack(packed, 0, self.matrix.words, compiler)


class _Grouped(HostPacker[GroupedMatrix]):
    """Sorts the rows by group, and pads each group to whole units."""

    @cached_property
    def _sizes(self) -> NDArray[np.int64]:
        return np.bincount(self.matrix.row_groups.numpy())

    @cached_property
    def _levels(self) -> tuple[tuple[int, ...], float]:
        """A table's entries as bytes, which is exact for FP4, and what a step of those is worth."""
        if (table := self.matrix.table) is None:
            return (), 256 if self.matrix.levels == Levels.FP8 else 1
        step = (float(table.abs().max()) or 1) / (12 if self.matrix.levels == Levels.FP4 else 127)
        return tuple((table / step).round().int().tolist()), step

    @cached_property
    def layout(self) -> HostLayout:
        matrix, kinds = self.matrix, {Levels.INTEGERS: Kind.OFFSET, Levels.FP8: Kind.FP8}
        is_short = matrix.levels == Levels.FP8 or (self._sizes.max() <= 16 and matrix.bits != 3)
        coding = HostCoding(
            kinds.get(matrix.levels, Kind.TABLE), 16 if is_short else 32, self._levels[0]
        )
        units = -(-self._sizes[self._sizes > 0] // coding.unit_rows)
        return self._one_width(coding, matrix.bits, np.arange(len(units)).repeat(units))

    def _order(self) -> NDArray[np.int64]:
        ends, unit_rows = self._sizes.cumsum(), self.layout.coding.unit_rows
        order = self.matrix.row_groups.numpy().argsort(kind="stable")
        return np.insert(order, ends.repeat(-self._sizes % unit_rows), -1)

    def _fill(self, packed: HostMatrix, compiler: Compiler) -> None:
        matrix, layout = self.matrix, self.layout
        order = torch.from_numpy(self._order()).clamp_(min=0)  # padding meets an input of zero
        used = torch.from_numpy(self._sizes.nonzero()[0])
        for start, end in slices(matrix.rows, matrix.columns):
            codes, scales, zeros = matrix.unpack(start, end)
            padding = 0, (start - end) % STRIP_COLUMNS
            zeros = None if zeros is None else pad(zeros[used], padding)
            _write_groups(packed, start, pad(scales[used], padding), zeros, self._levels[1])
            codes = pad(codes.index_select(0, order), padding)
            if layout.coding.is_integer:
                _repack(packed, start, codes, compiler)
            else:
                units = _by_strip(codes, _FLOAT_ROWS).unflatten(2, (-1, SCALE_BYTES))
                firsts = torch.from_numpy(layout.unit_table[:, 2:] // SCALE_BYTES).long()
                lines = packed.strips(start, end).unflatten(1, (-1, SCALE_BYTES))
                lines[:, firsts + torch.arange(units.shape[2])] = units


class _Dense(HostPacker[DenseMatrix]):
    @cached_property
    def layout(self) -> HostLayout:
        coding = HostCoding(_FLOAT_KINDS[self.matrix.weight.dtype], _FLOAT_ROWS)
        return self._one_width(coding, 16, np.zeros(-(-self.matrix.rows // _FLOAT_ROWS), np.int64))

    def _fill(self, packed: HostMatrix, compiler: Compiler) -> None:
        matrix = self.matrix
        packed.table("gains", matrix.columns).fill_(1)
        for start, end in slices(matrix.rows, matrix.columns):
            padding = 0, (start - end) % STRIP_COLUMNS, 0, -matrix.rows % _FLOAT_ROWS
            units = _by_strip(pad(matrix.dequantise(start, end), padding), _FLOAT_ROWS)
            packed.strips(start, end).copy_(units.flatten(1))


class _Exl3(HostPacker[Exl3Matrix]):
    @cached_property
    def layout(self) -> HostLayout:
        matrix, (units, strips, _) = self.matrix, self.matrix.trellis.shape
        coding = HostCoding(Kind.TRELLIS, TILE, codebook=int(matrix.codebook))
        widths, groups = np.full(units, int(2 * matrix.rate)), np.zeros(units, np.int64)
        return HostLayout(coding, matrix.columns, strips * TILE, widths, groups)

    def _fill(self, packed: HostMatrix, compiler: Compiler) -> None:
        matrix = self.matrix
        packed.table("gains", len(matrix.output_scales)).copy_(matrix.output_scales)
        packed.table("input_scales", len(matrix.input_scales)).copy_(matrix.input_scales)
        pieces = matrix.trellis.unflatten(2, (-1, 2)).flip(3).flatten(2)  # in the ring's order
        tiles = pieces.unflatten(2, (8, -1)).permute(1, 0, 3, 2)
        packed.strips().view(torch.int16).view(tiles.shape).copy_(tiles)


_PACKERS: dict[str, type[HostPacker[Any]]] = {
    Exl2Matrix.layout: _Exl2,
    GroupedMatrix.layout: _Grouped,
    DenseMatrix.layout: _Dense,
    Exl3Matrix.layout: _Exl3,
}


def can_pack(matrix: Matrix) -> bool:
    if isinstance(matrix, DenseMatrix):
        return matrix.weight.dtype in _FLOAT_KINDS
    return matrix.layout in _PACKERS


def packer_of(matrix: Matrix) -> HostPacker[Any]:
    return _PACKERS[matrix.layout](matrix)


def share_coding(matrices: Iterable[Matrix]) -> bool:
    """Whether one kernel can read them all."""
    return len({packer_of(matrix).layout.coding for matrix in matrices}) == 1


def host_bytes(size: int) -> Tensor:
    """From NumPy, since that asks for huge pages, which are quicker to read."""
    memory = torch.from_numpy(np.empty(size + LINE, np.uint8))
    return memory[-memory.data_ptr() % LINE :][:size]


class HostArena:
    """One allocation for many matrices, which lie end to end in the order that they are packed."""

    def __init__(
        self,
        compiler: Compiler,
        matrices: Sequence[Matrix] = (),
        allocate: Callable[[int], Tensor] = host_bytes,
    ) -> None:
        self._compiler = compiler
        self._packers = {id(matrix): packer_of(matrix) for matrix in matrices}
        self._rest = allocate(sum(packer.layout.nbytes for packer in self._packers.values()))

    def pack(self, matrix: Matrix) -> HostMatrix:
        """Packs it here, or by itself if it was not announced."""
        if not (packer := self._packers.pop(id(matrix), None)):
            return HostArena(self._compiler, [matrix]).pack(matrix)
        memory, self._rest = self._rest.tensor_split([packer.layout.nbytes])
        return packer.pack(memory, self._compiler)
