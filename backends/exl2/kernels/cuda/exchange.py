"""The exchanges of a tensor split as kernels, which CUDA graphs capture. exchange.cuh says how."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from backends.exl2.kernels.cuda.launcher import Launcher
from backends.exl2.kernels.devices import flush, on_device, synchronise
from backends.exl2.kernels.exchange import Exchange

PATIENCE_MS = 5000  # how long a GPU waits for another, before it faults
_BOARD_ROWS = 1024  # a longer step takes several exchanges
# These three are as in exchange.cuh.
_LANES, _THREADS, _FLAG_WORDS = 16, 1024, 32


class Link(ctypes.Structure):
    """One rank's view of the board, as a C struct."""

    _fields_ = (
        ("board", ctypes.c_void_p),
        ("flags", ctypes.c_void_p),
        ("turns", ctypes.c_void_p),
        ("patience", ctypes.c_void_p),
        ("rank", ctypes.c_int),
        ("rows", ctypes.c_int),
        ("row_pieces", ctypes.c_int),
    )


class CudaExchange(Exchange):
    """Exchanges rows of up to `width` halves, through a board in pinned host memory.

    Graphs do not meet on the host, so all must be launched before it waits for any.
    """

    def __init__(self, launchers: Sequence[Launcher], width: int) -> None:
        super().__init__(ranks := len(launchers))
        self._launchers, devices = launchers, [launcher.device for launcher in launchers]
        with on_device(devices[0]):
            pinned = launchers[0].host_tensor
            self._board = pinned(torch.Size([2, ranks, _BOARD_ROWS, width]), torch.half).zero_()
            self._flags = pinned(torch.Size([ranks, _LANES, _FLAG_WORDS]), torch.int32)
        self._turns = [torch.empty(_LANES, dtype=torch.int32, device=it) for it in devices]
        self._patience = [turns.new_empty(1) for turns in self._turns]
        self._links = [
            Link(
                *map(Tensor.data_ptr, (self._board, self._flags, *own)),
                rank,
                _BOARD_ROWS,
                width // 8,
            )
            for rank, own in enumerate(zip(self._turns, self._patience, strict=True))
        ]
        self.reset()

    def all_reduce(self, rank: int, x: Tensor) -> Tensor:
        return self._exchange(rank, x, "all_reduce")

    def all_to_all(self, rank: int, x: Tensor, places: Tensor) -> Tensor:
        shared = x.shape[1] * x.itemsize
        return self._exchange(rank, x, "all_to_all", places, places.shape[1] // 8, shared=shared)

    def reset(self) -> None:
        self._restart(PATIENCE_MS)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        self._restart(patience=0)
        try:
            yield
        finally:
            self.reset()

    def _exchange(
        self, rank: int, x: Tensor, name: str, *more: Tensor | int, shared: int = 0
    ) -> Tensor:
        launcher, link, out = self._launchers[rank], self._links[rank], torch.empty_like(x)
        post, collect = (launcher.kernel(it, RANKS=len(self._links)) for it in ("post", name))
        for own, result in zip(x.split(_BOARD_ROWS), out.split(_BOARD_ROWS), strict=True):
            rows, pieces = len(own), own.shape[1] // 8
            grid = min(rows, _LANES), 1, 1
            post(grid, _THREADS, link, own, rows, pieces)
            # No GPU may wait for a post that is not yet launched: the host might first wait for
            # that GPU, as it does to load a kernel or when a queue is full.
            flush(launcher.device)
            self.lockstep.meet(rank, None)
            collect(grid, _THREADS, link, own, rows, pieces, result, *more, shared=shared)
        return out

    def _restart(self, patience: int) -> None:
        devices = [launcher.device for launcher in self._launchers]
        synchronise(devices)
        self._flags.zero_()
        for turns, own in zip(self._turns, self._patience, strict=True):
            turns.zero_()
            own.fill_(patience)
        synchronise(devices)
