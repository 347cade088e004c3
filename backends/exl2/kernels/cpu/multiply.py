"""The two kernels of a product: `prepare` lays out the inputs, and `multiply` does the rest.

They work on *tiles* of up to `TILE_ROWS` tokens. A tile meets the `parts` matrices of one expert,
which stand side by side; a plain product has one expert. A token's arithmetic is the same in any
tile and on any number of threads.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from backends.exl2.config.architecture import Activation
from backends.exl2.formats.exl3 import BLOCK
from backends.exl2.kernels.cpu.functions import gated
from backends.exl2.kernels.cpu.ir import (
    F16,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    LINE,
    WORDS,
    Expr,
    IrFunction,
    Operand,
    Variable,
    join,
    vector,
)
from backends.exl2.kernels.cpu.layout import (
    PAIR_COLUMNS,
    SCALE_BYTES,
    STRIP_COLUMNS,
    Header,
    HostCoding,
    Kind,
)
from backends.exl2.kernels.cpu.targets import Isa
from backends.exl2.kernels.cpu.units import read_floats, read_integers, unit_fields

TILE_ROWS = 64  # their inputs stay in the L2 cache while the weights pass
_AHEAD = 2048  # bytes by which prefetches lead the reads
_SUMS_AT_ONCE = 4  # of a strip and a token: each would otherwise wait for itself
# A unit's products with some tokens, given the addresses of their inputs; and the products' scales.
_Product = tuple[Callable[[list[Expr]], list[Expr]], Operand]


def block_columns(coding: HostCoding) -> int:
    """How many columns a block of `multiply` has. A trellis's results are rotated together."""
    return BLOCK if coding.kind == Kind.TRELLIS else PAIR_COLUMNS


class _Task(NamedTuple):
    """One tile and one matrix."""

    first: Expr  # of its rows
    tokens: Expr
    matrix: Expr
    prepared: Expr  # its inputs, by unit and then by token

    @classmethod
    def of(cls, shared: list[Expr], tile: Expr, part: Expr) -> "_Task":
        matrices, parts, tiles, prepared, row_bytes = shared
        expert, first, count = (tiles.item(tile * 3 + field) for field in range(3))
        matrix = (matrices + (expert * parts + part) * 8).load(I64)
        return cls(first, count, matrix, prepared + (first * parts + part * count) * row_bytes)

    def field(self, name: str) -> Expr:
        return self.matrix.item(Header._fields.index(name))

    def table(self, name: str) -> Expr:
        return self.matrix + self.field(name)


