"""Chooses a device's kernels: the first that fits wins, unless `model.kernel` names one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from loguru import logger

from backends.exl2.blueprint import Blueprint
from backends.exl2.formats import DenseMatrix, Matrix
from backends.exl2.kernels.cuda.launcher import Launcher, open_launcher
from backends.exl2.kernels.cuda.matrices import CudaKernel
from backends.exl2.kernels.cuda.ops import CudaOps
from backends.exl2.kernels.exllamav2 import Exllamav2Kernel
from backends.exl2.kernels.matrices import KernelUnavailable, MatrixKernel
from backends.exl2.kernels.torch_matrices import TorchKernel
from backends.exl2.kernels.torch_ops import TorchOps
from common.errors import LoadError
from common.loading import LoadOptions


@dataclass(frozen=True, slots=True)
class Kernels:
    ops: TorchOps
    preferred: MatrixKernel
    fallback: TorchKernel

    def for_matrices(self, *matrices: Matrix) -> MatrixKernel:
        return self.preferred if all(map(self.preferred.supports, matrices)) else self.fallback


def choose_kernels(device: torch.device, model: Blueprint, options: LoadOptions) -> Kernels:
    # FP16 on every GPU, also for BF16 weights: Turing has no BF16.
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    fallback = TorchKernel(device, dtype)
    matrices = [matrix for layer in model.weights.layers for matrix in layer.matrices]
    largest = max(matrix.rows * matrix.columns for matrix in matrices)
    launcher: Callable[[], Launcher] = cache(lambda: open_launcher(device))
    candidates: dict[str, Callable[[], MatrixKernel]] = {
        "cuda": lambda: CudaKernel(launcher()),
        "exllamav2": lambda: Exllamav2Kernel(device, options.unsafe_launch, largest),
        "torch": lambda: fallback,
    }
    names: list[str]
    if options.kernel != "auto":
        names, reasons = [options.kernel], ["model.kernel asks for it"]
    elif device.type == "cpu":
        names, reasons = ["torch"], ["there is no GPU"]
    elif all(isinstance(matrix, DenseMatrix) for matrix in matrices):
        names, reasons = ["torch"], ["the model is not quantised"]
    else:
        names, reasons = list(candidates), []

    for name in names:
        try:
            preferred = candidates[name]()
            break
        except KernelUnavailable as reason:
            if name == options.kernel:
                raise LoadError(
                    f"model.kernel is {name}, which cannot run on {device}: {reason}. With "
                    "model.kernel: auto, the fastest kernel that works is used."
                ) from None
            reasons.append(f"not {name}: {reason}")

    ops = TorchOps(device, dtype)
    if device.type != "cpu" and options.kernel != "torch":
        try:
            ops = CudaOps(launcher(), model.shape, model.weights.layers[0].qk_norm is not None)
        except KernelUnavailable as reason:
            reasons.append(f"no cuda attention: {reason}")
    logger.info(
        "Kernels on {}: {} for matrices, {} for attention ({}).",
        device,
        preferred.name,
        ops.name,
        "; ".join(reasons) or "the fastest, and they suit this card",
    )
    return Kernels(ops, preferred, fallback)
