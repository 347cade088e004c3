"""Moves pages between a device's pool and the tiers, a batch at a time, in threads of its own."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol, TypeVar

from loguru import logger

from backends.engine.tiers.disk import DiskTier
from backends.engine.tiers.host import HostTier
from backends.engine.tiers.throttle import Throttle
from backends.engine.tiers.tier import PageBytes, Segment, Tier
from common.protocol.generation import TierName

BATCH_BYTES = 16 << 20
# One thread copies memory at a fraction of the bus's rate. Half the cores are left to the steps.
THREADS = min(max((os.cpu_count() or 1) // 2, 2), 8)
_LEAST_SEGMENTS = 16  # in a full tier, so that an eviction takes only a small part of it
# A save is waited for this long, plus what the queue up to it would take at this rate. So a host
# that cannot keep up with the prompts costs some caching, and does not slow them for good.
_PATIENCE_SECONDS, _SLOWEST_RATE = 1, 256 << 20

T = TypeVar("T")
Fence = Callable[[], None]


class PageCopier(Protocol):
    """What the tiers need of a model's cache. `read` and `write` return once the bytes are there,
    and may run in several threads beside the steps."""

    page_bytes: int
    batch_pages: int  # the most that one call takes

    def fence(self) -> Fence:
        """Returns a function that waits for the steps that have been launched by now."""

    def scratch(self, pages: int) -> PageBytes:
        """Memory that `write` takes most quickly. It is the calling thread's, and is used again."""

    def read(self, pages: Sequence[int], data: PageBytes) -> None:
        """Copies the pages into `data`."""

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        """Copies `data` into the pages."""


