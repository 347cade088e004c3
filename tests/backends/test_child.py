"""What counts as a hang, with children that need no torch."""

import asyncio
import time

import pytest

from backends.child import ChildProcess, follow_the_server
from backends.messages import Failed

HANG_SECONDS = 0.5


def compute(pipe):
    end = time.monotonic() + 3 * HANG_SECONDS
    while time.monotonic() < end:
        pass


def idle(pipe):
    end = time.monotonic() + 3 * HANG_SECONDS
    while time.monotonic() < end:
        if pipe.poll(HANG_SECONDS):
            pipe.send(pipe.recv())


def block(pipe):
    time.sleep(1000)


def spin(pipe):
    while True:
        pass


def main(pipe, work):
    follow_the_server()
    pipe.send("loaded")
    work(pipe)
    pipe.send("done")


@pytest.mark.parametrize(
    ("work", "on_cpu", "hangs"),
    [(compute, True, False), (idle, False, False), (block, True, True), (spin, False, True)],
)
def test_slow_is_not_hung(work, on_cpu, hangs):
    async def scenario():
        reports = asyncio.Queue()
        child = ChildProcess("test", main, (work,), reports.put_nowait, HANG_SECONDS)
        assert await reports.get() == "loaded"
        child.works_on_cpu = on_cpu
        outcome = await reports.get()
        await child.stop()
        return outcome

    outcome = asyncio.run(scenario())
    if hangs:
        assert isinstance(outcome, Failed) and "no sign of life" in outcome.message
    else:
        assert outcome == "done"
