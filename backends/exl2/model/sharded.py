"""Joins the stages of a tensor split: each runs as ever, but exchanges what its blocks give."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from backends.exl2.kernels.exchange import Exchange
from backends.exl2.kernels.matrices import Projection
from backends.exl2.kernels.torch_ops import place
from backends.exl2.layers.decoder_layer import DecoderLayer
from backends.exl2.model.decoder import Stage
from backends.exl2.spec.lora_weights import Target
from backends.exl2.spec.shards import Shard


class Rank(NamedTuple):
    """One device's part in the exchanges.

    A layer has a sum after each of its blocks. Under act-order, the rows of the output matrix that
    a device has are not those of its own heads, so before that the devices trade columns.
    """

    exchange: Exchange
    number: int
    stage: Stage  # as it was built
    has_own_heads: bool
    trades: list[Tensor | None]  # by layer: the places for `all_to_all`, if it needs one
    adapted_indices: list[dict[Target, Tensor]]  # by layer, as its `Shard` gives them

    def joined(self, stage: Stage) -> Stage:
        """A view of the device's stage that computes the whole model, beside the others'."""
        return replace(stage, layers=[*map(self._joined, stage.layers, self.trades)])

    def _joined(self, layer: DecoderLayer, trade: Tensor | None) -> DecoderLayer:
        def output(x: Tensor) -> Tensor:
            if trade is not None:
                x = self.exchange.all_to_all(self.number, x, trade)
            y = layer.mixer.output.apply(x)
            return self.exchange.all_reduce(self.number, y if self.has_own_heads else y.zero_())

        def mlp(x: Tensor) -> Tensor:
            return self.exchange.all_reduce(self.number, layer.mlp.apply(x))

        return layer._replace(
            mixer=layer.mixer._replace(output=Projection(output, layer.mixer.output.places)),
            mlp=Projection(mlp, layer.mlp.places),
        )


def ranks_of(shards: Sequence[Shard], stages: Sequence[Stage], exchange: Exchange) -> list[Rank]:
    """The parts of the stages that were built from those shards."""
    layers = range(shards[0].shape.layers)
    trades = zip(*(_trades(shards, stages, index) for index in layers), strict=True)
    return [
        Rank(exchange, it.rank, stage, it.has_own_heads, [*own], [*map(it.adapted_indices, layers)])
        for it, stage, own in zip(shards, stages, trades, strict=True)
    ]


def _trades(shards: Sequence[Shard], stages: Sequence[Stage], index: int) -> list[Tensor | None]:
    """For each device: where in one layer's output matrix it wants the columns that all have."""
    width = shards[0].weights.layers[index].output.rows
    held, wanted = [], []  # by device: which of all the heads' columns lies in each of its own
    for shard, stage in zip(shards, stages, strict=True):
        places = stage.layers[index].mixer.output.places  # in which the heads write their results
        both = torch.stack([shard.by_heads(width), shard.output_inputs(index)])
        has, wants = place(both, None if places is None else places.cpu())
        held.append(has)
        wanted.append(wants)
    if all(map(torch.equal, held, wanted)):
        return [None] * len(shards)

    trades: list[Tensor | None] = []
    for wants, stage in zip(wanted, stages, strict=True):
        targets = torch.full((width,), -1).index_copy_(0, wants, torch.arange(len(wants)))
        places = torch.full((len(shards), max(map(len, held))), -1, dtype=torch.int32)
        for shard, has in zip(shards, held, strict=True):
            if shard.has_own_heads:
                places[shard.rank, : len(has)] = targets[has]
        trades.append(places.to(stage.ops.device))
    return trades
