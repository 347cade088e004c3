"""The decoder, as a stage for each device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from backends.exl2.kernels.batch import Batch
from backends.exl2.kernels.torch_ops import TorchOps
from backends.exl2.layers.decoder_layer import DecoderLayer
from backends.exl2.layers.embedding import Embedding
from backends.exl2.layers.head import Head
from backends.exl2.layers.layer_inputs import LayerInputs
from backends.exl2.spec.parameters import Attention, Recurrence


@dataclass(frozen=True, slots=True)
class Stage:
    """The run of layers that one device holds."""

    ops: TorchOps
    capturable: bool  # in a CUDA graph
    embedding: Embedding | None  # in the first stage
    layers: list[DecoderLayer]
    residual_scale: float
    head: Head | None  # in the last
    layer_inputs: LayerInputs | None = None  # then it is the only stage

    @property
    def attention(self) -> list[Attention]:
        """The caches of its attention layers, each once."""
        mixers = (layer.mixer.parameters for layer in self.layers)
        return [own for own in mixers if isinstance(own, Attention) and not own.borrows_cache]

    @property
    def states(self) -> list[Tensor]:
        """Those of its recurrent layers."""
        mixers = (layer.mixer.parameters for layer in self.layers)
        return [own.states for own in mixers if isinstance(own, Recurrence)]

    @property
    def cache_bytes(self) -> int:
        """The size of its caches and recurrent states together."""
        return sum(layer.mixer.cache_bytes for layer in self.layers)

    def forward(self, incoming: Tensor, batch: Batch, caches_only: bool = False) -> Tensor:
        """Runs the layers on `incoming`: the residual stream, or at first the ids last sampled.

        Returns the residual stream, or in the last stage the input of the head. With
        `caches_only` nobody will read that, and the last layer stops once its cache is filled.
        """
        return self._run(incoming, batch, caches_only, taps={})

    def _run(
        self, incoming: Tensor, batch: Batch, caches_only: bool, taps: Mapping[int, Tensor]
    ) -> Tensor:
        """`forward`, which also copies to `taps` the residual stream that enters those layers.
        The head counts as the layer after the last."""
        ops, update = self.ops, None
        residual = self.embedding.apply(ops, batch, incoming) if self.embedding else incoming
        inputs: Sequence[Tensor | None] = [None] * len(self.layers)
        if self.layer_inputs:
            ids = batch.images.as_padding(batch.ids)
            inputs = self.layer_inputs.apply(ops, residual, ids, incoming).unbind(1)
        for index, layer in enumerate(self.layers):
            if index in taps:
                ops.add_norm(residual, update, layer.mixer_norm, None)  # for the addition
                taps[index].copy_(residual)
                update = None
            if caches_only and self.head is not None and layer is self.layers[-1]:
                layer.fill_cache(ops, residual, update, batch)
                return residual
            update = layer.forward(ops, residual, update, batch, self.residual_scale, inputs[index])
            if features := batch.images.features:
                features.deepen(residual, index)
        if self.head is not None:
            hidden = ops.add_norm(residual, update, self.head.norm, self.head.projection.places)
            if len(self.layers) in taps:
                taps[len(self.layers)].copy_(residual)
            return hidden
        ops.add_norm(residual, update, self.layers[-1].mixer_norm, None)  # for the addition
        return residual
