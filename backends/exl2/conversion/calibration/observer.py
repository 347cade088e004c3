"""Runs one layer of the server's own decoder, and watches what passes through its matrices.

Only the kernels are the converter's, so it needs to know nothing of any kind of layer.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from backends.engine.scheduling.pages import PAGE_SIZE, pages_for
from backends.engine.scheduling.step import Chunk, ChunkStates
from backends.exl2.conversion.calibration.hessian import Factors, Hessian
from backends.exl2.conversion.tensors import InputGroup
from backends.exl2.formats import Matrix
from backends.exl2.kernels.batch import Batch, BatchLayout, pack
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.matrices import MatrixKernel, Projection
from backends.exl2.kernels.torch_matrices import TorchKernel
from backends.exl2.kernels.torch_ops import TorchOps
from backends.exl2.model.builder import build_stage
from backends.exl2.model.decoder import Stage
from backends.exl2.spec.model import ModelSpec
from backends.exl2.spec.parameters import Attention
from common.tokenization.text_files import Passage

BATCH_TOKENS = 2048  # the most that are read at once, with each passage rounded up to whole pages


def batches_of(passages: Sequence[Passage], device: torch.device) -> Iterator[Batch]:
    """Packs the passages into steps, in which each is read whole, from an empty cache."""
    chunks: list[Chunk] = []
    used = 0
    for passage in passages:
        if (used + (count := pages_for(len(passage)))) * PAGE_SIZE > BATCH_TOKENS:
            yield _batch(chunks, device)
            chunks, used = [], 0
        pages = array("i", range(used, used := used + count))
        ids, states = array("i", passage), ChunkStates(None, {})
        chunks.append(Chunk(len(chunks), 0, len(passage), ids, pages, last=True, states=states))
    yield _batch(chunks, device)


def _batch(chunks: list[Chunk], device: torch.device) -> Batch:
    rows = sum(chunk.size for chunk in chunks)
    layout = BatchLayout(recurrent=True)
    packed, spans = pack(chunks, rows, pages_for(BATCH_TOKENS), layout)
    return Batch.unpack(torch.from_numpy(packed).to(device), rows, spans, layout)


def no_input() -> Tensor:
    """What the first layer takes in place of a residual stream."""
    return torch.zeros(1, dtype=torch.int32)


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

    def build_layer(self, model: ModelSpec, index: int) -> Stage:
        """Builds one layer, with the embedding if it is the first."""
        stage = self._build(model, range(index, index + 1), has_head=False)
        assert self.gradients.keys() == self.hessians.keys(), "a matrix has passed by the kernel"
        return stage

    def build_head(self, model: ModelSpec) -> Stage:
        """Builds the last norm and the output layer."""
        return self._build(model, range(0), has_head=True)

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

    def _build(self, model: ModelSpec, indices: range, has_head: bool) -> Stage:
        kernels = Kernels(_DifferentiableOps(self._device, self._dtype), self, self)
        return build_stage(model, kernels, indices, has_head, BATCH_TOKENS, lambda: None)

    def _add_input(self, hessian: Hessian, x: Tensor) -> None:
        """Counts an input once, though a group's matrices take it one after another."""
        if not (self._last_input and self._last_input[0] is hessian and self._last_input[1] is x):
            self._last_input = hessian, x
            hessian.add(x.detach())

    def _add_gradient(self, name: str, gradient: Tensor) -> None:
        self.gradients[name] += gradient.square().sum(0)


class _DifferentiableOps(TorchOps):
    """Gives each step's attention a cache of its own, since autograd cannot follow a write into
    the bytes that a stage's layers share."""

    def store(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        keys, values = torch.empty_like(attention.keys), torch.empty_like(attention.values)
        self._attention = replace(attention, keys=keys, values=values)
        return super().store(qkv, self._attention, batch).clone()  # the layer may scale them

    def attend(
        self, queries: Tensor, attention: Attention, batch: Batch, places: Tensor | None
    ) -> Tensor:
        return super().attend(queries, self._attention, batch, places)
