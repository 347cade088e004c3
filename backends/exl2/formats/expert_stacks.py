"""A layer's experts with one tensor for a matrix of them all: gpt-oss's, which have biases and are
MXFP4 or unquantised, and those that Transformers saves in FP8."""

from collections.abc import Callable

import torch
from torch import Tensor

from backends.exl2.formats import eight_bit, fp4
from backends.exl2.formats.checkpoint import Checkpoint
from backends.exl2.formats.dense import DenseMatrix
from backends.exl2.formats.grouped import Levels
from backends.exl2.formats.matrix import Matrix
from backends.exl2.formats.stored import Tensors, check_shape, in_order
from common.errors import LoadError

_ALL = slice(None)


class ExpertStack:
    """One matrix of `count` experts. Raises LoadError if its tensors have other sizes."""

    def __init__(
        self, checkpoint: Checkpoint, key: str, count: int, rows: int, columns: int
    ) -> None:
        def read(suffix: str, *shape: int, holds_bytes: bool = False) -> Tensor:
            tensor = checkpoint[key + suffix]
            check_shape(suffix.strip("_") or "weight", tensor, count, *shape)
            if holds_bytes != (tensor.element_size() == 1):
                raise ValueError(f"it is stored as {tensor.dtype}, in a format that Tortie lacks")
            return tensor

        self._make: Callable[..., Matrix] = DenseMatrix
        try:
            if f"{key}_blocks" in checkpoint:
                groups = rows // fp4.MX_ROWS
                blocks = read("_blocks", columns, groups, fp4.MX_ROWS // 2, holds_bytes=True)
                scales = read("_scales", columns, groups, holds_bytes=True)
                self._make, weights = fp4.mxfp4, [blocks.flatten(2).view(torch.uint8), scales]
            else:
                weights = [read("", rows, columns).mT]
            self._tensors = [*weights, read("_bias", columns)]  # each is [count, columns, ...]
        except ValueError as error:
            raise LoadError(f"Cannot read {key} in {checkpoint.folder}: {error}.") from None

    def matrices(self, columns: slice = _ALL) -> list[Matrix]:
        """Those columns of each expert's matrix."""
        return [*map(self._make, *(tensor[:, columns] for tensor in self._tensors))]


def has_biased_stack(checkpoint: Checkpoint, key: str) -> bool:
    return f"{key}_bias" in checkpoint or f"{key}_blocks" in checkpoint


def has_scaled_stack(checkpoint: Checkpoint, key: str) -> bool:
    return f"{key}_scale_inv" in checkpoint and checkpoint[key].dtype == torch.float8_e4m3fn


def scaled_stack(
    checkpoint: Checkpoint, key: str, shape: tuple[int, int, int], transposed: bool, parts: int = 1
) -> list[list[Matrix]]:
    """Each expert's FP8 matrix, for each of the `parts` that lie side by side. Raises LoadError.

    `shape` is the count of experts, and a part's rows and columns. A `transposed` stack is stored
    in that order, as its scales are.
    """
    weights, scales = checkpoint[key], checkpoint[f"{key}_scale_inv"]
    (count, rows, columns), span = shape, Tensors(checkpoint, key).span
    try:
        if scales.dim() != 3 or len(scales) != count or not scales.numel():
            raise ValueError("its scale_inv is not a table of scales for each expert")
        if transposed:
            weights, scales = weights.mT, scales.mT
        check_shape("weight", weights, count, parts * columns, rows)
        if scales.shape[1] == 1:  # the parts share it
            scales = scales.expand(-1, parts, -1)
        block_columns = span(parts * columns, scales.shape[1])
        if parts > 1 and columns % block_columns:
            raise ValueError("a block of its scales spans gate and up")
        row_groups = in_order(rows, span(rows, scales.shape[2]))
    except ValueError as error:
        raise LoadError(f"Cannot read {key} in {checkpoint.folder}: {error}.") from None

    def matrix(weight: Tensor, own_scales: Tensor) -> Matrix:
        return eight_bit.EightBitMatrix(
            rows=rows,
            columns=columns,
            bits=8,
            levels=Levels.FP8,
            row_groups=row_groups,
            weight=weight.view(torch.uint8),
            scales=own_scales.float(),
            zeros=None,
            block_columns=block_columns,
        )

    stacks = zip(weights.chunk(parts, dim=1), scales.chunk(parts, dim=1), strict=True)
    return [[*map(matrix, *stack)] for stack in stacks]
