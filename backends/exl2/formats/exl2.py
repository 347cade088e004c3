"""EXL2: integers of 2 to 8 bits in groups of rows, with the rows permuted by importance.

    weight = (q - 2 ** (bits - 1)) * ((code + 1) / 16) ** 2 * scale_max

Down each column the values form one bit stream, least significant bit first. Groups hold a
multiple of 32 rows, so a *unit* of 32 rows has one width, one scale, and exactly `bits` words.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.exl2.formats.bitstream import unpack

UNIT_ROWS = 32
WIDTHS = (8, 6, 5, 4, 3, 2)  # in the order in which they follow each other down a matrix
TENSORS = ("q_weight", "q_groups", "q_scale", "q_scale_max", "q_invperm")


@dataclass(frozen=True, slots=True)
class Exl2Matrix:
    """A `Matrix` in EXL2."""

    layout: ClassVar[str] = "exl2"
    is_quantised: ClassVar[bool] = True

    words: Tensor  # int32 [sum of unit_bits, columns]
    codes: Tensor  # int32 [groups, columns / 8]: eight 4-bit scale codes a word
    scale_max: Tensor  # float16 [groups]
    groups: Tensor  # int16 [2 * groups], as stored: each group's width and first word
    places: Tensor  # int32 [rows]: input i meets stored row places[i]
    # Matrices with the same groups share these two, so never write them.
    unit_groups: Tensor  # int64 [units]
    unit_bits: NDArray[np.int64]  # [units], on the host
    bias: Tensor | None = None

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Reads one. Raises ValueError unless the tensors agree: kernels index them unchecked."""
        words, groups, codes, scale_max, places = (tensors[name] for name in TENSORS)
        if (words.dtype, codes.dtype, groups.dtype) != (torch.int32, torch.int32, torch.int16):
            raise ValueError("its tensors have the wrong types")
        count = scale_max.numel()
        if words.dim() != 2 or words.shape[1] % 32 or groups.shape != (2 * count,):
            raise ValueError("its tensors have the wrong shapes")
        if (scale_max.shape, codes.shape) != ((count,), (count, words.shape[1] // 8)):
            raise ValueError("its scales do not match its weights")
        unit_groups, unit_bits = _units(groups.numpy().tobytes(), words.shape[0])

        # The first converters wrote 16-bit places, which wrap above 32,767.
        places = places.int() & 0xFFFF if places.dtype == torch.int16 else places.int()
        if not np.array_equal(np.sort(places.numpy()), np.arange(len(unit_groups) * UNIT_ROWS)):
            raise ValueError("q_invperm is not a permutation of its rows")
        return cls(
            words,
            codes,
            scale_max.half(),
            groups,
            places,
            torch.from_numpy(unit_groups),
            unit_bits,
            tensors.get("bias"),
        )

    @property
    def rows(self) -> int:
        return self.places.shape[0]

    @property
    def columns(self) -> int:
        return self.words.shape[1]

    @property
    def nbytes(self) -> int:
        tensors = self.words, self.codes, self.scale_max, self.places, self.unit_groups
        return sum(tensor.nbytes for tensor in tensors)

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            words=self.words.to(device),
            codes=self.codes.to(device),
            scale_max=self.scale_max.to(device),
            places=self.places.to(device),
            unit_groups=self.unit_groups.to(device),
            bias=None if self.bias is None else self.bias.to(device),
        )

    def scales(self, start: int = 0, end: int | None = None) -> Tensor:
        """Those columns' scales, as float32 [groups, columns]. The bounds are multiples of 8."""
        end = self.columns if end is None else min(end, self.columns)
        nibbles = torch.arange(0, 32, 4, dtype=torch.int32, device=self.words.device)
        codes = (self.codes[:, start // 8 : end // 8, None] >> nibbles & 15).flatten(1)
        return ((codes + 1) / 16).square() * self.scale_max.float()[:, None]

    def dequantise(self, start: int = 0, end: int | None = None) -> Tensor:
        """Those columns in float32, with rows in input order. The bounds are multiples of 8."""
        end = self.columns if end is None else min(end, self.columns)
        scales, pieces, first = self.scales(start, end), [], 0
        for bits in WIDTHS:
            if units := int((self.unit_bits == bits).sum()):
                words = self.words[first : first + units * bits, start:end]
                pieces.append(unpack(words, bits).short() - (1 << bits - 1))
                first += units * bits
        weights = (
            torch.cat(pieces).reshape(-1, UNIT_ROWS, end - start) * scales[self.unit_groups, None]
        )
        return weights.flatten(0, 1).index_select(0, self.places)


@lru_cache(maxsize=256)  # thousands of experts have a few tables between them
def _units(groups: bytes, words: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each unit's group and width, given `q_groups` and the words in a column."""
    bits, starts = np.frombuffer(groups, np.uint16).astype(np.int64).reshape(-1, 2).T
    lengths = np.append(starts[1:], words) - starts
    if not set(bits.tolist()).issubset(WIDTHS) or (bits[1:] > bits[:-1]).any():
        raise ValueError("its bit widths are not those of EXL2")
    if not groups or starts[0] or (lengths <= 0).any() or (lengths % bits).any():
        raise ValueError("its groups do not cover its weights")
    unit_groups = np.repeat(np.arange(len(bits)), lengths // bits)
    return unit_groups, bits[unit_groups]
