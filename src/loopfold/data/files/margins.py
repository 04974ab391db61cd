"""The rows at a table's ends that are no data: units above it, and totals and notes below."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, takewhile
from math import fsum

from loopfold.data.files.numbers import ALL_GAPS, looks_numeric, number

Cells = Sequence[str]

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totale):?", re.I)
_MEAN = re.compile(r"(average|mean):?", re.I)
_NOTE = re.compile(
    r"(data )?(sources?|notes?|quelle|fuente|exported|generated|updated|printed)( \w+)? ?:"
    r"|©|[*#]+ \w",
    re.I,
)
MAX_FOOTER_ROWS = 20
FEWEST_TERMS = 3  # of a sum; two numbers often add up to a third by chance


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


def footer(
    rows: Sequence[Cells], every: Callable[[], Iterable[Cells]], count: int, asked: bool
) -> list[str]:
    """What each row below the table holds: "totals" or "a note".

    `rows` are the last of the file's `count` rows, and `every` reads them all. Rows that are
    `asked` about have no labels to lack, so a note among them must stand below numbers.
    """
    ending = takewhile(_may_be_footer, reversed(rows[2:][-MAX_FOOTER_ROWS:]))
    for start in range(len(rows) - len(list(ending)), len(rows)):
        above, below = rows[:start], rows[start:]
        if _is_summary(below[0], above):
            data = islice(every(), count - len(below))
            is_footer = _is_misshapen(below[0], above) or _adds_up(below[0], data, asked)
        else:
            is_footer = _is_note(below[0], above, asked)
        if is_footer:
            return ["totals" if _summarises(cells) else "a note" for cells in below]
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


def _is_misshapen(cells: Cells, above: Sequence[Cells]) -> bool:
    """Whether its first word stands below numbers, or it lacks all of several other texts."""
    index, _ = _first(cells)
    columns = [
        [cell for cell in own if cell.lower() not in ALL_GAPS] for own in zip(*above, strict=True)
    ]
    worded = [at for at, own in enumerate(columns) if not all(map(looks_numeric, own[1:]))]
    others = [at for at in worded if at != index and len(columns[at]) == len(above)]
    is_below_numbers = len(columns[index]) > 1 and index not in worded
    return is_below_numbers or (len(others) > 1 and not any(cells[at] for at in others))


def _adds_up(cells: Cells, above: Iterable[Cells], asked: bool) -> bool:
    """Whether a number is its column's sum or mean. Without that, Total may be a firm's name."""
    columns: dict[int, list[str]] = {i: [] for i, cell in enumerate(cells) if looks_numeric(cell)}
    if not columns:
        return not asked and sum(map(bool, cells)) == 1
    for row in above:
        for index, column in columns.items():
            column.append(row[index])
    is_mean = bool(_MEAN.fullmatch(_first(cells)[1]))
    for index, column in columns.items():
        for mark in ".,":
            stated = number(cells[index], mark)
            terms = [value for cell in column if (value := number(cell, mark)) is not None]
            if stated and sum(map(bool, terms)) >= min(FEWEST_TERMS, len(column)):
                exact = fsum(terms) / (len(terms) if is_mean else 1)
                if abs(stated - exact) <= (0.05 if is_mean else 0.005) * abs(exact):  # rounding
                    return True
    return False


def _is_note(cells: Cells, above: Sequence[Cells], asked: bool) -> bool:
    """Whether it begins as notes do, or is a sentence below single words or numbers."""
    index, cell = _first(cells)
    column = [row[index] for row in above]
    if asked and not (any(column) and all(map(looks_numeric, filter(None, column)))):
        return False
    if any(own and own in (row[i] for row in above) for i, own in enumerate(cells)):
        return False  # it has a label or a category, as the rows above do
    if _NOTE.match(cell):
        return not any(map(_NOTE.match, column))
    longest = max(len(other.split()) for other in column)
    return longest <= 2 and len(cell.split()) > 2 * longest + 1
