"""Launches the product of tokens with packed matrices."""

from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from backends.exl2.config.architecture import Activation
from backends.exl2.kernels.cpu.compiler import Compiler, Launch, in_turn
from backends.exl2.kernels.cpu.multiply import TILE_ROWS, block_columns, multiply, prepare
from backends.exl2.kernels.cpu.packers import HostMatrix


class Tiles(NamedTuple):
    """Rows that are sorted by expert, cut into the tiles of multiply.py."""

    table: "array[int]"  # for each tile: the expert, the first row, and how many
    rows: int
    height: int  # of the tallest

    @classmethod
    def of(cls, counts: Iterable[tuple[int, int]]) -> Self:
        """Takes each expert that has rows, with their number."""
        table, rows = array("i"), 0
        for expert, count in counts:
            for first in range(0, count, TILE_ROWS):
                table.extend((expert, rows + first, min(count - first, TILE_ROWS)))
            rows += count
        return cls(table, rows, max(table[2::3], default=0))


@lru_cache(maxsize=256)
def _plain_tiles(tokens: int) -> Tiles:
    return Tiles.of([(0, tokens)])


class HostProduct:
    """The product with some matrices side by side, which share their coding.

    `experts` has one such list, or one of the same sizes for each expert. With an activation, the
    input is the whole result of a product with an MLP's gate and up.
    """

    def __init__(
        self,
        compiler: Compiler,
        experts: Sequence[Sequence[HostMatrix]],
        activation: Activation | None = None,
    ) -> None:
        self._matrices = every = [matrix for own in experts for matrix in own]
        self._addresses = array("Q", [matrix.memory.data_ptr() for matrix in every])
        coding, self._parts = every[0].layout.coding, len(experts[0])
        self._row_bytes = max(matrix.layout.header.units for matrix in every) * coding.input_bytes
        self._places, self.columns = array("i"), 0
        for part, matrix in enumerate(experts[0]):
            for column in range(0, matrix.layout.columns, block_columns(coding)):
                self._places.extend((part, column, self.columns + column))
            self.columns += matrix.layout.columns
        widths = tuple(sorted({width for matrix in every for width in matrix.widths}))
        self._prepare = compiler.kernel(prepare, coding, activation)
        self._multiply = compiler.kernel(multiply, compiler.target, coding, widths)

    def __call__(self, x: Tensor) -> Tensor:
        """Takes float32 [tokens, inputs]."""
        y = torch.empty(x.shape[0], self.columns)
        self.bind(x.contiguous(), y)()
        return y

    def bind(
        self, x: Tensor, y: Tensor, tiles: Tiles | None = None, sources: "array[int] | None" = None
    ) -> Launch:
        """Takes contiguous tensors. Row r of the tiles and `y` is token `sources[r]`, or else r."""
        tokens, width = x.shape
        table, rows, height = tiles or _plain_tiles(tokens)
        count, across, parts = len(table) // 3, len(self._places) // 3, self._parts
        prepared = torch.empty(rows * parts * self._row_bytes, dtype=torch.uint8)
        shared = self._addresses, parts, table, prepared, self._row_bytes
        return in_turn(
            self._prepare.bind(count * parts * height, *shared, height, sources, x, width),
            self._multiply.bind(count * across, *shared, across, self._places, y, self.columns),
        )