def prepare(f: IrFunction, coding: HostCoding, activation: Activation | None) -> None:
    """Puts a token's inputs in a matrix's order of rows, and rounds or rotates them.

    Blocks go by tile, part, and row up to `height`. Row r takes token `sources[r]`, if those exist.
    With an activation, a token has an MLP's gates and then as many ups, which make its inputs.
    """
    *shared, height, sources, x, x_stride = f.arguments(9)
    parts, at_once = shared[1], BLOCK if coding.kind == Kind.TRELLIS else coding.unit_rows
    with f.blocks() as block:
        task, row = (
            _Task.of(shared, block // height // parts, block // height % parts),
            block % height,
        )
        with f.when(row < task.tokens):
            token = Variable(task.first + row)
            with f.when(sources > 0):
                token.set(sources.item(token.get()))
            inputs, order = x + token.get() * x_stride * 4, task.table("order")
            with f.loop(task.field("units") * coding.unit_rows, step=at_once) as first:
                starts = [(first + start) * 4 for start in range(0, at_once, LANES)]
                values = [_gather(inputs, order + start) for start in starts]
                if activation is not None:
                    ups = [_gather(inputs + x_stride * 2, order + start) for start in starts]
                    values = [gated(*pair, activation) for pair in zip(values, ups, strict=True)]
                if coding.kind == Kind.TRELLIS:
                    scales = [(task.table("input_scales") + at).load(FLOATS) for at in starts]
                    values = _rotate([*map(Expr.__mul__, values, scales)])
                for index, own in enumerate(join(values).split(coding.unit_rows)):
                    unit = first // coding.unit_rows + index
                    place = task.prepared + (unit * task.tokens + row) * coding.input_bytes
                    (_store_rounded if coding.is_integer else Expr.store)(place, own)


def _gather(inputs: Expr, order: Expr) -> Expr:
    found = [(inputs + order.item(lane).at_least(0) * 4).load(F32) for lane in range(LANES)]
    return join(found).where(order.load(WORDS) > -1, 0)


def _store_rounded(place: Expr, values: Expr) -> None:
    scale = values.math("fabs").reduce(Expr.at_least).at_least(1e-30) / (127 * 256)
    rounded = (values / scale).math("rint").to(I32)
    place.store(join([(rounded + 128 >> 8).to(I8), rounded.to(I8)]))  # the low byte is signed too
    scale = values.sum().fma(0, scale)  # NaN if any input is not finite
    (place + 2 * values.lanes).store(join([scale, rounded.sum().to(F32) * scale]))


def _rotate(vectors: list[Expr]) -> list[Expr]:
    """EXL3's Hadamard transform of a block."""
    f = vectors[0].f
    for bit in (1, 2, 4, 8):
        signs = f.constant(FLOATS, [-1 if lane & bit else 1 for lane in range(LANES)])
        vectors = [own.fma(signs, own.pick(lane ^ bit for lane in range(LANES))) for own in vectors]
    for bit in (1, 2, 4):
        pairs = ((index & bit, own, vectors[index ^ bit]) for index, own in enumerate(vectors))
        vectors = [other - own if is_second else other + own for is_second, own, other in pairs]
    return [own * BLOCK**-0.5 for own in vectors]


def multiply(f: IrFunction, target: Isa, coding: HostCoding, widths: tuple[int, ...]) -> None:
    """Multiplies prepared inputs into `y`, which is float32 with `y_stride` columns.

    Blocks go by tile, and then `across` its columns. `places` has each one's part, its first column
    in that part, and the same in `y`.
    """
    *shared, across, places, y, y_stride = f.arguments(9)
    strips = block_columns(coding) // STRIP_COLUMNS
    # AVX-512 multiplies faster than it loads inputs, and has the registers for two strips' codes.
    together = 2 if target.register_bytes == LINE and coding.is_integer else 1
    sums = f.buffer(TILE_ROWS * strips * LINE)  # by token, then by strip
    with f.blocks() as block:
        part, column, y_column = (places.item(block % across * 3 + field) for field in range(3))
        task = _Task.of(shared, block // across, part)
        with f.loop(strips, step=together) as strip:
            first, size = column // STRIP_COLUMNS + strip, task.field("strip_bytes")
            own = [task.table("strips") + (first + index) * size for index in range(together)]
            _multiply_strips(target, coding, widths, task, own, sums + strip * LINE)

        gains, bias = (task.table(name) + column * 4 for name in ("gains", "bias"))
        left = task.field("columns") - column
        with f.loop(task.tokens) as row:
            results = [(sums + (row * strips + it) * LINE).load(FLOATS) for it in range(strips)]
            results = _rotate(results) if coding.kind == Kind.TRELLIS else results
            output = y + ((task.first + row) * y_stride + y_column) * 4
            for index, result in enumerate(results):
                result = result.fma(*((it + index * LINE).load(FLOATS) for it in (gains, bias)))
                (output + index * LINE).store_first(left - index * LANES, result)


def _multiply_strips(
    target: Isa,
    coding: HostCoding,
    widths: tuple[int, ...],
    task: _Task,
    strips: list[Expr],
    sums: Expr,
) -> None:
    """Writes each token's products with some strips to its row of `sums`."""
    f, tokens, row_bytes = sums.f, task.tokens, 4 * block_columns(coding)
    units = partial(_units, target, coding, widths, task, strips)
    zeros = f.constant(vector(F32, LANES * len(strips)), 0)
    with f.when(tokens < 2):  # a reply's token: its sum stays in a register
        total = Variable(zeros)
        for (product, scales), inputs in units():
            total.set(product([inputs])[0].fma(scales, total.get()))
        sums.store(total.get())
    with f.when(tokens > 1):
        with f.loop(tokens) as row:
            (sums + row * row_bytes).store(zeros)
        at_once = _SUMS_AT_ONCE // len(strips)
        grouped = tokens - tokens % at_once
        for (product, scales), inputs in units():
            for stop, start, step in (grouped, 0, at_once), (tokens, grouped, 1):
                with f.loop(stop, start, step) as first:
                    x, place = inputs + first * coding.input_bytes, sums + first * row_bytes
                    for own in product([x + row * coding.input_bytes for row in range(step)]):
                        place.store(own.fma(scales, place.load(zeros.raw.type)))
                        place += row_bytes


def _units(
    target: Isa, coding: HostCoding, widths: tuple[int, ...], task: _Task, strips: list[Expr]
) -> Iterator[tuple[_Product, Expr]]:
    """Loops down the strips, and decodes each unit into registers. The body of a loop over this is
    written for each width, and gets the unit's product and the address of its inputs."""
    f, table, size = task.tokens.f, task.table("unit_table"), task.field("strip_bytes")
    product = _integer_product if coding.is_integer else _float_product
    with f.loop(task.field("units")) as unit:
        unit_width, *offsets = unit_fields(table, unit)
        groups, codes = ([strip + offset for strip in strips] for offset in offsets)
        inputs = task.prepared + unit * task.tokens * coding.input_bytes
        # At a strip's end, prefetches skip its neighbours, which are being read already.
        ahead = (size * (len(strips) - 1)).where(offsets[1] + _AHEAD > size, 0) + _AHEAD
        for width in f.cases(unit_width, widths):
            for address in codes:
                for offset in range(0, width * coding.bytes_per_width, LINE):
                    (address + ahead + offset).prefetch()
            yield product(target, coding, width, groups, codes), inputs


def _integer_product(
    target: Isa, coding: HostCoding, width: int, groups: list[Expr], addresses: list[Expr]
) -> _Product:
    by_strip = [read_integers(address, coding, width) for address in addresses]
    most = (1 << width) - 1
    offset: Operand = -1 << width - 1  # from a code to its weight
    if coding.kind == Kind.OFFSET:
        offset = join([(it + SCALE_BYTES).load(vector(I16)) for it in groups]).to(F32) * -1
    elif coding.kind == Kind.TABLE:
        offset = min(coding.levels)
        table = [level - min(coding.levels) for level in coding.levels]
        by_strip = [[target.look_up(table, own) for own in codes] for codes in by_strip]
        most = max(*table, 1)
    codes = [*map(join, zip(*by_strip, strict=True))]

    def product(inputs: list[Expr]) -> list[Expr]:
        rows, results = coding.unit_rows, []
        halves = [x + start for x in inputs for start in (0, rows)]
        words = [[(half + at).load(I32) for at in range(0, rows, 4)] for half in halves]
        dots = target.dots(codes, words, most)
        for x, high, low in zip(inputs, dots[::2], dots[1::2], strict=True):
            scale, input_sum = ((x + 2 * rows + at).load(F32).splat(low.lanes) for at in (0, 4))
            results.append(input_sum.fma(offset, ((high << 8) + low).to(F32) * scale))
        return results

    return product, _scales(groups)


def _float_product(
    target: Isa, coding: HostCoding, width: int, groups: list[Expr], addresses: list[Expr]
) -> _Product:
    (address,) = addresses
    weights = read_floats(address, coding, width, target)

    def product(inputs: list[Expr]) -> list[Expr]:
        halves = [[weights[0].like(0)] * len(inputs) for _ in range(2)]
        for row, own in enumerate(weights):  # in two sums, since one would wait for itself
            pairs = zip(inputs, halves[row % 2], strict=True)
            halves[row % 2] = [own.fma((x + 4 * row).load(F32), total) for x, total in pairs]
        return [*map(Expr.__add__, *halves)]

    return product, _scales(groups) if coding.group_bytes else 1


def _scales(groups: list[Expr]) -> Expr:
    return join([group.load(vector(F16)) for group in groups]).to(F32)
