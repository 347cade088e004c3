"""Cuts rows or columns out of a matrix exactly, in its own format, for tensor parallelism.

Rows and columns are named by rising indices. Rows go in whole blocks of `stored_inputs`, and
columns in any choice whose number is a multiple of `grain`; but EXL3's in whole blocks as well.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from backends.exl2.formats.dense import DenseMatrix
from backends.exl2.formats.derived import DerivedMatrix
from backends.exl2.formats.exl2 import UNIT_ROWS, Exl2Matrix
from backends.exl2.formats.exl3 import BLOCK, TILE, Exl3Matrix
from backends.exl2.formats.grouped import Codes, GroupedMatrix, slices
from backends.exl2.formats.matrix import Matrix

# By layout. EXL3 rotates each block, and kernels read plain floats eight at a time.
_GRAINS = {"exl2": UNIT_ROWS, "exl3": BLOCK, "grouped": UNIT_ROWS, "dense": 8}


def can_cut(matrix: Matrix) -> bool:
    return matrix.layout in _GRAINS


def grain(matrix: Matrix) -> int:
    """The fewest rows or columns that can be cut out."""
    return _GRAINS[matrix.layout]


def stored_inputs(matrix: Matrix) -> Tensor:
    """The input that each stored row meets. Under act-order they are scattered."""
    if isinstance(matrix, Exl2Matrix):
        return matrix.places.argsort()
    if isinstance(matrix, GroupedMatrix):
        return matrix.row_groups.argsort(stable=True)
    return torch.arange(matrix.rows)


def take_columns(matrix: Matrix, columns: Tensor) -> Matrix:
    """The matrix that gives only those outputs."""
    bias = None if matrix.bias is None else matrix.bias[columns]
    match matrix:
        case Exl2Matrix():
            nibbles = torch.arange(0, 32, 4, dtype=torch.int32)
            codes = (matrix.codes[..., None] >> nibbles & 15).flatten(1)[:, columns]
            codes = (codes.unflatten(1, (-1, 8)) << nibbles).sum(2, dtype=torch.int32)
            words = matrix.words.gather(1, columns.expand(len(matrix.words), -1))
            return replace(matrix, words=words, codes=codes, bias=bias)
        case Exl3Matrix():
            padded = _whole_blocks(columns)
            return replace(
                matrix,
                columns=len(columns),
                trellis=matrix.trellis.index_select(1, padded[::TILE] // TILE),
                output_scales=matrix.output_scales[padded],
                bias=bias,
            )
        case GroupedMatrix():
            return GroupedCut.of(matrix, torch.arange(matrix.rows), columns, bias)
        case _:
            return DenseMatrix(matrix.dequantise().T[columns], bias)


def take_rows(matrix: Matrix, inputs: Tensor, keeps_bias: bool) -> Matrix:
    """The matrix that takes only those inputs. The products of such parts add up to the whole's,
    if one of them keeps the bias."""
    bias = matrix.bias if keeps_bias else None
    match matrix:
        case Exl2Matrix():
            return replace(_exl2_rows(matrix, inputs), bias=bias)
        case Exl3Matrix():
            padded = _whole_blocks(inputs)
            return replace(
                matrix,
                rows=len(inputs),
                trellis=matrix.trellis.index_select(0, padded[::TILE] // TILE),
                input_scales=matrix.input_scales[padded],
                bias=bias,
            )
        case GroupedMatrix():
            return GroupedCut.of(matrix, inputs, torch.arange(matrix.columns), bias)
        case _:
            return DenseMatrix(matrix.dequantise().T[:, inputs], bias)


def _whole_blocks(indices: Tensor) -> Tensor:
    """The indices, and those of any padding in their last block."""
    return (indices[::BLOCK, None] + torch.arange(BLOCK)).flatten()


def _exl2_rows(matrix: Exl2Matrix, inputs: Tensor) -> Exl2Matrix:
    stored = matrix.places[inputs]
    units = np.unique(stored.numpy() // UNIT_ROWS)
    words = np.flatnonzero(
        np.isin(np.arange(len(matrix.unit_bits)), units).repeat(matrix.unit_bits)
    )
    bits = matrix.unit_bits[units]
    groups, firsts, unit_groups = np.unique(
        matrix.unit_groups.numpy()[units], return_index=True, return_inverse=True
    )
    table = np.stack([bits, bits.cumsum() - bits], axis=1)[firsts]
    return Exl2Matrix(
        words=matrix.words.index_select(0, torch.from_numpy(words)),
        codes=matrix.codes[groups],
        scale_max=matrix.scale_max[groups],
        groups=torch.from_numpy(table.astype(np.uint16).view(np.int16).flatten()),
        places=stored.argsort().argsort().int(),
        unit_groups=torch.from_numpy(unit_groups),
        unit_bits=bits,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class GroupedCut(DerivedMatrix):
    """Some of the rows and columns of a grouped matrix."""

    whole: GroupedMatrix
    kept_rows: Tensor
    kept_groups: Tensor
    kept_columns: Tensor

    @classmethod
    def of(cls, whole: GroupedMatrix, rows: Tensor, columns: Tensor, bias: Tensor | None) -> Self:
        groups, row_groups = whole.row_groups[rows].unique(return_inverse=True)
        return cls(
            rows=len(rows),
            columns=len(columns),
            bits=whole.bits,
            levels=whole.levels,
            table=whole.table,
            row_groups=row_groups,
            bias=bias,
            whole=whole,
            kept_rows=rows,
            kept_groups=groups,
            kept_columns=columns,
        )

    def _working_on(self, device: torch.device) -> Self:
        return replace(self, whole=self.whole.to(device))

    def unpack(self, start: int, end: int) -> Codes:
        wanted, pieces = self.kept_columns[start:end], []
        rows = self.kept_rows, self.kept_groups, self.kept_groups
        for first, last in slices(self.whole.rows, self.whole.columns):
            if len(columns := wanted[(first <= wanted) & (wanted < last)] - first):
                fields = zip(self.whole.unpack(first, last), rows, strict=True)
                pieces.append([it[own][:, columns] for it, own in fields if it is not None])
        return Codes(*(torch.cat(field, dim=1) for field in zip(*pieces, strict=True)))
