"""How the devices of a tensor split combine their results, in plain torch. It needs only host
memory: neither NCCL nor peer access, which Windows and GeForce cards lack."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from backends.engine.transfer import Download
from backends.exl2.kernels.matrices import saturate
from common.runtime.lockstep import Lockstep


class Exchange:
    """Every device, or *rank*, makes the same calls in the same order, as a job of `lockstep`.
    `CudaExchange` overrides each method."""

    def __init__(self, ranks: int) -> None:
        self.lockstep = Lockstep(ranks)

    def all_reduce(self, rank: int, x: Tensor) -> Tensor:
        """The sum of every rank's `x`. All add in one order, so they get the same bits."""
        parts = self._parts(rank, saturate(x))
        total = sum((part.float() for part in parts[1:]), parts[0].float())
        return saturate(total.to(x.dtype))

    def all_to_all(self, rank: int, x: Tensor, places: Tensor) -> Tensor:
        """A tensor like `x`, whose column places[r, i] is column i of rank r's `x`.

        `places` is int32 [ranks, the widest `x`], with -1 for what this rank does not want.
        """
        out = torch.empty_like(x)
        for part, own in zip(self._parts(rank, x), places, strict=True):
            (wanted,) = torch.where(own >= 0)
            out[:, own[wanted]] = part[:, wanted].to(x.dtype)
        return out

    def reset(self) -> None:
        """Forgets a step that the ranks did not all finish."""

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """A block in which graphs are captured. Where there are any, a rank can run alone in it,
        and its results mean nothing."""
        yield

    def _parts(self, rank: int, x: Tensor) -> list[Tensor]:
        sent = self.lockstep.meet(rank, Download(x))
        return [x if other == rank else each.to(x.device) for other, each in enumerate(sent)]
