"""A CUDA graph in pieces, between which the host does work of its own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch

MOST_HOST_ROWS = 32  # of a graph with host work: a longer step hardly notices its launches

_capturing = ContextVar["PiecewiseGraph | None"]("capturing", default=None)


class PiecewiseGraph:
    """Without host work, it is one CUDA graph."""

    def __init__(self, pool: Any, stream: torch.cuda.Stream) -> None:
        self._pool = pool  # of memory: a tensor may outlive its piece
        self._stream = stream
        self._steps: list[Callable[[], None]] = []
        self._open_piece = ExitStack()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Captures a block's launches, and keeps whatever it hands to `run_on_host`."""
        token = _capturing.set(self)
        try:
            with self._open_piece:
                self._begin_piece()
                yield
        finally:
            _capturing.reset(token)

    def interrupt(self, work: Callable[[], None]) -> None:
        self._open_piece.close()
        self._steps.append(work)
        self._begin_piece()

    def replay(self) -> None:
        for step in self._steps:
            step()

    def _begin_piece(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # In torch's default mode, a page that another thread copies meanwhile would spoil it.
        capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        self._open_piece.enter_context(capture)
        self._steps.append(graph.replay)


def run_on_host(work: Callable[[], None]) -> None:
    """Calls `work` now, or during a capture at this point of each replay."""
    if graph := _capturing.get():
        graph.interrupt(work)
    else:
        work()
