"""Multiplies by packed matrices: on tensor cores, or through cuBLAS for long prompts."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from backends.exl2.config.architecture import Activation
from backends.exl2.formats import Matrix
from backends.exl2.kernels.cuda.description import RUN, Output, Product
from backends.exl2.kernels.cuda.hopper_product import GROUP_SIZES, HopperProduct
from backends.exl2.kernels.cuda.launcher import WARP, Card, Launcher
from backends.exl2.kernels.cuda.packed import SLAB_ROWS
from backends.exl2.kernels.cuda.packers import packer_of
from backends.exl2.kernels.cuda.packing import Arena, DeviceMatrix, pack
from backends.exl2.kernels.cuda.sums import Sums

MOST_TOKEN_TILES = 4  # of 8 tokens, in a block of `multiply`; more take a wider kernel
_NARROW_TILES, _WIDE_TILES = range(1, MOST_TOKEN_TILES + 1), (6, 8)
_MOST_WARPS = 16  # in a block; also what a multiprocessor needs to keep its loads under way


def warps_per_strip(card: Card, strips: int, slabs: int, strips_per_block: int) -> int:
    """Returns how many warps share a strip: as many as can all be on the card at once. This orders
    the sums, so it must not depend on the batch."""
    fitting = min(card.multiprocessors * _MOST_WARPS // strips, _MOST_WARPS // strips_per_block)
    return 1 << max(min(fitting, slabs), 2).bit_length() - 1


def is_packed(launcher: Launcher, tokens: int) -> bool:
    """Whether a step of this length takes our own kernels, rather than cuBLAS."""
    return launcher.sums is Sums.ORDERED or tokens <= launcher.card.most_packed_tokens


def activation_defines(activation: int) -> dict[str, int]:
    """For the kernels that apply it. gpt-oss's is compiled in, so that others do not pay for it."""
    return {"CLAMPED": int(activation == Activation.CLAMPED_SWIGLU)}


