"""Chooses a device's kernels: the first that fits wins, unless `model.kernel` names one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from loguru import logger
from torch import Tensor

from backends.exl2.formats import DenseMatrix, Matrix
from backends.exl2.kernels.cuda.launcher import Launcher, open_launcher
from backends.exl2.kernels.cuda.matrices import CudaKernel
from backends.exl2.kernels.cuda.ops import CudaOps
from backends.exl2.kernels.cuda.sums import Sums
from backends.exl2.kernels.devices import handicap, name_of
from backends.exl2.kernels.exllamav2 import Exllamav2Kernel
from backends.exl2.kernels.matrices import KernelUnavailable, MatrixKernel
from backends.exl2.kernels.torch_matrices import BlockedTorchKernel, TorchKernel
from backends.exl2.kernels.torch_ops import TorchOps
from backends.exl2.spec.model import ModelSpec
from common.errors import LoadError
from common.protocol.loading import KernelChoice, LoadOptions


@dataclass(frozen=True, slots=True)
class Kernels:
    """The kernels chosen for one model on one device."""

    ops: TorchOps
    preferred: MatrixKernel
    fallback: TorchKernel
    is_deterministic: bool = False  # a token gets the same bits in a step of any length
    launcher: Launcher | None = None  # if `ops` are the cuda kernels
    offload: MatrixKernel | None = None

    def offloading(self, matrices: Sequence[Matrix]) -> Self:
        """The same kernels, but those matrices stay in host memory."""
        from backends.exl2.kernels.offload.matrices import OffloadKernel  # it imports LLVM

        kernel = OffloadKernel(matrices, self.ops.device, self.preferred, self.launcher)
        return replace(self, offload=kernel)

    def for_matrices(self, *matrices: Matrix) -> MatrixKernel:
        """The preferred kernel if it supports all these, and otherwise torch; unless they are
        offloaded."""
        if self.offload and all(map(self.offload.supports, matrices)):
            return self.offload
        return self.preferred if all(map(self.preferred.supports, matrices)) else self.fallback

    def narrow(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """The float32 product with a few unquantised columns, given as [columns, rows]."""
        matrix = DenseMatrix(weight)
        return (self.preferred.router(matrix) or self.fallback.head(matrix)).apply


def dtype_on(device: torch.device) -> torch.dtype:
    """The type to compute in. FP16 on every GPU, also for BF16 weights: Turing has no BF16."""
    return torch.float32 if device.type == "cpu" else torch.float16


def choose_kernels(device: torch.device, model: ModelSpec, options: LoadOptions) -> Kernels:
    """Chooses the kernels, and logs why. Raises LoadError if the one asked for cannot run."""
    matrices = [matrix for layer in model.weights.layers for matrix in layer.matrices]
    sums = Sums.chosen(name_of(device), options.deterministic, options.fp16_sums)
    chooser = KernelChooser(device, options.kernel, options.unsafe_launch, sums)
    preferred = chooser.for_matrices(
        largest=max(matrix.rows * matrix.columns for matrix in matrices),
        is_quantised=any(matrix.is_quantised for matrix in matrices),
    )
    ops = chooser.for_attention(model, options.pin_embedding)
    if options.deterministic and (ops.name != "cuda" or preferred.name == "exllamav2"):
        raise LoadError(
            f"model.deterministic needs the cuda kernels, which {device} does not get "
            f"({chooser.reasons}). Turn it off to load this model here."
        )
    logger.info(
        "Kernels on {}: {} for matrices, {} for attention ({}).",
        device,
        preferred.name,
        ops.name,
        chooser.reasons,
    )
    launcher = chooser.launcher() if isinstance(ops, CudaOps) else None
    return Kernels(ops, preferred, chooser.fallback, options.deterministic, launcher)


class KernelChooser:
    """Tries a device's kernels from the fastest down, and keeps the reasons for its choices."""

    def __init__(
        self, device: torch.device, asked: KernelChoice, unsafe_launch: bool, sums: Sums = Sums.FP32
    ) -> None:
        self._device, self._asked, self._unsafe_launch = device, asked, unsafe_launch
        self._dtype = dtype_on(device)
        self.launcher: Callable[[], Launcher] = cache(lambda: open_launcher(device, sums))
        self._reasons: list[str] = []
        self._plain_ops = TorchOps(device, self._dtype)
        fallback = BlockedTorchKernel if sums is Sums.ORDERED else TorchKernel
        self.fallback = fallback(device, self._dtype)
        if slow := handicap(device):
            logger.warning("The {} {}.", name_of(device), slow)
            self._reasons.append("this card is slow with any")

    @property
    def reasons(self) -> str:
        return "; ".join(self._reasons) or "the fastest, and they suit this card"

    def for_matrices(self, largest: int = 1, is_quantised: bool = True) -> MatrixKernel:
        """The matrix kernel for a model whose largest matrix has `largest` weights.

        Raises LoadError if the one asked for cannot run.
        """
        candidates: dict[str, Callable[[], MatrixKernel]] = {
            "cuda": self._cuda_kernel,
            "exllamav2": lambda: Exllamav2Kernel(self._device, self._unsafe_launch, largest),
        }
        if self._asked == "auto" and self._device.type == "cpu":
            self._reasons.append("there is no GPU")
            candidates = {"cpu": self._cpu_kernel}
        if self._asked != "auto":
            self._reasons.append("model.kernel asks for it")
            candidates["cpu"] = self._cpu_kernel
            candidates = {name: make for name, make in candidates.items() if name == self._asked}
        elif not is_quantised:
            self._reasons.append("the model is not quantised")
            return self.fallback

        for name, make in candidates.items():
            try:
                return make()
            except KernelUnavailable as reason:
                if name == self._asked:
                    raise LoadError(
                        f"model.kernel is {name}, which cannot run on {self._device}: {reason}. "
                        "With model.kernel: auto, the fastest kernel that works is used."
                    ) from None
                self._reasons.append(f"not {name}: {reason}")
        return self.fallback

    def _cuda_kernel(self) -> MatrixKernel:
        kernel = CudaKernel(launcher := self.launcher())
        if launcher.sums is Sums.FP16:
            self._reasons.append("long prompts are summed in FP16")
        return kernel

    def _cpu_kernel(self) -> MatrixKernel:
        if self._device.type != "cpu":
            raise KernelUnavailable("that is a GPU, which CUDA_VISIBLE_DEVICES=-1 would hide")
        try:  # here, so that a model on a GPU does not pay for LLVM
            from backends.exl2.kernels.cpu.compiler import host_compiler
        except (ImportError, OSError) as error:  # the latter, if its library cannot be loaded
            raise KernelUnavailable(f"llvmlite cannot be imported ({error})") from error
        from backends.exl2.kernels.cpu.matrices import CpuKernel
        from backends.exl2.kernels.cpu.ops import CpuOps

        compiler = host_compiler()
        self._reasons.append(f"this CPU has {compiler.target.name}")
        self._plain_ops = CpuOps(compiler)
        return CpuKernel(compiler)

    def for_attention(self, model: ModelSpec, pin_embedding: bool = True) -> TorchOps:
        """The kernels for attention, norms and sampling. On a CPU they follow `for_matrices`."""
        if self._device.type != "cpu" and self._asked != "torch":
            normed_heads = any(layer.qk_norm for layer in model.weights.layers)
            try:
                return CudaOps(self.launcher(), model.shape, normed_heads, pin_embedding)
            except KernelUnavailable as reason:
                self._reasons.append(f"no cuda attention: {reason}")
        return self._plain_ops
