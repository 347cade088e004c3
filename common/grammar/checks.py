"""Checks grammars in subprocesses, which exit when their time is up.

A small grammar can take minutes to compile, in native code that no thread can interrupt. The time
that counts is the processor's, so that a busy server refuses no more grammars than an idle one.
"""

import atexit
import faulthandler
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import Any, TypeVar

import llguidance

from common.errors import RequestError
from common.limits import GRAMMAR_SECONDS

S = TypeVar("S")
T = TypeVar("T")

_MOST_PROCESSES = 4
_START_SECONDS = 60
_LONGEST_CACHED = 50_000  # characters of a schema, of which a cache keeps a copy
_CPU_TIMER = getattr(signal, "ITIMER_PROF", None)
_TIMED_OUT = -getattr(signal, "SIGPROF", -1)  # the status of a process that _exit_after has ended


class UncheckedGrammar(RequestError):
    """A grammar's check timed out or crashed, so it is not known whether the grammar is valid."""


@dataclass(slots=True)
class _Allowance:
    field: str
    seconds: float
    deadline: float  # in this thread's CPU time; what its checkers use brings it forward

    def left(self) -> float:
        if (seconds := self.deadline - time.thread_time()) <= 0:
            raise self.refusal()
        return seconds

    def refusal(self) -> UncheckedGrammar:
        return UncheckedGrammar(
            f"{self.field} cannot be enforced: it takes more than {self.seconds:g} s to "
            "check. Make it smaller, or less ambiguous.",
            self.field,
        )


_allowance: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)
_is_trusted: ContextVar[bool] = ContextVar("is_trusted", default=False)


@contextmanager
def trusting() -> Iterator[None]:
    """Runs the block's checks in this process, and starts no other. It is for grammars that hold
    nothing of a request's or a model's."""
    token = _is_trusted.set(True)
    try:
        yield
    finally:
        _is_trusted.reset(token)


@contextmanager
def time_limit(field: str, extra_seconds: float = 0) -> Iterator[_Allowance]:
    """Limits the time of the grammar checks in the block. All checks inside the outermost such
    block share GRAMMAR_SECONDS and its `extra_seconds`."""
    seconds = GRAMMAR_SECONDS + extra_seconds
    allowance = _allowance.get() or _Allowance(field, seconds, time.thread_time() + seconds)
    token = _allowance.set(allowance)
    try:
        yield allowance
    finally:
        _allowance.reset(token)


def check_time() -> None:
    """Raises UncheckedGrammar if the enclosing `time_limit` has run out. Call it in long loops."""
    if allowance := _allowance.get():
        allowance.left()


def cached_by_schema(function: Callable[[Any, S], T]) -> Callable[[Any, S], T]:
    """Caches a function of a JSON schema and one option, since an agent sends the same schemas at
    every turn. Callers share its results, and must not change them."""

    @lru_cache(maxsize=1024)
    def from_text(text: str, option: S) -> T:
        return function(json.loads(text), option)

    @wraps(function)
    def cached(schema: Any, option: S) -> T:
        check_time()
        text = json.dumps(schema)
        return from_text(text, option) if len(text) <= _LONGEST_CACHED else function(schema, option)

    return cached


def run_check(field: str, check: Callable[..., T], *arguments: object) -> T:
    """Runs `check` in a subprocess, within the time limit, and returns its result.

    Raises its RequestError or ValueError, or UncheckedGrammar. `check` is pickled, so it must be a
    module-level function.
    """
    if _is_trusted.get():
        return check(*arguments)
    with time_limit(field) as allowance, _free_checker() as checker:
        try:
            outcome, seconds_used = checker.ask(allowance.left(), check, arguments)
        except (EOFError, OSError, pickle.UnpicklingError):
            checker.close()
            if checker.process.returncode == _TIMED_OUT:
                raise allowance.refusal() from None
            message = f"{field} cannot be enforced: its check crashed, or ran out of memory."
            raise UncheckedGrammar(message, field) from None
        allowance.deadline -= seconds_used
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class _Checker:
    """A subprocess that runs checks. It avoids multiprocessing, which would run the calling
    program's main module again."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is the server's to handle
        )
        self.ask(_START_SECONDS, llguidance.get_version, ())  # so that no grammar pays for imports

    def ask(
        self, seconds: float, check: Callable[..., T], arguments: object
    ) -> tuple[T | Exception, float]:
        """The check's result or error, and the seconds that it took."""
        assert self.process.stdin and self.process.stdout
        pickle.dump((seconds, check, arguments), self.process.stdin)
        self.process.stdin.flush()
        outcome, seconds_used = pickle.load(self.process.stdout)
        return outcome, seconds_used

    def close(self) -> None:
        self.process.kill()
        with suppress(OSError), self.process:  # closes the pipes, and waits
            pass


_turns = threading.Semaphore(_MOST_PROCESSES)
_idle: deque[_Checker] = deque()


@contextmanager
def _free_checker() -> Iterator[_Checker]:
    with _turns:
        checker = _take_idle() or _Checker()
        try:
            yield checker
        except BaseException:  # perhaps in the middle of a message
            checker.close()
            raise
        _idle.append(checker)


def _take_idle() -> _Checker | None:
    with suppress(IndexError):
        while (checker := _idle.pop()).process.poll() is not None:
            checker.close()
        return checker
    return None


@atexit.register
def _close_idle() -> None:
    while checker := _take_idle():
        checker.close()


def _serve() -> None:
    """The subprocess's loop: runs checks until stdin closes, as it does however the server ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows has no sessions
    with suppress(EOFError, OSError):
        while True:
            seconds, check, arguments = pickle.load(sys.stdin.buffer)
            start = time.thread_time()
            try:
                with _exit_after(seconds):
                    outcome = check(*arguments)
            except (RequestError, ValueError) as error:
                outcome = error
            pickle.dump((outcome, time.thread_time() - start), sys.stdout.buffer)
            sys.stdout.buffer.flush()


@contextmanager
def _exit_after(seconds: float) -> Iterator[None]:
    """Ends this process if the block takes longer. It needs no GIL, which a check may hold."""
    with ExitStack() as stack:
        if set_timer := getattr(signal, "setitimer", None):
            set_timer(_CPU_TIMER, seconds)
            stack.callback(set_timer, _CPU_TIMER, 0)
        else:  # Windows has no timer for CPU time
            nowhere = stack.enter_context(open(os.devnull, "w"))  # noqa: PTH123
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            stack.callback(faulthandler.cancel_dump_traceback_later)
        yield
