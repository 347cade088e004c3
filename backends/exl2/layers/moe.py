"""The mixture of experts: a router sends each token through a few of many MLPs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.exl2.config.architecture import Experts
from backends.exl2.formats import DenseMatrix
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.matrices import HostBound, Mix, Projection
from backends.exl2.kernels.routing import choose_experts
from backends.exl2.layers.mlp import build_dense_mlp
from backends.exl2.spec.layers import MoeSpec
from backends.exl2.spec.weights import LayerWeights

_OPEN = 100.0  # a logit whose sigmoid is 1


class RoutedExperts(NamedTuple):
    """A layer's router and experts, on a device."""

    apply: Callable[[Tensor, Tensor], Tensor]  # takes the experts' input, and the router's
    is_batched: bool  # if not, the host waits for it, and no CUDA graph can hold it


def build_moe(spec: MoeSpec, weights: LayerWeights, kernels: Kernels) -> Projection:
    """Moves the router, the experts and any shared expert to the kernels' device."""
    if _can_join_shared(weights, kernels):  # which saves six launches
        spec, weights = _with_shared_joined(spec, weights)
    experts, shared = build_routed_experts(spec, weights, kernels), None
    if weights.shared_mlp:
        shared = build_dense_mlp(spec.activation, weights.shared_mlp, kernels).in_plain_order()
    gate = kernels.narrow(weights.shared_gate.dequantise().T) if weights.shared_gate else None

    def apply(x: Tensor) -> Tensor:
        mixed = experts.apply(x, x)
        if shared and gate:
            return mixed.addcmul_(shared(x), gate(x).sigmoid_())
        return mixed.add_(shared(x)) if shared else mixed

    return Projection(apply) if experts.is_batched else HostBound(apply)


def build_routed_experts(spec: MoeSpec, weights: LayerWeights, kernels: Kernels) -> RoutedExperts:
    """Moves the router and the experts to the kernels' device."""
    assert weights.router is not None
    kernel = kernels.for_matrices(*(matrix for mlp in weights.mlps for matrix in mlp.matrices))
    router = kernel.router(weights.router)
    route = (router or kernels.for_matrices(weights.router).head(weights.router)).in_plain_order()
    batched = kernel.experts(weights.mlps, spec.activation, spec.experts)
    build_mlp = partial(build_dense_mlp, spec.activation, kernels=kernels)
    each = batched.each if batched else list(map(build_mlp, weights.mlps))
    one_by_one = _one_by_one(each, spec.experts)
    by_expert = weights.expert_scales if spec.experts.own_scales else weights.choice_bias
    if by_expert is not None:
        by_expert = by_expert.to(kernels.ops.device, copy=True)

    def apply(x: Tensor, routed: Tensor) -> Tensor:
        mix = batched.mix if batched and len(x) <= batched.most_tokens else one_by_one
        return mix(x, route(routed), by_expert)

    return RoutedExperts(apply, batched is not None)


def _can_join_shared(weights: LayerWeights, kernels: Kernels) -> bool:
    is_plain, shared = isinstance(weights.router, DenseMatrix), weights.shared_mlp
    kernel = kernels.for_matrices(*weights.mlps[0].matrices)
    return is_plain and shared is not None and kernel.joins(weights.mlps[0], shared)


def _with_shared_joined(spec: MoeSpec, weights: LayerWeights) -> tuple[MoeSpec, LayerWeights]:
    """The same layer, with its shared MLP as the last expert and that one's gate in the router."""
    assert weights.router is not None and weights.shared_mlp is not None
    routed, gate = weights.router.dequantise().T, weights.shared_gate
    own = gate.dequantise().T if gate else torch.zeros_like(routed[:1])
    bias = torch.zeros(len(routed)) if weights.router.bias is None else weights.router.bias
    bias = pad(bias, (0, 1), value=0 if gate else _OPEN)
    router, mlps = DenseMatrix(torch.cat([routed, own]), bias), [*weights.mlps, weights.shared_mlp]
    return (
        spec._replace(experts=replace(spec.experts, joins_shared=True)),
        replace(weights, router=router, mlps=mlps, shared_mlp=None, shared_gate=None),
    )


def _one_by_one(mlps: list[Projection], experts: Experts) -> Mix:
    """Runs each expert on its own tokens. The host waits to learn which those are."""
    runs = [mlp.in_plain_order() for mlp in mlps]

    def mix(x: Tensor, logits: Tensor, by_expert: Tensor | None) -> Tensor:
        shares, chosen = choose_experts(logits, by_expert, experts)
        # Each expert takes all its tokens at once. Their results go back to the order of `chosen`.
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(runs)).tolist()
        inputs = x[order // experts.choices].split(counts)
        results = torch.cat([run(own) for run, own in zip(runs, inputs, strict=True) if len(own)])
        results = torch.empty_like(results).index_copy_(0, order, results)
        return (results.view(*shares.shape, -1) * shares[..., None]).sum(1).to(x.dtype)

    return mix
