"""Unquantised weights in FP16, BF16 or FP32, as Transformers saves them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

TENSORS = ("weight",)


@dataclass(frozen=True, slots=True)
class DenseMatrix:
    """A `Matrix` of plain floats."""

    layout: ClassVar[str] = "dense"
    is_quantised: ClassVar[bool] = False

    weight: Tensor  # [columns, rows]
    bias: Tensor | None = None

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        weight = tensors["weight"]
        if weight.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(f"it is stored as {weight.dtype}, in a format that Tortie lacks")
        if weight.dim() != 2:
            raise ValueError(f"it has the shape {tuple(weight.shape)}, which is no matrix's")
        return cls(weight, tensors.get("bias"))

    @property
    def rows(self) -> int:
        return self.weight.shape[1]

    @property
    def columns(self) -> int:
        return self.weight.shape[0]

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def to(self, device: torch.device) -> Self:
        bias = None if self.bias is None else self.bias.to(device)
        return type(self)(self.weight.to(device), bias)

    def cropped(self, rows: int, columns: int) -> Self:
        bias = None if self.bias is None else self.bias[:columns]
        return type(self)(self.weight[:columns, :rows], bias)

    def split(self, widths: Sequence[int], groups: int = 1) -> tuple[Self, ...]:
        """The matrices that this one holds side by side, in each of `groups` runs of columns."""

        def parts(tensor: Tensor) -> list[Tensor]:
            pieces = tensor.unflatten(0, (groups, -1)).split([w // groups for w in widths], dim=1)
            return [piece.flatten(0, 1) for piece in pieces]

        biases = [None] * len(widths) if self.bias is None else parts(self.bias)
        return tuple(map(type(self), parts(self.weight), biases))

    def dequantise(self, start: int = 0, end: int | None = None) -> Tensor:
        """A view, in the stored type."""
        return self.weight[start:end].T
