"""What the tiers have in common: pages are stored in segments, and found one by one."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from common.protocol.generation import TierName

PageBytes = NDArray[np.uint8]  # [pages, the bytes of one page in all its layers]
Scratch = Callable[[int], PageBytes]  # gives memory to read so many pages into
Keys = Sequence[bytes | None]  # one for each row of a segment; None marks a row that is of no use


@dataclass(eq=False)
class Segment:
    """Pages that were saved together, and that leave their tier together."""

    keys: Keys


SegmentT = TypeVar("SegmentT", bound=Segment)


class Tier(ABC, Generic[SegmentT]):
    """A bounded store of pages. Any thread may call it, and `find` never waits."""

    name: TierName

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # bytes
        self.size = 0
        self._index: dict[bytes, tuple[SegmentT, int]] = {}
        self._lock = threading.Lock()  # for changes, and never held during a system call

    def find(self, key: bytes) -> tuple[SegmentT, int] | None:
        """The segment that has the page, and its row there."""
        return self._index.get(key)

    def blank(self, pages: int, page_bytes: int) -> PageBytes:
        """Memory to be filled, and handed to `put`."""
        return np.empty((pages, page_bytes), np.uint8)

    @abstractmethod
    def put(self, keys: Keys, data: PageBytes) -> None:
        """Stores the pages as one segment, and evicts the least recently used to make room."""

    @abstractmethod
    def get(self, segment: SegmentT, rows: range, scratch: Scratch | None = None) -> PageBytes:
        """Those rows of the segment, perhaps in `scratch`. Raises OSError if they are lost."""

    @abstractmethod
    def drop(self, segment: SegmentT) -> None:
        """Evicts a segment, if it is still there."""

    @abstractmethod
    def touch(self, keys: Iterable[bytes]) -> None:
        """Counts these pages as used just now, the last of them most recently."""

    def _segments_of(self, keys: Iterable[bytes]) -> Iterable[SegmentT]:
        return dict.fromkeys(found[0] for key in keys if (found := self.find(key)))

    def _remember(self, segment: SegmentT) -> None:
        self._index.update((key, (segment, row)) for row, key in enumerate(segment.keys) if key)

    def _forget(self, segment: SegmentT) -> None:
        for row, key in enumerate(segment.keys):
            if key and self._index.get(key) == (segment, row):  # or a later segment has it too
                del self._index[key]
