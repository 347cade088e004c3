"""AWQ's GEMM layout: a word holds eight columns of one row, the even ones before the odd."""

from dataclasses import dataclass

from torch import Tensor

from backends.exl2.formats.bitstream import unpack
from backends.exl2.formats.grouped import Codes
from backends.exl2.formats.stored import StoredMatrix, Tensors, check_shape


@dataclass(frozen=True, kw_only=True, eq=False)
class AwqMatrix(StoredMatrix):
    words: Tensor  # int32 [rows, columns / 8]
    scales: Tensor  # [groups, columns]
    zeros: Tensor  # int32 [groups, columns / 8]

    def unpack(self, start: int, end: int) -> Codes:
        def columns(words: Tensor) -> Tensor:
            nibbles = unpack(words[:, start // 8 : end // 8], 4)
            return nibbles.reshape(len(words), 2, 4, -1).permute(0, 3, 2, 1).flatten(1)

        return Codes.of(columns(self.words), self.scales[:, start:end], columns(self.zeros))


def read(tensors: Tensors) -> AwqMatrix:
    words, zeros = tensors.words("qweight"), tensors.words("qzeros")
    scales, groups, (rows, width) = tensors.scales("scales"), len(zeros), words.shape
    check_shape("scales", scales, groups, 8 * width)
    check_shape("qzeros", zeros, groups, width)
    return AwqMatrix(
        rows=rows,
        columns=8 * width,
        bits=4,
        row_groups=tensors.row_groups(rows, groups),
        bias=tensors.bias(),
        words=words,
        scales=scales,
        zeros=zeros,
    )
