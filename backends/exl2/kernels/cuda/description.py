"""The host's side of product.cuh: what every kernel that multiplies by packed matrices is told."""

import ctypes
from enum import IntEnum

import torch

from backends.exl2.kernels.cuda.packed import Packed

RUN = 4  # shares, which are added up before any others


class Output(IntEnum):
    """What a product writes: FP16, FP32, or the FP16 of activation(gate) * up."""

    HALVES = 0
    FLOATS = 1
    GATED = 2


class Product(ctypes.Structure):
    """The description of a product, as a C struct."""

    _fields_ = (
        ("matrices", Packed * 3),
        ("bias", ctypes.c_void_p),
        ("columns", ctypes.c_int),
        ("output", ctypes.c_int),
        ("activation", ctypes.c_int),
        ("strips_per_block", ctypes.c_int),
        ("lookahead", ctypes.c_int),
    )

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.output == Output.FLOATS else torch.half
