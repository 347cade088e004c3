"""Writes and reads one unit of a strip. layout.py has the format."""

import operator
from functools import reduce

from backends.exl2.formats.exl3 import MULTIPLIERS, TILE, Codebook
from backends.exl2.kernels.cpu.ir import (
    F16,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    LINE,
    WORDS,
    Expr,
    IrFunction,
    Variable,
    join,
    vector,
)
from backends.exl2.kernels.cpu.layout import STRIP_COLUMNS, UNIT_FIELDS, HostCoding, Kind, planes
from backends.exl2.kernels.cpu.targets import Isa

_EACH_BYTE = 0x01010101
_MUL1_STEP = 0.00676727294921875  # as in formats/exl3.py


def unit_fields(table: Expr, unit: Expr) -> list[Expr]:
    return [table.item(unit * UNIT_FIELDS + field) for field in range(UNIT_FIELDS)]


def repack(f: IrFunction, coding: HostCoding, widths: tuple[int, ...]) -> None:
    """Writes the codes of integer strips, one for each block.

    The source has `columns` columns. It is EXL2's words, or else a byte for each stored row.
    """
    source, columns, units, table, strips, strip_bytes = f.arguments(6)
    with f.blocks() as strip:
        is_exl2 = coding.kind == Kind.CENTRED
        row_bytes = columns * (4 if is_exl2 else 1)
        place = Variable(source + strip * STRIP_COLUMNS * (4 if is_exl2 else 1))
        with f.loop(units) as unit:
            unit_width, _, offset = unit_fields(table, unit)
            for width in f.cases(unit_width, widths):
                count = width if is_exl2 else coding.unit_rows
                rows = [place.get() + row_bytes * row for row in range(count)]
                place.set(place.get() + row_bytes * count)
                if is_exl2:
                    codes = _from_stream([row.load(WORDS) for row in rows], width)
                else:
                    codes = [row.load(vector(I8)).to(I32, signed=False) for row in rows]
                _write_integers(strips + strip * strip_bytes + offset, codes, width)


def _from_stream(words: list[Expr], width: int) -> list[Expr]:
    codes = []
    for word, shift in (divmod(row * width, 32) for row in range(32)):
        code = words[word] >> shift
        if shift + width > 32:
            code |= words[word + 1] << 32 - shift
        codes.append(code & (1 << width) - 1)
    return codes


def _write_integers(address: Expr, codes: list[Expr], width: int) -> None:
    quads = [_merged(codes[first : first + 4], 8) for first in range(0, len(codes), 4)]
    for size, lowest in planes(width):
        parts = [quad >> lowest & ((1 << size) - 1) * _EACH_BYTE for quad in quads]
        for first in range(0, len(parts), 8 // size):
            address.store(_merged(parts[first : first + 8 // size], size))
            address += LINE


def _merged(parts: list[Expr], size: int) -> Expr:
    return reduce(operator.or_, (part << size * index for index, part in enumerate(parts)))


def read_integers(address: Expr, coding: HostCoding, width: int) -> list[Expr]:
    """A unit's codes, as a vector of words for each four rows."""
    count, parts = coding.unit_rows // 4, []
    for size, lowest in planes(width):
        mask, own = ((1 << size) - 1 << lowest) * _EACH_BYTE, []
        for line, place in (divmod(quad * size, 8) for quad in range(count)):
            words = (address + line * LINE).load(WORDS)
            own.append(
                (words >> place - lowest if place > lowest else words << lowest - place) & mask
            )
        parts.append(own)
        address += count * size // 8 * LINE
    return [reduce(operator.or_, quad) for quad in zip(*parts, strict=True)]


def read_floats(address: Expr, coding: HostCoding, width: int, target: Isa) -> list[Expr]:
    """A unit's weights before their scales, as a vector for each row."""
    if coding.kind == Kind.TRELLIS:
        return [_value(state, coding.codebook, target) for state in _states(address, width)]
    rows = [address + row * STRIP_COLUMNS * width // 8 for row in range(coding.unit_rows)]
    if coding.kind == Kind.HALF:
        return [row.load(vector(F16)).to(F32) for row in rows]
    if coding.kind == Kind.BFLOAT:
        return [(row.load(vector(I16)).to(I32) << 16).cast(FLOATS) for row in rows]
    # With its exponent in the low four bits of FP16's, an FP8 is 256 times too small.
    return [
        ((row.load(vector(I8)).to(I16) << 7) & 0xBF80).cast(vector(F16)).to(F32) for row in rows
    ]


def _states(address: Expr, half_bits: int) -> list[Expr]:
    """The states of a tile, row by row. Run c holds columns c and c + 8: see formats/exl3.py."""
    runs = vector(I16, 8)
    pieces = [(address + 16 * index).load(runs).to(I32, signed=False) for index in range(half_bits)]
    pieces = [pieces[-1].pick([7, *range(7)]), *pieces, pieces[0]]  # the tile is a ring
    states = []
    for row in range(TILE):
        first = row % 8 // 2 * 8 + row // 8 * 2 + row % 2
        ends = [divmod((index + 1) * half_bits // 2, 16) for index in (first, first + 4)]
        upper, lower = (join([pieces[piece + step] for piece, _ in ends]) for step in range(2))
        shifts = address.f.constant(WORDS, [16 - bit for _, bit in ends for _ in range(8)])
        states.append((upper << 16 | lower) >> shifts & 0xFFFF)
    return states


def _value(state: Expr, codebook: int, target: Isa) -> Expr:
    hashed = state * MULTIPLIERS[Codebook(codebook)]
    if codebook == Codebook.MUL1:
        (byte_sum,) = target.dots([hashed], [[state.f.constant(I32, _EACH_BYTE)]], 255)
        return byte_sum.to(F32).fma(_MUL1_STEP, 1024 * _MUL1_STEP - 10.3828125)
    if codebook == Codebook.THREE_INST:
        hashed += 64248484
    # Each half, masked and flipped as an FP16, and moved to its place in a float32.
    low, high = (half.signed_shift(3) & 0x81FFE000 ^ 0x3F6C0000 for half in (hashed << 16, hashed))
    return low.cast(FLOATS) + high.cast(FLOATS)
