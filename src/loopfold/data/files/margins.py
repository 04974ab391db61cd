"""The rows at a table's ends that are no data: units above it, and totals and notes below."""

import re
from collections.abc import Sequence
from itertools import takewhile

from loopfold.data.files.numbers import ALL_GAPS, looks_numeric

Cells = Sequence[str]

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totale):?", re.I)
_MEAN = re.compile(r"(average|mean):?", re.I)
_NOTE = re.compile(
    r"(data )?(sources?|notes?|quelle|fuente|exported|generated|updated|printed)( \w+)? ?:"
    r"|©|[*#]+ \w",
    re.I,
)
MAX_FOOTER_ROWS = 20


def begins_with_units(rows: Sequence[Cells]) -> bool:
    """Whether the first row has words or dashes above numbers, and nothing above other cells."""
    heads = [(cells[0], any(map(looks_numeric, cells[1:20]))) for cells in zip(*rows, strict=True)]
    units = [cell for cell, numeric in heads if numeric]
    others = [cell for cell, numeric in heads if not numeric]
    worded = any(cell.lower() not in ALL_GAPS for cell in units)
    return (
        (sum(map(bool, units)) > 1 or (any(units) and set(others) == {""}))
        and not any(map(looks_numeric, units))
        and (worded or (set(units) == {"-"} and set(others) == {""}))
        and all(cell in ("", "-") or cell[0] in "([" for cell in others)
    )


def footer(rows: Sequence[Cells]) -> list[str]:
    """What each row below the table holds: "totals" or "a note". `rows` are the file's last."""
    ending = takewhile(_may_be_footer, reversed(rows[2:][-MAX_FOOTER_ROWS:]))
    for start in range(len(rows) - len(list(ending)), len(rows)):
        if _is_summary(rows[start], rows[:start]) or _is_note(rows[start], rows[:start]):
            return ["totals" if _summarises(cells) else "a note" for cells in rows[start:]]
    return []


def _first(cells: Cells) -> tuple[int, str]:
    """The first cell that is not empty, after its column."""
    return next(((index, cell) for index, cell in enumerate(cells) if cell), (0, ""))


def _summarises(cells: Cells) -> bool:
    _, cell = _first(cells)
    return bool(_TOTAL.fullmatch(cell) or _MEAN.fullmatch(cell))


def _may_be_footer(cells: Cells) -> bool:
    _, cell = _first(cells)
    is_caption = cell.endswith(":") and bool(_NOTE.match(cell))
    return sum(map(bool, cells)) <= 1 + is_caption or _summarises(cells)


def _is_summary(cells: Cells, above: Sequence[Cells]) -> bool:
    index, cell = _first(cells)
    column = [row[index] for row in above]
    if _MEAN.fullmatch(cell):  # also a grade or a review, so only below numbers or codes
        return all(re.fullmatch(r"\S*\d\S*", other) for other in column)
    return bool(_TOTAL.fullmatch(cell)) and cell not in column


def _is_note(cells: Cells, above: Sequence[Cells]) -> bool:
    """Whether it begins as notes do, or is a sentence below single words or numbers."""
    index, cell = _first(cells)
    column = [row[index] for row in above]
    if _NOTE.match(cell):
        return not any(map(_NOTE.match, column))
    longest = max(len(other.split()) for other in column)
    return longest <= 2 and len(cell.split()) > 2 * longest + 1
