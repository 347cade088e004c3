"""Multiplies a long prompt on the GPU, by a matrix that it fetches from host memory each time."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.exl2.formats.exl3 import BLOCK, Codebook, hadamard, state_values
from backends.exl2.kernels.cpu.layout import Kind
from backends.exl2.kernels.cpu.packers import HostMatrix
from backends.exl2.kernels.cuda.launcher import Launcher

_THREADS = 128  # as in dequantise_host.cu


def streamed_product(launcher: Launcher, matrix: HostMatrix, x: Tensor) -> Tensor:
    """Takes and gives FP16. It borrows the matrix's bytes on the card, and two for each weight."""
    layout, inputs = matrix.layout, x.shape[1]
    moved = matrix._replace(memory=matrix.memory.to(launcher.device, non_blocking=True))
    dense = _dequantised(launcher, moved)
    weights, bias = dense[:-1], dense[-1, : layout.columns]
    if layout.coding.kind != Kind.TRELLIS:
        return torch.addmm(bias, x, weights[:inputs, : layout.columns])
    x = pad(x, (0, len(weights) - inputs)).mul_(moved.table("input_scales", len(weights)))
    y = _rotated(_rotated(x) @ weights)[:, : layout.columns]
    return torch.addcmul(bias, y, moved.table("gains", layout.columns).half())


def _dequantised(launcher: Launcher, matrix: HostMatrix) -> Tensor:
    """FP16 [rows + 1, columns] with their padding. The last row is the bias."""
    device, layout, coding = launcher.device, matrix.layout, matrix.layout.coding
    units, columns = len(layout.widths), layout.padded_columns
    values = None
    if coding.kind == Kind.TRELLIS:
        values = state_values(Codebook(coding.codebook), device)
    elif coding.kind == Kind.TABLE:
        values = _levels(coding.levels, device)
    dense = torch.empty(units * coding.unit_rows + 1, columns, dtype=torch.half, device=device)
    kernel = launcher.kernel("dequantise_host", KIND=int(coding.kind), ROWS=coding.unit_rows)
    kernel((-(-columns // _THREADS), units, 1), _THREADS, matrix.memory, values, columns, dense)
    return dense


@cache
def _levels(levels: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(levels, dtype=torch.half, device=device)


def _rotated(x: Tensor) -> Tensor:
    return (x.view(-1, BLOCK) @ hadamard(x.device).half()).view(x.shape)
