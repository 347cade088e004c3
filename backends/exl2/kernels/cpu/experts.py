"""A mixture of experts in two products, which share the chosen experts among the threads."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from backends.exl2.config.architecture import Activation, Experts
from backends.exl2.kernels.cpu.compiler import Compiler
from backends.exl2.kernels.cpu.packers import HostMatrix, share_coding
from backends.exl2.kernels.cpu.product import HostProduct, Tiles
from backends.exl2.kernels.matrices import gated
from backends.exl2.kernels.routing import choose_experts
from backends.exl2.spec.weights import MlpWeights


def can_mix(mlps: Sequence[MlpWeights]) -> bool:
    """Whether they can be one `HostMixture`."""
    return (
        all(mlp.gate for mlp in mlps)
        and share_coding(matrix for mlp in mlps for matrix in mlp.matrices[:2])
        and share_coding(mlp.down for mlp in mlps)
    )


class HostMixture:
    """One layer's experts, as a `Mix` of float32 tensors on the host."""

    def __init__(
        self,
        compiler: Compiler,
        mlps: Sequence[Sequence[HostMatrix]],
        activation: Activation,
        experts: Experts,
    ) -> None:
        """`mlps` has each expert's gate, up and down."""
        self._inner = HostProduct(compiler, [mlp[:2] for mlp in mlps])
        self._outer = HostProduct(compiler, [mlp[2:] for mlp in mlps])
        self._activation = activation
        self._experts = experts

    def __call__(self, x: Tensor, logits: Tensor, by_expert: Tensor | None = None) -> Tensor:
        shares, chosen = choose_experts(logits, by_expert, self._experts)
        choices = chosen.numpy().ravel()
        order, counts = choices.argsort(kind="stable"), np.bincount(choices)
        tiles = Tiles.of(
            zip(counts.nonzero()[0].tolist(), counts[counts > 0].tolist(), strict=True)
        )
        tokens = torch.from_numpy((order // self._experts.choices).astype(np.int32))
        gate, up = self._inner(x, tiles, tokens).chunk(2, 1)
        results = self._outer(gated(gate, up, self._activation), tiles)
        rows = torch.from_numpy(order.argsort().reshape(chosen.shape))
        return embedding_bag(rows, results, mode="sum", per_sample_weights=shares)
