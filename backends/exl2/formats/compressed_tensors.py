"""The `pack-quantized` format of compressed-tensors: W4A16, W8A16 and the like.

Its FP8 and int8 formats are not packed, and are read by eight_bit.py.
"""

import torch
from torch import Tensor

from backends.exl2.formats.bitstream import pack, words_for
from backends.exl2.formats.packed import PackedMatrix
from backends.exl2.formats.stored import Tensors, check_shape, width_of


def read(tensors: Tensors) -> PackedMatrix:
    words, scales = tensors.words("weight_packed"), tensors.scales("weight_scale")
    check_shape("weight_shape", tensors["weight_shape"], 2)
    columns, groups, rows = len(words), scales.shape[1], int(tensors["weight_shape"][1])
    bits = width_of(rows, words.shape[1])
    if len(scales) != 1:
        check_shape("weight_scale", scales, columns, groups)
    return PackedMatrix(
        rows=rows,
        columns=columns,
        bits=bits,
        row_groups=tensors.row_groups(rows, groups, "weight_g_idx"),
        bias=tensors.bias(),
        words=words.T,
        scales=scales.expand(columns, groups).T,
        zeros=_zeros(tensors.get("weight_zero_point"), bits, scales, columns),
    )


def _zeros(stored: Tensor | None, bits: int, scales: Tensor, columns: int) -> Tensor | None:
    if stored is None:
        return None
    if stored.dtype == torch.int32:
        check_shape("weight_zero_point", stored, words_for(columns, bits), scales.shape[1])
        return stored
    # Older versions leave them signed and unpacked, as all do for a matrix with a single scale.
    if stored.numel() != scales.numel():
        raise ValueError("its zero points do not match its scales")
    return pack(stored.reshape(scales.shape).expand(columns, -1).int() + (1 << bits - 1), bits)
