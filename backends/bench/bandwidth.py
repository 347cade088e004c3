"""Measures each device's memory bandwidth, in a child process whose exit frees the memory."""

import multiprocessing
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING

from common.errors import LoadError
from common.protocol.loading import LoadOptions

if TYPE_CHECKING:
    import torch

_MOST_BYTES = {"cuda": 4 << 30, "cpu": 256 << 20}  # of a copy: far more than any cache holds
_ROUNDS = 6  # the best counts, since the first also maps pages and raises clocks
_COPIES = 4  # in a round, to hide the cost of launching and waiting


def measure_bandwidths(options: LoadOptions) -> dict[str, float]:
    """Returns bytes a second, read and written, by name, for each device that the model may use."""
    context = multiprocessing.get_context("spawn")
    # On Ctrl-C the child finishes its few seconds in silence.
    ignore_interrupts = signal.SIGINT, signal.SIG_IGN
    with ProcessPoolExecutor(1, context, signal.signal, ignore_interrupts) as child:
        try:
            return child.submit(measure_devices, options).result()
        except RuntimeError as error:  # torch's, or the child's death
            raise LoadError(f"Cannot measure the memory's bandwidth: {error}") from None


def measure_devices(options: LoadOptions) -> dict[str, float]:
    """As `measure_bandwidths`, but in this process."""
    from backends.exl2.kernels.devices import name_of, visible_devices
    from backends.exl2.memory.plan import usable

    devices = visible_devices(options.devices)
    found: dict[str, float] = {}
    try:
        for index in usable(len(devices), options):
            name = name_of(devices[index])
            found[name] = max(found.get(name, 0), _measure(devices[index]))
    except RuntimeError as error:  # a class of torch's would make the parent import torch
        raise RuntimeError(str(error)) from None
    return found


def _measure(device: "torch.device") -> float:
    import torch

    from backends.exl2.kernels.devices import free_memory

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    size = min(_MOST_BYTES[device.type], free_memory(device) // 4)
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    seconds = []
    for _ in range(_ROUNDS):
        start = now()
        for _ in range(_COPIES):
            target.copy_(source)
        seconds.append(now() - start)
    return _COPIES * (source.nbytes + target.nbytes) / min(seconds)
