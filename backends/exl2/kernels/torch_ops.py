"""Everything in the decoder but its matrices, in plain torch. `CudaOps` overrides each method."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from backends.engine.sampling.kernels import SamplingKernels
from backends.engine.scheduling.pages import PAGE_SIZE
from backends.exl2.config.architecture import Architecture
from backends.exl2.kernels.batch import Batch, Span
from backends.exl2.kernels.delta_rule import delta_rule
from backends.exl2.kernels.lora_site import LoraSite
from backends.exl2.kernels.matrices import saturate
from backends.exl2.spec.parameters import Attention, Latent, Norm, Recurrence, Rotation, Update

# Not cuDNN's attention, which builds a kernel for every new length.
_FUSED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_QUERIES_AT_ONCE = 256  # bounds the mask, which has an entry for each query and key


class TorchOps:
    """The decoder's operations on one device: embedding, norms, attention, recurrence, adapters.

    Activations are [tokens, width] in `dtype`, but the residual stream is float32.
    Where `places` is given, column i of the result is written to column places[i].
    """

    name = "torch"
    capturable = False  # whether a CUDA graph can replay these with other lengths
    graph_rows = 0  # the most in a graph: as far as the products keep one order of sums

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.sampling = SamplingKernels()

    def scratch(self, shape: Architecture) -> int:
        """The bytes that `attend` borrows for any context."""
        return 0

    def scratch_per_token(self, shape: Architecture) -> int:
        """The bytes that it borrows for each cached token: keys, values, mask and scores."""
        head_dim = max(own.head_dim for own in shape.variants)
        return 16 * shape.heads * head_dim + _QUERIES_AT_ONCE * (16 + 12 * shape.heads)

    def embedding_table(self, table: Tensor) -> Tensor:
        """The table as `embed` takes it: on the host, as a step reads few rows of it."""
        return table.clone()  # the file may change under a loaded model

    def embed(self, table: Tensor, ids: Tensor, sampled: Tensor) -> Tensor:
        """The ids' embeddings, as a new residual stream. Pending ids are read from `sampled`."""
        ids = torch.where(ids < 0, sampled[(-1 - ids).clamp(min=0)].clamp(min=0), ids)
        return table[ids.cpu()].to(self.device, torch.float32)

    def add_norm(
        self, residual: Tensor, update: Update | None, norm: Norm, places: Tensor | None
    ) -> Tensor:
        """Adds `update` to `residual` in place, and gives the norm of the sum."""
        if update is not None:
            values = saturate(update.values).float()
            residual.add_(_normalise(values, update.norm), alpha=update.scale)
            if update.stream_scale != 1:
                residual.mul_(update.stream_scale)
        return place(_normalise(residual, norm).to(self.dtype), places)

    def store(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        """Applies RoPE, caches keys and values, and gives queries [tokens, heads, head_dim]."""
        kv_heads = attention.kv_heads
        vectors = qkv.float().unflatten(1, (-1, attention.head_dim))
        if attention.limit:
            vectors = vectors.clamp(-attention.limit, attention.limit)
        normed = _normalise_heads(vectors[:, : attention.heads + kv_heads], attention)
        by_pair = batch.images.rope_positions
        turned = turn(normed, attention.rotation, batch.positions if by_pair is None else by_pair)
        if attention.borrows_cache:
            return attention.format.rotate(turned).to(self.dtype)
        if attention.latent_rank:
            queries, keys = attention.format.rotate(turned).to(self.dtype).tensor_split([-1], 1)
            attention.keys[batch.slots] = attention.format.encode(keys)
            return queries
        values = vectors[:, -kv_heads:]  # which may be the keys
        if attention.norm and attention.normed_values:
            values = rms_norm(values, [attention.head_dim], eps=attention.norm.eps)
        vectors = attention.format.rotate(torch.cat([turned, values], dim=1))
        queries, keys, values = vectors.to(self.dtype).split(
            [attention.heads, kv_heads, kv_heads], 1
        )
        attention.keys[batch.slots] = attention.format.encode(keys)
        attention.values[batch.slots] = attention.format.encode(values)
        return cast(Tensor, queries)

    def attend(
        self, queries: Tensor, attention: Attention, batch: Batch, places: Tensor | None
    ) -> Tensor:
        """Attention of the queries over their sequences' pages: causal, but for two-way images."""
        outputs = torch.cat(
            [_attend_span(queries[s.rows], attention, batch, s) for s in batch.spans]
        )
        for chunk, rows, length, _ in batch.images.two_way_under(attention.window):
            span = batch.spans[chunk]._replace(rows=rows, length=length)
            outputs[rows] = _attend_span(queries[rows], attention, batch, span, is_causal=False)
        return place(attention.format.rotate(outputs), places)

    def gather(self, x: Tensor, columns: Tensor) -> Tensor:
        """The columns of `x` that an int32 tensor lists."""
        return x.index_select(1, columns)

    def gate(self, attended: Tensor, x: Tensor, columns: Tensor) -> None:
        """Multiplies `attended` in place by the sigmoids of those columns."""
        attended.mul_(self.gather(x, columns).sigmoid_())

    def normalise(self, x: Tensor, norm: Norm, places: Tensor | None) -> Tensor:
        """The RMS norm of `x`, which may be some columns of a wider tensor."""
        return place(_normalise(saturate(x.clone()).float(), norm).to(self.dtype), places)

    def absorb(self, queries: Tensor, keys: Tensor, latent: Latent) -> Tensor:
        """What `store` takes in latent attention: each head's query for the latent, and the key.

        A head of `queries` and a row of `keys` end with the dimensions that RoPE turns. In the
        result those come first.
        """
        heads, rank, key_dim = latent.to_keys.shape
        plain, turned = queries.unflatten(1, (heads, -1)).tensor_split([key_dim], dim=2)
        absorbed = torch.einsum("thk,hlk->thl", plain, latent.to_keys)
        queries = torch.cat([turned, absorbed], dim=2).flatten(1)
        normed = self.normalise(keys[:, :rank], latent.norm, None)
        return saturate(torch.cat([queries, keys[:, rank:], normed], dim=1))

    def to_values(self, attended: Tensor, latent: Latent, places: Tensor | None) -> Tensor:
        """Turns each head's weighted sum of latents into that of its values."""
        sums = attended.unflatten(1, (len(latent.to_values), -1))
        values = torch.einsum("thl,hvl->thv", sums, latent.to_values).flatten(1)
        return place(saturate(values), places)

    def recur(
        self, inputs: Tensor, gates: Tensor, layer: Recurrence, batch: Batch, places: Tensor | None
    ) -> Tensor:
        """Gated DeltaNet, from and to the batch's states. A token's `inputs` are its queries, keys,
        values and output gates, and its float32 `gates` are b and then a."""
        assert batch.states is not None
        results = delta_rule(inputs, gates, layer, batch.states)
        return place(saturate(results.to(self.dtype)), places)

    def adapt(self, x: Tensor, products: Sequence[Tensor], site: LoraSite, tiles: Tensor) -> None:
        """Adds each adapter's term to the site's products, in the rows that `tiles` gives it."""
        for slot, all_factors in site.factors.items():
            rows = tiles[tiles[:, 0] == slot, 1:].flatten()
            rows = rows[rows >= 0]
            for y, factors in zip(products, all_factors, strict=True):
                if factors and len(rows):
                    y[rows] += x[rows] @ factors.shrink.T @ factors.expand.T


def place(x: Tensor, places: Tensor | None) -> Tensor:
    """`x` with column i moved to column places[i]."""
    return x if places is None else torch.empty_like(x).index_copy_(1, places.long(), x)


def _normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None or norm.is_identity:
        return x
    if norm.centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
    return x if norm.bias is None else x + norm.bias


def _normalise_heads(vectors: Tensor, attention: Attention) -> Tensor:
    """Applies the norm of queries and keys, which are [tokens, heads + kv_heads, head_dim]."""
    if not ((norm := attention.norm) and attention.norms_across_heads):
        return _normalise(vectors, norm)
    parts = vectors.split([attention.heads, attention.kv_heads], 1)
    normed = [rms_norm(part, part.shape[1:], eps=norm.eps) for part in parts]
    return torch.cat(normed, 1) * norm.weight


def turn(vectors: Tensor, rotation: Rotation, positions: Tensor) -> Tensor:
    """Applies RoPE to [tokens, heads, head_dim], by a position for each token or for each pair."""
    angles = positions.reshape(len(positions), 1, -1) * rotation.frequencies
    cos, sin = angles.cos() * rotation.gain, angles.sin() * rotation.gain
    dims, half = rotation.dims, rotation.dims // 2
    a, b = (
        (slice(0, dims, 2), slice(1, dims, 2))
        if rotation.interleaved
        else (slice(half), slice(half, dims))
    )
    first, second, turned = vectors[..., a], vectors[..., b], vectors.clone()
    turned[..., a], turned[..., b] = first * cos - second * sin, second * cos + first * sin
    return turned


def _weigh(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, attention: Attention
) -> Tensor:
    if attention.cap is None and attention.sinks is None:
        return scaled_dot_product_attention(queries, keys, values, visible, scale=attention.scale)
    scores = (queries @ keys.mT).float().mul_(attention.scale)
    if attention.cap is not None:
        scores.div_(attention.cap).tanh_().mul_(attention.cap)
    weighed = scores.masked_fill_(~visible, -torch.inf).softmax(-1).to(values.dtype) @ values
    if attention.sinks is None:
        return weighed
    sinks = attention.sinks.view(attention.kv_heads, -1, 1, 1)
    left = (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()  # the share that a sink leaves
    return weighed * left.to(values.dtype)


def _attend_span(
    queries: Tensor, attention: Attention, batch: Batch, span: Span, is_causal: bool = True
) -> Tensor:
    window = attention.window or span.length
    first_query = span.length - len(queries)
    first_key = max(first_query + 1 - window, 0)
    slots = batch.listed_slots[span.page_start * PAGE_SIZE :][first_key : span.length]
    # A key-value head is a batch entry, and its group of query heads shares one copy of it.
    group = attention.heads // attention.kv_heads
    cached = [
        attention.format.decode(cache.index_select(0, slots), queries.dtype)
        .transpose(0, 1)[:, None]
        .expand(-1, group, -1, -1)
        for cache in attention.caches
    ]
    keys, values = cached[0], cached[-1][..., -attention.value_dim :]
    queries = queries.transpose(0, 1).unflatten(0, (-1, group))

    positions = torch.arange(first_key, span.length, device=slots.device)
    outputs = []
    with sdpa_kernel(_FUSED_ATTENTION):
        for start in range(0, span.length - first_query, _QUERIES_AT_ONCE):
            rows = slice(start, start + _QUERIES_AT_ONCE)
            distance = positions[first_query - first_key :][rows, None] - positions
            visible = (distance >= 0) & (distance < window) if is_causal else distance < window
            outputs.append(_weigh(queries[:, :, rows], keys, values, visible, attention))
    return torch.cat(outputs, dim=2).permute(2, 0, 1, 3).flatten(1)
