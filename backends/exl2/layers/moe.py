"""The mixture of experts: a router sends each token through a few of many MLPs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from backends.exl2.config.architecture import Experts
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.matrices import HostBound, Mix, Projection
from backends.exl2.layers.mlp import build_dense_mlp
from backends.exl2.spec.layers import MoeSpec
from backends.exl2.spec.weights import LayerWeights


class RoutedExperts(NamedTuple):
    """A layer's router and experts, on a device."""

    apply: Callable[[Tensor, Tensor], Tensor]  # takes the experts' input, and the router's
    is_batched: bool  # if not, the host waits for it, and no CUDA graph can hold it


def build_moe(spec: MoeSpec, weights: LayerWeights, kernels: Kernels) -> Projection:
    """Moves the router, the experts and any shared expert to the kernels' device."""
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


def _choose(logits: Tensor, by_expert: Tensor | None, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's shares, and the experts that get them. It is the twin of route.cu."""
    bias, scales = (None, by_expert) if experts.own_scales else (by_expert, None)
    scores = logits.sigmoid() if experts.sigmoid else logits.softmax(1)
    merits = scores if bias is None else scores + bias
    if experts.groups > 1:
        merits = _in_best_groups(merits, experts)
    chosen = merits.topk(experts.per_token).indices
    shares = scores.gather(1, chosen)
    if experts.renormalised:
        shares /= shares.sum(1, keepdim=True) + 1e-20  # every sigmoid may have underflowed
    return shares * (experts.scale if scales is None else experts.scale * scales[chosen]), chosen


def _in_best_groups(merits: Tensor, experts: Experts) -> Tensor:
    """The merits, with minus infinity for the experts outside a token's best groups."""
    grouped = merits.unflatten(1, (experts.groups, -1))
    sums = grouped.topk(2).values.sum(2)
    worst = sums.argsort(descending=True, stable=True)[:, experts.groups_per_token :]
    is_out = torch.zeros_like(sums, dtype=torch.bool).scatter_(1, worst, True)
    return grouped.masked_fill(is_out[..., None], -torch.inf).flatten(1)


def _one_by_one(mlps: list[Projection], experts: Experts) -> Mix:
    """Runs each expert on its own tokens. The host waits to learn which those are."""
    runs = [mlp.in_plain_order() for mlp in mlps]

    def mix(x: Tensor, logits: Tensor, by_expert: Tensor | None) -> Tensor:
        shares, chosen = _choose(logits, by_expert, experts)
        # Each expert takes all its tokens at once. Their results go back to the order of `chosen`.
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=experts.count).tolist()
        inputs = x[order // experts.per_token].split(counts)
        results = torch.cat([run(own) for run, own in zip(runs, inputs, strict=True) if len(own)])
        results = torch.empty_like(results).index_copy_(0, order, results)
        return (results.view(*shares.shape, -1) * shares[..., None]).sum(1).to(x.dtype)

    return mix
