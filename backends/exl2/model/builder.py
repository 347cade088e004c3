"""Moves a run of layers onto a device."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from loguru import logger
from torch import Tensor

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.torch_ops import TorchOps
from backends.exl2.layers.decoder_layer import build_layer
from backends.exl2.layers.embedding import build_embedding
from backends.exl2.layers.head import Head
from backends.exl2.layers.layer_inputs import build_layer_inputs
from backends.exl2.model.decoder import Stage
from backends.exl2.spec.layers import WINDOW_GROUP, CacheSpec, LayerSpec
from backends.exl2.spec.model import ModelSpec


def build_stage(
    model: ModelSpec,
    kernels: Kernels,
    indices: range,
    has_head: bool,
    cache_size: int,
    on_module: Callable[[], None],
    window_cache_size: int = 0,
    states: int = 0,
) -> Stage:
    """Builds those layers, with a cache of `cache_size` tokens. `on_module` counts progress.

    Layers with a sliding window get `window_cache_size` tokens instead, unless that is 0.
    Recurrent layers get so many `states`.
    """
    ops, shape, weights = kernels.ops, model.shape, model.weights
    assert len(indices) in (0, shape.layers) or not shape.is_indivisible
    head = embedding = layer_inputs = None
    if has_head:
        # The head is the largest matrix. It goes first, while there is room for two copies of it.
        projection = kernels.for_matrices(weights.head).head(weights.head)
        head = Head(weights.norm.to(ops.device), projection, shape.logit_scale, shape.logit_cap)
        torch.cuda.empty_cache()
        on_module()
    if 0 in indices:
        embedding = build_embedding(model, ops)
        layer_inputs = weights.layer_inputs and build_layer_inputs(weights.layer_inputs, kernels)
    specs = [model.layer(index, bool(window_cache_size)) for index in indices]
    caches = _allocate(specs, ops, {None: cache_size, WINDOW_GROUP: window_cache_size}, states)
    layers = []
    for index, spec, cache in zip(indices, specs, caches, strict=True):
        layers.append(build_layer(spec, model.layer_weights(index), kernels, cache))
        on_module()
    capturable = ops.capturable and not any(layer.is_host_bound for layer in layers)
    _warn_of_slow_paths(model, kernels, indices, capturable)
    return Stage(ops, capturable, embedding, layers, shape.residual_scale, head, layer_inputs)


def _allocate(
    specs: list[LayerSpec], ops: TorchOps, tokens: dict[int | None, int], states: int
) -> list[Tensor]:
    """Each layer's bytes, given the tokens of each cache group.

    Layers share an allocation, since torch would round up each one's. But pages of one size have
    their own, which page_copier.py reads as a table, and so have states.
    """

    def together(sizes: dict[int, int]) -> Iterator[tuple[int, Tensor]]:
        memory = torch.empty(sum(sizes.values()), dtype=torch.uint8, device=ops.device)
        return zip(sizes, memory.split([*sizes.values()]), strict=True)

    allocations = defaultdict[int | None, dict[int, int]](dict)  # by the size of a token
    owners = [*range(len(specs))]
    for index, (_, _, cache) in enumerate(specs):
        if isinstance(cache, CacheSpec) and cache.source is not None:
            owners[index] = cache.source
        elif isinstance(cache, CacheSpec):
            # One page beyond a pool's takes the padding rows of graphs.
            size = cache.bytes_per_token(ops.dtype)
            allocations[size][index] = (tokens[cache.group] + PAGE_SIZE) * size
        else:
            allocations[None][index] = states * cache.nbytes
    memory = {index: own for sizes in allocations.values() for index, own in together(sizes)}
    return [memory[owner] for owner in owners]


def _warn_of_slow_paths(model: ModelSpec, kernels: Kernels, indices: range, graphs: bool) -> None:
    matrices = [matrix for index in indices for matrix in model.weights.layers[index].matrices]
    quantised = [matrix for matrix in matrices if matrix.is_quantised]
    if unsuited := sum(not kernels.preferred.supports(matrix) for matrix in quantised):
        logger.warning(
            "{} of {} matrices do not suit the {} kernel, so torch decodes them at every step, "
            "which is slow. docs/models/formats.md says what each kernel runs.",
            unsuited,
            len(matrices),
            kernels.preferred.name,
        )
    if kernels.ops.capturable and not graphs:
        logger.warning(
            "The experts run one by one, without CUDA graphs, which is slow. The cuda kernel "
            "batches those of a quantised model, and model.quantize makes one."
        )
