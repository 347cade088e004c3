"""Multi-token prediction (MTP): one more decoder layer, which a model is trained and stored with.

It shares the model's embedding and output layer. Only the first is used if there are several.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from backends.exl2.drafting.head import DraftHeadSpec, Host, Wiring, linear
from backends.exl2.drafting.joined import JoinedWiring
from backends.exl2.formats import Matrix, has_matrix
from backends.exl2.formats.on_load import quantised
from backends.exl2.kernels.choice import Kernels
from backends.exl2.spec.model import ModelSpec
from backends.exl2.spec.parameters import Norm
from backends.exl2.spec.weights import LayerWeights, WeightReader, Weights
from common.protocol.loading import DraftHeadKind


class MtpNames(NamedTuple):
    """Where a checkpoint keeps the head's modules."""

    layer: str
    projection: str
    embedding_norm: str
    state_norm: str
    norm: str


@dataclass(frozen=True, slots=True)
class MtpSpec(DraftHeadSpec):
    """A model's own head."""

    kind: ClassVar[DraftHeadKind] = "mtp"
    names: MtpNames
    projection: Matrix
    embedding_norm: Norm
    state_norm: Norm

    @property
    def matrices(self) -> list[Matrix]:
        return [self.projection]

    @property
    def layer(self) -> LayerWeights:
        return self.model.weights.layers[0]

    def rounded(self) -> Self:
        """The head with its unquantised matrices as int8."""
        weights = replace(self.model.weights, layers=[self.layer.quantised("int8")])
        projection = self.projection
        projection = projection if projection.is_quantised else quantised(projection, "int8")
        return replace(self, model=replace(self.model, weights=weights), projection=projection)

    def _wiring(self, host: Host, kernels: Kernels) -> Wiring:
        device = kernels.ops.device
        norms = self.embedding_norm.to(device), self.state_norm.to(device)
        return JoinedWiring(host.stages[-1], *norms, linear(self.projection, kernels))


def find_mtp(main: ModelSpec) -> MtpSpec | None:
    """The model's head, if its folder has one. Raises LoadError if that is not whole."""
    if (checkpoint := main.checkpoint) is None:
        return None
    found = (it for it in _namings(main.shape.layers) if has_matrix(checkpoint, it.projection))
    if (names := next(found, None)) is None:
        return None
    # The layer is like the model's last one with attention.
    like = max(set(range(main.shape.layers)) - main.shape.recurrent_layers)
    shape = replace(
        main.shape.in_layer(like),
        ropes=(main.shape.ropes[like],),
        windows=(None,),
        recurrent_layers=frozenset(),
        layer_shapes=(),
    )
    reader = WeightReader(checkpoint, shape)
    layer = reader.layer(0, names.layer)
    projection = reader.matrix(names.projection, 2 * shape.hidden, shape.hidden)
    weights = Weights(
        main.weights.embedding, None, [layer], reader.norm(names.norm), main.weights.head
    )
    norms = reader.norm(names.embedding_norm), reader.norm(names.state_norm)
    return MtpSpec(replace(main, shape=shape, weights=weights), names, projection, *norms)


def _namings(layers: int) -> list[MtpNames]:
    """Qwen's, and then DeepSeek's and GLM's, which call it the layer after the last."""
    qwen = "layers.0", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    layer, deepseek = f"model.layers.{layers}", ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    return [
        *(MtpNames(*(f"{root}.{name}" for name in qwen)) for root in ("mtp", "model.mtp")),
        MtpNames(layer, *(f"{layer}.{name}" for name in deepseek)),
    ]
