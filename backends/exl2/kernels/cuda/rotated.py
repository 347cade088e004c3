"""Products with EXL3 matrices: the packed product, between the rotations of rotation.cuh."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.exl2.config.architecture import Activation, Experts
from backends.exl2.formats import Exl3Matrix
from backends.exl2.kernels.cuda.description import Output
from backends.exl2.kernels.cuda.experts import ExpertBatch, Routes, table_of
from backends.exl2.kernels.cuda.launcher import WARP, Argument, Kernel, Launcher
from backends.exl2.kernels.cuda.packers import packer_of
from backends.exl2.kernels.cuda.packing import Arena
from backends.exl2.kernels.cuda.product import (
    PackedProduct,
    activate,
    activation_defines,
    is_packed,
)
from backends.exl2.kernels.matrices import MlpParts, Projection

PIECE = 8  # values: what a thread takes, and the unit of the kernels' lengths


class RawPart(ctypes.Structure):
    """The product with one matrix's Q, as a C struct."""

    _fields_ = (
        ("values", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("stride", "start", "first", "pieces")),
    )


class RawProduct(ctypes.Structure):
    """Up to three such products, and what finishes them."""

    _fields_ = (
        ("parts", RawPart * 3),
        ("scales", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("padded", ctypes.c_int),
    )


class TrellisProduct(PackedProduct):
    """Products with the Q of matrices of one rate and codebook, each with an input of its own.

    Those are [matrices, rows, padded]. The kernels are given the first, and find the others.
    """

    @property
    def widths(self) -> list[int]:
        return [part.layout.columns for part in self._parts]

    def packed(self, inputs: Tensor) -> Sequence[Tensor]:
        return self._apart(self._multiply(self.description, inputs[0]))

    def decoded(self, inputs: Tensor) -> Sequence[Tensor]:
        return [self._by_cublas(x, [q], None) for x, q in zip(inputs, self._parts, strict=True)]

    def routed(self, inputs: Tensor, table: Tensor, routes: Routes) -> Sequence[Tensor]:
        return self._apart(self.by_experts(inputs[0], table, routes.tiles, routes.token_tiles))

    def _apart(self, y: Tensor) -> Sequence[Tensor]:
        return y.split_with_sizes(self.widths, dim=1)


@dataclass(frozen=True, slots=True)
class RotatedProduct:
    """Products of one input with up to three EXL3 matrices, which each of some experts has.

    With `routes`, each row meets its own expert's. Without, all meet those of `expert`.
    """

    launcher: Launcher
    columns: list[int]  # of each matrix, without padding
    # For each run of matrices that share a launch: its product by expert, and their `table_of`.
    runs: list[tuple[Sequence[TrellisProduct], Tensor]]
    input_scales: Tensor  # [experts, matrices, padded rows]
    output_scales: Tensor  # [experts, all padded columns]
    bias: Tensor | None  # like those
    output: Output = Output.HALVES
    expert: int = 0

    @classmethod
    def of(
        cls,
        launcher: Launcher,
        experts: Sequence[Sequence[Exl3Matrix]],
        arena: Arena | None,
        output: Output = Output.HALVES,
        at_once: int = 1,
    ) -> Self:
        """Moves the matrices to the card. The experts must agree in their shapes and codings."""

        def runs_of(matrices: Sequence[Exl3Matrix]) -> list[TrellisProduct]:
            unbiased = (replace(matrix, bias=None) for matrix in matrices)
            return [
                TrellisProduct(launcher, [*run], Output.HALVES, at_once=at_once, arena=arena)
                for _, run in groupby(unbiased, lambda matrix: packer_of(matrix).coding())
            ]

        def gathered(vector: Callable[[Exl3Matrix], Tensor]) -> Tensor:
            vectors = torch.cat([vector(matrix) for matrices in experts for matrix in matrices])
            return vectors.view(len(experts), -1).to(launcher.device, torch.half)

        runs = zip(*map(runs_of, experts), strict=True)
        is_biased = any(matrix.bias is not None for matrices in experts for matrix in matrices)
        return cls(
            launcher,
            [matrix.columns for matrix in experts[0]],
            [(run, table_of(run, launcher.device)) for run in runs],
            gathered(lambda matrix: matrix.input_scales).unflatten(1, (len(experts[0]), -1)),
            gathered(lambda matrix: matrix.output_scales),
            gathered(_padded_bias) if is_biased else None,
            output,
        )

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        return self.finish(self.multiply(self.rotate(x, routes), routes), routes)

    def rotate(self, x: Tensor, routes: Routes | None) -> Tensor:
        """Returns each matrix's input. With `routes`, it has a row for each choice of an expert."""
        (_, count, width), per_token = self.input_scales.shape, routes.per_token if routes else 1
        inputs = x.new_empty(count, len(x) * per_token, width)
        _launch(
            self.launcher.kernel("rotate_inputs", MATRICES=count),
            *(inputs.shape[1], width, routes, x, x.shape[1] // PIECE, per_token),
            *(self.input_scales[self.expert], width // PIECE, inputs),
        )
        return inputs

    def multiply(self, inputs: Tensor, routes: Routes | None) -> list[Tensor]:
        """Returns each input's product with its Q."""
        raw: list[Tensor] = []
        for products, table in self.runs:
            product = products[self.expert]
            own = inputs[len(raw) : len(raw) + len(product.widths)]
            if routes:
                raw += product.routed(own, table, routes)
            elif is_packed(self.launcher, own.shape[1]) or self.output == Output.FLOATS:
                raw += product.packed(own)
            else:
                raw += product.decoded(own)
        return raw

    def finish(self, raw: Sequence[Tensor], routes: Routes | None) -> Tensor:
        """Returns the results side by side."""
        as_floats, columns = self.output == Output.FLOATS, sum(self.columns)
        y = raw[0].new_empty(len(raw[0]), columns, dtype=torch.float if as_floats else torch.half)
        _launch(
            self.launcher.kernel("rotate_outputs"),
            *(len(y), self.output_scales.shape[1], routes),
            *(self.describe(raw), y, columns // PIECE, as_floats),
        )
        return y

    def describe(self, raw: Sequence[Tensor]) -> RawProduct:
        parts, start, first = [], 0, 0
        for y, columns in zip(raw, self.columns, strict=True):
            parts.append(
                RawPart(y.data_ptr(), y.stride(0) // PIECE, start, first, columns // PIECE)
            )
            start, first = start + y.shape[1] // PIECE, first + columns // PIECE
        parts += [RawPart(start=start)] * (3 - len(parts))
        bias = None if self.bias is None else self.bias[self.expert].data_ptr()
        return RawProduct(tuple(parts), self.output_scales[self.expert].data_ptr(), bias, start)


@dataclass(frozen=True, slots=True)
class RotatedMlp:
    """down(activation(gate(x)) * up(x)) in five launches, or six if gate and up differ in rate."""

    inner: RotatedProduct  # gate and up
    outer: RotatedProduct
    activation: Activation

    @classmethod
    def of(
        cls,
        launcher: Launcher,
        experts: Sequence[Sequence[Exl3Matrix]],
        activation: Activation,
        arena: Arena | None,
        at_once: int = 1,
    ) -> Self:
        """Each expert is a gate, an up and a down. A plain MLP is the only expert."""
        inner, outer = (
            RotatedProduct.of(launcher, [mlp[some] for mlp in experts], arena, at_once=at_once)
            for some in (slice(2), slice(2, 3))
        )
        return cls(inner, outer, activation)

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        inner, outer = self.inner, self.outer
        inputs = self._gate(inner.multiply(inner.rotate(x, routes), routes), routes)
        return outer.finish(outer.multiply(inputs, routes), routes)

    def alone(self, expert: int) -> Self:
        inner, outer = (replace(product, expert=expert) for product in (self.inner, self.outer))
        return replace(self, inner=inner, outer=outer)

    @property
    def parts(self) -> MlpParts:
        return MlpParts(
            lambda x: self.inner(x).chunk(2, dim=1)[::-1],
            lambda up, gate: activate(self.inner.launcher, up, gate, self.activation),
            self.outer,
        )

    def _gate(self, raw: Sequence[Tensor], routes: Routes | None) -> Tensor:
        """Returns down's input."""
        rows, width = raw[0].shape
        inputs = raw[0].new_empty(1, rows, width)
        _launch(
            self.inner.launcher.kernel("rotate_gated", **activation_defines(self.activation)),
            *(rows, width, routes, self.inner.describe(raw), self.activation),
            *(self.outer.input_scales[self.outer.expert], inputs),
        )
        return inputs


class RotatedMixture(ExpertBatch):
    """One layer's experts in EXL3."""

    def __init__(self, launcher: Launcher, experts: Experts, mlps: RotatedMlp) -> None:
        products = [run[0] for side in (mlps.inner, mlps.outer) for run, _ in side.runs]
        super().__init__(launcher, experts, mlps.outer.columns[0], products)
        self._mlps = mlps
        self.each = [Projection(mlps.alone(expert)) for expert in range(experts.count)]

    def _run(self, x: Tensor, routes: Routes) -> Tensor:
        return self._mlps(x, routes)


def _padded_bias(matrix: Exl3Matrix) -> Tensor:
    bias = torch.zeros(matrix.columns) if matrix.bias is None else matrix.bias.float()
    return pad(bias, (0, len(matrix.output_scales) - matrix.columns))


def _launch(
    kernel: Kernel, rows: int, width: int, routes: Routes | None, *arguments: Argument
) -> None:
    """Launches a kernel of rotation.cuh, for rows of `width` values with their padding."""
    warps = -(-width // (PIECE * WARP))
    tables = (routes.experts, routes.rows) if routes else (None, None)
    kernel((rows, -(-warps // 8), 1), min(warps, 8) * WARP, *tables, *arguments)
