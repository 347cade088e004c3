"""The layout in which a matrix lives in host memory. cuda/dequantise_host.cu reads it too.

A matrix is one run of bytes: a `Header`, the tables that it points to, and then the strips. A
*strip* is 16 columns, one for each lane of a vector, and is read from top to bottom as one stream.
It is made of *units* of 16 or 32 rows, which each have one width. A group of units that share their
scales begins with those, as 16 FP16, and with 16 int16 zeros if the format has them.

In a unit of integers, a lane's word holds four rows, as the CPU's byte products take them. Narrow
codes share those bytes, in the `planes` that their width splits into. Floats are stored row by row.
A unit of a trellis is one tile: piece 0 of each of its eight runs, then piece 1, and so on, where a
run is 32 weights and a piece is 16 bits.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

STRIP_COLUMNS = 16
PAIR_COLUMNS = 2 * STRIP_COLUMNS  # a matrix is padded to whole pairs of strips
SCALE_BYTES = 2 * STRIP_COLUMNS
UNIT_FIELDS = 3  # in the table of units: its width, and where in a strip its scales and codes are


class Kind(IntEnum):
    """What the codes stand for. Mirrored in dequantise_host.cu."""

    CENTRED = 0  # integers, less 2 ** (width - 1)
    OFFSET = 1  # integers, less their group's zero
    TABLE = 2  # entries of `HostCoding.levels`
    FP8 = 3
    HALF = 4
    BFLOAT = 5
    TRELLIS = 6  # EXL3's, whose widths count half bits


class HostCoding(NamedTuple):
    """What the kernels that read a matrix are compiled for, besides the widths."""

    kind: Kind
    unit_rows: int
    levels: tuple[int, ...] = ()  # signed bytes
    codebook: int = 0

    @property
    def is_integer(self) -> bool:
        """Whether the products are of bytes, for which the inputs are rounded."""
        return self.kind <= Kind.TABLE

    @property
    def group_bytes(self) -> int:
        return SCALE_BYTES * ((self.kind <= Kind.FP8) + (self.kind == Kind.OFFSET))

    @property
    def bytes_per_width(self) -> int:
        """A unit's codes take this times its width."""
        return self.unit_rows * STRIP_COLUMNS // (16 if self.kind == Kind.TRELLIS else 8)

    @property
    def input_bytes(self) -> int:
        """Of a token's prepared inputs for a unit: floats, or else the high bytes of 16-bit
        integers, their low bytes, and in float32 their scale and their sum."""
        return 2 * self.unit_rows + 8 if self.is_integer else 4 * self.unit_rows


def planes(width: int) -> list[tuple[int, int]]:
    """The powers of two that a code's bits are split into, each with the place of its lowest."""
    sizes = [size for size in (8, 4, 2, 1) if width & size]
    return [(size, sum(sizes[:index])) for index, size in enumerate(sizes)]


class Header(NamedTuple):
    """A matrix's first int32s. From `unit_table` on, they count bytes from its start."""

    units: int
    strip_bytes: int
    columns: int
    unit_table: int
    order: int  # int32: the input that each stored row meets, or -1 for padding
    gains: int  # float32, by column: they keep the scales in FP16's range
    bias: int  # float32
    input_scales: int  # float32, of a trellis
    strips: int
    end: int


@dataclass(frozen=True, eq=False)
class HostLayout:
    """Where everything is in one matrix."""

    coding: HostCoding
    columns: int
    padded_columns: int
    widths: NDArray[np.int64]  # by unit
    groups: NDArray[np.int64]  # by unit: rising from 0, with none left out

    @cached_property
    def unit_table(self) -> NDArray[np.int32]:
        group_bytes, sizes = self.coding.group_bytes, self.widths * self.coding.bytes_per_width
        codes = sizes.cumsum() - sizes + (self.groups + 1) * group_bytes
        scales = codes[self.groups.searchsorted(self.groups)] - group_bytes
        return np.stack([self.widths, scales, codes], axis=1).astype(np.int32)

    @cached_property
    def header(self) -> Header:
        coding, units, columns = self.coding, len(self.widths), self.padded_columns
        strip = int(self.widths.sum()) * coding.bytes_per_width
        strip += (int(self.groups[-1]) + 1) * coding.group_bytes
        rows = units * coding.unit_rows
        tables = units * UNIT_FIELDS, rows, columns, columns, rows * (coding.kind == Kind.TRELLIS)
        offsets = [64]
        for size in (*(4 * count for count in tables), strip * columns // STRIP_COLUMNS):
            offsets.append(offsets[-1] + size + -size % 64)
        return Header(units, strip, self.columns, *offsets)

    @property
    def nbytes(self) -> int:
        return self.header.end
