"""The `torch` matrix kernel: any format on any device, and the twin of the faster kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from backends.exl2.formats import DenseMatrix, Matrix
from backends.exl2.formats.grouped import WEIGHTS_AT_ONCE, slices
from backends.exl2.kernels.matrices import MatrixKernel, Projection
from backends.exl2.spec.weights import LayerWeights

_BYTES_TO_DECODE = 24  # per weight: the temporaries of `dequantise`, a slice at a time
_BLOCK_TOKENS = 64  # about as many as a card multiplies in the time that it reads the weights


class TorchKernel(MatrixKernel):
    """Multiplies by dequantised weights: decoded once on a CPU, and at every step on a GPU."""

    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._keeps_packed = device.type != "cpu"

    def supports(self, matrix: Matrix) -> bool:
        return True

    def size(self, matrix: Matrix) -> int:
        if matrix.is_quantised and self._keeps_packed:
            return matrix.nbytes
        return matrix.rows * matrix.columns * self._dtype.itemsize

    def scratch(self, layer: LayerWeights) -> int:
        packed = any(matrix.is_quantised for matrix in layer.matrices)
        return WEIGHTS_AT_ONCE * _BYTES_TO_DECODE if packed else 0

    def linear(self, matrix: Matrix) -> Projection:
        bias = None if matrix.bias is None else self._own_copy(matrix.bias)
        if not matrix.is_quantised:
            dense = self._own_copy(matrix.dequantise().T).contiguous()
            return Projection(lambda x: linear(x, dense, bias))

        packed = matrix.to(self._device)
        bounds = slices(matrix.rows, matrix.columns)
        if not self._keeps_packed:
            decoded = torch.empty(matrix.columns, matrix.rows, dtype=self._dtype)
            for start, end in bounds:
                decoded[start:end] = packed.dequantise(start, end).T
            return Projection(lambda x: linear(x, decoded, bias))

        def multiply(x: Tensor) -> Tensor:
            y = torch.cat([x @ packed.dequantise(*some).to(x.dtype) for some in bounds], 1)
            return y if bias is None else y.add_(bias)

        return Projection(multiply)

    def joined(self, matrices: Sequence[Matrix]) -> Projection:
        if any(matrix.is_quantised for matrix in matrices):
            return super().joined(matrices)
        weight, bias = torch.cat([matrix.dequantise().T for matrix in matrices]), None
        if any(matrix.bias is not None for matrix in matrices):
            bias = torch.cat(
                [torch.zeros(m.columns) if m.bias is None else m.bias for m in matrices]
            )
        return self.linear(DenseMatrix(weight, bias))

    def _own_copy(self, stored: Tensor) -> Tensor:
        """Never a view of the file, which may change under a loaded model."""
        return stored.to(self._device, self._dtype, copy=True)


class BlockedTorchKernel(TorchKernel):
    """Multiplies in blocks of one height. cuBLAS orders its sums by the shapes that it is given,
    so a token then gets the same bits in any batch."""

    def linear(self, matrix: Matrix) -> Projection:
        multiply = super().linear(matrix).apply

        def in_blocks(x: Tensor) -> Tensor:
            blocks = pad(x, (0, 0, 0, -len(x) % _BLOCK_TOKENS)).split(_BLOCK_TOKENS)
            return torch.cat([*map(multiply, blocks)])[: len(x)]

        return Projection(in_blocks)
