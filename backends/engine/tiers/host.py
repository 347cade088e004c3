"""The tier in host memory. It is ordinary memory, which is neither pinned nor taken in advance."""

import mmap
import sys
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from backends.engine.tiers.tier import Keys, PageBytes, Scratch, Segment, Tier
from common.runtime.host_memory import HostMemory

_LEAST_RESERVE = 2 << 30  # bytes that stay free for other programs: this, or a tenth if it is more


@dataclass(eq=False)
class HostSegment(Segment):
    data: PageBytes


class HostTier(Tier[HostSegment]):
    """Holds up to `most` bytes of pages, and fewer while the machine is short of memory."""

    name = "host"

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self.most = most
        self._segments: OrderedDict[HostSegment, None] = OrderedDict()  # the next to go comes first

    def follow(self, memory: HostMemory) -> None:
        """Fits the capacity to the memory that is free now, and gives back what is beyond it."""
        spare = memory.available - max(_LEAST_RESERVE, memory.total // 10)
        self.capacity = max(min(self.most, self.size + spare), 0)
        self._trim()

    def blank(self, pages: int, page_bytes: int) -> PageBytes:
        # A mapping of its own returns to the system with its segment, where malloc might keep it.
        if sys.platform == "linux":
            memory = mmap.mmap(-1, pages * page_bytes, mmap.MAP_PRIVATE)
            with suppress(OSError):  # a kernel without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)  # or page faults take longer than the copy
        else:
            memory = mmap.mmap(-1, pages * page_bytes)
        return np.frombuffer(memory, np.uint8).reshape(pages, page_bytes)

    def put(self, keys: Keys, data: PageBytes) -> None:
        segment = HostSegment(keys, data)
        with self._lock:
            self._segments[segment] = None
            self._remember(segment)
            self.size += data.nbytes
        self._trim()

    def get(self, segment: HostSegment, rows: range, scratch: Scratch | None = None) -> PageBytes:
        """A view, which stays good even if the segment has been evicted."""
        # While the device has all of it too, no segment is worth less. Without this, a tier that is
        # smaller than the device's cache would come to hold nothing but duplicates.
        with self._lock:
            if len(rows) == len(segment.keys) and segment in self._segments:
                self._segments.move_to_end(segment, last=False)
        return segment.data[rows.start : rows.stop]

    def drop(self, segment: HostSegment) -> None:
        with self._lock:
            if segment in self._segments:
                self._evict(segment)

    def touch(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            for segment in self._segments_of(keys):
                self._segments.move_to_end(segment)

    def _trim(self) -> None:
        evicted = []  # so that their memory is unmapped outside the lock
        with self._lock:
            while self.size > self.capacity:
                evicted.append(next(iter(self._segments)))
                self._evict(evicted[-1])

    def _evict(self, segment: HostSegment) -> None:
        del self._segments[segment]
        self._forget(segment)
        self.size -= segment.data.nbytes
