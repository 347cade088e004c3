"""Watches what passes through a layer's matrices.

It is only a kernel, so it needs to know nothing of any kind of layer.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from backends.exl2.conversion.calibration.hessian import Factors, Hessian
from backends.exl2.conversion.calibration.lone_layer import LoneLayer
from backends.exl2.conversion.tensors import InputGroup
from backends.exl2.formats import Matrix
from backends.exl2.kernels.matrices import MatrixKernel, Projection
from backends.exl2.kernels.torch_matrices import TorchKernel
from backends.exl2.spec.model import ModelSpec


class Observer(TorchKernel):
    """A float32 kernel that gathers the Hessian of each group's input. Under autograd, it also
    gathers the gradient of each matrix's output."""

    def __init__(self, device: torch.device, groups: Sequence[InputGroup] = ()) -> None:
        super().__init__(device, torch.float32)
        self.hessians: dict[str, Hessian] = {}  # by matrix. Those of a group are one object
        self.gradients: dict[str, Tensor] = {}  # by matrix: each column's sum of squares
        self._groups = groups
        self._names = {id(m): name for group in groups for name, m in group.matrices.items()}
        self._last_input: tuple[Hessian, Tensor] | None = None
        # Added to each output, so that it has a gradient even if nothing before it has.
        self._zero = torch.zeros((), device=device, requires_grad=True)
        for group in groups:
            self.hessians |= dict.fromkeys(group.matrices, Hessian(group.rows, device))

    def build_layer(self, model: ModelSpec, index: int) -> LoneLayer:
        """Builds the layer whose matrices the groups hold."""
        layer = LoneLayer(model, index, self, self._device)
        assert self.gradients.keys() == self.hessians.keys(), "a matrix has passed by the kernel"
        return layer

    def factorise(self) -> dict[str, Factors]:
        """Each matrix's factors. It gives up the Hessians, one by one, to make room for them."""
        factors: dict[str, Factors] = {}
        self._last_input = None
        for group in self._groups:
            (hessian,) = {self.hessians.pop(name) for name in group.matrices}
            factors |= dict.fromkeys(group.matrices, hessian.factorise(group.reordered))
        return factors

    def linear(self, matrix: Matrix) -> Projection:
        multiply = super().linear(matrix)
        if (name := self._names.get(id(matrix))) is None:
            return multiply
        self.gradients[name] = torch.zeros(matrix.columns, device=self._device)

        def watched(x: Tensor) -> Tensor:
            self._add_input(self.hessians[name], x)
            y = multiply.apply(x)
            if torch.is_grad_enabled():
                y = y + self._zero
                y.register_hook(partial(self._add_gradient, name))
            return y

        return Projection(watched)

    def joined(self, matrices: Sequence[Matrix]) -> Projection:
        return MatrixKernel.joined(self, matrices)  # one by one, so that each is watched

    def _add_input(self, hessian: Hessian, x: Tensor) -> None:
        """Counts an input once, though a group's matrices take it one after another."""
        if not (self._last_input and self._last_input[0] is hessian and self._last_input[1] is x):
            self._last_input = hessian, x
            hessian.add(x.detach())

    def _add_gradient(self, name: str, gradient: Tensor) -> None:
        self.gradients[name] += gradient.square().sum(0)