@dataclass(frozen=True)
class Tiers:
    """A model's tiers, and the threads that serve them. A slow disk holds up only its own work."""

    host: HostTier | None = None
    disk: DiskTier | None = None
    savers: Executor = field(default_factory=lambda: ThreadPoolExecutor(THREADS // 2))
    loaders: Executor = field(default_factory=lambda: ThreadPoolExecutor(THREADS))
    writer: Executor = field(default_factory=lambda: ThreadPoolExecutor(1))
    readers: Executor = field(default_factory=lambda: ThreadPoolExecutor(THREADS))
    throttle: Throttle = field(default_factory=Throttle)  # of the savers

    def __iter__(self) -> Iterator[Tier[Any]]:
        """The quickest first."""
        return filter(None, (self.host, self.disk))


class Outgoing(NamedTuple):
    """A page to be saved. Nothing holds it meanwhile, so the pool may reuse it at any time."""

    page: int
    digest: bytes
    reuses: int  # how often the pool had reused it by then


class Save(NamedTuple):
    """A batch of pages on their way to host memory."""

    ended: Future[None]
    deadline: float  # by `time.monotonic`

    @property
    def is_worth_a_wait(self) -> bool:
        return not self.ended.done() and time.monotonic() < self.deadline


class Load(NamedTuple):
    """A batch of pages on their way to the device."""

    tier: TierName
    pages: int
    arrived: Future[None]  # with an exception if they were lost


class PageMover:
    """Starts the transfers of one pool's pages. No call waits for one."""

    def __init__(self, tiers: Tiers, copier: PageCopier, group: int = 0) -> None:
        """`group` tells this pool's pages from another's, which has the same digests."""
        self.tiers = tiers
        self._copier = copier
        self._group = bytes([group])
        part = min(tier.capacity for tier in tiers) // _LEAST_SEGMENTS // copier.page_bytes
        self.batch_pages = max(min(copier.batch_pages, part), 1)

    def __contains__(self, digest: bytes) -> bool:
        key = self._key(digest)
        return any(tier.find(key) for tier in self.tiers)

    @property
    def host_pages(self) -> int:
        """How many pages the host tier may hold."""
        return self.tiers.host.capacity // self._copier.page_bytes if self.tiers.host else 0

    def keep(self, digests: Sequence[bytes]) -> int:
        """Makes those that are in host memory the last to leave it, and counts them."""
        if (host := self.tiers.host) is None:
            return 0
        host.touch(keys := [key for digest in digests if host.find(key := self._key(digest))])
        return len(keys)

    def save(self, pages: list[Outgoing], reuses: Sequence[int]) -> dict[int, Save]:
        """Copies to host memory those that it lacks, and gives each of these its save. `pages`
        are in the order of their eviction. `reuses` is the pool's live count for each."""
        host, saves = self.tiers.host, dict[int, Save]()
        assert host
        self.keep([each.digest for each in pages])
        fence, throttle = self._copier.fence(), self.tiers.throttle
        for batch in self._batches_for(host, pages):
            batch.reverse()  # a text leaves from its end, and is wanted from its start
            size = len(batch) * self._copier.page_bytes
            store = throttle.paced(partial(self._store, host, batch, reuses, fence), size)
            deadline = time.monotonic() + _PATIENCE_SECONDS + throttle.backlog / _SLOWEST_RATE
            save = Save(self.tiers.savers.submit(store), deadline)
            saves.update(dict.fromkeys((each.page for each in batch), save))
        return saves

    def write(self, pages: list[Outgoing], reuses: Sequence[int]) -> Future[None]:
        """Copies to the disk those that it lacks. The result is done once all such writes are."""
        disk, writer, fence = self.tiers.disk, self.tiers.writer, self._copier.fence()
        assert disk
        for batch in self._batches_for(disk, pages):
            writer.submit(self._store, disk, batch, reuses, fence)
        # The start of a text is the last to go, since the rest is of no use without it.
        return writer.submit(disk.touch, [self._key(each.digest) for each in reversed(pages)])

    def load(self, pages: Sequence[int], digests: Sequence[bytes]) -> list[Load]:
        """Fills the leading pages, for as long as a tier has their digests."""
        loads, fence = [], self._copier.fence()  # a running step may write what it has given up
        places = enumerate(self._places(digests))
        for (tier, segment, shift), run in groupby(places, lambda it: _run_of(*it)):
            threads = self.tiers.loaders if tier is self.tiers.host else self.tiers.readers
            for batch in _batched([at for at, _ in run], self._copier.batch_pages):
                rows = range(batch[0] + shift, batch[-1] + 1 + shift)
                own = [pages[at] for at in batch]
                arrived = threads.submit(self._fetch, tier, segment, rows, own, fence)
                loads.append(Load(tier.name, len(own), arrived))
        return loads

    def _key(self, digest: bytes) -> bytes:
        return self._group + digest

    def _batches_for(self, tier: Tier[Any], pages: list[Outgoing]) -> list[list[Outgoing]]:
        missing = [each for each in pages if not tier.find(self._key(each.digest))]
        return _batched(missing, self.batch_pages)

    def _places(self, digests: Sequence[bytes]) -> Iterator["_Place"]:
        tiers = [*self.tiers]
        for key in map(self._key, digests):
            for tier in tiers:
                if found := tier.find(key):
                    yield tier, *found
                    break
            else:
                return

    def _store(
        self, tier: Tier[Any], batch: list[Outgoing], reuses: Sequence[int], fence: Fence
    ) -> None:
        def is_wanted(each: Outgoing) -> bool:
            return reuses[each.page] == each.reuses and not tier.find(self._key(each.digest))

        if not (batch := [each for each in batch if is_wanted(each)]):
            return
        try:
            data = tier.blank(len(batch), self._copier.page_bytes)
            fence()
            self._copier.read([each.page for each in batch], data)
            # A reuse is counted before anything writes the page. So if there is none even now, what
            # was read is whole.
            keys = [self._key(each.digest) if is_wanted(each) else None for each in batch]
            if any(keys):
                tier.put(keys, data)
        except Exception as error:  # a fault of the device will reach the steps too
            logger.warning("Pages could not be saved to the {} cache: {!r}", tier.name, error)

    def _fetch(
        self, tier: Tier[Any], segment: Segment, rows: range, pages: list[int], fence: Fence
    ) -> None:
        try:
            data = tier.get(segment, rows, self._copier.scratch)
            fence()
            self._copier.write(pages, data)
        except Exception:
            tier.drop(segment)
            raise


_Place = tuple[Tier[Any], Segment, int]  # with the page's row


def _run_of(position: int, place: _Place) -> _Place:
    """The same for pages that follow each other in a text and in a segment too."""
    tier, segment, row = place
    return tier, segment, row - position


def _batched(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
