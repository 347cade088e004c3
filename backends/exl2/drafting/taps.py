"""A model's stages, changed to give a head the residual stream as it enters some of their layers.

The streams travel beside each row's own, through later stages, graphs and any cuts of the step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from backends.exl2.drafting.head import on_leading_columns
from backends.exl2.kernels.batch import Batch
from backends.exl2.model.decoder import Stage


@dataclass(frozen=True, slots=True, kw_only=True)
class TappedStage(Stage):
    """A row of its result is that of a plain stage, and then a stream for each of `taps`."""

    taps: tuple[int, ...]  # counted from its own first layer
    hidden: int

    def forward(self, incoming: Tensor, batch: Batch, caches_only: bool = False) -> Tensor:
        size = len(batch.ids), (1 + len(self.taps)) * self.hidden
        dtype = self.ops.dtype if self.head else torch.float32
        result = torch.empty(size, dtype=dtype, device=self.ops.device)
        own, *streams = result.split(self.hidden, dim=1)
        if self.embedding is None:
            result.copy_(incoming)
            incoming = incoming[:, : self.hidden].contiguous()
        taps = dict(zip(self.taps, streams, strict=True))
        own.copy_(self._run(incoming, batch, caches_only, taps))
        return result


def tapped(stage: Stage, first_layer: int, taps: Sequence[int], hidden: int) -> TappedStage:
    """The stage of a model with this hidden size, tapped before those of the model's layers."""
    parts = {field.name: getattr(stage, field.name) for field in fields(stage)}
    parts["head"] = stage.head and on_leading_columns(stage.head, hidden)
    return TappedStage(**parts, taps=tuple(layer - first_layer for layer in taps), hidden=hidden)
