"""A byte for each weight, FP8 or int8, with a scale for the matrix, each column, or each block."""

from dataclasses import dataclass

import torch
from torch import Tensor

from backends.exl2.formats.grouped import Codes, Levels
from backends.exl2.formats.stored import StoredMatrix, Tensors

TYPES = {torch.float8_e4m3fn: Levels.FP8, torch.int8: Levels.INTEGERS}


@dataclass(frozen=True, kw_only=True, eq=False)
class EightBitMatrix(StoredMatrix):
    weight: Tensor  # uint8 [columns, rows]: the stored bytes
    scales: Tensor  # [blocks of columns, groups]
    zeros: Tensor | None  # int8, like the scales
    block_columns: int

    def unpack(self, start: int, end: int) -> Codes:
        blocks = torch.arange(start, end, device=self.weight.device) // self.block_columns
        codes, scales = self.weight[start:end].T, self.scales[blocks].T
        if self.levels == Levels.FP8:
            return Codes.of(codes, scales)
        # Flipping the sign bit adds 128.
        if self.zeros is None:
            return Codes.centred(codes ^ 0x80, scales, 8)
        return Codes.of(codes ^ 0x80, scales, self.zeros[blocks].T.short() + 128)


def read(tensors: Tensors) -> EightBitMatrix:
    # Despite its name, the scale of FP8 in blocks multiplies too.
    name = "weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"
    return with_scales(tensors, tensors.scales(name))


def with_scales(tensors: Tensors, scales: Tensor) -> EightBitMatrix:
    weight, zeros = tensors["weight"], tensors.get("weight_zero_point")
    if weight.dtype not in TYPES or weight.dim() != 2 or not weight.numel():
        raise ValueError("its weight is not a table of FP8 or int8")
    if zeros is not None and not zeros.float().any():
        zeros = None
    if zeros is not None and (zeros.dtype != torch.int8 or zeros.numel() != scales.numel()):
        raise ValueError("its zero points are not an int8 for each scale")
    columns, rows = weight.shape
    return EightBitMatrix(
        rows=rows,
        columns=columns,
        bits=8,
        levels=TYPES[weight.dtype],
        row_groups=tensors.row_groups(rows, scales.shape[1], "weight_g_idx"),
        bias=tensors.bias(),
        weight=weight.view(torch.uint8),
        scales=scales if scales.itemsize > 1 else scales.float(),
        zeros=None if zeros is None else zeros.reshape(scales.shape),
        block_columns=tensors.span(columns, len(scales)),
    )
