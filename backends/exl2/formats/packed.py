"""Codes in a bit stream down each column: GPTQ's layout, and compressed-tensors' transposed."""

from dataclasses import dataclass

from torch import Tensor

from backends.exl2.formats.bitstream import unpack, words_for
from backends.exl2.formats.grouped import Codes, Levels
from backends.exl2.formats.stored import StoredMatrix


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedMatrix(StoredMatrix):
    words: Tensor  # int32 [rows * bits / 32, columns]
    scales: Tensor  # [groups, columns]
    zeros: Tensor | None  # int32 [columns * bits / 32, groups]; None if symmetric or not integers

    def unpack(self, start: int, end: int) -> Codes:
        codes = unpack(self.words[:, start:end], self.bits)[: self.rows]
        scales = self.scales[:, start:end]
        if self.levels != Levels.INTEGERS:
            return Codes.of(codes, scales)
        if self.zeros is None:
            return Codes.centred(codes, scales, self.bits)
        words = self.zeros[words_for(start, self.bits) : words_for(end, self.bits)]
        return Codes.of(codes, scales, self._unpack_zeros(words)[: end - start].T)

    def _unpack_zeros(self, words: Tensor) -> Tensor:
        return unpack(words, self.bits)
