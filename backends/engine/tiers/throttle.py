"""Paces the saves to host memory, so that they take little from the steps beside them."""

from collections.abc import Callable
from functools import partial
from threading import Condition

_MOST_BACKLOG = 2 << 30  # bytes: what one thread saves in about a second


class Throttle:
    """Lets saves run one at a time, since several at once slow a prompt by about 5%. But one thread
    cannot keep up with a fast GPU, so they all run if they fall behind, or are urgent."""

    def __init__(self) -> None:
        self.is_urgent = False
        self._queued = self._begun = 0  # the bytes of all such saves so far
        # A ticket for each save that a thread has taken, oldest first. A plain lock would let
        # later saves overtake the first, whose pages are the next to be reused.
        self._taken: list[object] = []
        self._turn = Condition()

    @property
    def backlog(self) -> int:
        """The bytes of the saves that no thread has taken yet."""
        return self._queued - self._begun

    def paced(self, save: Callable[[], None], size: int) -> Callable[[], None]:
        """Wraps a save of `size` bytes, which its caller then queues. Call it from one thread."""
        self._queued += size
        return partial(self._run, save, size)

    def _run(self, save: Callable[[], None], size: int) -> None:
        ticket = object()
        with self._turn:
            self._begun += size
            self._taken.append(ticket)
            self._turn.wait_for(lambda: self._taken[0] is ticket or self._hurries)
        try:
            save()
        finally:
            with self._turn:
                self._taken.remove(ticket)
                self._turn.notify_all()

    @property
    def _hurries(self) -> bool:
        return self.is_urgent or self.backlog > _MOST_BACKLOG
