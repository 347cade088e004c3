"""Keeps the garbage collector from scanning objects that last as long as the process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector in the block. Such blocks may nest."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def lasting() -> Iterator[None]:
    """Pauses the garbage collector in the block, and then freezes every object that exists.

    Use it around a process's large imports, which the collector would otherwise scan again and
    again, and then at every full collection. No cycle that exists at the end is ever freed.
    """
    with collector_paused():
        try:
            yield
        finally:
            gc.freeze()
