"""EXL3: a trellis code of 1 to 8 bits a weight, for the matrix in a rotated basis.

    weights = diag(input_scales) @ R @ Q @ R @ diag(output_scales)

R applies a Hadamard matrix to each block of 128 values, so both sides are padded to whole blocks.

Q is stored in tiles of 16 by 16. A tile is a ring of bits, in 32-bit words that each begin with
their most significant. Its weight i is a hash of the 16 bits that end at bit (i + 1) * rate: the
weight's *state*. Neighbours' states overlap, but each can be read on its own.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import ClassVar, Self

import torch
from torch import Tensor

from backends.exl2.config.quantisation_config import CURE
from backends.exl2.formats.stored import Tensors, check_shape

BLOCK = 128
TILE = 16


class Codebook(IntEnum):
    """The hash from a state to a value, which is roughly normal. Mirrored in exl3.cuh."""

    THREE_INST = 0
    MCG = 1
    MUL1 = 2


MULTIPLIERS = {Codebook.THREE_INST: 89226354, Codebook.MCG: 0xCBAC1FED, Codebook.MUL1: 0x83DCD12D}
_MARKERS = {"mcg": Codebook.MCG, "mul1": Codebook.MUL1}  # tensors, which hold the multiplier
MARKER_VALUES = {name: MULTIPLIERS[codebook] for name, codebook in _MARKERS.items()}


def padded(size: int) -> int:
    return size + -size % BLOCK


@dataclass(frozen=True, slots=True, eq=False)
class Exl3Matrix:
    """A `Matrix` in EXL3. Its tensors keep their padding, which `rows` and `columns` may omit."""

    layout: ClassVar[str] = "exl3"
    is_quantised: ClassVar[bool] = True

    rows: int
    columns: int
    trellis: Tensor  # int16 [rows / 16, columns / 16, 16 * rate]
    codebook: Codebook
    input_scales: Tensor  # float16 [rows]
    output_scales: Tensor  # float16 [columns]
    bias: Tensor | None = None  # [columns], without padding

    @property
    def rate(self) -> float:
        """Bits a weight: a multiple of a half."""
        return self.trellis.shape[2] / TILE

    @property
    def nbytes(self) -> int:
        return self.trellis.nbytes + self.input_scales.nbytes + self.output_scales.nbytes

    def to(self, device: torch.device) -> Self:
        # Always copies: the converter aligns no tensor in its files.
        return replace(
            self,
            trellis=self.trellis.to(device, copy=True),
            input_scales=self.input_scales.to(device, copy=True),
            output_scales=self.output_scales.to(device, copy=True),
            bias=None if self.bias is None else self.bias.to(device, copy=True),
        )

    def cropped(self, rows: int, columns: int) -> Self:
        """The matrix without its padding."""
        bias = None if self.bias is None else self.bias[:columns]
        return replace(self, rows=rows, columns=columns, bias=bias)

    def dequantise(self, start: int = 0, end: int | None = None) -> Tensor:
        """Those columns in float32."""
        end = self.columns if end is None else min(end, self.columns)
        first, last, rotation = start - start % BLOCK, padded(end), hadamard(self.trellis.device)
        weights: Tensor = self.rotated(first, last).float()
        weights = (rotation @ weights.unflatten(0, (-1, BLOCK))).flatten(0, 1)
        weights = (weights.unflatten(1, (-1, BLOCK)) @ rotation).flatten(1)
        weights.mul_(self.input_scales[:, None]).mul_(self.output_scales[first:last])
        return weights[: self.rows, start - first : end - first]

    def rotated(self, start: int, end: int) -> Tensor:
        """Those columns of Q, in float16. The bounds are multiples of 16."""
        device, tiles = self.trellis.device, self.trellis[:, start // TILE : end // TILE]
        # The ring in pieces of 16 bits, and the 32 bits that begin at each.
        pieces = tiles.unflatten(2, (-1, 2)).flip(3).flatten(2).int() & 0xFFFF
        windows = pieces << 16 | pieces.roll(-1, 2)
        window, shift = _state_places(self.rate, device)
        states = windows.index_select(2, window).bitwise_right_shift_(shift).bitwise_and_(0xFFFF)
        values = state_values(self.codebook, device).index_select(0, states.flatten())
        return values.view(*tiles.shape[:2], TILE, TILE).transpose(1, 2).reshape(-1, end - start)


def read(tensors: Tensors) -> Exl3Matrix:
    """Reads a matrix with its padding: only the model's config knows where that begins."""
    if "signs" in tensors:
        raise ValueError(f"it is an embedding made with --embed_bits, which Tortie lacks: {CURE}")
    trellis, codebook = tensors["trellis"], _codebook(tensors)
    if trellis.dtype != torch.int16 or trellis.dim() != 3 or not trellis.numel():
        raise ValueError("its trellis is not a table of tiles of 16-bit words")
    rows, columns, rate = TILE * len(trellis), TILE * trellis.shape[1], trellis.shape[2] / TILE
    if rows % BLOCK or columns % BLOCK:
        raise ValueError(f"its sides are not multiples of {BLOCK}")
    if not 1 <= rate <= 8 or rate % (0.5 if codebook == Codebook.MUL1 else 1):
        raise ValueError(f"it has {rate:g} bits a weight, which Tortie lacks for its codebook")
    if (bias := tensors.get("bias")) is not None:
        check_shape("bias", bias, columns)
    scales = _scales(tensors, "su", rows), _scales(tensors, "sv", columns)
    return Exl3Matrix(rows, columns, trellis, codebook, *scales, bias)


