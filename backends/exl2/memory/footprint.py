"""How much memory a model will take with a device's kernels, known before any weight is read."""

from dataclasses import replace

from backends.engine.executor import LOGIT_ROWS, SAMPLED_ROWS
from backends.engine.speculation.draft_states import DRAFT_STATES
from backends.exl2.drafting import DraftHeadSpec
from backends.exl2.formats import Matrix
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.cuda.sums import MOST_PACKED_TOKENS
from backends.exl2.memory.plan import MIB, MemoryFootprint
from backends.exl2.spec.model import ModelSpec
from backends.exl2.spec.weights import LayerWeights

# cuBLAS, loaded kernels, CUDA graphs, the cache tiers' buffers and the allocator's rounding
_LIBRARIES = 256 * MIB
_ROUNDING = MIB  # on average, of a layer's allocation
# Of a draft head, for each of a token's hidden dimensions: the model's state, a float32 copy, the
# embedding, the norms of the two, those joined, and the head's own result.
_JOINING_BYTES = 22
_SCORING_BYTES = 12  # per logit: it, its logprob, and top-k's temporaries
_SAMPLING_BYTES = 88  # per logit, with every stage in use


def measure(
    model: ModelSpec, kernels: Kernels, chunk_size: int, batch_size: int
) -> MemoryFootprint:
    """The model's footprint with these kernels, for steps of up to `chunk_size` tokens."""
    shape, weights = model.shape, model.weights

    def size(*matrices: Matrix) -> int:
        return sum(kernels.for_matrices(matrix).size(matrix) for matrix in matrices)

    def layer_size(layer: LayerWeights) -> int:
        expansion = layer.latent.expansion.columns * shape.value_dim if layer.latent else 0
        norms = (4 + len(layer.side_norms or ())) * norm
        return norms + size(*layer.matrices, *layer.narrow) + expansion * ops.dtype.itemsize

    ops, norm = kernels.ops, 4 * shape.hidden
    scratch = max(
        kernel.scratch(layer)
        for layer in weights.layers
        for kernel in {*map(kernels.for_matrices, layer.matrices)}
    )
    attention = max(2 * (own.heads + own.kv_heads) * own.head_dim for own in shape.variants)
    if delta := shape.delta_net:  # its inputs, and their convolution and results in float32
        attention = max(2 * attention, 4 * (delta.channels + delta.width))
    if latent := shape.latent:  # the queries before they are absorbed, and the values
        attention += shape.heads * (latent.key_dim + shape.rotary_dim + latent.value_dim)
    inner = max(own.inner for own in shape.variants)
    inner *= max(map(kernels.preferred.inner_rows, weights.layers))
    # A token's float32 residual, and all that it has at once in its widest moment.
    token = 4 * shape.hidden + ops.dtype.itemsize * (3 * shape.hidden + inner + attention)
    if shape.experts:  # each chosen expert has a copy of the token, a result, and its float32 share
        choices = shape.experts.per_token + bool(shape.experts.shared_inner)
        token += choices * (4 * ops.dtype.itemsize + 4) * shape.hidden
        token += choices * ops.dtype.itemsize * shape.experts.inner
    if any(layer.side_norms for layer in weights.layers):  # two more inputs, a result, and a sum
        token += (3 * ops.dtype.itemsize + 4) * shape.hidden
    token += (4 + 3 * ops.dtype.itemsize) * shape.layers * shape.layer_input  # as they are made
    forward = scratch + token * chunk_size
    sampled = max(batch_size, SAMPLED_ROWS)
    logits = weights.head.columns * max(LOGIT_ROWS * _SCORING_BYTES, sampled * _SAMPLING_BYTES)
    sampling = scratch + 6 * shape.hidden * chunk_size + logits
    fixed = _LIBRARIES + ops.scratch(shape) + _ROUNDING * shape.layers * (ops.device.type != "cpu")
    fixed += token * max(ops.graph_rows - MOST_PACKED_TOKENS, 0)  # graphs beyond the usual ones
    specs = [model.layer(index) for index in range(shape.layers)]
    fixed += sum(spec.bytes_per_state for spec in specs)  # on its way to or from a tier
    inputs = weights.layer_inputs  # counted with the head, as such a model is on one device
    return MemoryFootprint(
        layers=tuple(map(layer_size, weights.layers)),
        head=norm + size(weights.head) + (size(inputs.projection) if inputs else 0),
        caches=tuple(spec.bytes_per_token(ops.dtype) for spec in specs),
        working=fixed + forward,
        working_with_head=fixed + max(forward, sampling),
        working_per_token=ops.scratch_per_token(shape),
        working_per_chunk_token=token,
        windows=shape.windows,
        is_indivisible=shape.is_indivisible,
        states=tuple(spec.bytes_per_state for spec in specs),
    )


def measure_head(
    head: DraftHeadSpec, main: ModelSpec, kernels: Kernels, chunk_size: int, batch_size: int
) -> MemoryFootprint:
    """As `measure`, for what a draft head has of its own."""
    needs = measure(head.model, kernels, chunk_size, batch_size)
    joining = sum(kernels.for_matrices(matrix).size(matrix) for matrix in head.matrices)
    states = _JOINING_BYTES * main.shape.hidden * (1 + len(head.taps)) * chunk_size
    return replace(
        needs,
        head=joining + (0 if head.shares_output_layer(main) else needs.head),
        working_with_head=needs.working + states,  # the model's own sampling needs no less
    )


def size_of_experts(model: ModelSpec, kernels: Kernels, layers: range) -> int:
    """The bytes that the experts of those layers take."""
    mixtures = (layer for layer in model.weights.layers[layers.start : layers.stop] if layer.router)
    matrices = (matrix for layer in mixtures for mlp in layer.mlps for matrix in mlp.matrices)
    return sum(kernels.for_matrices(matrix).size(matrix) for matrix in matrices)


def with_adapters(model: MemoryFootprint, reserve: int) -> MemoryFootprint:
    """Adds `reserve` bytes for adapters, spread over the layers, with which they live."""
    return replace(
        model, layers=tuple(size + reserve // len(model.layers) for size in model.layers)
    )


def with_embedding(model: MemoryFootprint, size: int) -> MemoryFootprint:
    """Adds an embedding table of `size` bytes to the first layer, with which it lives."""
    return replace(model, layers=(model.layers[0] + size, *model.layers[1:]))


def with_tower(model: MemoryFootprint, size: int, peak: int) -> MemoryFootprint:
    """Adds a vision tower, which lives with the embedding table and runs beside the steps."""
    return replace(with_embedding(model, size), encoding=peak, tower=size)


def with_taps(model: MemoryFootprint, width: int, chunk_size: int) -> MemoryFootprint:
    """Adds `width` floats to each token, as it enters a stage and as it leaves."""
    size = 2 * 4 * width
    return replace(
        model,
        working=model.working + size * chunk_size,
        working_with_head=model.working_with_head + size * chunk_size,
        working_per_chunk_token=model.working_per_chunk_token + size,
    )


def with_draft(main: MemoryFootprint, draft: MemoryFootprint) -> MemoryFootprint:
    """Adds a draft beside the output layer. The two share working memory, but not graphs."""
    return replace(
        main,
        head=main.head + draft.head + sum(draft.layers) + DRAFT_STATES * sum(draft.states),
        working_with_head=max(main.working_with_head, draft.working_with_head) + _LIBRARIES,
        draft_cache_per_token=sum(draft.caches),
    )
