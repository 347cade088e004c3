"""Runs several jobs that must each reach a point before any goes past it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from threading import Barrier, BrokenBarrierError, Lock
from typing import Any, TypeVar

T = TypeVar("T")


class Lockstep:
    """A thread for each of `count` jobs. They take turns, and change over only in `meet`: so the
    jobs need not be safe beside each other, and do not fight over the GIL."""

    def __init__(self, count: int) -> None:
        # A job keeps its thread, since libraries such as cuBLAS set memory aside for each.
        self._threads = [ThreadPoolExecutor(1, "lockstep") for _ in range(count)]
        self._barrier = Barrier(count, self._close_meeting)
        self._turn = Lock()
        self._brought: list[Any] = [None] * count
        self._met: list[Any] = []

    def run(self, jobs: Sequence[Callable[[], T]], in_turns: bool = True) -> list[T]:
        """Gives the jobs' results. If one raises, the others end at their next meeting.

        Jobs that do not run `in_turns` run all at once, and do not meet.
        """
        self._barrier.reset()
        futures = [
            thread.submit(partial(self._take_turns, job) if in_turns else job)
            for thread, job in zip(self._threads, jobs, strict=True)
        ]
        wait(futures)
        for future in futures:
            if (error := future.exception()) and not isinstance(error, BrokenBarrierError):
                raise error
        return [future.result() for future in futures]

    def meet(self, job: int, item: T) -> list[T]:
        """Waits for the other jobs, and gives every job's item. Without turns, nobody comes."""
        if not self._turn.locked():
            return [item]
        self._brought[job] = item
        self._turn.release()
        try:
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return self._met

    def _take_turns(self, job: Callable[[], T]) -> T:
        with self._turn:
            try:
                return job()
            except BaseException:
                self._barrier.abort()
                raise

    def _close_meeting(self) -> None:
        self._met = [*self._brought]
