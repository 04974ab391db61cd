"""Figures and tables for a terminal."""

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
    """The first column is ranged left, and the others right."""
    cells = [[format_number(value) for value in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, values, widths)]) for name, *values in cells
    )
