"""A cache manager that also looks for a sequence's pages in host memory and on disk."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, wait
from itertools import takewhile
from typing import Any

from backends.engine.scheduling.groups import cache_groups, resume_point
from backends.engine.scheduling.kv_cache import KVCacheManager
from backends.engine.scheduling.pages import PAGE_SIZE
from backends.engine.scheduling.sequence import Sequence
from backends.engine.scheduling.tiered_pool import Restore, TieredPool
from backends.engine.tiers.mover import PageMover, Save
from common.protocol.generation import TierName
from common.protocol.loading import ModelInfo

_LONGEST_WAIT = 0.005  # seconds for which an engine with nothing to run is deaf to new requests


class TieredCacheManager(KVCacheManager):
    """A sequence whose pages are in a tier is `restoring` while threads bring them back.

    They go into the prefix cache, where it finds them when it is allocated again. So a page that
    was lost on the way is simply a miss.
    """

    pool: TieredPool

    def __init__(self, info: ModelInfo, movers: list[PageMover]) -> None:
        """`movers` has the main pool's, and then that of each group."""
        self._tiers = movers[0].tiers
        self._pools = [TieredPool(info.cache_size // PAGE_SIZE, movers[0])]

        def add_pool(size: int) -> TieredPool:
            self._pools.append(TieredPool(size, movers[len(self._pools)], writes_early=False))
            return self._pools[-1]

        super().__init__(self._pools[0], cache_groups(info, add_pool), info.most_shifts)
        self._restores: dict[Sequence, list[Restore]] = {}  # one for each pool
        self._abandoned: list[Restore] = []  # their sequences have left, but threads still write
        self._awaited: dict[Sequence, set[Save]] = {}  # by the sequence that they keep waiting
        self.restoring = self._restores.keys()

    @property
    def is_moving(self) -> bool:
        """Whether transfers hold up a sequence or its pages."""
        return bool(self._restores or self._abandoned or self._awaited)

    def allocate(self, sequence: Sequence, prefix: list[int]) -> bool:
        """It also returns False for as long as the pages to be reused are being saved, or another
        sequence's restore is bringing the same pages."""
        if sequence in self._awaited:
            return False
        if not self.pool.can_take(sequence.pages_needed - len(prefix), prefix):
            return False
        digests = sequence.digests(0, sequence.reusable // PAGE_SIZE)
        if self.shifter.is_shifted(sequence, prefix):
            digests = []  # the room that was counted is not for exact pages in place of those
        resumed = self._resume_point(digests, len(prefix))
        spans = [range(resumed), *(group.needs(resumed) for group in self.groups)]
        wanted = [digests[span.start : span.stop] for span in spans]
        count = sequence.pages_needed - resumed
        blanks = [count, *(min(count, group.most_taken) for group in self.groups)]
        saves = {
            save
            for pool, blank, own in zip(self._pools, blanks, wanted, strict=True)
            for save in pool.saves_before(blank, own)
        }
        if saves:
            self._awaited[sequence] = saves
            return False
        if resumed == len(prefix):
            return super().allocate(sequence, prefix)
        return self._restore(sequence, wanted)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._awaited.pop(sequence, None)
        for restore in self._restores.pop(sequence, ()):
            restore.cancel()
            self._abandoned.append(restore)

    def take_restored(self) -> Iterator[tuple[Sequence, Counter[TierName]]]:
        self._awaited = {
            sequence: saves
            for sequence, saves in self._awaited.items()
            if any(save.is_worth_a_wait for save in saves)
        }
        for restore in [each for each in self._abandoned if each.is_over]:
            self._abandoned.remove(restore)
            restore.settle()
        for sequence, restores in [*self._restores.items()]:
            if all(restore.is_over for restore in restores):
                del self._restores[sequence]
                tokens, *_ = [restore.settle() for restore in restores]
                yield sequence, tokens

    def size_of(self, name: TierName) -> int:
        """The bytes that a tier holds."""
        return sum(tier.size for tier in self._tiers if tier.name == name)

    def wait(self) -> None:
        """Gives the transfers that hold something up a moment to end."""
        restores = [*self._abandoned, *(each for own in self._restores.values() for each in own)]
        pending: list[Future[Any]] = [save.ended for own in self._awaited.values() for save in own]
        pending += [last for each in restores if (last := each.last_pending)]
        wait(pending, _LONGEST_WAIT)

    def save(self) -> None:
        """Starts the saves that are due, and hurries them while transfers hold anything up."""
        self._tiers.throttle.is_urgent = self.is_moving
        for pool in self._pools:
            pool.save_ahead()

    def flush(self) -> None:
        """Returns once the disk has been given every full page."""
        for pool in self._pools:
            pool.flush()

    def _resume_point(self, digests: list[bytes], cached: int) -> int:
        """The page at which the tiers let a sequence begin, if that is beyond `cached`."""
        groups = [*zip(self.groups, (pool.can_get for pool in self._pools[1:]), strict=True)]
        return max(resume_point([*takewhile(self.pool.can_get, digests)], groups), cached)

    def _restore(self, sequence: Sequence, wanted: list[list[bytes]]) -> bool:
        """Starts to bring back those digests of each pool, and reserves the rest of the room."""
        for restores in self._restores.values():
            if any(own.is_bringing(some) for own, some in zip(restores, wanted, strict=True)):
                return False
        if not all(group.can_allocate(sequence, len(wanted[0])) for group in self.groups):
            return False
        pairs = zip(self._pools, wanted, strict=True)
        self._restores[sequence] = [pool.restore(digests) for pool, digests in pairs]
        self.grow(sequence, (sequence.pages_needed - len(wanted[0])) * PAGE_SIZE)
        return True
