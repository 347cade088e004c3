"""The input layer."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import rms_norm

from backends.exl2.kernels.batch import Batch
from backends.exl2.kernels.torch_ops import TorchOps
from backends.exl2.spec.model import ModelSpec


@dataclass(frozen=True, slots=True)
class Embedding:
    """Turns token ids into the residual stream."""

    table: Tensor
    scale: float
    positions: Tensor | None  # learned ones, if the model has no RoPE
    norm_eps: float | None = None  # of an RMS norm without weights, if it has one

    def apply(self, ops: TorchOps, batch: Batch, sampled: Tensor) -> Tensor:
        residual = ops.embed(self.table, batch.ids, sampled)
        if self.norm_eps:
            residual = rms_norm(residual, residual.shape[1:], eps=self.norm_eps)
        if self.scale != 1:
            residual *= self.scale
        if self.positions is not None:
            residual += self.positions.index_select(0, batch.positions)
        if features := batch.images.features:
            features.embed(residual)
        return residual


def build_embedding(model: ModelSpec, ops: TorchOps) -> Embedding:
    """Puts the model's table, and any learned positions, where `ops` reads them."""
    shape, weights = model.shape, model.weights
    positions = None if weights.positions is None else weights.positions.to(ops.device, copy=True)
    norm_eps = shape.norm_eps if shape.family.normed_embeddings else None
    table = ops.embedding_table(weights.embedding)
    return Embedding(table, shape.embedding_scale, positions, norm_eps)
