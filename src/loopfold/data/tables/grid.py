"""Finds the table in a grid of cells: below any title or units, and above any totals or notes."""

import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, takewhile
from math import fsum
from pathlib import Path
from typing import NamedTuple, Protocol

from loopfold.data.tables.cells import ALL_GAPS, looks_numeric, number, stripped, with_spaces
from loopfold.data.tables.names import (
    count_further_headers,
    count_titles,
    find_named,
    is_header,
    is_in_doubt,
    names_numbers,
    names_texts,
)
from loopfold.data.tables.symbols import below_titles, find_header, is_foreign
from loopfold.errors import LoopfoldError, require

log = logging.getLogger(__name__)

SNIFFED_ROWS = 200

Line = tuple[int, list[str]]  # the number of a row's first line, and the row's cells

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


class Lines(Protocol):
    """The cells of a text file or of a sheet, which can be read several times."""

    unit: str  # what messages call a line: "line" or "row"

    def __iter__(self) -> Iterator[Line]: ...


class Hints(NamedTuple):
    """What the caller knows about a file before it is read."""

    expected: Sequence[str] = ()  # names of columns, which show the header
    asked: bool = False  # whether each row is to get an answer, so none may be left out on a guess
    symbols: bool = False  # whether cells are strings of symbols, in which every space counts


class CellGrid:
    """The rows of the table in a grid, without titles, empty rows and columns, or the header.

    `header` says whether the table has one. If it is None, the first rows decide.
    """

    def __init__(self, lines: Lines, path: Path, header: bool | None, hints: Hints) -> None:
        self.lines, self.path = lines, path
        self.unit = unit = lines.unit
        self._clean = with_spaces if hints.symbols else stripped
        sample = list(islice(((n, cells) for n, cells in self._trimmed() if cells), SNIFFED_ROWS))
        require(sample, f"{path} is empty; give a file with rows in it")
        rows = [cells for _, cells in sample]
        first, headed = (0, False) if header is False else self._find_header(sample, header, hints)
        if first:
            log.info("%s: the table begins at %s %d, below a title.", path, unit, sample[first][0])
        self.header = list(map(stripped, rows[first])) if headed else []
        last = first + count_further_headers(self.header, rows[first + 1 :])
        if hints.symbols and not is_foreign(rows[last], rows[last + 1 :]):
            last = first
        if last > first:
            log.info("%s: the header goes on to %s %d.", path, unit, sample[last][0])
        self._headers = rows[first : last + 1] if headed else []
        self.top, self.start = sample[first][0], sample[last][0] + headed
        self.width = len(self.header) or self._untrimmed_width()
        # Blank lines in a single column are empty cells, unless the file is double-spaced.
        span = sample[-1][0] - sample[0][0]
        self.keeps_blanks = self.width == 1 and (len(sample) < 4 or span < 2 * (len(sample) - 1))
        filled = {index for index, name in enumerate(self.header) if name}
        self.count, self._last = 0, deque[Line](maxlen=SNIFFED_ROWS)
        for at, cells in self._body():
            self.count += 1
            self._last.append((at, cells))
            if len(cells) > self.width:
                raise LoopfoldError(
                    f"{path}, {unit} {at} has {len(cells)} cells, and the table {self.width} "
                    "columns; quote any cell that holds the separator, or name the column"
                )
            if len(filled) < self.width:
                filled.update(index for index, cell in enumerate(cells) if cell)
        self.kept = sorted(filled)
        named = self.header or [""] * self.width
        self.names = [named[index] or f"column {index + 1}" for index in self.kept]

    def _find_header(
        self, sample: list[Line], header: bool | None, hints: Hints
    ) -> tuple[int, bool]:
        """Returns the first row below any titles, and whether it names the columns."""
        rows = [cells for _, cells in sample]
        if hints.symbols:
            found = find_header(rows, hints.expected)
            if found is None:
                return (below_titles(rows), True) if header else (0, False)
            if not (found.is_certain or header):
                self._doubt(sample[found.at], hints)
            return found.at, True
        counts = Counter(map(len, rows))
        usual = max(counts, key=lambda width: (counts[width], width))
        first = count_titles(rows, usual)
        if (named := find_named(rows, first, usual, hints.expected)) is not None:
            return named, True
        cells, below = rows[first], rows[first + 1 :]
        if header or count_further_headers(cells, below):
            return first, True
        if usual == len(cells) == 1:
            headed = names_texts(cells[0]) or (len(below) > 2 and names_numbers(cells, below))
            if first and not (headed and _is_set_apart(sample, first)):
                return 0, names_texts(rows[0][0])
            return first, headed
        headed = is_header(cells, below)
        if is_in_doubt(cells, below):
            self._doubt(sample[first], hints)
        return first if headed or not hints.asked else 0, headed

    def _doubt(self, line: Line, hints: Hints) -> None:
        """Warns that a line is taken for the header, or refuses if each row is asked about."""
        doubt = f"{self.path}, {self.unit} {line[0]}: {', '.join(line[1])!r:.60}"
        require(
            not hints.asked,
            f"{doubt} may be the header or a row; give --header or --no-header, or a header "
            "with usual names",
        )
        log.warning("%s is taken for the header. If it is not, give --no-header.", doubt)

    def __iter__(self) -> Iterator[tuple[str, list[str]]]:
        return map(self._row, self._body())

    def last_rows(self) -> list[tuple[str, list[str]]]:
        """Returns the table's last rows, without reading the file again."""
        return list(map(self._row, self._last))

    def _row(self, line: Line) -> tuple[str, list[str]]:
        at, cells = line
        cells += [""] * (self.width - len(cells))
        return f"{self.unit} {at}", [cells[index] for index in self.kept]

    def _untrimmed_width(self) -> int:
        """Returns the usual width of a line, which shows a last column that is mostly empty."""
        widths = (len(cells) for at, cells in self.lines if cells and at >= self.start)
        return Counter(islice(widths, SNIFFED_ROWS)).most_common(1)[0][0]

    def _trimmed(self) -> Iterator[tuple[int, list[str] | None]]:
        """Yields each line's clean cells, less empty ones at its end, or None if it is blank."""
        for at, given in self.lines:
            cells = list(map(self._clean, given))
            while cells and not cells[-1]:
                cells.pop()
            yield at, cells if given else None

    def _body(self) -> Iterator[Line]:
        blanks: list[int] = []  # kept only between two rows
        begun = bool(self.header)
        for at, cells in self._trimmed():
            if at < self.start or (self.width > 1 and cells in (None, [], *self._headers)):
                continue
            if cells is not None:
                yield from ((blank, []) for blank in blanks)
                yield at, cells
                blanks, begun = [], True
            elif self.keeps_blanks and begun:
                blanks.append(at)


