"""The matrix kernel of a GPU's offloaded matrices."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from loguru import logger
from torch import Tensor

from backends.exl2.config.architecture import Activation, Experts
from backends.exl2.formats import Matrix
from backends.exl2.kernels.cpu.compiler import host_compiler
from backends.exl2.kernels.cpu.experts import HostMixture, can_mix
from backends.exl2.kernels.cpu.packers import HostArena, HostMatrix, host_bytes, share_coding
from backends.exl2.kernels.cpu.product import HostProduct
from backends.exl2.kernels.cuda.launcher import CannotPin, Launcher
from backends.exl2.kernels.matrices import ExpertMlps, MatrixKernel, Projection, gated, saturate
from backends.exl2.kernels.offload.round_trip import RoundTrips
from backends.exl2.kernels.offload.streaming import streamed_product
from backends.exl2.kernels.piecewise_graph import MOST_HOST_ROWS
from backends.exl2.kernels.routing import choose_experts
from backends.exl2.spec.weights import LayerWeights, MlpWeights

# From about so many rows for each, sending experts to the card is quicker than the CPU.
_MOST_EXPERT_ROWS = 16


class OffloadKernel(MatrixKernel):
    """Keeps some matrices packed in host memory. The CPU multiplies a few tokens by them, and for
    more they are streamed to the card. It supports just those matrices."""

    name = "cpu"

    def __init__(
        self,
        matrices: Sequence[Matrix],
        device: torch.device,
        resident: MatrixKernel,
        launcher: Launcher | None,
    ) -> None:
        """`resident` is the device's own kernel. Streaming needs a `launcher`."""
        self._matrices = {id(matrix): matrix for matrix in matrices}
        self._resident = resident
        self._launcher = launcher
        self._compiler = host_compiler()
        self._trips = RoundTrips(device, launcher)
        self._stream = partial(streamed_product, launcher) if launcher else None

    @cached_property
    def _arena(self) -> HostArena:
        """Made at the first use, so that a plan takes no memory."""
        return HostArena(self._compiler, [*self._matrices.values()], self._allocate)

    def _allocate(self, size: int) -> Tensor:
        """Pinned if it can be, which makes streaming several times as fast."""
        if self._launcher:
            try:
                return self._launcher.host_tensor(torch.Size([size]), torch.uint8)
            except CannotPin as error:
                logger.warning(
                    "Offloaded weights cannot be pinned ({}): prompts are slower.", error
                )
        return host_bytes(size)

    def supports(self, matrix: Matrix) -> bool:
        return id(matrix) in self._matrices

    def size(self, matrix: Matrix) -> int:
        return 0

    def scratch(self, layer: LayerWeights) -> int:
        return 0  # memory/offload.py plans it, since it chooses the matrices

    def linear(self, matrix: Matrix) -> Projection:
        return self.joined([matrix])

    def joined(self, matrices: Sequence[Matrix]) -> Projection:
        if not share_coding(matrices):
            return super().joined(matrices)
        packed, stream, trips = [*map(self._arena.pack, matrices)], self._stream, self._trips
        product = HostProduct(self._compiler, [packed])

        def apply(x: Tensor) -> Tensor:
            if len(x) <= MOST_HOST_ROWS or not stream:
                return trips.call(product.bind, [x], product.columns)
            first, *others = (stream(matrix, x) for matrix in packed)
            return torch.cat([first, *others], dim=1) if others else first

        return Projection(apply)

    def router(self, matrix: Matrix) -> Projection | None:
        return self._resident.router(matrix)

    def experts(
        self, mlps: Sequence[MlpWeights], activation: Activation, choice: Experts
    ) -> ExpertMlps | None:
        if not can_mix(mlps):
            return None
        packed, trips = [[*map(self._arena.pack, mlp.matrices)] for mlp in mlps], self._trips
        mixture = HostMixture(self._compiler, packed, activation)

        def mix(x: Tensor, logits: Tensor, by_expert: Tensor | None) -> Tensor:
            shares, chosen = choose_experts(logits, by_expert, choice)
            return trips.call(mixture.bind, [x, shares, chosen], x.shape[1])

        if not self._stream:
            return ExpertMlps([], mix, sys.maxsize)
        each = [Projection(partial(_streamed_mlp, self._stream, it, activation)) for it in packed]
        most_tokens = _MOST_EXPERT_ROWS * choice.count // choice.per_token
        return ExpertMlps(each, mix, max(most_tokens, MOST_HOST_ROWS))  # a graph cannot stream


def _streamed_mlp(
    stream: Callable[[HostMatrix, Tensor], Tensor],
    matrices: Sequence[HostMatrix],
    activation: Activation,
    x: Tensor,
) -> Tensor:
    gate, up, down = matrices
    return stream(down, saturate(gated(stream(gate, x), stream(up, x), activation)))
