"""Splits of labelled rows in which the copies of a row stay on one side."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from unicodedata import normalize

from loopfold.data.tables.rows import Row
from loopfold.encoders.tasks.labelling import structured
from loopfold.encoders.tasks.roles import Columns

HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 1000
FEW_TEXTS = 10  # to score on so many, up to a fifth are held out of a file that is mostly copies


def held_out_count(size: int) -> int:
    return max(1, min(int(size * HELD_OUT_SHARE), MAX_HELD_OUT))


def input_key(columns: Columns, row: Row) -> tuple[str, ...]:
    """Equal for rows whose texts differ only in case or spacing, whatever their other cells."""
    cells = (structured(row.cells[at]) for at in columns.texts + columns.choices)
    texts = (" ".join(map(str, cell)) if isinstance(cell, list) else str(cell) for cell in cells)
    return tuple(" ".join(normalize("NFKC", text).casefold().split()) for text in texts)


def hold_out(columns: Columns, rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and those held out: the first texts, each with all its copies.

    A text with so many copies that it would decide the score is trained on.
    """
    keys = [input_key(columns, row) for row in rows]
    sizes, most = Counter(keys), held_out_count(len(rows))
    fitting = [key for key, size in sizes.items() if size <= most]
    count = max(held_out_count(len(sizes)), min(most // 2, len(sizes) // 5, FEW_TEXTS))
    first = fitting[:count] or [min(sizes, key=sizes.__getitem__)]
    totals = accumulate(sizes[key] for key in first)
    held = set(first[: max(1, sum(total <= MAX_HELD_OUT for total in totals))])
    return (
        [row for row, key in zip(rows, keys, strict=True) if key not in held],
        [row for row, key in zip(rows, keys, strict=True) if key in held],
    )


def unseen(
    columns: Columns, rows: Sequence[Row], others: Columns, other_rows: Sequence[Row]
) -> list[Row]:
    """Those of the `rows` that have no copy among the `other_rows`."""
    seen = {input_key(others, row) for row in other_rows}
    return [row for row in rows if input_key(columns, row) not in seen]
