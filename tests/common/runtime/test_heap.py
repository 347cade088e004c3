import gc

from common.runtime.heap import collector_paused


def test_only_the_outermost_pause_restarts_the_collector():
    with collector_paused():
        with collector_paused():
            assert not gc.isenabled()
        assert not gc.isenabled()
    assert gc.isenabled()
