"""Finds the table in a grid of cells: below any title, with or without a header."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from statistics import median

from loopfold.data.files.names import TEXTS, is_known_name, plain
from loopfold.data.files.numbers import GAPS, looks_numeric
from loopfold.errors import require

log = logging.getLogger(__name__)

SNIFFED_ROWS = 200
MAX_TITLE_ROWS = 20

Line = tuple[int, list[str]]  # the number of its first line, and its cells


class Grid:
    """Leaves out empty rows and columns, a title above the header, and repeats of the header."""

    def __init__(self, lines: Iterable[Line], path: Path, unit: str, header: bool | None) -> None:
        """`lines` is read several times. `unit` is "line" or "row". `header=None` detects it."""
        self.lines, self.path, self.unit = lines, path, unit
        sample = list(islice(((n, cells) for n, cells in self._trimmed() if cells), SNIFFED_ROWS))
        require(sample, f"{path} is empty; give a file with rows in it")
        rows = [cells for _, cells in sample]
        counts = Counter(map(len, rows))
        usual = max(counts, key=lambda width: (counts[width], width))
        first = 0 if header is False else _titles(rows, usual)
        headed = _is_header(rows[first], rows[first + 1 :]) if header is None else header
        if header is None and usual == 1 and ".txt" in path.suffixes:  # a list of texts
            headed = any(map(is_known_name, rows[first]))
        if first:
            log.info("%s: the table begins at %s %d, below a title.", path, unit, sample[first][0])
        self.header = rows[first] if headed else []
        self.start = sample[first][0] + headed
        self.width = len(self.header) or self._untrimmed_width()
        # Blank lines in a single column are empty cells, unless the file is double-spaced.
        span = sample[-1][0] - sample[0][0]
        self.keeps_blanks = self.width == 1 and (len(sample) < 4 or span < 2 * (len(sample) - 1))
        filled = {index for index, name in enumerate(self.header) if name}
        self.count = 0
        for number, cells in self._body():
            self.count += 1
            require(
                len(cells) <= self.width,
                f"{path}, {unit} {number} has {len(cells)} cells, and the table {self.width} "
                "columns; quote any cell that holds the separator, or name the column",
            )
            if len(filled) < self.width:
                filled.update(index for index, cell in enumerate(cells) if cell)
        self.kept = sorted(filled)
        named = self.header or [""] * self.width
        self.names = [named[index] or f"column {index + 1}" for index in self.kept]

    def __iter__(self) -> Iterator[tuple[str, list[str]]]:
        for number, cells in self._body():
            cells += [""] * (self.width - len(cells))
            yield f"{self.unit} {number}", [cells[index] for index in self.kept]

    def _untrimmed_width(self) -> int:
        """Without a header, a last column that is mostly empty shows only in its delimiters."""
        widths = (len(cells) for number, cells in self.lines if cells and number >= self.start)
        return Counter(islice(widths, SNIFFED_ROWS)).most_common(1)[0][0]

    def _trimmed(self) -> Iterator[tuple[int, list[str] | None]]:
        """Each line without spaces around its cells or empty cells at its end. None if blank."""
        for number, given in self.lines:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in given]
            while cells and not cells[-1]:
                cells.pop()
            yield number, cells if given else None

    def _body(self) -> Iterator[Line]:
        blanks: list[int] = []  # kept only between two rows
        begun = bool(self.header)
        for number, cells in self._trimmed():
            if number < self.start or (self.width > 1 and cells in (None, [], self.header)):
                continue
            if cells is not None:
                yield from ((blank, []) for blank in blanks)
                yield number, cells
                blanks, begun = [], True
            elif self.keeps_blanks and begun:
                blanks.append(number)


def _titles(rows: list[list[str]], width: int) -> int:
    """How many rows stand above the table."""
    for index, (cells, below) in enumerate(pairwise(rows[: MAX_TITLE_ROWS + 1])):
        if any(map(is_known_name, cells)) and (len(cells) > 1 or width == 1):
            return index
        if index == 0 and sum(map(is_known_name, set(below))) > 1:
            return 1  # the upper of two header rows
        short = len(cells) == 1 and width > 2
        if not (short or (len(cells) < width and _has_header(rows[index + 1 :], width))):
            return 1 if width == 1 and index == 0 and plain(below[0]) in TEXTS else index
    return min(len(rows) - 1, MAX_TITLE_ROWS)


def _has_header(rows: list[list[str]], width: int) -> bool:
    """Whether the first row of full width is a header."""
    at = next((index for index, cells in enumerate(rows) if len(cells) >= width), 0)
    return _is_header(rows[at], rows[at + 1 :])


def _is_header(first: list[str], rows: list[list[str]]) -> bool:
    numbers = first if first[0] else first[1:]  # pandas writes 0, 1, ... after its unnamed index
    if len(numbers) > 1 and numbers == [str(index) for index in range(len(numbers))]:
        return len(numbers) > 2 or not all(looks_numeric(cell) for row in rows for cell in row)
    rows = [cells for cells in rows if cells != first]
    columns = [
        (name, [row[i] for row in rows if i < len(row) and row[i].lower() not in GAPS])
        for i, name in enumerate(first)
        if name.lower() not in GAPS
    ]
    if any(_is_numeric(below) and not looks_numeric(name) for name, below in columns):
        return True
    if any(name in below or looks_numeric(name) for name, below in columns):
        repeated = sum(name in below for name, below in columns)
        return sum(map(is_known_name, first)) > repeated
    if any(map(is_known_name, first)):
        return True
    # Judge by length: a name has up to three words, or one word above a single column.
    most = 3 if len(first) > 1 else 1
    short = all(len(name.split()) <= most and name[-1] not in ".!" for name, _ in columns)
    wordy = any(below and median(len(cell.split()) for cell in below) > 1 for _, below in columns)
    return short and (wordy or len(first) > 1)


def _is_numeric(cells: list[str]) -> bool:
    return bool(cells) and sum(map(looks_numeric, cells)) >= 0.9 * len(cells)
