"""A mixture of experts in two products, which share the chosen experts among the threads."""

from array import array
from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from backends.exl2.config.architecture import Activation
from backends.exl2.kernels.cpu.compiler import Compiler, Launch, in_turn
from backends.exl2.kernels.cpu.ir import F32, FLOATS, LANES, LINE, IrFunction, Variable
from backends.exl2.kernels.cpu.packers import HostMatrix, share_coding
from backends.exl2.kernels.cpu.product import HostProduct, Tiles
from backends.exl2.spec.weights import MlpWeights


def can_mix(mlps: Sequence[MlpWeights]) -> bool:
    """Whether they can be one `HostMixture`."""
    return (
        all(mlp.gate and mlp.down.columns % LANES == 0 for mlp in mlps)
        and share_coding(matrix for mlp in mlps for matrix in mlp.matrices[:2])
        and share_coding(mlp.down for mlp in mlps)
    )


class HostMixture:
    """One layer's experts. It uses lists where torch would do: the weights leave the CPU's caches
    cold, and each of torch's operations then takes longer than a reply's whole sort."""

    def __init__(
        self, compiler: Compiler, mlps: Sequence[Sequence[HostMatrix]], activation: Activation
    ) -> None:
        """`mlps` has each expert's gate, up and down."""
        self._inner = HostProduct(compiler, [mlp[:2] for mlp in mlps])
        self._outer = HostProduct(compiler, [mlp[2:] for mlp in mlps], activation)
        self._combine = compiler.kernel(combine)

    def __call__(self, x: Tensor, shares: Tensor, chosen: Tensor) -> Tensor:
        """Takes float32 tokens, and what `choose_experts` gives for them."""
        y = torch.empty(x.shape)
        self.bind(x.contiguous(), shares.contiguous(), chosen, y)()
        return y

    def bind(self, x: Tensor, shares: Tensor, chosen: Tensor, y: Tensor) -> Launch:
        """Takes contiguous tensors, of which `y` gets the result."""
        tokens, per_token = shares.shape
        if tokens != 1:
            return partial(self._mix_sorted, x, shares, chosen, y)
        # One token's experts have a row each, so nothing but their numbers changes between calls.
        tiles, experts = Tiles.of([(0, 1)] * per_token), chosen.numpy()[0]

        def name_experts() -> None:
            tiles.table[::3] = array("i", map(int, experts.tolist()))

        return in_turn(name_experts, self._bind_tiles(x, shares, y, tiles, range(per_token)))

    def _mix_sorted(self, x: Tensor, shares: Tensor, chosen: Tensor, y: Tensor) -> None:
        """Brings each expert's tokens together, so that its weights are read once."""
        experts = [int(expert) for own in chosen.tolist() for expert in own]
        order = sorted(range(len(experts)), key=experts.__getitem__)
        self._bind_tiles(x, shares, y, Tiles.of(sorted(Counter(experts).items())), order)()

    def _bind_tiles(
        self, x: Tensor, shares: Tensor, y: Tensor, tiles: Tiles, order: Sequence[int]
    ) -> Launch:
        """Row r of the tiles is choice `order[r]`, counted through all the tokens."""
        (tokens, width), per_token = x.shape, shares.shape[1]
        sources = array("i", [choice // per_token for choice in order])
        rows = array("i", sorted(range(tiles.rows), key=order.__getitem__))
        inner, results = (torch.empty(tiles.rows, it.columns) for it in (self._inner, self._outer))
        return in_turn(
            self._inner.bind(x, inner, tiles, sources),
            self._outer.bind(inner, results, tiles),
            self._combine.bind(tokens, results, rows, shares, per_token, width, y),
        )


def combine(f: IrFunction) -> None:
    """Adds up a token's results by their shares. Its choice i has row `rows[i]` of them."""
    results, rows, shares, per_token, width, y = f.arguments(6)
    with f.blocks() as token, f.loop(width * 4, step=LINE) as at:
        total = Variable(f.constant(FLOATS, 0))
        with f.loop((token + 1) * per_token, token * per_token) as choice:
            result = (results + rows.item(choice) * width * 4 + at).load(FLOATS)
            total.set(result.fma((shares + choice * 4).load(F32), total.get()))
        (y + token * width * 4 + at).store(total.get())
