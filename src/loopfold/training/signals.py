"""Puts off Ctrl-C and SIGTERM until the loop has saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from loopfold.errors import Interrupted


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals that have come so far. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise Interrupted(number, "Stopped without saving; the last checkpoint stands.")
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()  # no other may set handlers
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
