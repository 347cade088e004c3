from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier, BrokenBarrierError

import pytest

from backends.engine.tiers.throttle import Throttle
from tests.server import wait_until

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


def test_no_save_is_overtaken_while_it_waits_for_its_turn():
    throttle, order = Throttle(), []

    def let_another_wait(number):
        assert order == [*range(number)]
        order.append(number)
        other_thread.submit(throttle.paced(partial(order.append, number + 1), MIB))
        wait_until(lambda: not throttle.backlog)

    # A lock would often go back to this thread, which is awake already.
    with ThreadPoolExecutor(1) as other_thread:
        for number in range(0, 200, 2):
            throttle.paced(partial(let_another_wait, number), MIB)()
    assert order == [*range(200)]


def test_saves_that_wait_already_overlap_once_they_are_urgent():
    throttle, both_running, waiting = Throttle(), Barrier(2, timeout=10), []

    def become_urgent():
        waiting.extend(threads.submit(throttle.paced(both_running.wait, MIB)) for _ in range(2))
        wait_until(lambda: not throttle.backlog)
        throttle.is_urgent = True

    with ThreadPoolExecutor(2) as threads:
        throttle.paced(become_urgent, MIB)()
    assert [each.exception() for each in waiting] == [None, None]


def test_a_save_that_fails_gives_up_its_turn():
    throttle = Throttle()
    with pytest.raises(ZeroDivisionError):
        throttle.paced(lambda: 1 / 0, MIB)()
    throttle.paced(lambda: None, MIB)()
    assert throttle.backlog == 0
