"""Numbers and tables for a terminal."""

import io
import sys
from collections.abc import Sequence

BETWEEN_TEXTS = "\n\n---\n\n"


def show(text: str, end: str = "\n") -> None:
    """Prints at once. A console that lacks a character gets a stand-in, not a traceback."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end=end, flush=True)


def format_number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2g}" if 0 < value < 0.001 else f"{value:,.{4 if value < 10 else 1}f}"
    return f"{value:,}" if isinstance(value, int) else "-" if value is None else str(value)


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first column is aligned left, and the others right."""
    from rich.console import Console  # slow to import, and `--help` does not need it
    from rich.table import Column, Table

    numbers = (Column(justify="right") for _ in rows[0][1:])
    grid = Table.grid(Column(), *numbers, padding=(0, 2))
    for row in rows:
        grid.add_row(*map(format_number, row))
    text = io.StringIO()
    plain = Console(
        file=text, width=1 << 16, markup=False, emoji=False, color_system=None, force_jupyter=False
    )
    plain.print(grid)
    return text.getvalue().removesuffix("\n")
