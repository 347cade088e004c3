"""A small notation for LLVM IR, in which the kernels read as arithmetic on vectors.

Running a kernel's Python writes its code: Python's loops and conditions unroll, and those of
`IrFunction` remain. Addresses are plain integers, and a vector may have any length, which LLVM cuts
to the machine's registers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir

Type = Any  # one of llvmlite's
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
LANES = 16  # of the vectors below, which each fill a cache line
LINE = 64  # bytes


def vector(element: Type, lanes: int = LANES) -> Type:
    return ir.VectorType(element, lanes)


WORDS, FLOATS = vector(I32), vector(F32)


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Expr", "Operand"], "Expr"]:
    def apply(self: "Expr", other: "Operand") -> "Expr":
        left, right = self.matched(other)
        name = on_floats if self.is_float else on_integers
        return Expr(self.f, getattr(self.f.builder, name)(left.raw, right.raw))

    return apply


@dataclass(frozen=True, eq=False)
class Expr:
    """A number or a vector in the code being written. Integers are signed, but `>>` fills with
    zeros. A number beside a vector counts for each lane."""

    f: "IrFunction"
    raw: Any

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __truediv__ = _operator("mul", "fmul"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # neither side is negative
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, signed_shift = _operator("shl"), _operator("lshr"), _operator("ashr")

    @property
    def lanes(self) -> int:
        """0 for a number."""
        return getattr(self.raw.type, "count", 0)

    @property
    def element(self) -> Type:
        return getattr(self.raw.type, "element", self.raw.type)

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    def matched(self, other: "Operand") -> tuple["Expr", "Expr"]:
        """Both, as values of one type."""
        if not isinstance(other, Expr):
            return self, self.like(other)
        return self.splat(other.lanes), other.splat(self.lanes)

    def like(self, number: float) -> "Expr":
        """A constant of the same type."""
        return self.f.constant(self.raw.type, number)

    def splat(self, lanes: int = LANES) -> "Expr":
        if self.lanes or not lanes:
            return self
        return self.cast(vector(self.element, 1)).pick([0] * lanes)

    def __lt__(self, other: "Operand") -> "Expr":
        left, right = self.matched(other)
        compare = self.f.builder.fcmp_ordered if self.is_float else self.f.builder.icmp_signed
        return Expr(self.f, compare("<", left.raw, right.raw))

    def __gt__(self, other: "Operand") -> "Expr":
        left, right = self.matched(other)
        return right < left

    def where(self, condition: "Expr", otherwise: "Operand") -> "Expr":
        left, right = self.matched(otherwise)
        return Expr(self.f, self.f.builder.select(condition.raw, left.raw, right.raw))

    def at_most(self, other: "Operand") -> "Expr":
        return self.where(self < other, other)

    def at_least(self, other: "Operand") -> "Expr":
        return self.where(self > other, other)

    def fma(self, factor: "Operand", addend: "Operand") -> "Expr":
        """self * factor + addend, rounded once."""
        left, right = self.matched(factor)
        return left.math("fma", right, left.matched(addend)[1])

    def math(self, name: str, *others: "Expr") -> "Expr":
        """One of LLVM's functions of float32, such as sqrt."""
        suffix = f"v{self.lanes}f32" if self.lanes else "f32"
        return self.f.call(f"llvm.{name}.{suffix}", self.raw.type, self, *others)

    def cast(self, type: Type) -> "Expr":
        """The same bits."""
        return Expr(self.f, self.f.builder.bitcast(self.raw, type))

    def to(self, element: Type, signed: bool = True) -> "Expr":
        """The same numbers. Floats become integers by truncation."""
        if not isinstance(element, ir.IntType):
            name = "fpext" if self.is_float else "sitofp"
        elif self.is_float:
            name = "fptosi"
        else:
            name = "trunc" if element.width < self.element.width else "sext" if signed else "zext"
        type = vector(element, self.lanes) if self.lanes else element
        return Expr(self.f, getattr(self.f.builder, name)(self.raw, type))

    def __getitem__(self, lane: int) -> "Expr":
        return Expr(self.f, self.f.builder.extract_element(self.raw, I32(lane)))

    def pick(self, lanes: Iterable[int], following: "Expr | None" = None) -> "Expr":
        """Those lanes, counting on into `following`."""
        mask = self.f.constant(vector(I32, len(chosen := [*lanes])), chosen)
        second = (following or self).raw
        return Expr(self.f, self.f.builder.shuffle_vector(self.raw, second, mask.raw))

    def split(self, lanes: int = LANES) -> list["Expr"]:
        return [self.pick(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

    def reduce(self, combine: Callable[["Expr", "Expr"], "Expr"]) -> "Expr":
        """Combines the lanes, whose number is a power of two, in the same order on any machine."""
        return combine(*self.split(self.lanes // 2)).reduce(combine) if self.lanes > 1 else self[0]

    def sum(self) -> "Expr":
        return self.reduce(Expr.__add__)

    def load(self, type: Type) -> "Expr":
        """What lies at this address, which need not be aligned."""
        return Expr(self.f, self.f.builder.load(self.pointer(type), align=1))

    def item(self, index: "Operand") -> "Expr":
        """An entry of the int32 array at this address, widened like any index."""
        return (self + index * 4).load(I32).to(I64)

    def store(self, value: "Expr") -> None:
        self.f.builder.store(value.raw, self.pointer(value.raw.type), align=1)

    def store_first(self, count: "Expr", value: "Expr") -> None:
        """Stores only so many of a vector's floats, if it has more."""
        f = self.f
        with f.when(count > value.lanes - 1):
            self.store(value)
        with f.when(count < value.lanes), f.loop(count) as lane:
            (self + lane * 4).store(Expr(f, f.builder.extract_element(value.raw, lane.raw)))

    def prefetch(self) -> None:
        """Starts to fetch this address's line. It may be invalid."""
        hints = (self.f.constant(I32, hint) for hint in (0, 3, 1))  # to read, to keep, as data
        self.f.call("llvm.prefetch.p0", ir.VoidType(), Expr(self.f, self.pointer(I8)), *hints)

    def pointer(self, type: Type) -> Any:
        return self.f.builder.inttoptr(self.raw, type.as_pointer())


Operand = Expr | int | float


def join(parts: Sequence[Expr]) -> Expr:
    """Vectors of one length, or numbers, end to end. Their count is a power of two."""
    if len(parts) == 1:
        return parts[0].splat(1)
    first, second = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return first.pick(range(2 * first.lanes), second)


class Variable:
    """A value that changes in a loop."""

    def __init__(self, first: Expr) -> None:
        self._f = first.f
        with self._f.builder.goto_entry_block():
            self._place = self._f.builder.alloca(first.raw.type)
        self.set(first)

    def get(self) -> Expr:
        return Expr(self._f, self._f.builder.load(self._place))

    def set(self, value: Expr) -> None:
        self._f.builder.store(value.raw, self._place)


class IrFunction:
    """Writes a kernel, which torch's threads all call with the address of one array of int64: a
    counter, the numbers of blocks and of threads, and then the kernel's own arguments."""

    def __init__(self, name: str) -> None:
        self.module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [I64] * 3)
        function = ir.Function(self.module, signature, name)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._array = Expr(self, function.args[2])
        self.builder.branch(body := function.append_basic_block())  # the entry is for allocations
        self.builder.position_at_end(body)

    def arguments(self, count: int) -> list[Expr]:
        return [(self._array + 8 * index).load(I64) for index in range(3, 3 + count)]

    @contextmanager
    def blocks(self) -> Iterator[Expr]:
        """Loops over the blocks that this thread gets, and then ends the kernel.

        Threads take runs of them, ever shorter. So each reads memory in long streams, and a slow
        core holds up the others by little.
        """
        builder, counter = self.builder, self._array.pointer(I64)
        count, threads = ((self._array + offset).load(I64) for offset in (8, 16))
        builder.branch(again := builder.append_basic_block())
        builder.position_at_end(again)
        taken = Expr(self, builder.load_atomic(counter, "monotonic", 8))
        size = ((count - taken).at_least(0) // (threads * 2)).at_least(1)
        first = Expr(self, builder.atomic_rmw("add", counter, size.raw, "monotonic"))
        with self.when(first < count):
            with self.loop((first + size).at_most(count), first) as block:
                yield block
            builder.branch(again)
        builder.ret_void()

    @contextmanager
    def loop(self, stop: Operand, start: Operand = 0, step: int = 1) -> Iterator[Expr]:
        builder, index = self.builder, Variable(self.constant(I64, 0) + start)
        builder.branch(again := builder.append_basic_block())
        builder.position_at_end(again)
        with self.when((current := index.get()) < stop):
            yield current
            index.set(current + step)
            builder.branch(again)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def cases(self, value: Expr, choices: Iterable[int]) -> Iterator[int]:
        """A loop over this writes one branch for each choice, of which `value` picks one."""
        builder, after = self.builder, self.builder.append_basic_block()
        switch = builder.switch(value.raw, after)
        for choice in choices:
            switch.add_case(choice, branch := builder.append_basic_block())
            builder.position_at_end(branch)
            yield choice
            builder.branch(after)
        builder.position_at_end(after)

    def constant(self, type: Type, value: float | Sequence[float]) -> Expr:
        return Expr(self, _constant(type, tuple(value) if isinstance(value, Sequence) else value))

    def buffer(self, size: int) -> Expr:
        """The address of so many bytes that belong to this thread."""
        with self.builder.goto_entry_block():
            (place := self.builder.alloca(I8, size)).align = LINE
        return Expr(self, self.builder.ptrtoint(place, I64))

    def call(self, name: str, result: Type, *arguments: Expr) -> Expr:
        """Calls one of LLVM's intrinsics."""
        raws = [argument.raw for argument in arguments]
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [raw.type for raw in raws]), name)
        return Expr(self, self.builder.call(self.module.globals[name], raws))


@cache  # making them and their text would otherwise take most of a kernel's time to compile
def _constant(type: Type, value: float | tuple[float, ...]) -> Any:
    if not isinstance(type, ir.VectorType):
        return type(value)
    lanes = value if isinstance(value, tuple) else [value] * type.count
    return type([type.element(lane) for lane in lanes])


def as_float(argument: Expr) -> Expr:
    """An argument that was passed as a float."""
    return argument.to(I32).cast(F32)
