"""Shares out every layer's heads and MLP among the devices, for tensor parallelism.

A step waits for the slowest device, so shares follow the devices' bandwidth as far as memory
allows. The heads come in few bundles, and the MLP's finer blocks fill what they leave.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from loguru import logger

from backends.exl2.formats import Matrix
from backends.exl2.kernels.choice import Kernels
from backends.exl2.memory.plan import Device, Plan, Share, Sizes
from backends.exl2.spec.model import ModelSpec
from backends.exl2.spec.shards import (
    BLOCK_ROWS,
    Division,
    deal,
    head_bundles,
    mlp_blocks,
    mlps_of,
    obstacle,
)


def warn_of_layer_split(reason: str) -> None:
    logger.warning("model.tensor_parallel is on, but the model is split by layer: {}.", reason)


def division_in(plan: Plan) -> Division | None:
    """How the plan divides each layer, if it is a tensor split."""
    bundles, blocks = zip(*((share.bundles, share.blocks) for share in plan.shares), strict=True)
    return Division(bundles, blocks) if plan.split == "tensor" else None


class DivisibleBytes(NamedTuple):
    """The weights of all layers that shards divide. Each has the rest whole."""

    heads: int
    mlps: int

    @classmethod
    def of(cls, model: ModelSpec, kernels: Kernels) -> Self:
        def size(matrices: list[Matrix]) -> int:
            return sum(kernels.for_matrices(matrix).size(matrix) for matrix in matrices)

        layers = model.weights.layers
        return cls(
            size([matrix for layer in layers for matrix in (*layer.qkv, layer.output)]),
            size([it for layer in layers for mlp in mlps_of(layer) for it in mlp.matrices]),
        )


@dataclass(frozen=True, slots=True)
class TensorPlacer:
    """Takes the place of `plan.place`."""

    bundles: int
    blocks: int
    divisible: Mapping[int, DivisibleBytes]  # by a device's index

    @classmethod
    def of(cls, model: ModelSpec, kernels: Mapping[int, Kernels]) -> Self | None:
        """For those devices' kernels. If the model cannot be split so, the log says why."""
        on_gpu = any(own.ops.device.type != "cpu" for own in kernels.values())
        reason = obstacle(model, len(kernels), least_rows=BLOCK_ROWS * on_gpu)
        if any(own.preferred.name == "exllamav2" for own in kernels.values()):
            reason = "the exllamav2 kernel takes only whole matrices"
        if reason:
            warn_of_layer_split(reason)
            return None
        divisible = {index: DivisibleBytes.of(model, own) for index, own in kernels.items()}
        return cls(head_bundles(model), mlp_blocks(model, len(kernels)), divisible)

    def __call__(
        self, devices: Sequence[Device], sizes: Sizes, headroom: bool
    ) -> list[Share] | None:
        """A share for each device, or None. The heads go by bandwidth, or else by memory."""
        bandwidths = [device.bandwidth for device in devices]
        memories = [min(it.free - it.reserve, it.weight_limit or it.free) for it in devices]
        for weights in bandwidths, [max(size, 1) for size in memories]:
            bundles = Counter(deal(self.bundles, weights))
            shares = [
                self._without_mlps(devices, rank, sizes, bundles[rank])
                for rank in range(len(devices))
            ]
            limits = [int(share.room(headroom) // self._block_bytes(share)) for share in shares]
            blocks = Counter(deal(self.blocks, bandwidths, limits))
            if min(limits) > 0 and blocks.total() == self.blocks:
                return [self._with_mlps(share, blocks[rank]) for rank, share in enumerate(shares)]
        return None

    def _without_mlps(
        self, devices: Sequence[Device], rank: int, sizes: Sizes, bundles: int
    ) -> Share:
        device, is_last = devices[rank], rank == len(devices) - 1
        needs, divisible = device.footprint, self.divisible[device.index]
        whole = Share.of(device, range(len(needs.layers)), is_last, sizes)
        others = 1 - max(bundles, 1) / self.bundles  # the heads that it lacks
        draft_cache = is_last * needs.draft_cache_per_token * sizes.cache_size
        lacking = divisible.mlps + int(others * divisible.heads) + (needs.tower if rank else 0)
        return replace(
            whole,
            weights=whole.weights - lacking,
            cache=whole.cache - int(others * (whole.cache - draft_cache)),
            working=whole.working - (needs.encoding if rank else 0),
            bundles=bundles,
        )

    def _with_mlps(self, share: Share, blocks: int) -> Share:
        weights = share.weights + int(blocks * self._block_bytes(share))
        return replace(share, weights=weights, blocks=blocks)

    def _block_bytes(self, share: Share) -> float:
        return self.divisible[share.device.index].mlps / self.blocks
