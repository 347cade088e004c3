from functools import partial

import pytest

from common.runtime.lockstep import Lockstep


def test_jobs_meet_in_order_and_never_run_at_once():
    lockstep, running = Lockstep(3), []

    def job(index):
        met = []
        for turn in range(200):
            running.append(index)
            assert running == [index]
            running.clear()
            met.append(lockstep.meet(index, (turn, index)))
        return met

    expected = [[(turn, index) for index in range(3)] for turn in range(200)]
    assert lockstep.run([partial(job, index) for index in range(3)]) == [expected] * 3


@pytest.mark.parametrize("failing", range(3))
def test_a_job_that_fails_ends_the_others_and_the_next_run_works(failing):
    lockstep = Lockstep(3)

    def job(index, fails):
        lockstep.meet(index, index)
        if fails:
            raise MemoryError
        return lockstep.meet(index, index)

    with pytest.raises(MemoryError):
        lockstep.run([partial(job, index, index == failing) for index in range(3)])
    assert lockstep.run([partial(job, index, False) for index in range(3)]) == [[0, 1, 2]] * 3