def _is_set_apart(sample: list[Line], first: int) -> bool:
    """Returns whether the lines above `first` are comments, or a blank line sets them apart."""
    above, own, *below = (at for at, _ in sample[first - 1 : first + 2])
    are_comments = all(cells[0].startswith("# ") for _, cells in sample[:first])
    return are_comments or (own > above + 1 and below == [own + 1])


def begins_with_units(rows: Sequence[Cells]) -> bool:
    """Returns whether the first row has words or dashes above numbers, and is otherwise empty."""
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
    """Finds the rows below the table, and returns what each holds: "totals" or "a note".

    `rows` are the last of the file's `count` rows, and `every` reads them all. Rows that are
    `asked` about have no labels, whose absence would show a note, so there a note must stand below
    numbers.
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
    """Returns the column and the text of the first cell that is not empty."""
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
    """Returns whether a row's first word stands below numbers, or it lacks the usual texts."""
    index, _ = _first(cells)
    columns = [
        [cell for cell in own if cell.lower() not in ALL_GAPS] for own in zip(*above, strict=True)
    ]
    worded = [at for at, own in enumerate(columns) if not all(map(looks_numeric, own[1:]))]
    others = [at for at in worded if at != index and len(columns[at]) == len(above)]
    is_below_numbers = len(columns[index]) > 1 and index not in worded
    return is_below_numbers or (len(others) > 1 and not any(cells[at] for at in others))


def _adds_up(cells: Cells, above: Iterable[Cells], asked: bool) -> bool:
    """Returns whether a number is its column's sum or mean. If none is, Total may be a name."""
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
    """Returns whether a row begins as notes do, or is a sentence below words or numbers."""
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
