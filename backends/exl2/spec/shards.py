"""Tensor parallelism's view of a model: for each device, a narrower model of the same depth.

A shard has some of the heads, with their cache, and some of each MLP's inner width. So its blocks
give partial results, which add up to the model's.

Heads go in *bundles*: the fewest that every layer and format can set apart, as a rule one key-value
head and its queries. The matrices out of the heads and out of an MLP are cut by *blocks* of stored
rows. These are dealt in turn, since EXL2's bit widths fall along the rows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from backends.exl2.config.architecture import Architecture
from backends.exl2.formats import DenseMatrix, Matrix
from backends.exl2.formats.cutting import can_cut, grain, stored_inputs, take_columns, take_rows
from backends.exl2.spec.lora_weights import Target
from backends.exl2.spec.model import ModelSpec
from backends.exl2.spec.weights import LayerWeights, MlpWeights

BLOCK_ROWS = 128  # the least that the cuda kernel takes. Narrow matrices have smaller blocks


class Division(NamedTuple):
    """How much of each layer each device has."""

    bundles: tuple[int, ...]  # 0 where there are too few to go round
    blocks: tuple[int, ...]  # of `mlp_blocks`; other MLPs are dealt in the same proportions


def deal(count: int, speeds: Sequence[float], limits: Sequence[int] = ()) -> list[int]:
    """The owner of each of `count` pieces: one for everybody, and then each for whoever would be
    done with it first. The list is shorter if their `limits` are reached."""
    turns = (
        (held and (held + 1) / speed, owner)
        for owner, speed in enumerate(speeds)
        for held in range(min(limits[owner], count) if limits else count)
    )
    return [owner for _, owner in sorted(turns)[:count]]


def obstacle(model: ModelSpec, devices: int, least_rows: int = 0) -> str | None:
    """Why the model cannot have so many shards, with `least_rows` of each MLP, if it cannot."""
    shape, layers = model.shape, model.weights.layers
    if shape.is_indivisible:
        return "its layers share caches or embeddings"
    if shape.latent:
        return "all the heads of its attention share one cache"
    if shape.family.qk_norm == "across_heads" or any(layer.side_norms for layer in layers):
        return "it has norms inside a block that need all of its width"
    if not all(can_cut(matrix) for layer in layers for matrix in layer.matrices):
        return "its matrices are stored in slices"
    mlps = (mlp for layer in layers for mlp in mlps_of(layer))
    if any(mlp.down.rows < devices * max(_mlp_grain(mlp), least_rows) for mlp in mlps):
        return f"its MLPs are too narrow for {devices} devices"
    return None


def mlps_of(layer: LayerWeights) -> list[MlpWeights]:
    return [*layer.mlps, *filter(None, [layer.shared_mlp])]


def head_bundles(model: ModelSpec) -> int:
    """How many bundles the heads make."""
    shape = model.shape
    counts = [own.kv_heads for own in shape.variants]
    counts += [shape.delta_net.key_heads] if shape.delta_net else []
    for layer in model.weights.layers:
        sides = [(layer.output, layer.output.rows)]
        sides += [(it, width) for it, parts in _by_heads(layer, shape) for width in parts]
        counts += [1 if width % grain(it) else width // grain(it) for it, width in sides]
    return math.gcd(*counts)


def mlp_blocks(model: ModelSpec, devices: int) -> int:
    """How many blocks the model's usual MLP makes: an expert, if it has those."""
    return len(_blocks(model.weights.layers[-1].mlps[0], devices))


