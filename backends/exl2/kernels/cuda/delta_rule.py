"""Gated DeltaNet between its matrices, in launches that a CUDA graph can hold."""

import math

import torch
from torch import Tensor

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.exl2.config.architecture import DeltaShape
from backends.exl2.kernels.batch import Batch
from backends.exl2.kernels.cuda.launcher import WARP, Launcher
from backends.exl2.kernels.cuda.sums import Sums
from backends.exl2.kernels.delta_rule import UNIT_EPS
from backends.exl2.spec.parameters import Recurrence

_WARPS = 4  # in convolve.cu, recur.cu and solve_pages.cu
_NORM_WARPS = 16  # in gated_norm.cu
_ROWS = 32  # in recur.cu
_TOKENS_A_WARP = 8  # of convolve.cu, where a step has prompts
_CHUNKS_AT_ONCE = 8  # of recur.cu in such a step, most of whose rows start no chunk
_WEIGHTS_BYTES = 1168  # of PageWeights in delta_page.cuh
_MOST_PAGED_ROWS, _MOST_RUN = 64, 4  # of recur_pages.cu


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
    """As `TorchOps.recur`. Prompts go a page at a time, unless the sums must keep one order."""
    assert batch.states is not None
    shape, rows, tokens, heads = layer.shape, batch.states, len(inputs), layer.shape.value_heads
    by_pages = rows.by_pages if batch.prefills and launcher.sums != Sums.ORDERED else None
    mixed, rates, results = (
        inputs.new_empty(tokens, width, dtype=torch.float32)
        for width in (shape.channels, 4 * heads, shape.width)
    )
    per_warp = _TOKENS_A_WARP if batch.prefills else 1
    launcher.kernel("convolve", **_sizes(shape), TOKENS=per_warp)(
        (-(-(2 * shape.key_heads + heads) // _WARPS), -(-tokens // per_warp), 1),
        _WARPS * WARP,
        *(inputs, gates, layer.convolution, int(layer.activation)),
        *(layer.decay_rates, layer.decay_bias, UNIT_EPS),
        *(layer.states, *rows.columns, by_pages, tokens, mixed, rates),
    )
    at_once = min(len(batch.spans) or tokens, _CHUNKS_AT_ONCE if batch.prefills else tokens)
    launcher.kernel("recur", **_sizes(shape))(
        (shape.key_dim // _ROWS, heads, at_once),
        _WARPS * WARP,
        *(mixed, rates, layer.states, rows.sources, rows.ends, by_pages, tokens, results),
    )
    if by_pages is not None:
        _recur_by_pages(launcher, mixed, rates, layer, batch, results)
    out = inputs.new_empty(tokens, shape.width)
    launcher.kernel("gated_norm", **_sizes(shape))(
        (tokens, 1, 1),
        _NORM_WARPS * WARP,
        *(results, inputs, layer.norm.weight, layer.norm.eps, places, out),
    )
    return out


def _recur_by_pages(
    launcher: Launcher, mixed: Tensor, rates: Tensor, layer: Recurrence, batch: Batch, out: Tensor
) -> None:
    assert batch.states is not None and batch.prefills is not None
    shape, tokens, heads = layer.shape, len(mixed), layer.shape.value_heads
    chunks = min(batch.prefills.most, tokens)
    layout = batch.prefills.bounds, batch.positions, batch.states.by_pages
    pages = tokens // PAGE_SIZE + 2 * chunks
    weights = mixed.new_empty(pages, heads, _WEIGHTS_BYTES, dtype=torch.uint8)
    launcher.kernel("solve_pages", **_sizes(shape))(
        (-(-heads // _WARPS), pages, 1), _WARPS * WARP, mixed, rates, *layout, tokens, weights
    )
    rows = math.gcd(shape.key_dim, _MOST_PAGED_ROWS)
    page_bytes = PAGE_SIZE * 2 * (2 * shape.key_dim + rows + 8) + _WEIGHTS_BYTES
    run = min(launcher.card.shared_bytes // (2 * page_bytes), _MOST_RUN)
    launcher.kernel("recur_pages", **_sizes(shape), ROWS=rows, RUN=run)(
        (shape.key_dim // rows, heads, chunks),
        rows // 16 * WARP,
        *(mixed, weights, layer.states, batch.states.sources, *layout, out),
        shared=2 * run * page_bytes,
    )


def _sizes(shape: DeltaShape) -> dict[str, int]:
    heads = {"KEY_HEADS": shape.key_heads, "VALUE_HEADS": shape.value_heads}
    return heads | {"DIM": shape.key_dim, "TAPS": shape.taps}
