"""Fits the number of torch's threads to the cores that other programs leave free."""

import time

import psutil
import torch

_INTERVAL = 0.5  # seconds: over less, the system's counts of 10 ms are too coarse
_TOLERANCE = 0.25  # of a core that others, such as the server, may use while it counts as free


class ThreadGovernor:
    """Torch's threads all meet after each operation, hundreds of times a token. So one that must
    share its core stops all the others whenever it is off it, and they are quicker without it."""

    def __init__(self, most_threads: int) -> None:
        self._most_threads = most_threads
        self._process = psutil.Process()
        self._free_cores()  # begins the first measurement
        self._measured_at = time.monotonic()

    def adjust(self) -> None:
        """Call it between steps, in the thread that runs them."""
        if (now := time.monotonic()) - self._measured_at < _INTERVAL:
            return
        self._measured_at = now
        threads = max(min(int(self._free_cores() + _TOLERANCE), self._most_threads), 1)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def _free_cores(self) -> float:
        """How many were idle or ours, on average since the last call."""
        idle = sum(100 - busy for busy in psutil.cpu_percent(percpu=True))
        return (idle + self._process.cpu_percent()) / 100
