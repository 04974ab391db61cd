"""Progress on standard error: a bar on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from loopfold.launch import launched_rank

ReportProgress = Callable[[float | None, str], None]  # the share done, if known, and a status
SECONDS_BETWEEN_LINES = 10


def tell(text: object) -> None:
    """Prints to standard error. The work goes on if its terminal is gone or its disk is full."""
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, quiet: bool = False) -> Iterator[ReportProgress]:
    if quiet or launched_rank():
        yield lambda share, status: None
    elif sys.stderr.isatty():
        from rich.console import Console  # here, so that the command starts quickly
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        columns = TextColumn(title), BarColumn(16), TaskProgressColumn()
        status_column = TextColumn("{task.description}", markup=False)
        bar = Progress(
            *columns,
            status_column,
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=2,
        )
        task = bar.add_task("", total=None)
        try:
            bar.start()
            yield lambda share, status: bar.update(
                task, total=None if share is None else 1, completed=share, description=status
            )
        finally:
            with suppress(OSError):  # the terminal has hung up
                bar.stop()
    else:
        last = time.monotonic()

        def report(share: float | None, status: str) -> None:
            nonlocal last
            if time.monotonic() - last >= SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                percent = "" if share is None else f"{min(share, 1):4.0%}"
                tell(f"{title} {percent}  {status}".rstrip())

        yield report


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(max(seconds, 0)))).removeprefix("0:")