def _codebook(tensors: Tensors) -> Codebook:
    for name, codebook in _MARKERS.items():
        if name in tensors:
            if (tensors[name].long().flatten() & 0xFFFFFFFF).tolist() != [MULTIPLIERS[codebook]]:
                raise ValueError(f"its {name} codebook has a multiplier that Tortie lacks")
            return codebook
    return Codebook.THREE_INST


def _scales(tensors: Tensors, name: str, count: int) -> Tensor:
    """One side's scales. The first converters kept only signs, as bits, under the shorter name."""
    if name in tensors and f"{name}h" not in tensors:
        check_shape(name, signs := tensors[name], count // 16)
        return torch.where(signs.int()[:, None] >> torch.arange(16) & 1 > 0, -1, 1).flatten().half()
    check_shape(f"{name}h", scales := tensors[f"{name}h"], count)
    return scales.half()


# The tables below are kept for each device, so that a CUDA graph can hold `dequantise`.


@cache
def hadamard(device: torch.device) -> Tensor:
    matrix = torch.full((1, 1), BLOCK**-0.5)
    while len(matrix) < BLOCK:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.to(device)


@cache
def _state_places(rate: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """For a tile's weights, row by row: the window that holds each state, and its shift there."""
    row, column = torch.arange(TILE)[:, None], torch.arange(TILE)
    # The order of the tensor cores: each lane of a warp has eight weights in a run.
    lane = column % 8 * 4 + row % 8 // 2
    index = 8 * lane + column // 8 * 4 + row // 8 * 2 + row % 2
    starts = (((index.flatten() + 1) * rate).int() - 16) % int(TILE * TILE * rate)
    return (starts // 16).to(device), (16 - starts % 16).to(device)


@cache
def state_values(codebook: Codebook, device: torch.device) -> Tensor:
    """The float16 that each state stands for."""
    hashes = torch.arange(1 << 16) * MULTIPLIERS[codebook]
    if codebook == Codebook.MUL1:
        byte_sums = torch.stack([hashes >> shift & 0xFF for shift in (0, 8, 16, 24)]).sum(0)
        return ((1024 + byte_sums) * 0.00676727294921875 - 10.3828125).to(device, torch.half)
    if codebook == Codebook.THREE_INST:
        hashes += 64248484
    pairs = (hashes & 0x8FFF8FFF ^ 0x3B603B60).int().view(torch.half).view(-1, 2)
    return pairs.float().sum(1).to(device, torch.half)
