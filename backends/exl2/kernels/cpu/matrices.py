"""The `cpu` matrix kernel: which matrices it takes, and which of them it fuses."""

import sys
from collections.abc import Sequence

from torch import Tensor

from backends.exl2.config.architecture import Activation, Experts
from backends.exl2.formats import Matrix
from backends.exl2.kernels.cpu.compiler import Compiler
from backends.exl2.kernels.cpu.experts import HostMixture, can_mix
from backends.exl2.kernels.cpu.packers import HostArena, can_pack, packer_of, share_coding
from backends.exl2.kernels.cpu.product import HostProduct
from backends.exl2.kernels.matrices import (
    ExpertMlps,
    MatrixKernel,
    Mlp,
    MlpParts,
    Projection,
    gated,
)
from backends.exl2.kernels.routing import choose_experts
from backends.exl2.spec.weights import LayerWeights, MlpWeights


class CpuKernel(MatrixKernel):
    """Multiplies by packed weights with the CPU's vector instructions, on all of torch's threads.

    For weights of integers, each 32 inputs are rounded to 16 bits with a scale of their own.
    """

    name = "cpu"

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._arena = HostArena(compiler)

    def supports(self, matrix: Matrix) -> bool:
        return can_pack(matrix)

    def size(self, matrix: Matrix) -> int:
        return packer_of(matrix).layout.nbytes

    def scratch(self, layer: LayerWeights) -> int:
        return 0

    def inner_rows(self, layer: LayerWeights) -> int:
        return super().inner_rows(layer) + 1  # and down's prepared inputs

    def expect(self, matrices: Sequence[Matrix]) -> None:
        self._arena = HostArena(self._compiler, matrices)

    def linear(self, matrix: Matrix) -> Projection:
        return self.joined([matrix])

    def head(self, matrix: Matrix) -> Projection:
        return self.linear(matrix)

    def joined(self, matrices: Sequence[Matrix]) -> Projection:
        if not share_coding(matrices):
            return super().joined(matrices)
        return Projection(HostProduct(self._compiler, [[*map(self._arena.pack, matrices)]]))

    def gated_mlp(
        self, gate: Matrix, up: Matrix, down: Matrix, activation: Activation
    ) -> Projection:
        inner, last = self.joined([gate, up]).apply, [[self._arena.pack(down)]]
        outer = HostProduct(self._compiler, last, activation)
        parts = MlpParts(
            lambda x: inner(x).chunk(2, 1)[::-1],
            lambda up, gate: gated(gate, up, activation),
            HostProduct(self._compiler, last),
        )
        return Mlp.of(parts, fused=lambda x: outer(inner(x)))

    def experts(
        self, mlps: Sequence[MlpWeights], activation: Activation, choice: Experts
    ) -> ExpertMlps | None:
        if not can_mix(mlps):
            return None
        packed = [[*map(self._arena.pack, mlp.matrices)] for mlp in mlps]
        mixture = HostMixture(self._compiler, packed, activation)

        def mix(x: Tensor, logits: Tensor, by_expert: Tensor | None) -> Tensor:
            return mixture(x, *choose_experts(logits, by_expert, choice))

        return ExpertMlps([], mix, sys.maxsize)
