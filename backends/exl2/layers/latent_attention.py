"""Latent attention (MLA), which caches one short vector for all heads' keys and values.

A head's key is a RoPE key that all heads share, and a product of the token's latent. Its value is
another product of that latent. Neither is ever formed: the first matrix is absorbed into the
queries, and the second is applied to attention's result. What is left between them is attention
with one key-value head, whose key is the RoPE key and then the latent, and whose value is the
latent (DeepSeek-AI, "DeepSeek-V2", 2024).
"""

from typing import NamedTuple

from torch import Tensor

from backends.exl2.kernels.batch import Batch
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.matrices import Projection
from backends.exl2.kernels.torch_ops import TorchOps
from backends.exl2.layers.attention import attend, build_parameters
from backends.exl2.spec.layers import AttentionSpec, CacheSpec
from backends.exl2.spec.parameters import Attention, Latent, Norm
from backends.exl2.spec.weights import LayerWeights


class LatentAttention(NamedTuple):
    """A latent attention block on a device, with its cache."""

    inputs: Projection  # gives the queries or their own latent, then the latent and the RoPE key
    queries: tuple[Norm, Projection] | None  # make them from their latent, if they have one
    latent: Latent
    parameters: Attention
    output: Projection

    @property
    def places(self) -> Tensor | None:
        """The order of columns in which it takes its input."""
        return self.inputs.places

    @property
    def cache_bytes(self) -> int:
        return self.parameters.keys.nbytes

    def fill_cache(self, ops: TorchOps, x: Tensor, batch: Batch) -> Tensor:
        """Caches the batch's latents, and returns its queries."""
        queries, keys = self.inputs.apply(x).tensor_split([-self.parameters.head_dim], dim=1)
        if self.queries:
            norm, projection = self.queries
            queries = projection.apply(ops.normalise(queries, norm, projection.places))
        return ops.store(ops.absorb(queries, keys, self.latent), self.parameters, batch)

    def forward(self, ops: TorchOps, x: Tensor, batch: Batch) -> Tensor:
        attended = attend(ops, self.fill_cache(ops, x, batch), self.parameters, batch, None)
        return self.output.apply(ops.to_values(attended, self.latent, self.output.places))


def build_latent_attention(
    spec: AttentionSpec, cache: CacheSpec, weights: LayerWeights, kernels: Kernels, memory: Tensor
) -> LatentAttention:
    """Moves the block to the kernels' device. `memory` is the bytes for its cache."""
    assert weights.latent is not None
    own, device, queries = weights.latent, kernels.ops.device, None
    if own.queries:
        norm, matrix = own.queries
        queries = norm.to(device), kernels.for_matrices(matrix).linear(matrix)
    expansion = own.expansion.to(device).dequantise().to(kernels.ops.dtype, copy=True)
    by_head = expansion.unflatten(1, (spec.heads, -1))  # [latent, heads, a key's part and a value]
    keys, values = by_head.tensor_split([-weights.output.rows // spec.heads], dim=2)
    return LatentAttention(
        kernels.for_matrices(*weights.qkv).joined(weights.qkv),
        queries,
        Latent(
            own.norm.to(device),
            keys.transpose(0, 1).contiguous(),
            values.permute(1, 2, 0).contiguous(),
        ),
        build_parameters(spec, cache, weights, kernels.ops, memory),
        kernels.for_matrices(weights.output).linear(weights.output),
    )
