"""Runs one layer of the server's own decoder without the others, so that autograd can follow it."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from backends.engine.scheduling.pages import PAGE_SIZE, pages_for
from backends.engine.scheduling.step import Chunk, ChunkStates
from backends.exl2.formats import DenseMatrix
from backends.exl2.kernels.batch import Batch, BatchLayout, pack
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.torch_matrices import TorchKernel
from backends.exl2.kernels.torch_ops import TorchOps
from backends.exl2.layers.decoder_layer import build_layer
from backends.exl2.layers.embedding import build_embedding
from backends.exl2.layers.layer_inputs import build_layer_inputs
from backends.exl2.model.builder import build_stage
from backends.exl2.model.decoder import Stage
from backends.exl2.spec.layers import CacheSpec
from backends.exl2.spec.model import ModelSpec
from backends.exl2.spec.parameters import Attention
from backends.exl2.spec.weights import LayerInputWeights
from common.tokenization.text_files import Passage

BATCH_TOKENS = 2048  # the most that are read at once, with each passage rounded up to whole pages

# What a batch's layers leave for the next: the residual stream, and by its layer's index each cache
# that later layers borrow. The first layer takes an empty one.
Stream = dict[int, Tensor]
RESIDUAL = -1


def batches_of(passages: Sequence[Passage], device: torch.device) -> Iterator[Batch]:
    """Packs the passages into steps, in which each is read whole, from an empty cache."""
    chunks: list[Chunk] = []
    used = 0
    for passage in passages:
        if (used + (count := pages_for(len(passage)))) * PAGE_SIZE > BATCH_TOKENS:
            yield _batch(chunks, device)
            chunks, used = [], 0
        pages = array("i", range(used, used := used + count))
        ids, states = array("i", passage), ChunkStates(None, {})
        chunks.append(Chunk(len(chunks), 0, len(passage), ids, pages, last=True, states=states))
    yield _batch(chunks, device)


def _batch(chunks: list[Chunk], device: torch.device) -> Batch:
    rows = sum(chunk.size for chunk in chunks)
    layout = BatchLayout(recurrent=True)
    packed, spans = pack(chunks, rows, pages_for(BATCH_TOKENS), layout)
    return Batch.unpack(torch.from_numpy(packed).to(device), rows, spans, layout)


def moved(stream: Stream, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Stream:
    return {key: tensor.to(device, dtype) for key, tensor in stream.items()}


def lone_head(model: ModelSpec, device: torch.device) -> Stage:
    """The last norm and the output layer, in float32."""
    kernel = TorchKernel(device, torch.float32)
    kernels = Kernels(TorchOps(device, torch.float32), kernel, kernel)
    return build_stage(model, kernels, range(0), True, 0, lambda: None)


class LoneLayer:
    """A layer in float32, whose matrices run on `kernel`."""

    def __init__(
        self, model: ModelSpec, index: int, kernel: TorchKernel, device: torch.device
    ) -> None:
        self.device, self._index, self._shape = device, index, model.shape
        self._ops = _DifferentiableOps(device, torch.float32)
        kernels, spec = Kernels(self._ops, kernel, kernel), model.layer(index)
        size = spec.cache.bytes_per_token(torch.float32) if isinstance(spec.cache, CacheSpec) else 0
        memory = torch.empty(BATCH_TOKENS * size, dtype=torch.uint8, device=device)
        self._layer = build_layer(spec, model.layer_weights(index), kernels, memory)
        self._embedding = build_embedding(model, self._ops)
        inputs = model.weights.layer_inputs
        self._inputs = inputs and build_layer_inputs(_own_columns(inputs, index), kernels)

    def forward(self, stream: Stream, batch: Batch) -> Stream:
        """What the layer makes of a float32 stream on its device. That one stays as it is."""
        ops, layer, shape, ids = self._ops, self._layer, self._shape, batch.ids
        # No id is pending, so any tensor can stand for those last sampled.
        residual = stream[RESIDUAL].clone() if stream else self._embedding.apply(ops, batch, ids)
        own_input = None
        if self._inputs:
            embedded = self._embedding.apply(ops, batch, ids)
            own_input = self._inputs.apply(ops, embedded, ids, ids)[:, 0]
        source = shape.in_layer(self._index).cache_source
        ops.borrowed = None if source is None else stream[source]
        update = layer.forward(ops, residual, None, batch, shape.residual_scale, own_input)
        ops.add_norm(residual, update, layer.mixer_norm, None)  # for the addition
        stream = stream | {RESIDUAL: residual}
        if any(other.cache_source == self._index for other in shape.layer_shapes):
            stream[self._index] = torch.stack(ops.attention.caches)
        return stream


def _own_columns(inputs: LayerInputWeights, index: int) -> LayerInputWeights:
    """The per-layer embeddings of only that layer."""
    width = len(inputs.norm.weight)
    start, end = index * width, (index + 1) * width
    projection = DenseMatrix(inputs.projection.dequantise(start, end).T)
    return inputs._replace(table=inputs.table[:, start:end], projection=projection)


class _DifferentiableOps(TorchOps):
    """Gives each step's attention a cache of its own, since autograd cannot follow a write into
    the bytes that a stage's layers share."""

    borrowed: Tensor | None = None  # the keys and values to read, if the layer writes none
    attention: Attention  # with the last step's cache

    def embedding_table(self, table: Tensor) -> Tensor:
        return table  # every layer has it, so a copy would be slow

    def store(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        empty = map(torch.zeros_like, (attention.keys, attention.values))
        keys, values = empty if self.borrowed is None else self.borrowed
        self.attention = replace(attention, keys=keys, values=values)
        return super().store(qkv, self.attention, batch).clone()  # the layer may scale them

    def attend(
        self, queries: Tensor, attention: Attention, batch: Batch, places: Tensor | None
    ) -> Tensor:
        return super().attend(queries, self.attention, batch, places)
