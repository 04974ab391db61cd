"""Shows progress: as a bar on a terminal or in a notebook, and as an occasional line in a log."""

import functools
import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

from loopfold.launch import launched_rank

ReportProgress = Callable[[float | None, str], None]  # the share done, if known, and a status
SECONDS_BETWEEN_LINES = 10
REDRAWS_PER_SECOND = 2

_notes: list[str] = []  # for each open bar in a notebook, the latest line of the log


def tell(text: object) -> None:
    """Prints to standard error. The work goes on if its terminal is gone or its disk is full."""
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def inform(text: str) -> None:
    """Shows a routine line of the log. Below a notebook's bar, it replaces the line before."""
    if _notes:
        _notes[-1] = text
    else:
        tell(text)


def clock(seconds: float) -> str:
    """Returns a duration such as 02:05 or 1:02:05."""
    return str(timedelta(seconds=round(max(seconds, 0)))).removeprefix("0:")


def progress(title: str, quiet: bool = False) -> AbstractContextManager[ReportProgress]:
    """Returns a context that gives a function to report progress to. Only rank 0 shows it."""
    if quiet or launched_rank():
        return nullcontext(lambda share, status: None)
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None and hasattr(shell, "kernel"):  # IPython in a terminal has none
        return _notebook_bar(title, shell.execution_count)
    if sys.stderr.isatty():
        return _terminal_bar(title)

    def write_line(share: float | None, status: str) -> None:
        tell(f"{title} {_percent(share)}  {status}".rstrip())

    return nullcontext(_throttled(write_line, SECONDS_BETWEEN_LINES))


@contextmanager
def _terminal_bar(title: str) -> Iterator[ReportProgress]:
    from rich.console import Console  # here, so that the command starts quickly
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    bar = Progress(
        TextColumn(title),
        BarColumn(16),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=REDRAWS_PER_SECOND,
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


@contextmanager
def _notebook_bar(title: str, cell: int) -> Iterator[ReportProgress]:
    output = _output_of(cell)

    def draw(share: float | None, status: str) -> None:
        value = "" if share is None else f' value="{share:.3f}"'
        words = f"{_percent(share)} {status}"
        bar = f"{html.escape(title)} <progress{value}></progress> {html.escape(words)}"
        bar += f"<br>{html.escape(_notes[-1])}"
        output.update({"text/html": bar, "text/plain": f"{title} {words}"}, raw=True)

    _notes.append("")
    try:
        draw(None, "")
        yield _throttled(draw, 1 / REDRAWS_PER_SECOND)
    finally:
        _notes.pop()
        output.update({"text/html": "", "text/plain": ""}, raw=True)


@functools.lru_cache(maxsize=1)
def _output_of(cell: int) -> Any:
    """Returns the one output that all of a cell's bars take turns in, as a study has many."""
    from IPython.display import display

    return display({"text/plain": ""}, raw=True, display_id=True)


def _throttled(report: ReportProgress, seconds: float) -> ReportProgress:
    """Returns a function that passes on one report every `seconds`, and drops the others."""
    last = time.monotonic()

    def throttled(share: float | None, status: str) -> None:
        nonlocal last
        if time.monotonic() - last >= seconds:
            last = time.monotonic()
            report(share, status)

    return throttled


def _percent(share: float | None) -> str:
    return "" if share is None else f"{min(share, 1):4.0%}"
