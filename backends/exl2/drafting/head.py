"""What all draft heads share: their description, and the stage that runs one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.exl2.formats import Matrix
from backends.exl2.kernels.batch import Batch
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.matrices import Projection
from backends.exl2.layers.decoder_layer import DecoderLayer, build_layer
from backends.exl2.layers.embedding import Embedding
from backends.exl2.layers.head import Head
from backends.exl2.model.decoder import Stage
from backends.exl2.spec.model import ModelSpec
from common.protocol.loading import DraftHeadKind

Function = Callable[[Tensor], Tensor]


class StateInput:
    """Hands a head the state that each of its rows reads, where a CUDA graph can find it."""

    def __init__(self, graph_rows: int, width: int, device: torch.device) -> None:
        self._fixed = self._states = torch.zeros(graph_rows, width, device=device)

    def write(self, states: Tensor) -> None:
        if len(states) > len(self._fixed):
            self._states = states.float()
        else:
            self._states = self._fixed
            self._fixed[: len(states)].copy_(states)

    def write_zeros(self, rows: int) -> None:
        self.write(self._fixed.new_zeros(rows, self._fixed.shape[1]))

    def read(self, rows: int) -> Tensor:
        """Float32 [rows, width]."""
        return self._states[:rows]


class Wiring(ABC):
    """How one kind of head is connected to its model, and to itself."""

    @abstractmethod
    def states_of(self, hidden: Tensor) -> Tensor:
        """The states that it reads, given the result of the model's step."""

    @abstractmethod
    def forward(
        self, body: Stage, embedded: Tensor, states: Tensor, batch: Batch, caches_only: bool
    ) -> tuple[Tensor, Tensor]:
        """Runs the layers of `body`. Returns the input of its output layer, and the next states."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftStage(Stage):
    """A head on its device. A row of its result is the output layer's input, then a state."""

    wiring: Wiring
    state_input: StateInput

    def forward(self, incoming: Tensor, batch: Batch, caches_only: bool = False) -> Tensor:
        assert self.embedding is not None
        embedded = self.embedding.apply(self.ops, batch, incoming)
        body = Stage(self.ops, self.capturable, None, self.layers, self.residual_scale, self.head)
        states = self.state_input.read(len(embedded))
        return torch.cat(self.wiring.forward(body, embedded, states, batch, caches_only), dim=1)


class Host(NamedTuple):
    """The loaded model that a head is built beside."""

    spec: ModelSpec
    stages: Sequence[Stage]
    cache_size: int
    has_window_cache: bool


@dataclass(frozen=True, slots=True)
class DraftHeadSpec(ABC):
    """All that is known of a head before any weight is read."""

    kind: ClassVar[DraftHeadKind]
    model: ModelSpec  # its layers. The embedding and the output layer may be the main model's

    @property
    @abstractmethod
    def matrices(self) -> list[Matrix]:
        """Those that it has beside `model`'s."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The model's layers whose input it reads, if it does not read the final hidden state."""
        return ()

    @property
    def borrowed_layers(self) -> set[int]:
        """The model's layers whose caches it reads, if it has none of its own."""
        sources = (own.cache_source for own in self.model.shape.layer_shapes)
        return {source for source in sources if source is not None}

    def state_width(self, main: ModelSpec) -> int:
        return main.shape.hidden

    def shares_embedding(self, main: ModelSpec) -> bool:
        return self.model.weights.embedding is main.weights.embedding

    def shares_output_layer(self, main: ModelSpec) -> bool:
        return self.model.weights.head is main.weights.head

    def build(self, host: Host, kernels: Kernels) -> DraftStage:
        """Moves it to the kernels' device, which is that of the model's last stage."""
        ops, width = kernels.ops, self.state_width(host.spec)
        layers = [self._layer(index, host, kernels) for index in range(self.model.shape.layers)]
        return DraftStage(
            ops,
            ops.capturable and not any(layer.is_host_bound for layer in layers),
            self._embedding(host, kernels),
            layers,
            self.model.shape.residual_scale,
            on_leading_columns(self._output_layer(host, kernels), self.model.shape.hidden),
            wiring=self._wiring(host, kernels),
            state_input=StateInput(ops.graph_rows, width, ops.device),
        )

    @abstractmethod
    def _wiring(self, host: Host, kernels: Kernels) -> Wiring: ...

    def _layer(self, index: int, host: Host, kernels: Kernels) -> DecoderLayer:
        spec = self.model.layer(index)
        size = (host.cache_size + PAGE_SIZE) * spec.bytes_per_token(kernels.ops.dtype)
        # Zeros, as a page may be saved to a tier just before the head has written its part.
        cache = torch.zeros(size, dtype=torch.uint8, device=kernels.ops.device)
        return build_layer(spec, self.model.weights.layers[index], kernels, cache)

    def _embedding(self, host: Host, kernels: Kernels) -> Embedding:
        first, table = host.stages[0], self.model.weights.embedding
        assert first.embedding is not None
        # In host memory, only a table that the cuda kernels have pinned suits those kernels.
        is_near = first.embedding.table.device == kernels.ops.device
        can_read = is_near or (first.embedding.table.is_cpu and first.ops.name == kernels.ops.name)
        if self.shares_embedding(host.spec) and can_read:
            return first.embedding
        return replace(first.embedding, table=kernels.ops.embedding_table(table))

    def _output_layer(self, host: Host, kernels: Kernels) -> Head:
        shape, weights, main = self.model.shape, self.model.weights, host.stages[-1].head
        assert main is not None
        norm = weights.norm.to(kernels.ops.device)
        if self.shares_output_layer(host.spec):
            return replace(main, norm=norm)
        projection = kernels.for_matrices(weights.head).head(weights.head)
        return Head(norm, projection, shape.logit_scale, shape.logit_cap)


def linear(matrix: Matrix, kernels: Kernels) -> Function:
    """The product with a matrix, for an input whose columns are in their plain order."""
    return kernels.for_matrices(matrix).linear(matrix).in_plain_order()


def on_leading_columns(head: Head, width: int) -> Head:
    """The output layer for rows that carry more than their hidden state."""
    apply, places = head.projection
    return replace(head, projection=Projection(lambda x: apply(x[:, :width].contiguous()), places))
