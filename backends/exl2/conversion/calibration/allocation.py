"""Shares out the bits, so that the model loses least for its size."""

from collections.abc import Mapping

import torch
from torch import Tensor

from backends.exl2.conversion.calibration.sensitivity import Sensitivity
from backends.exl2.formats.exl2 import WIDTHS

Widths = dict[str, list[int]]  # by role: the width of each group of rows, in stored order


def share_bits(sensitivities: Mapping[str, Sensitivity], bits: float) -> Widths:
    """The widths whose mean over all weights comes nearest to `bits` from below.

    Every group starts at the narrowest width. A further bit quarters its squared error, and the
    widenings that gain most for their size are taken until the bits are spent.
    """
    widths = torch.tensor(sorted(WIDTHS), dtype=torch.float64)
    falling = [_falling(each.losses) for each in sensitivities.values()]
    sizes = [torch.full(each.losses.shape, each.group_weights) for each in sensitivities.values()]
    losses, weights = torch.cat(falling), torch.cat(sizes).double()

    costs = widths.diff()[:, None] * weights  # [widenings, groups], in bits
    gains = -(4**-widths).diff()[:, None] * losses
    best_first = (gains / costs).flatten().argsort(descending=True, stable=True)
    affordable = costs.flatten()[best_first].cumsum(0) <= (bits - widths[0]) * weights.sum()
    widenings = (best_first[affordable] % len(losses)).bincount(minlength=len(losses))
    chosen = widths[widenings].int().split([len(each) for each in falling])
    return {role: own.tolist() for role, own in zip(sensitivities, chosen, strict=True)}


def _falling(losses: Tensor) -> Tensor:
    """The losses, with their mean in place of each run that would rise (isotonic regression).

    EXL2's widths can only fall along a matrix, so a group is widened only with all before it.
    """
    runs: list[tuple[float, int]] = []  # each one's mean and length
    for mean in losses.tolist():
        length = 1
        while runs and runs[-1][0] < mean:
            earlier, more = runs.pop()
            mean, length = (earlier * more + mean * length) / (more + length), more + length
        runs.append((mean, length))
    return torch.tensor([mean for mean, length in runs for _ in range(length)], dtype=torch.float64)
