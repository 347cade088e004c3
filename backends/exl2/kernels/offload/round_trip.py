"""Calls a function on the CPU with a GPU's tensors, also from inside a graph."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from backends.exl2.kernels.cpu.compiler import Launch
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

    def call(self, bind: Callable[..., Launch], inputs: Sequence[Tensor], width: int) -> Tensor:
        """`bind` takes the inputs and then a result of `width` columns, all as contiguous float32
        [tokens, ...]. That result comes back in the type of the first input."""
        tokens, dtype = len(inputs[0]), inputs[0].dtype
        if tokens > MOST_HOST_ROWS or not self._launcher:
            result = torch.empty(tokens, width)
            bind(*(x.float().cpu().contiguous() for x in inputs), result)()
            return result.to(self._device).to(dtype)

        widths = *(x.shape[1] for x in inputs), width
        *arguments, result = (self._buffer(*key)[:tokens] for key in enumerate(widths))
        for argument, x in zip(arguments, inputs, strict=True):
            argument.copy_(x.float(), non_blocking=True)
        # Binding takes long in the cold caches that weights leave. But a launch holds its working
        # memory, which for more than one token is too much for every graph to keep.
        kept = bind(*arguments, result) if tokens == 1 else None

        def work() -> None:
            launch = kept or bind(*arguments, result)
            wait_for_stream(self._device)  # which has then also read the last call's result
            launch()

        run_on_host(work)
        return result.to(self._device, non_blocking=True, copy=True).to(dtype)

    def _new_buffer(self, _place: int, width: int) -> Tensor:
        assert self._launcher
        return self._launcher.host_tensor(torch.Size([MOST_HOST_ROWS, width]), torch.float32)
