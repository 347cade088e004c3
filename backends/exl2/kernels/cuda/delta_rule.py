"""Gated DeltaNet between its matrices, in three launches that a CUDA graph can hold."""

import torch
from torch import Tensor

from backends.exl2.config.architecture import DeltaShape
from backends.exl2.kernels.batch import Batch
from backends.exl2.kernels.cuda.launcher import WARP, Launcher
from backends.exl2.kernels.delta_rule import UNIT_EPS
from backends.exl2.spec.parameters import Recurrence

_WARPS = 4  # in convolve.cu
_NORM_WARPS = 16  # in gated_norm.cu
_BLOCK = {"ROWS": 32, "OWN_ROWS": 2, "LANES": 8}  # of recur.cu


def suits(shape: DeltaShape) -> bool:
    """Whether the kernels can run heads of these sizes."""
    return shape.key_dim == shape.value_dim <= 256 and shape.key_dim % WARP == 0


def recur(
    launcher: Launcher,
    inputs: Tensor,
    gates: Tensor,
    layer: Recurrence,
    batch: Batch,
    places: Tensor | None,
) -> Tensor:
    """As `TorchOps.recur`."""
    assert batch.states is not None
    shape, tokens, heads = layer.shape, len(inputs), layer.shape.value_heads
    sizes = {"KEY_HEADS": shape.key_heads, "VALUE_HEADS": heads, "DIM": shape.key_dim}
    sizes["TAPS"] = shape.taps
    mixed, rates, results = (
        inputs.new_empty(tokens, width, dtype=torch.float32)
        for width in (shape.channels, 4 * heads, shape.width)
    )
    launcher.kernel("convolve", **sizes)(
        (-(-(2 * shape.key_heads + heads) // _WARPS), tokens, 1),
        _WARPS * WARP,
        *(inputs, gates, layer.convolution, int(layer.activation)),
        *(layer.decay_rates, layer.decay_bias, UNIT_EPS),
        *(layer.states, *batch.states.columns, mixed, rates),
    )
    # No chunk starts after the last one's first token. In a graph, any token may start one.
    starts = batch.spans[-1].rows.start + 1 if batch.spans else tokens
    launcher.kernel("recur", **sizes, **_BLOCK)(
        (shape.key_dim // _BLOCK["ROWS"], heads, starts),
        _BLOCK["ROWS"] // _BLOCK["OWN_ROWS"] * _BLOCK["LANES"],
        *(mixed, rates, layer.states, batch.states.sources, batch.states.depths, tokens, results),
    )
    out = inputs.new_empty(tokens, shape.width)
    launcher.kernel("gated_norm", **sizes)(
        (tokens, 1, 1),
        _NORM_WARPS * WARP,
        *(results, inputs, layer.norm.weight, layer.norm.eps, places, out),
    )
    return out
