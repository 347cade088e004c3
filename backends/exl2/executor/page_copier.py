"""Copies whole pages between the devices' caches and host memory, beside the running steps.

A page lies in pieces: its keys and its values, in each layer. One kernel gathers those of a batch
of pages into a buffer on the device, one transfer takes that to a pinned buffer, and the calling
thread copies it from there. So little is pinned, and several threads keep the bus busy.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, groupby, pairwise
from queue import SimpleQueue
from threading import Condition, Lock, local

import numpy as np
import torch
from loguru import logger
from torch import Tensor

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.engine.tiers.mover import BATCH_BYTES, THREADS
from backends.engine.tiers.tier import PageBytes

_WORD = torch.int64  # what the kernels move at a time. A piece has 16 tokens, so this divides it


class TensorCopier:
    """The `PageCopier` of one pool's tensors. A page's bytes do not depend on where layers lie."""

    def __init__(self, caches: Sequence[Tensor]) -> None:
        """`caches` are the layers' keys and values in order, each [slots, kv_heads, a vector]."""
        self.page_bytes = sum(map(_piece_bytes, caches))
        self.batch_pages = max(BATCH_BYTES // self.page_bytes, 1)
        runs = groupby(caches, lambda it: (it.device, _address(it), _piece_bytes(it)))
        blocks = [_Block(list(run), self.batch_pages) for _, run in runs]
        bounds = pairwise(accumulate((block.page_bytes for block in blocks), initial=0))
        self._blocks = [(block, slice(*own)) for block, own in zip(blocks, bounds, strict=True)]
        self._gpus = {each.device for each in caches if each.is_cuda}
        self._buffers = SimpleQueue[Tensor]()
        size = self.batch_pages * max(block.page_bytes for block in blocks)
        for buffer in _host_buffers(size, pinned=bool(self._gpus)):
            self._buffers.put(buffer)
        self._writes = _Calls()
        self._thread = local()

    def fence(self) -> Callable[[], None]:
        events = {gpu: _event_on(torch.cuda.current_stream(gpu)) for gpu in self._gpus}

        def wait() -> None:
            for gpu, event in events.items():
                with torch.cuda.device(gpu):  # a new thread is on GPU 0, and would open it
                    event.synchronize()

        return wait

    def scratch(self, pages: int) -> PageBytes:
        if not hasattr(self._thread, "scratch"):
            memory = torch.empty(self.batch_pages, self.page_bytes, dtype=torch.uint8)
            if gpu := next(iter(self._gpus), None):
                with torch.cuda.device(gpu), suppress(RuntimeError):  # unpinned, it is only slower
                    memory = memory.pin_memory()
            self._thread.scratch = memory.numpy()
        scratch: PageBytes = self._thread.scratch
        return scratch[:pages]

    def read(self, pages: Sequence[int], data: PageBytes) -> None:
        self._writes.wait()  # a request waits for those, and a save is seldom urgent
        with self._buffer() as buffer:
            for block, columns in self._blocks:
                part = buffer[: len(pages) * block.page_bytes]
                block.gather(pages, part)
                data[:, columns] = part.numpy().reshape(len(pages), -1)

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        with self._writes.counted():
            if len(self._blocks) == 1 and self._is_scratch(data):
                self._blocks[0][0].scatter(pages, torch.from_numpy(data).flatten())
            else:
                self._write_through_buffer(pages, data)

    def _write_through_buffer(self, pages: Sequence[int], data: PageBytes) -> None:
        with self._buffer() as buffer:
            for block, columns in self._blocks:
                part = buffer[: len(pages) * block.page_bytes]
                part.numpy().reshape(len(pages), -1)[:] = data[:, columns]
                block.scatter(pages, part)

    def _is_scratch(self, data: PageBytes) -> bool:
        return hasattr(self._thread, "scratch") and np.may_share_memory(data, self._thread.scratch)

    @contextmanager
    def _buffer(self) -> Iterator[Tensor]:
        buffer = self._buffers.get()
        try:
            yield buffer
        finally:
            self._buffers.put(buffer)


class _Calls:
    """Counts the calls that threads are making."""

    def __init__(self) -> None:
        self._count = 0
        self._changed = Condition()

    @contextmanager
    def counted(self) -> Iterator[None]:
        self._add(1)
        try:
            yield
        finally:
            self._add(-1)

    def wait(self) -> None:
        """Returns once there are none."""
        with self._changed:
            self._changed.wait_for(lambda: not self._count)

    def _add(self, calls: int) -> None:
        with self._changed:
            self._count += calls
            if not self._count:
                self._changed.notify_all()


class _Block:
    """The caches that share one allocation, seen as a table with a row for each piece."""

    def __init__(self, caches: list[Tensor], batch_pages: int) -> None:
        piece, device = _piece_bytes(caches[0]), caches[0].device
        self.page_bytes = len(caches) * piece
        memory = torch.empty(0, dtype=_WORD, device=device).set_(caches[0].untyped_storage())
        self._pieces = memory.view(-1, piece // _WORD.itemsize)
        self._first_rows = np.array([it.storage_offset() * it.itemsize // piece for it in caches])
        self._staged = self._pieces.new_empty(batch_pages * len(caches), self._pieces.shape[1])
        # Its work is brief, so it goes ahead of the steps' kernels rather than wait for them.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._turn = Lock()

    @torch.inference_mode()  # each thread has its own mode
    def gather(self, pages: Sequence[int], host: Tensor) -> None:
        with self._transfer(pages) as (rows, staged):
            torch.index_select(self._pieces, 0, rows, out=staged)
            host.view(_WORD).copy_(staged.flatten(), non_blocking=True)

    @torch.inference_mode()
    def scatter(self, pages: Sequence[int], host: Tensor) -> None:
        with self._transfer(pages) as (rows, staged):
            staged.flatten().copy_(host.view(_WORD), non_blocking=True)
            self._pieces.index_copy_(0, rows, staged)

    @contextmanager
    def _transfer(self, pages: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the pages' rows and the buffer for them, and then waits for what was queued.

        The stream keeps the threads' uses of that buffer in order, so none waits in its turn.
        """
        rows = torch.from_numpy(np.add.outer(pages, self._first_rows).ravel())
        with self._turn:
            if self._stream is None:
                yield rows, self._staged[: len(rows)]
                return
            with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
                yield rows.to(self._stream.device, non_blocking=True), self._staged[: len(rows)]
                done = _event_on(self._stream)
        done.synchronize()


def _host_buffers(size: int, pinned: bool) -> list[Tensor]:
    count = min(max(THREADS * BATCH_BYTES // size, 2), THREADS)  # one page may be beyond a batch
    try:
        return [torch.empty(size, dtype=torch.uint8, pin_memory=pinned) for _ in range(count)]
    except RuntimeError as error:
        if not pinned:
            raise
        logger.warning("Host memory cannot be pinned ({}): cached pages move more slowly.", error)
        return _host_buffers(size, pinned=False)


def _event_on(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # a thread that waits for it sleeps, and does not spin
    event.record(stream)
    return event


def _piece_bytes(cache: Tensor) -> int:
    return PAGE_SIZE * cache[0].nbytes


def _address(cache: Tensor) -> int:
    return cache.untyped_storage().data_ptr()
