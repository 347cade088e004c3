"""The adapters of a tensor split, which are cut as their matrices are."""

from collections.abc import Callable, Sequence

from torch import Tensor

from backends.exl2.config.architecture import Architecture
from backends.exl2.lora.store import AdapterStore
from backends.exl2.model.decoder import Stage
from backends.exl2.model.sharded import Rank
from backends.exl2.spec.lora_weights import AdapterWeights, LowRank


class ShardedAdapterStore(AdapterStore):
    """The store of stages that are not yet joined: an adapter adds to a device's partial result."""

    def __init__(
        self,
        ranks: Sequence[Rank],
        shape: Architecture,
        slots: int,
        room: Sequence[int],
        on_first_load: Callable[[AdapterStore], None],
    ) -> None:
        super().__init__([rank.stage for rank in ranks], shape, slots, room, on_first_load)
        self._ranks = ranks

    def load(self, slot: int, weights: AdapterWeights) -> None:
        cut: AdapterWeights = {}  # by the store's count of layers, which runs through all stages
        for rank in self._ranks:
            for (layer, target), (shrink, expand) in weights.items():
                if (own := rank.adapted_indices[layer].get(target)) is None:
                    part = LowRank(shrink, expand)  # for the store to refuse
                elif target in ("o_proj", "down_proj"):
                    part = LowRank(shrink[:, own], expand)
                else:
                    part = LowRank(shrink, expand[own])
                cut[rank.number * self.shape.layers + layer, target] = part
        super().load(slot, cut)

    def adapted(self, index: int, tiles: Tensor) -> Stage:
        return self._ranks[index].joined(super().adapted(index, tiles))
