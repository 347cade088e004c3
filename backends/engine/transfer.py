"""Copies between the host and a device that never make the host wait for queued work."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """Returns the array as a tensor that `device` can copy asynchronously: pinned, for a GPU. Torch
    keeps pinned memory until the copy is done."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copies an array to the device, without blocking."""
    return staged(array, device).to(device, non_blocking=True)


def select(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """Returns the given rows. Consecutive ones are a view, and cost no kernel launch."""
    if list(rows) == list(run := range(rows[0], rows[-1] + 1)):
        return tensor[run.start : run.stop]
    return tensor.index_select(0, upload(np.array(rows), tensor.device))


class Download:
    """Starts copying a tensor to the host. Its methods wait for it alone, not for later work."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._copied = (
            torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        )

    def wait(self) -> list[Any]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copy.tolist()

    def to(self, device: torch.device) -> Tensor:
        """The tensor on another device. If that is a GPU, it waits, and not the host.

        Unlike a direct copy, this never holds up the sender, and needs no peer access: some boards
        claim that, and lose the data.
        """
        if self._copied is not None and device.type == "cuda":
            torch.cuda.current_stream(device).wait_event(self._copied)
        elif self._copied is not None:
            self._copied.synchronize()
        return self._copy.to(device, non_blocking=True)
