from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, BrokenBarrierError

import pytest

from backends.engine.tiers.throttle import Throttle

MIB, GIB = 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("is_urgent", "backlog", "overlap"),
    [(False, GIB, False), (True, 0, True), (False, 3 * GIB, True)],
)
def test_saves_overlap_only_if_they_are_urgent_or_behind(is_urgent, backlog, overlap):
    throttle, both_running = Throttle(), Barrier(2, timeout=60 if overlap else 0.05)
    throttle.is_urgent = is_urgent
    saves = [throttle.paced(both_running.wait, 16 * MIB) for _ in range(2)]
    throttle.paced(lambda: None, backlog)
    with ThreadPoolExecutor(2) as threads:
        errors = {type(each.exception()) for each in [*map(threads.submit, saves)]}
    assert errors == {type(None) if overlap else BrokenBarrierError}
