"""The `cuda` matrix kernel: which matrices it takes, and which of them it fuses."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import TypeGuard

import torch
from torch import Tensor

from backends.exl2.config.architecture import Activation, Experts
from backends.exl2.formats import Exl3Matrix, Matrix, SlicedMatrix
from backends.exl2.kernels.cuda.description import Output
from backends.exl2.kernels.cuda.experts import ExpertBatch, Mixture, Router
from backends.exl2.kernels.cuda.launcher import WARP, Launcher
from backends.exl2.kernels.cuda.packers import can_pack, packer_of
from backends.exl2.kernels.cuda.packing import Arena
from backends.exl2.kernels.cuda.product import PackedProduct
from backends.exl2.kernels.cuda.rotated import RotatedMixture, RotatedMlp, RotatedProduct
from backends.exl2.kernels.matrices import ExpertMlps, MatrixKernel, Mlp, MlpParts, Projection
from backends.exl2.spec.weights import LayerWeights, MlpWeights


class CudaKernel(MatrixKernel):
    """Multiplies by packed weights with our own kernels."""

    name = "cuda"

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._arena: Arena | None = None

    def supports(self, matrix: Matrix) -> bool:
        return all(map(can_pack, _slices(matrix)))

    def size(self, matrix: Matrix) -> int:
        # Beside the weights: a row order and a bias, or EXL3's scales and a bias.
        layouts = [packer_of(part).layout() for part in _slices(matrix)]
        return sum(each.nbytes + 4 * (each.rows + each.columns) for each in layouts)

    def scratch(self, layer: LayerWeights) -> int:
        joined = sum(matrix.rows * matrix.columns for matrix in layer.qkv)
        return 2 * max(joined, *(matrix.rows * matrix.columns for matrix in layer.matrices))

    def inner_rows(self, layer: LayerWeights) -> int:
        # Where adapters add to an MLP in EXL3, down's input is rotated while those are still held.
        return super().inner_rows(layer) + _are_rotated(_slices(layer.mlps[0].down))

    def expect(self, matrices: Sequence[Matrix]) -> None:
        self._arena = Arena(self._launcher.device, _slices(*matrices))

    def linear(self, matrix: Matrix) -> Projection:
        if isinstance(matrix, SlicedMatrix):
            return self._sliced(matrix)
        return self._fuse([matrix], Output.HALVES)

    def head(self, matrix: Matrix) -> Projection:
        return self._fuse([matrix], Output.FLOATS)

    def joined(self, matrices: Sequence[Matrix]) -> Projection:
        if not (_are_rotated(matrices) or _fusable(*matrices)):
            return super().joined(matrices)
        return self._fuse(matrices, Output.HALVES)

    def gated_mlp(
        self, gate: Matrix, up: Matrix, down: Matrix, activation: Activation
    ) -> Projection:
        if _are_rotated(matrices := [gate, up, down]):
            mlp = RotatedMlp.of(self._launcher, [matrices], activation, self._arena)
            return Mlp.of(mlp.parts, fused=mlp)
        if not _gated_fusable(gate, up, down):
            return super().gated_mlp(gate, up, down, activation)
        inner, outer = self._gated_products(gate, up, down, activation)
        places = packer_of(down).places()
        places = None if places is None else places.clone()  # the file need not stay mapped
        parts = MlpParts(inner.ups_and_gates, inner.activate, outer, places=places)
        return Mlp.of(parts, self._places(gate), lambda x: outer(inner(x)))

    def router(self, matrix: Matrix) -> Projection | None:
        return None if matrix.is_quantised else Projection(Router(self._launcher, matrix))

    def experts(
        self, mlps: Sequence[MlpWeights], activation: Activation, choice: Experts
    ) -> ExpertMlps | None:
        if not _batchable(mlps) or choice.choices > WARP:
            return None
        gated = [mlp.matrices for mlp in mlps]
        mixture: ExpertBatch
        if rotated := [mlp for mlp in gated if _are_rotated(mlp)]:
            each = RotatedMlp.of(self._launcher, rotated, activation, self._arena, choice.choices)
            mixture = RotatedMixture(self._launcher, choice, each)
        else:
            mixture = self._mixture(gated, activation, choice)
        return ExpertMlps(mixture.each, mixture, mixture.most_tokens)

    def joins(self, expert: MlpWeights, shared: MlpWeights) -> bool:
        both = [expert, shared]
        return all(self.supports(it) for mlp in both for it in mlp.matrices) and _batchable(both)

    def _mixture(
        self, mlps: Sequence[Sequence[Matrix]], activation: Activation, choice: Experts
    ) -> Mixture:
        products = [
            self._gated_products(gate, up, down, activation, choice.choices)
            for gate, up, down in mlps
        ]
        each = [packer_of(up).order() for _, up, _ in mlps]
        plain = torch.arange(mlps[0][0].rows, dtype=torch.int32)
        orders = torch.stack([plain if own is None else own for own in each])
        return Mixture(self._launcher, choice, orders, *zip(*products, strict=True))

    def _gated_products(
        self, gate: Matrix, up: Matrix, down: Matrix, activation: Activation, at_once: int = 1
    ) -> tuple[PackedProduct, PackedProduct]:
        # Gate and up are stored with their columns in the order of down's rows.
        order = packer_of(down).order()
        make = partial(PackedProduct, self._launcher, at_once=at_once, arena=self._arena)
        return make([gate, up], Output.GATED, order, activation), make([down], Output.HALVES)

    def _fuse(self, matrices: Sequence[Matrix], output: Output) -> Projection:
        if _are_rotated(matrices):
            return Projection(RotatedProduct.of(self._launcher, [matrices], self._arena, output))
        product = PackedProduct(self._launcher, matrices, output, arena=self._arena)
        return Projection(product, self._places(matrices[0]))

    def _sliced(self, matrix: SlicedMatrix) -> Projection:
        if not matrix.by_rows:
            return super().joined(matrix.slices)
        parts = [self.linear(part).in_plain_order() for part in matrix.slices]
        heights = [part.rows for part in matrix.slices]

        def summed(x: Tensor) -> Tensor:
            pairs = zip(parts, x.split(heights, dim=1), strict=True)
            return reduce(Tensor.add_, (part(own.contiguous()) for part, own in pairs))

        return Projection(summed)

    def _places(self, matrix: Matrix) -> Tensor | None:
        places = packer_of(matrix).places()
        return None if places is None else places.to(self._launcher.device, copy=True)


def _slices(*matrices: Matrix) -> list[Matrix]:
    each = (it.slices if isinstance(it, SlicedMatrix) else [it] for it in matrices)
    return [part for slices in each for part in slices]


def _are_rotated(matrices: Sequence[Matrix]) -> TypeGuard[Sequence[Exl3Matrix]]:
    return all(isinstance(matrix, Exl3Matrix) for matrix in matrices)


def _batchable(mlps: Sequence[MlpWeights]) -> bool:
    """Whether they can be one `ExpertBatch`: gated, and of one size and one coding."""
    gated = [mlp.matrices for mlp in mlps if mlp.gate]
    fused = [mlp for mlp in gated if _are_rotated(mlp) or _gated_fusable(*mlp)]
    kinds = {tuple((packer_of(it).coding(), it.columns) for it in mlp) for mlp in fused}
    return len(fused) == len(mlps) and len(kinds) == 1


def _gated_fusable(gate: Matrix, up: Matrix, down: Matrix) -> bool:
    return _fusable(gate, up) and _fusable(down)


def _fusable(*matrices: Matrix) -> bool:
    """Whether they can be one `PackedProduct`: they share their row order and their coding."""
    if any(isinstance(matrix, Exl3Matrix | SlicedMatrix) for matrix in matrices):
        return False
    packers = [packer_of(matrix) for matrix in matrices]
    first, *others = (packer.places() for packer in packers)
    return len({packer.coding() for packer in packers}) == 1 and all(
        first is other if first is None or other is None else torch.equal(first, other)
        for other in others
    )
