"""Handles Ctrl-C, SIGTERM and SIGHUP, so that a run saves before it ends."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

from loopfold.errors import Interrupted

ECHO_SECONDS = 0.5


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Puts signals off, and yields the list of those received. A second Ctrl-C stops at once."""
    received: list[int] = []
    times: list[float] = []

    def note(number: int, frame: FrameType | None) -> None:
        times.append(time.monotonic())
        # A wrapper that forwards signals delivers one key press twice.
        if number == signal.SIGINT and times[-1] - times[0] > ECHO_SECONDS:
            raise Interrupted(number, "Stopped without saving; the last checkpoint stands.")
        received.append(number)

    with handled_by(note):
        yield received


def raising_signals(message: str) -> AbstractContextManager[None]:
    """Turns a signal into an exception, so that workers are ended and partial files removed."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise Interrupted(number, message)

    return handled_by(stop)


@contextmanager
def handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # no other may set handlers
    numbers = [signal.SIGINT, signal.SIGTERM]
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
