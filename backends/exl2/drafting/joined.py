"""The wiring of heads whose residual stream starts as one product of an embedding and a state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from backends.exl2.drafting.head import Function, Wiring
from backends.exl2.kernels.batch import Batch
from backends.exl2.kernels.matrices import saturate
from backends.exl2.model.decoder import Stage
from backends.exl2.spec.parameters import Norm


@dataclass(frozen=True, slots=True)
class JoinedWiring(Wiring):
    """A state is a final hidden state: the model's, or the head's own after `state_projection`."""

    model: Stage  # its last
    embedding_norm: Norm
    state_norm: Norm
    projection: Function
    state_projection: Function = lambda hidden: hidden

    def states_of(self, hidden: Tensor) -> Tensor:
        return _in_plain_order(hidden, self.model)

    def forward(
        self, body: Stage, embedded: Tensor, states: Tensor, batch: Batch, caches_only: bool
    ) -> tuple[Tensor, Tensor]:
        inputs = (embedded, self.embedding_norm), (states, self.state_norm)
        joined = torch.cat([body.ops.add_norm(x, None, norm, None) for x, norm in inputs], dim=1)
        hidden = body.forward(saturate(self.projection(joined)).float(), batch, caches_only)
        if caches_only:
            return hidden, hidden
        return hidden, self.state_projection(_in_plain_order(hidden, body))


def _in_plain_order(hidden: Tensor, stage: Stage) -> Tensor:
    """Undoes the order of columns in which a stage writes its output layer's input."""
    assert stage.head is not None
    places = stage.head.projection.places
    return hidden if places is None else hidden.index_select(1, places)
