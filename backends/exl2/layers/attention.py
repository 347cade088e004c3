"""Self-attention over a paged cache."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from backends.exl2.kernels.batch import Batch
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.matrices import Projection
from backends.exl2.kernels.torch_ops import TorchOps, place
from backends.exl2.spec.layers import AttentionSpec, CacheSpec
from backends.exl2.spec.parameters import Attention, GateColumns, Rotation
from backends.exl2.spec.weights import LayerWeights


class SelfAttention(NamedTuple):
    """An attention block on a device, with its cache."""

    qkv: Projection
    parameters: Attention
    output: Projection

    @property
    def places(self) -> Tensor | None:
        """The order of columns in which it takes its input."""
        return self.qkv.places

    @property
    def cache_bytes(self) -> int:
        own = self.parameters
        return 0 if own.borrows_cache else own.keys.nbytes + own.values.nbytes

    def fill_cache(self, ops: TorchOps, x: Tensor, batch: Batch) -> Tensor:
        """Caches the batch's keys and values, and returns its queries."""
        return self._store(ops, self.qkv.apply(x), batch)

    def forward(self, ops: TorchOps, x: Tensor, batch: Batch) -> Tensor:
        queries = self._store(ops, projected := self.qkv.apply(x), batch)
        attended = attend(ops, queries, self.parameters, batch, self.output.places)
        if gate := self.parameters.gate:
            attended.mul_(gate(x).sigmoid_())
        if columns := self.parameters.gate_columns:
            ops.gate(attended, projected, columns.gates)
        return self.output.apply(attended)

    def _store(self, ops: TorchOps, projected: Tensor, batch: Batch) -> Tensor:
        columns = self.parameters.gate_columns
        qkv = ops.gather(projected, columns.qkv) if columns else projected
        return ops.store(qkv, self.parameters, batch.in_group(self.parameters.group))


def attend(
    ops: TorchOps, queries: Tensor, parameters: Attention, batch: Batch, places: Tensor | None
) -> Tensor:
    """`TorchOps.attend` in the layer's own cache group, after any gains of the queries."""
    if gains := parameters.query_gains:
        queries.mul_(gains(batch.positions)[:, None, None])
    return ops.attend(queries, parameters, batch.in_group(parameters.group), places)


def build_attention(
    spec: AttentionSpec, cache: CacheSpec, weights: LayerWeights, kernels: Kernels, memory: Tensor
) -> SelfAttention:
    """Moves the block to the kernels' device. `memory` is the bytes for its cache."""
    device = kernels.ops.device
    qkv = kernels.for_matrices(*weights.qkv).joined(weights.qkv)
    output, gate = kernels.for_matrices(weights.output).linear(weights.output), None
    if matrix := weights.attention_gate:
        # It shares qkv's input and scales output's, but has an order of its own.
        gate = kernels.for_matrices(matrix).linear(matrix).in_plain_order()
        qkv, output = Projection(qkv.in_plain_order()), Projection(output.in_plain_order())
    columns = _gate_columns(spec, cache, output.places, device) if spec.gate_in_queries else None
    parameters = build_parameters(spec, cache, weights, kernels.ops, memory)
    return SelfAttention(qkv, replace(parameters, gate=gate, gate_columns=columns), output)


def build_parameters(
    spec: AttentionSpec, cache: CacheSpec, weights: LayerWeights, ops: TorchOps, memory: Tensor
) -> Attention:
    """What `store` and `attend` take, on their device. `memory` is the bytes for the cache."""
    device = ops.device
    rotation, query_gains = Rotation(torch.empty(0, device=device)), None
    if spec.rope:
        frequencies = spec.rope.frequencies(spec.rotary_dim).to(device)
        rotation = Rotation(frequencies, spec.interleaved, spec.rope.gain)
        query_gains = spec.rope.query_gains if spec.rope.llama_4_scaling_beta else None
    keys, values = cache.keys_and_values(memory, ops.dtype)
    return Attention(
        keys=keys,
        values=values,
        format=cache.format,
        heads=spec.heads,
        rotation=rotation,
        scale=spec.scale,
        window=spec.window,
        cap=spec.cap,
        limit=spec.limit,
        norm=weights.qk_norm and weights.qk_norm.to(device),
        query_gains=query_gains,
        group=cache.group,
        norms_across_heads=spec.norms_across_heads,
        keys_as_values=spec.keys_as_values,
        normed_values=spec.normed_values,
        sinks=None if weights.sinks is None else weights.sinks.to(device, copy=True),
        borrows_cache=cache.source is not None,
        latent_rank=cache.latent_rank,
    )


def _gate_columns(
    spec: AttentionSpec, cache: CacheSpec, places: Tensor | None, device: torch.device
) -> GateColumns:
    vectors = 2 * (spec.heads + cache.kv_heads)
    columns = torch.arange(vectors * cache.format.head_dim, device=device).view(vectors, -1)
    pairs, others = columns[: 2 * spec.heads], columns[2 * spec.heads :]
    gates = place(pairs[1::2].reshape(1, -1), places)[0]
    return GateColumns(torch.cat([pairs[::2], others]).flatten().int(), gates.int())