@dataclass(frozen=True, slots=True)
class Shard(ModelSpec):
    """One device's part of a model. Its `shape` has its own heads, but its `weights` are still the
    whole model's: `layer_weights` copies out one layer's at a time."""

    whole: Architecture
    division: Division
    rank: int

    @classmethod
    def of(cls, model: ModelSpec, division: Division, rank: int) -> Self:
        def own(heads: int) -> int:
            return heads * max(division.bundles[rank], 1) // sum(division.bundles)

        whole, delta = model.shape, model.shape.delta_net
        shape = replace(
            whole,
            heads=own(whole.heads),
            kv_heads=own(whole.kv_heads),
            layer_shapes=tuple(it._replace(kv_heads=own(it.kv_heads)) for it in whole.layer_shapes),
            delta_net=delta
            and replace(delta, key_heads=own(delta.key_heads), value_heads=own(delta.value_heads)),
        )
        given = {field.name: getattr(model, field.name) for field in fields(ModelSpec)}
        given["shape"] = shape
        return cls(**given, whole=whole, division=division, rank=rank)

    @property
    def has_own_heads(self) -> bool:
        """If not, it repeats those of the first shard, and their result must be left out."""
        return self.division.bundles[self.rank] > 0

    def by_heads(self, *widths: int) -> Tensor:
        """Its indices along parts of those widths, each of which runs through all the heads."""
        bundles, rank = self.division.bundles, self.rank * self.has_own_heads
        own = slice(first := sum(bundles[:rank]), first + bundles[rank])
        parts = torch.arange(sum(widths)).split([*widths])
        return torch.cat([part.view(sum(bundles), -1)[own].flatten() for part in parts])

    def output_inputs(self, index: int) -> Tensor:
        """The columns of the heads' result for which it has that layer's output matrix. They are as
        many as its own heads give, but under act-order they are not the same."""
        output, bundles = self.weights.layers[index].output, self.division.bundles
        stored = stored_inputs(output)
        if (stored.diff() > 0).all():
            return self.by_heads(output.rows)
        blocks = stored.split(math.gcd(output.rows // sum(bundles), BLOCK_ROWS))
        return _dealt(blocks, [*filter(None, bundles)], self.rank * self.has_own_heads)

    def inner(self, mlp: MlpWeights) -> Tensor:
        """Its columns of an MLP's inner width."""
        shares = self.division.blocks
        return _dealt(_blocks(mlp, len(shares)), shares, self.rank)

    def layer_weights(self, index: int) -> LayerWeights:
        layer, is_first = self.weights.layers[index], self.rank == 0
        cut = [
            take_columns(it, self.by_heads(*parts)) for it, parts in _by_heads(layer, self.whole)
        ]
        return replace(
            self._with_own_vectors(layer),
            qkv=tuple(cut[: len(layer.qkv)]),
            attention_gate=layer.attention_gate and cut[-1],
            output=take_rows(layer.output, self.output_inputs(index), keeps_bias=is_first),
            mlps=[*map(self._cut_mlp, layer.mlps)],
            shared_mlp=layer.shared_mlp and self._cut_mlp(layer.shared_mlp),
        )

    def adapted_indices(self, index: int) -> dict[Target, Tensor]:
        """Its inputs of that layer's o_proj and down_proj, and its outputs of the other targets."""
        layer, indices = self.weights.layers[index], dict[Target, Tensor]()
        if not layer.delta:
            queries, keys, *_ = (self.by_heads(matrix.columns) for matrix in layer.qkv)
            indices |= {"q_proj": queries, "k_proj": keys, "v_proj": keys}
            indices["o_proj"] = self.output_inputs(index)
        if not layer.router:
            inner = self.inner(layer.mlps[0])
            indices |= {"gate_proj": inner, "up_proj": inner, "down_proj": inner}
        return indices

    def _cut_mlp(self, mlp: MlpWeights) -> MlpWeights:
        inner = self.inner(mlp)
        return MlpWeights(
            mlp.gate and take_columns(mlp.gate, inner),
            take_columns(mlp.up, inner),
            take_rows(mlp.down, inner, keeps_bias=self.rank == 0),
        )

    def _with_own_vectors(self, layer: LayerWeights) -> LayerWeights:
        """Cuts the small tensors that have an entry for each head."""
        heads = self.whole.heads
        if norm := layer.qk_norm:
            rows = self.by_heads(heads, len(norm.weight) - heads)
            layer = replace(layer, qk_norm=norm._replace(weight=norm.weight[rows]))
        if layer.sinks is not None:
            layer = replace(layer, sinks=layer.sinks[self.by_heads(heads)])
        if delta := layer.delta:
            values = self.by_heads(len(delta.decay_bias))
            delta = delta._replace(
                gates=tuple(
                    DenseMatrix(it.dequantise().T[self.by_heads(it.columns)]) for it in delta.gates
                ),
                convolution=delta.convolution[self.by_heads(*_channels(self.whole))],
                log_decay_rates=delta.log_decay_rates[values],
                decay_bias=delta.decay_bias[values],
            )
        return replace(layer, delta=delta)


def _by_heads(layer: LayerWeights, shape: Architecture) -> Iterator[tuple[Matrix, Sequence[int]]]:
    """The matrices whose columns run through the heads, with the widths of their parts."""
    for matrix in (*layer.qkv, *filter(None, [layer.attention_gate])):
        has_parts = layer.delta and matrix is layer.qkv[0] and len(layer.qkv) > 1
        yield matrix, _channels(shape) if has_parts else [matrix.columns]


def _channels(shape: Architecture) -> list[int]:
    """The widths of Gated DeltaNet's queries, keys and values."""
    assert shape.delta_net
    keys = shape.delta_net.key_heads * shape.delta_net.key_dim
    return [keys, keys, shape.delta_net.width]


def _mlp_grain(mlp: MlpWeights) -> int:
    return max(map(grain, mlp.matrices))


def _blocks(mlp: MlpWeights, devices: int) -> list[Tensor]:
    """The inner columns of each block. The last also has those that are left over."""
    stored = stored_inputs(mlp.down)
    size = BLOCK_ROWS if len(stored) >= devices * BLOCK_ROWS else _mlp_grain(mlp)
    return [*stored.tensor_split([*range(size, len(stored) - size + 1, size)])]


def _dealt(blocks: Sequence[Tensor], shares: Sequence[int], rank: int) -> Tensor:
    owned = zip(blocks, deal(len(blocks), shares), strict=True)
    return torch.cat([block for block, owner in owned if owner == rank]).sort().values
