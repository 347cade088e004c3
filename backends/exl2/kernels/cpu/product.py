"""Launches the product of tokens with packed matrices."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from backends.exl2.kernels.cpu.compiler import Compiler
from backends.exl2.kernels.cpu.multiply import TILE_ROWS, block_columns, multiply, prepare
from backends.exl2.kernels.cpu.packers import HostMatrix


class Tiles(NamedTuple):
    """Rows that are sorted by expert, cut into the tiles of multiply.py."""

    table: Tensor  # int32 [tiles, 3]: the expert, the first row, and how many
    size: int
    rows: int
    height: int  # of the tallest

    @classmethod
    def of(cls, counts: Iterable[tuple[int, int]]) -> Self:
        """Takes each expert that has rows, with their number."""
        table, rows = [], 0
        for expert, count in counts:
            for first in range(0, count, TILE_ROWS):
                table.append((expert, rows + first, min(count - first, TILE_ROWS)))
            rows += count
        height = max((count for *_, count in table), default=0)
        return cls(torch.from_numpy(np.array(table, np.int32)), len(table), rows, height)


@lru_cache(maxsize=256)
def _plain_tiles(tokens: int) -> Tiles:
    return Tiles.of([(0, tokens)])


class HostProduct:
    """The product with some matrices side by side, which share their coding.

    `experts` has one such list, or one of the same sizes for each expert.
    """

    def __init__(self, compiler: Compiler, experts: Sequence[Sequence[HostMatrix]]) -> None:
        self._matrices = every = [matrix for own in experts for matrix in own]
        self._addresses = torch.tensor([matrix.memory.data_ptr() for matrix in every])
        coding, columns = every[0].layout.coding, [matrix.layout.columns for matrix in experts[0]]
        self._parts, self._columns = len(columns), sum(columns)
        self._row_bytes = max(matrix.layout.header.units for matrix in every) * coding.input_bytes
        places = [
            (part, column, before + column)
            for part, (count, before) in enumerate(
                zip(columns, accumulate([0, *columns]), strict=False)
            )
            for column in range(0, count, block_columns(coding))
        ]
        self._across, self._places = len(places), torch.tensor(places, dtype=torch.int32)
        widths = tuple(sorted({width for matrix in every for width in matrix.widths}))
        self._prepare = compiler.kernel(prepare, coding)
        self._multiply = compiler.kernel(multiply, compiler.target, coding, widths)

    def __call__(
        self, x: Tensor, tiles: Tiles | None = None, sources: Tensor | None = None
    ) -> Tensor:
        """Takes float32 [tokens, inputs]. Row r of the tiles is token `sources[r]`, or else r."""
        table, size, rows, height = tiles or _plain_tiles(x.shape[0])
        if (strides := x.stride())[1] != 1:
            strides = (x := x.contiguous()).stride()
        parts, columns = self._parts, self._columns
        prepared = torch.empty(rows * parts * self._row_bytes, dtype=torch.uint8)
        shared, y = (
            (self._addresses, parts, table, prepared, self._row_bytes),
            x.new_empty(rows, columns),
        )
        self._prepare(size * parts * height, *shared, height, sources, x, strides[0])
        self._multiply(size * self._across, *shared, self._across, self._places, y, columns)
        return y
