"""Chooses each token's experts from its router's logits, in plain torch."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.exl2.config.architecture import Experts


def choose_experts(
    logits: Tensor, by_expert: Tensor | None, experts: Experts
) -> tuple[Tensor, Tensor]:
    """Each token's shares, and the experts that get them. It is the twin of route.cu."""
    if experts.joins_shared:
        shares, chosen = choose_experts(
            logits[:, :-1], by_expert, replace(experts, joins_shared=False)
        )
        shares = torch.cat([shares, logits[:, -1:].sigmoid()], dim=1)
        return shares, pad(chosen, (0, 1), value=experts.count)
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
    return torch.flatten(grouped.masked_fill(is_out[..., None], -torch.inf), 1)
