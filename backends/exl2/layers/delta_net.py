"""Gated DeltaNet: a recurrent block, which keeps a state of fixed size in place of a cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backends.exl2.config.architecture import DeltaShape
from backends.exl2.kernels.batch import Batch
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.matrices import Projection
from backends.exl2.kernels.torch_ops import TorchOps, place
from backends.exl2.spec.layers import DeltaNetSpec, StateSpec
from backends.exl2.spec.parameters import Recurrence
from backends.exl2.spec.weights import LayerWeights


class DeltaNet(NamedTuple):
    """A Gated DeltaNet block on a device, with its states."""

    inputs: Projection
    gates: Callable[[Tensor], Tensor]  # takes its columns in the order that `inputs` does
    parameters: Recurrence
    output: Projection

    @property
    def places(self) -> Tensor | None:
        """The order of columns in which it takes its input."""
        return self.inputs.places

    @property
    def cache_bytes(self) -> int:
        return self.parameters.states.nbytes

    def fill_cache(self, ops: TorchOps, x: Tensor, batch: Batch) -> Tensor:
        """Writes the batch's states, and returns the input of `output`."""
        inputs, gates = self.inputs.apply(x), self.gates(x)
        return ops.recur(inputs, gates, self.parameters, batch, self.output.places)

    def forward(self, ops: TorchOps, x: Tensor, batch: Batch) -> Tensor:
        return self.output.apply(self.fill_cache(ops, x, batch))


def build_delta_net(
    spec: DeltaNetSpec, cache: StateSpec, weights: LayerWeights, kernels: Kernels, memory: Tensor
) -> DeltaNet:
    """Moves the block to the kernels' device. `memory` is the bytes for its states."""
    assert weights.delta is not None
    shape, delta, device = spec.shape, weights.delta, kernels.ops.device
    inputs = kernels.for_matrices(*weights.qkv).joined(weights.qkv)
    gates = torch.cat([matrix.dequantise().T.float() for matrix in delta.gates])
    if spec.by_key_head:
        keys = shape.key_heads * shape.key_dim
        columns = _ungrouped(shape, keys, keys, shape.width, shape.width)
        inputs = _reordered(inputs, columns.to(device, torch.int32), kernels.ops)
        gates = gates[_ungrouped(shape, shape.value_heads, shape.value_heads)]
    gates = place(gates, None if inputs.places is None else inputs.places.cpu())

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.float32, copy=True).contiguous()

    return DeltaNet(
        inputs,
        kernels.narrow(gates),
        Recurrence(
            shape=shape,
            states=cache.states(memory),
            convolution=moved(delta.convolution[:, 0].T),
            activation=spec.activation,
            decay_rates=moved(delta.log_decay_rates).exp(),
            decay_bias=moved(delta.decay_bias),
            norm=delta.norm.to(device),
        ),
        kernels.for_matrices(weights.output).linear(weights.output),
    )


def _ungrouped(shape: DeltaShape, *widths: int) -> Tensor:
    """The columns of some parts in turn, where each key head has its share of them together."""
    by_head = torch.arange(sum(widths)).view(shape.key_heads, -1)
    parts = by_head.split([width // shape.key_heads for width in widths], dim=1)
    return torch.cat([part.flatten() for part in parts])


def _reordered(projection: Projection, columns: Tensor, ops: TorchOps) -> Projection:
    """At every step, since the columns of an EXL2 or EXL3 matrix cannot be moved at the load."""
    return Projection(lambda x: ops.gather(projection.apply(x), columns), projection.places)
