"""Paces the saves to host memory, so that they take little from the steps beside them."""

from collections.abc import Callable
from contextlib import nullcontext
from threading import Lock

_MOST_BACKLOG = 2 << 30  # bytes: what one thread saves in about a second


class Throttle:
    """Lets saves run one at a time, since several at once slow a prompt by about 5%. But one thread
    cannot keep up with a fast GPU, so they all run if they fall behind, or are urgent."""

    def __init__(self) -> None:
        self.is_urgent = False
        self._queued = self._begun = 0  # the bytes of all such saves so far
        self._one_at_a_time = Lock()

    @property
    def backlog(self) -> int:
        """The bytes of the saves that no thread has taken yet."""
        return self._queued - self._begun

    def paced(self, save: Callable[[], None], size: int) -> Callable[[], None]:
        """Wraps a save of `size` bytes, which its caller then queues. Call it from one thread."""
        self._queued += size
        place = self._queued

        def run() -> None:
            self._begun = place  # threads take them in order
            hurries = self.is_urgent or self.backlog > _MOST_BACKLOG
            with nullcontext() if hurries else self._one_at_a_time:
                save()

        return run
