"""Calls a function on the CPU with a GPU's tensors, also from inside a graph."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from backends.exl2.kernels.cuda.launcher import Launcher
from backends.exl2.kernels.devices import wait_for_stream
from backends.exl2.kernels.piecewise_graph import MOST_HOST_ROWS, run_on_host


class RoundTrips:
    """One device's calls. Short ones all pass through the same pinned buffers, so that a graph
    holds none of the device's tensors."""

    def __init__(self, device: torch.device, launcher: Launcher | None) -> None:
        self._device = device
        self._launcher = launcher
        self._buffer = cache(self._new_buffer)

    def call(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], width: int) -> Tensor:
        """`function` takes and gives float32 [tokens, ...], and its result has `width` columns.
        That comes back in the type of the first input."""
        tokens, dtype = len(inputs[0]), inputs[0].dtype
        if tokens > MOST_HOST_ROWS or not self._launcher:
            return function(*(x.float().cpu() for x in inputs)).to(self._device).to(dtype)

        widths = *(x.shape[1] for x in inputs), width
        *arguments, result = (self._buffer(*key)[:tokens] for key in enumerate(widths))
        for argument, x in zip(arguments, inputs, strict=True):
            argument.copy_(x.float(), non_blocking=True)

        def work() -> None:
            wait_for_stream(self._device)  # which has then also read the last call's result
            result.copy_(function(*arguments))

        run_on_host(work)
        return result.to(self._device, non_blocking=True, copy=True).to(dtype)

    def _new_buffer(self, _place: int, width: int) -> Tensor:
        assert self._launcher
        return self._launcher.host_tensor(torch.Size([MOST_HOST_ROWS, width]), torch.float32)