def activate(launcher: Launcher, up: Tensor, gate: Tensor, activation: int) -> Tensor:
    """Returns activation(gate) * up. It may overwrite `gate`."""
    out = gate if gate.is_contiguous() else gate.new_empty(gate.shape)
    count, width, stride = gate.numel() // 8, gate.shape[1] // 8, gate.stride(0) // 8
    grid = -(-count // 256), 1, 1
    kernel = launcher.kernel("activate", **activation_defines(activation))
    kernel(grid, 256, out, gate, up, count, width, stride, activation)
    return out


class WideBlock(NamedTuple):
    """The shape of a block of `multiply_wide`."""

    teams: int
    strips: int

    @classmethod
    def for_shares(cls, shares: int) -> Self:
        teams = -(-shares // RUN)
        return cls(teams, strips=4 if teams == 1 else 2)

    def shared_bytes(self, token_tiles: int) -> int:
        """Each team's FP16 inputs to two slabs."""
        return self.teams * 2 * 8 * token_tiles * SLAB_ROWS * 2


class PackedProduct:
    """Products of one input with up to three matrices that share their row order."""

    def __init__(
        self,
        launcher: Launcher,
        matrices: Sequence[Matrix],
        output: Output,
        column_sources: Tensor | None = None,
        activation: Activation = Activation.SILU,
        at_once: int = 1,
        arena: Arena | None = None,
    ) -> None:
        """`at_once` says how many such products a token needs in one launch, as experts do."""
        self._defines = packer_of(matrices[0]).coding().defines
        self._launcher = launcher
        self._output = output
        self._parts = [pack(launcher, matrix, column_sources, arena) for matrix in matrices]
        self._bias = None
        if any(matrix.bias is not None for matrix in matrices):
            biases = [torch.zeros(m.columns) if m.bias is None else m.bias for m in matrices]
            order = slice(None) if column_sources is None else column_sources
            self._bias = torch.cat([bias[order] for bias in biases]).to(launcher.device, torch.half)

        layouts = [part.layout for part in self._parts]
        strips, card = sum(layout.strips for layout in layouts), launcher.card
        self._columns = sum(layout.columns for layout in layouts) // (1 + (output == Output.GATED))
        # Two strips in a block share their reads of the input, if that leaves enough blocks.
        paired = output == Output.GATED or (strips % 2 == 0 and strips >= 4 * card.multiprocessors)
        per_block = 2 if paired else 1
        self._strips = strips
        self._shares = warps_per_strip(card, strips * at_once, layouts[0].slabs, per_block)
        self._wide = WideBlock.for_shares(self._shares)
        self._hopper = None
        self._token_tiles: list[int] = [*_NARROW_TILES]  # in a block, by the kernels that suit
        if card.arch == 90:
            gating = {"ACTIVATION": int(activation), **activation_defines(activation)}
            self._hopper = HopperProduct(launcher, layouts, self._shares, self._defines | gating)
            self._token_tiles += [height // 8 for height in GROUP_SIZES[1:]]
        elif self._wide.shared_bytes(_WIDE_TILES[-1]) <= card.shared_bytes:
            self._token_tiles += _WIDE_TILES
        resident_strips = min(strips * at_once, card.multiprocessors * _MOST_WARPS)
        self.description = Product(
            tuple(layouts),
            None if self._bias is None else self._bias.data_ptr(),
            self._columns,
            output,
            activation,
            per_block,
            card.l2_bytes // 12 // resident_strips // 64 * 64,
        )

    def __call__(self, x: Tensor) -> Tensor:
        if is_packed(self._launcher, len(x)) or self._output == Output.FLOATS:
            return self._multiply(self.description, x)
        if self._output == Output.GATED:
            return self.activate(*self.ups_and_gates(x))
        return self._by_cublas(x, self._parts, self._bias)

    def ups_and_gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a gated product's up and gate projections, before `activate`."""
        if is_packed(self._launcher, len(x)):
            apart = Product.from_buffer_copy(self.description)
            apart.output, apart.columns = Output.HALVES, 2 * self._columns
            gate, up = self._multiply(apart, x).chunk(2, dim=1)
        else:
            biases = (None, None) if self._bias is None else self._bias.chunk(2)
            gate, up = (
                self._by_cublas(x, [part], bias)
                for part, bias in zip(self._parts, biases, strict=True)
            )
        return up, gate

    def activate(self, up: Tensor, gate: Tensor) -> Tensor:
        """Returns activation(gate) * up. It may overwrite `gate`."""
        return activate(self._launcher, up, gate, self.description.activation)

    def token_tiles(self, tokens: int) -> int:
        """The tiles of 8 tokens in the smallest block that holds so many, or else the largest."""
        holding = (tiles for tiles in self._token_tiles if 8 * tiles >= tokens)
        return next(holding, self._token_tiles[-1])

    def by_experts(self, x: Tensor, table: Tensor, tiles: Tensor, token_tiles: int) -> Tensor:
        """Multiplies each tile of rows by the expert that it names in `table`. Every expert's
        product has the shape of this one."""
        if self._hopper and token_tiles > MOST_TOKEN_TILES:
            return self._hopper.by_experts(self.description, x, table, tiles, 8 * token_tiles)
        return self._launch(self.description, x, len(tiles), token_tiles, table, tiles)

    def _multiply(self, product: Product, x: Tensor) -> Tensor:
        if self._hopper and self._hopper.gains(len(x)):
            return self._hopper(product, x)
        # `multiply_wide` was measured to gain only with few strips, and two groups of tokens.
        gains = self._shares == _MOST_WARPS and len(x) > 8 * _WIDE_TILES[-1]
        groups = -(-len(x) // (8 * (self._token_tiles[-1] if gains else MOST_TOKEN_TILES)))
        return self._launch(product, x, groups, self.token_tiles(-(-len(x) // groups)))

    def _launch(
        self,
        product: Product,
        x: Tensor,
        groups: int,
        token_tiles: int,
        table: Tensor | None = None,
        tiles: Tensor | None = None,
    ) -> Tensor:
        y = x.new_empty(len(x), product.columns, dtype=product.dtype)
        defines = {"TOKEN_TILES": token_tiles, "EXPERTS": int(table is not None), **self._defines}
        defines |= activation_defines(product.activation)
        arguments = product, x, y, len(x), table, tiles
        if token_tiles <= MOST_TOKEN_TILES:
            warps = product.strips_per_block * self._shares
            # Experts' blocks are brief, and mostly wait for memory. If they cannot all be on the
            # card at once, it pays to crowd them.
            room = self._launcher.card.multiprocessors * _MOST_WARPS
            waves = groups * self._strips * self._shares / room
            crowded = table is not None and token_tiles == 1 and waves > 1
            self._launcher.kernel("multiply", **defines, CROWDED=int(crowded))(
                (groups, self._strips // product.strips_per_block, 1),
                warps * WARP,
                *arguments,
                shared=warps * 8 * 36 * 4,
            )
        else:
            teams, strips = self._wide
            self._launcher.kernel("multiply_wide", **defines)(
                (groups, -(-self._strips // strips), 1),
                teams * strips * WARP,
                *(*arguments, self._shares, strips.bit_length() - 1),
                shared=self._wide.shared_bytes(token_tiles),
            )
        return y

    def _by_cublas(self, x: Tensor, parts: list[DeviceMatrix], bias: Tensor | None) -> Tensor:
        """Dequantises to FP16 first. Torch's allocator gives every product the same memory."""
        columns = [part.layout.columns for part in parts]
        rows, device = parts[0].layout.rows, self._launcher.device
        dense = torch.empty(sum(columns), rows, dtype=torch.half, device=device)
        for (layout, _), out in zip(parts, dense.split(columns), strict=True):
            grid = -(-layout.slabs // 4), layout.strips, 1
            self._launcher.kernel("dequantise", **self._defines)(grid, 4 * WARP, layout, out)
        return self._launcher.sums.linear(x, dense, bias)
