"""The two operations that each kind of CPU does in its own way: byte products and look-ups."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from backends.exl2.kernels.cpu.ir import (
    I8,
    I16,
    I32,
    LINE,
    WORDS,
    Expr,
    Type,
    join,
    vector,
)

_BYTES = vector(I8, LINE)
_Inputs = Sequence[Sequence[Expr]]


@dataclass(frozen=True)
class Isa(ABC):
    """A set of vector instructions."""

    name: str
    features: tuple[str, ...]  # that it needs, by LLVM's names
    register_bytes: int

    @abstractmethod
    def dots(self, codes: Sequence[Expr], inputs: _Inputs, most: int) -> list[Expr]:
        """For each of the inputs: in each lane, the sum of its products with the codes, by byte.

        `codes` are vectors of unsigned bytes up to `most`. An input has one word of signed bytes
        for each of them.
        """

    @abstractmethod
    def look_up(self, table: Sequence[int], codes: Expr) -> Expr:
        """The words with each byte, which is below 16, replaced by its entry in the table."""

    def _chains(
        self, name: str, element: Type, codes: Sequence[Expr], inputs: _Inputs
    ) -> list[Expr]:
        """`dots`, by an intrinsic that adds to its first operand. The inputs take turns, so that
        none waits for its own last sum."""
        totals = [codes[0].like(0)] * len(inputs)
        for own, *words in zip(codes, *inputs, strict=True):
            totals = [
                self._by_register(name, I32, total, *_operands(own, word, element))
                for total, word in zip(totals, words, strict=True)
            ]
        return totals

    def _by_register(self, name: str, element: Type, *operands: Expr) -> Expr:
        """Calls an intrinsic on each register's worth of the operands."""
        count = operands[0].lanes * operands[0].element.width // 8 // self.register_bytes
        result = vector(element, self.register_bytes * 8 // element.width)
        pieces = zip(*(each.split(each.lanes // count) for each in operands), strict=True)
        return join([operands[0].f.call(f"llvm.{name}", result, *own) for own in pieces])


class Avx(Isa):
    """x86 with AVX2 or AVX-512, whose byte products add up in pairs, to 16 bits that saturate."""

    def dots(self, codes: Sequence[Expr], inputs: _Inputs, most: int) -> list[Expr]:
        return [self._dot(codes, words, most) for words in inputs]

    def _dot(self, codes: Sequence[Expr], words: Sequence[Expr], most: int) -> Expr:
        if most > 127:  # even one pair could saturate, so the nibbles go separately
            low, high = ([each >> shift & 0x0F0F0F0F for each in codes] for shift in (0, 4))
            return self._dot(low, words, 15) + self._dot(high, words, 15) * 16
        pairs = [
            self._x86("pmadd.ub.sw", "pmaddubs.w", I16, *_operands(own, x, I8))
            for own, x in zip(codes, words, strict=True)
        ]
        total, run = codes[0].like(0), 0x7FFF // (2 * 128 * most)
        for first in range(0, len(pairs), run):
            sums = reduce(Expr.__add__, pairs[first : first + run])
            total += self._x86("pmadd.wd", "pmaddw.d", I32, *sums.matched(1))
        return total

    def look_up(self, table: Sequence[int], codes: Expr) -> Expr:
        tables = codes.f.constant(_BYTES, [*table] * 4)
        return self._x86("pshuf.b", "pshuf.b", I8, tables, codes.cast(_BYTES)).cast(WORDS)

    def _x86(self, avx2: str, avx512: str, element: Type, *operands: Expr) -> Expr:
        name = f"avx512.{avx512}.512" if self.register_bytes == 64 else f"avx2.{avx2}"
        return self._by_register(f"x86.{name}", element, *operands)


class Vnni(Avx):
    """x86 with one instruction for the whole product."""

    def dots(self, codes: Sequence[Expr], inputs: _Inputs, most: int) -> list[Expr]:
        return self._chains(f"x86.avx512.vpdpbusd.{8 * self.register_bytes}", I32, codes, inputs)


class Neon(Isa):
    """ARM with the dot product of version 8.2, which takes both sides as signed."""

    def dots(self, codes: Sequence[Expr], inputs: _Inputs, most: int) -> list[Expr]:
        if most <= 127:
            return self._chains("aarch64.neon.sdot.v4i32.v16i8", I8, codes, inputs)
        # A flip of the top bit takes 128 from each code, and the same flip of zeros shows how much
        # that takes from the sums.
        flips = [codes[0].like(0x80808080)] * len(codes)
        flipped = self.dots([*map(Expr.__xor__, codes, flips)], inputs, 127)
        return [*map(Expr.__sub__, flipped, self.dots(flips, inputs, 127))]

    def look_up(self, table: Sequence[int], codes: Expr) -> Expr:
        tables, name = codes.f.constant(_BYTES, [*table] * 4), "aarch64.neon.tbl1.v16i8"
        return self._by_register(name, I8, tables, codes.cast(_BYTES)).cast(WORDS)


def _operands(codes: Expr, word: Expr, element: Type) -> list[Expr]:
    """The codes, and the word in each of their lanes, as vectors of another element."""
    type = vector(element, codes.lanes * 32 // element.width)
    return [each.cast(type) for each in codes.matched(word)]


_AVX2 = "avx2", "fma", "f16c"
_AVX512 = *_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"
TARGETS = (  # the fastest first
    Vnni("AVX-512 VNNI", (*_AVX512, "avx512vnni"), 64),
    Vnni("AVX-VNNI", (*_AVX2, "avxvnni"), 32),
    Avx("AVX-512", _AVX512, 64),
    Avx("AVX2", _AVX2, 32),
    Neon("NEON", ("neon", "dotprod"), 16),
)
