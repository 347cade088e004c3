"""What a matrix kernel offers the decoder, and the fusions that any kernel gets for free."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backends.exl2.config.architecture import SWIGLU_GAIN, SWIGLU_LIMIT, Activation, Experts
from backends.exl2.formats import Matrix
from backends.exl2.spec.weights import LayerWeights, MlpWeights


class KernelUnavailable(Exception):
    """A kernel cannot run here. The message is a clause that says why, and what would help."""


class MlpParts(NamedTuple):
    """An MLP in three steps, between which adapters add to its products."""

    widen: Callable[[Tensor], Sequence[Tensor]]  # gives up's product, then gate's if `gated`
    activate: Callable[..., Tensor]  # takes those, and may overwrite them
    narrow: Callable[[Tensor], Tensor]
    gated: bool = True
    places: Tensor | None = None  # on the host: the columns of the inner values

    def whole(self, x: Tensor) -> Tensor:
        return self.narrow(self.activate(*self.widen(x)))


class Projection(NamedTuple):
    """A function of [tokens, inputs], which holds its weights on the device.

    If `places` is set, input i must come in column places[i]. The kernel that produces the input
    writes it that way, so EXL2's row permutation costs no launch.
    """

    apply: Callable[[Tensor], Tensor]
    places: Tensor | None = None

    def in_plain_order(self) -> Callable[[Tensor], Tensor]:
        """The function for an input whose columns are not permuted."""
        if self.places is None:
            return self.apply
        order = self.places.argsort()
        return lambda x: self.apply(x.index_select(1, order))


class Mlp(Projection):
    """The projection of an MLP, which can also be run in parts."""

    parts: MlpParts

    @classmethod
    def of(
        cls,
        parts: MlpParts,
        places: Tensor | None = None,
        fused: Callable[[Tensor], Tensor] | None = None,
    ) -> "Mlp":
        mlp = cls(fused or parts.whole, places)
        mlp.parts = parts
        return mlp


class HostBound(Projection):
    """A projection that makes the host wait for the device, so no CUDA graph can hold it."""


class MatrixKernel(ABC):
    """Builds projections on one device."""

    name: str

    @abstractmethod
    def supports(self, matrix: Matrix) -> bool: ...

    @abstractmethod
    def size(self, matrix: Matrix) -> int:
        """At most how many bytes the matrix will take on the device."""

    @abstractmethod
    def scratch(self, layer: LayerWeights) -> int:
        """At most how many bytes a product in the layer borrows, beyond its input and output."""

    def inner_rows(self, layer: LayerWeights) -> int:
        """How many rows of its MLP's width a token has at once: gate's, up's and their product."""
        return 3

    def expect(self, matrices: Sequence[Matrix]) -> None:  # noqa: B027 - most kernels need not know
        """Announces the matrices that are built next, so that they can share one allocation."""

    @abstractmethod
    def linear(self, matrix: Matrix) -> Projection: ...

    def head(self, matrix: Matrix) -> Projection:
        """As `linear`, for the output layer: in float32, and with no scratch of its own size."""
        linear = self.linear(matrix)
        return Projection(lambda x: linear.apply(x).float(), linear.places)

    def joined(self, matrices: Sequence[Matrix]) -> Projection:
        """The products of one input with several matrices, side by side."""
        parts = [self.linear(matrix).in_plain_order() for matrix in matrices]
        return Projection(lambda x: torch.cat([part(x) for part in parts], dim=1))

    def gated_mlp(
        self, gate: Matrix, up: Matrix, down: Matrix, activation: Activation
    ) -> Projection:
        """down(activation(gate(x)) * up(x))."""
        gates, ups, downs = (self.linear(matrix).in_plain_order() for matrix in (gate, up, down))
        parts = MlpParts(
            lambda x: (ups(x), gates(x)),
            lambda up, gate: saturate(gated(gate, up, activation)),
            downs,
        )
        return Mlp.of(parts)

    def router(self, matrix: Matrix) -> Projection | None:
        """As `head`, for the router of this kernel's experts, or None to leave it to `head`."""
        return None

    def experts(
        self, mlps: Sequence[MlpWeights], activation: Activation, choice: Experts
    ) -> "ExpertMlps | None":
        """The experts as one batch, or None if the kernel would need the host's help."""
        return None

    def joins(self, expert: MlpWeights, shared: MlpWeights) -> bool:
        """Whether `experts` can take a shared MLP in one batch with experts like this one."""
        return False


# Takes the input, the router's float32 logits, and any number that it has for each expert: a
# sigmoid router's bias for its choice, or the experts' `own_scales`.
Mix = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class ExpertMlps(NamedTuple):
    """A layer's experts, to run one by one or as a batch."""

    each: list[Projection]
    mix: Mix
    most_tokens: int  # beyond this, running the experts one by one is faster


def saturate(x: Tensor) -> Tensor:
    """Clamps infinities in place, or an outlier that overflowed FP16 would make its row NaN."""
    largest = torch.finfo(x.dtype).max
    return x.clamp_(-largest, largest)


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """What a gated MLP's last matrix takes. It may overwrite `gate`."""
    if activation != Activation.CLAMPED_SWIGLU:
        return activate(gate, activation).mul_(up)
    gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return (SWIGLU_GAIN * gate).sigmoid() * gate * (up + 1)


def activate(x: Tensor, activation: Activation) -> Tensor:
    """Applies the activation function. It may overwrite `x`."""
    if activation == Activation.SILU:
        return torch.nn.functional.silu(x, inplace=True)
    return torch.nn.functional.gelu(
        x, approximate="tanh" if activation == Activation.GELU_TANH else "none"
    )
