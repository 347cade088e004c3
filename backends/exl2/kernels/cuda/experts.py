"""A mixture of experts in a few launches, none of which the host waits for."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backends.exl2.config.architecture import Experts
from backends.exl2.formats import Matrix
from backends.exl2.kernels.cuda.launcher import WARP, Launcher
from backends.exl2.kernels.cuda.product import PackedProduct
from backends.exl2.kernels.cuda.sums import Sums
from backends.exl2.kernels.matrices import Projection
from backends.exl2.kernels.tiles import most_tiles

_COLUMNS_PER_BLOCK = 512  # in combine.cu
# Multiplications of an average expert in a step. Below this, the host takes longer to launch an
# expert through cuBLAS than the card takes to run it in a batch.
_MOST_BATCHED_WORK = 1 << 35


class Router:
    """Gives the float32 logits of an unquantised router, the same in any batch."""

    def __init__(self, launcher: Launcher, matrix: Matrix) -> None:
        self._launcher = launcher
        device, bias = launcher.device, matrix.bias
        self._weights = matrix.dequantise().T.to(device, torch.half, copy=True).contiguous()
        self._bias = None if bias is None else bias.to(device, torch.float32, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        tokens, (columns, rows) = len(x), self._weights.shape
        logits = x.new_empty(tokens, columns, dtype=torch.float32)
        self._launcher.kernel("multiply_dense")(
            (-(-tokens // 32), -(-columns // 16), 1),
            16 * WARP,
            *(x, self._weights, self._bias, logits, tokens, rows // 8, columns),
        )
        return logits


class Routes(NamedTuple):
    """Where route.cu has sent a step's choices. Choice i is one of token i // per_token."""

    per_token: int
    experts: Tensor  # by choice
    rows: Tensor  # by choice: its place once they are sorted by expert
    tiles: Tensor  # of those rows, each for one expert
    token_tiles: int  # a tile has at most 8 times this many rows


class ExpertBatch(ABC):
    """One layer's experts: routes each token, runs its experts, and sums their results."""

    each: list[Projection]  # the experts one by one, for more than `most_tokens`

    def __init__(
        self, launcher: Launcher, experts: Experts, width: int, products: Sequence[PackedProduct]
    ) -> None:
        """`products` are those of one expert, whose input has `width` values."""
        self._launcher = launcher
        self._experts = experts
        self._one_expert = products
        self._blocks_done = torch.zeros(1, dtype=torch.int32, device=launcher.device)
        weights = 3 * width * experts.inner  # an expert's
        rows = max(_MOST_BATCHED_WORK // weights, launcher.card.most_packed_tokens)
        most_tokens = rows * experts.count // experts.per_token
        self.most_tokens = sys.maxsize if launcher.sums is Sums.ORDERED else most_tokens

    @abstractmethod
    def _run(self, x: Tensor, routes: Routes) -> Tensor:
        """Returns each choice's result, in its row."""

    def __call__(self, x: Tensor, logits: Tensor, by_expert: Tensor | None = None) -> Tensor:
        (tokens, width), experts, launcher = x.shape, self._experts, self._launcher
        choices, count = tokens * experts.choices, experts.count + experts.joins_shared
        # Room for half as many again as the average expert gets, so that few need a second tile.
        room = -(-3 * tokens * experts.per_token // (2 * experts.count))
        token_tiles = min(product.token_tiles(room) for product in self._one_expert)
        tile_count = most_tiles(choices, count, 8 * token_tiles)
        tiles = torch.empty(tile_count, 3, dtype=torch.int32, device=x.device)
        chosen, shares, rows = tiles.new_empty(3, choices)  # the shares are float32
        sizes = {"EXPERT_COUNT": experts.count, "PER_TOKEN": experts.per_token}
        sizes |= {"GROUPS": experts.groups, "GROUPS_PER_TOKEN": experts.groups_per_token}
        switches = {"SIGMOID": int(experts.sigmoid), "OWN_SCALES": int(experts.own_scales)}
        switches |= {"SHARED": int(experts.joins_shared)}
        launcher.kernel("route", **sizes, **switches)(
            (-(-tokens // 32), 1, 1),
            min(max(tokens, 4), 32) * WARP,
            *(logits, logits.stride(0), by_expert, tokens, experts.renormalised, experts.scale),
            *(chosen, shares, rows, tiles, tile_count, 8 * token_tiles, self._blocks_done),
        )
        values = self._run(x, Routes(experts.choices, chosen, rows, tiles, token_tiles))
        blocks, y = -(-width // _COLUMNS_PER_BLOCK), torch.empty_like(x)
        launcher.kernel("combine")(
            (tokens, blocks, 1), 256, values, width, experts.choices, shares, rows, y
        )
        return y


class Mixture(ExpertBatch):
    """One layer's experts, in any format but EXL3."""

    def __init__(
        self,
        launcher: Launcher,
        experts: Experts,
        orders: Tensor,
        inner: Sequence[PackedProduct],
        outer: Sequence[PackedProduct],
    ) -> None:
        """Expert e's inner product wants input orders[e, j] in column j."""
        super().__init__(launcher, experts, orders.shape[1], [inner[0], outer[0]])
        self._orders = orders.to(launcher.device, torch.int32)
        self._products = [(each[0], table_of(each, launcher.device)) for each in (inner, outer)]
        self.each = [*map(_alone, self._orders, inner, outer)]

    def _run(self, x: Tensor, routes: Routes) -> Tensor:
        choices, width = len(routes.rows), x.shape[1]
        values = x.new_empty(choices, width)
        self._launcher.kernel("spread")(
            (choices, 1, 1),
            256,
            *(x, width // 8, routes.per_token, routes.experts, routes.rows, self._orders, values),
            shared=2 * width,
        )
        for product, table in self._products:
            values = product.by_experts(values, table, routes.tiles, routes.token_tiles)
        return values


def _alone(order: Tensor, inner: PackedProduct, outer: PackedProduct) -> Projection:
    return Projection(lambda x: outer(inner(x.index_select(1, order))))


def table_of(products: Sequence[PackedProduct], device: torch.device) -> Tensor:
    """The descriptions of one product for every expert, as the kernels read them."""
    described = bytearray().join(bytes(product.description) for product in products)
    return torch.frombuffer(described, dtype=torch.uint8).to(device)
