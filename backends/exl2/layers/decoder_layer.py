"""A decoder layer: two blocks, each between a norm and the residual stream."""

from typing import NamedTuple

from torch import Tensor

from backends.exl2.kernels.batch import Batch
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.matrices import HostBound, Projection
from backends.exl2.kernels.torch_ops import TorchOps
from backends.exl2.layers.attention import SelfAttention, build_attention
from backends.exl2.layers.delta_net import DeltaNet, build_delta_net
from backends.exl2.layers.latent_attention import LatentAttention, build_latent_attention
from backends.exl2.layers.layer_inputs import InputGate, build_input_gate
from backends.exl2.layers.mlp import build_dense_mlp
from backends.exl2.layers.moe import build_moe
from backends.exl2.layers.side_experts import SideExperts, build_side_experts
from backends.exl2.spec.layers import (
    AttentionSpec,
    CacheSpec,
    DeltaNetSpec,
    LayerSpec,
    MlpSpec,
    MoeSpec,
    StateSpec,
)
from backends.exl2.spec.parameters import Norm, Update
from backends.exl2.spec.weights import LayerWeights

Mixer = SelfAttention | LatentAttention | DeltaNet


class DecoderLayer(NamedTuple):
    """One layer on a device.

    A block's result travels as an `Update`, and the next norm adds it to the residual stream. That
    saves a launch for each addition.
    """

    mixer_norm: Norm
    mixer: Mixer
    mixer_post_norm: Norm | None
    mlp_norm: Norm | None  # None where the MLP runs beside the mixer, on its norm
    mlp: Projection
    mlp_post_norm: Norm | None
    side_experts: SideExperts | None = None
    stream_scale: float = 1.0  # of the whole residual stream, at its end
    input_gate: InputGate | None = None
    is_invariant: bool = False  # a token gets the same bits in any step that a graph can hold

    @property
    def is_host_bound(self) -> bool:
        """Whether it makes the host wait for the device, so that no CUDA graph can hold it."""
        side = self.side_experts
        return not side.experts.is_batched if side else isinstance(self.mlp, HostBound)

    def forward(
        self,
        ops: TorchOps,
        residual: Tensor,
        update: Update | None,
        batch: Batch,
        scale: float,
        own_input: Tensor | None = None,
    ) -> Update:
        """Takes the layer before's update, and returns its own. It writes `residual` in place."""
        x = ops.add_norm(residual, update, self.mixer_norm, self.mixer.places)
        mixed = self.mixer.forward(ops, x, batch)
        if self.mlp_norm is None:
            x = ops.add_norm(residual, None, self.mixer_norm, self.mlp.places)
            return Update(self.mlp.apply(x).add_(mixed), self.mlp_post_norm, scale)
        update = Update(mixed, self.mixer_post_norm, scale)
        y = self.mlp.apply(ops.add_norm(residual, update, self.mlp_norm, self.mlp.places))
        if self.side_experts:
            y = self.side_experts.add_to(y, ops, residual)
        update = Update(y, self.mlp_post_norm, scale)
        if self.input_gate:
            assert own_input is not None
            update = self.input_gate.forward(ops, residual, update, own_input)
        return update._replace(stream_scale=self.stream_scale)

    def fill_cache(
        self, ops: TorchOps, residual: Tensor, update: Update | None, batch: Batch
    ) -> None:
        """Does only as much of `forward` as later steps depend on."""
        x = ops.add_norm(residual, update, self.mixer_norm, self.mixer.places)
        self.mixer.fill_cache(ops, x, batch)


def build_layer(
    spec: LayerSpec, weights: LayerWeights, kernels: Kernels, cache: Tensor
) -> DecoderLayer:
    """Moves a layer to the kernels' device. `cache` is the bytes for its cache."""

    def moved(norm: Norm | None) -> Norm | None:
        return norm and norm.to(kernels.ops.device)

    fast = [group for group in weights.groups if kernels.for_matrices(*group) is kernels.preferred]
    kernels.preferred.expect([matrix for group in fast for matrix in group])
    all_fast = len(fast) == len(weights.groups)
    side_experts = input_gate = None
    if weights.input_gate:
        input_gate = build_input_gate(weights.input_gate, spec.mlp.activation, kernels)
    if isinstance(spec.mlp, MoeSpec) and weights.side_norms:
        side_experts = build_side_experts(spec.mlp, weights, kernels)
    return DecoderLayer(
        mixer_norm=weights.attention_norm.to(kernels.ops.device),
        mixer=_build_mixer(spec, weights, kernels, cache),
        mixer_post_norm=moved(weights.attention_post_norm),
        mlp_norm=moved(weights.mlp_norm),
        mlp=_build_mlp(spec.mlp, weights, kernels),
        mlp_post_norm=moved(weights.mlp_post_norm),
        side_experts=side_experts,
        stream_scale=weights.stream_scale,
        input_gate=input_gate,
        is_invariant=_is_invariant(weights, kernels, all_fast),
    )


def _is_invariant(weights: LayerWeights, kernels: Kernels, all_fast: bool) -> bool:
    # A recurrent layer may round by where its chunk starts, and cuBLAS by the step's length.
    if weights.delta or weights.latent:
        return False
    is_packed = all_fast and kernels.preferred.name == "cuda" and not weights.input_gate
    return is_packed or kernels.is_deterministic


def _build_mixer(spec: LayerSpec, weights: LayerWeights, kernels: Kernels, memory: Tensor) -> Mixer:
    match spec.mixer, spec.cache:
        case AttentionSpec() as mixer, CacheSpec() as cache if cache.latent_rank:
            return build_latent_attention(mixer, cache, weights, kernels, memory)
        case AttentionSpec() as mixer, CacheSpec() as cache:
            return build_attention(mixer, cache, weights, kernels, memory)
        case DeltaNetSpec() as mixer, StateSpec() as cache:
            return build_delta_net(mixer, cache, weights, kernels, memory)
    raise TypeError(f"{spec.mixer} cannot use {spec.cache}")


def _build_mlp(spec: MlpSpec | MoeSpec, weights: LayerWeights, kernels: Kernels) -> Projection:
    match spec:
        case MlpSpec(activation):
            return build_dense_mlp(activation, weights.mlps[0], kernels)
        case MoeSpec(activation) if weights.side_norms and weights.shared_mlp:
            return build_dense_mlp(activation, weights.shared_mlp, kernels)
        case MoeSpec():
            return build_moe(spec, weights, kernels)
