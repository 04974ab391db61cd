"""Finds the table in a grid of cells: below any title, with or without a header."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from statistics import median

from loopfold.data.files.names import KNOWN, TEXTS, plain
from loopfold.data.files.numbers import GAPS, looks_numeric
from loopfold.errors import require

log = logging.getLogger(__name__)

SNIFFED_ROWS = 200
MAX_TITLE_ROWS = 20

Line = tuple[int, list[str]]  # with the number that it begins on


class Grid:
    """Leaves out empty rows and columns, a title above the header, and repeats of the header."""

    def __init__(self, lines: Iterable[Line], path: Path, unit: str, header: bool | None) -> None:
        """`lines` is read several times. `unit` is what they are called, and `header` is a wish."""
        self.lines, self.path, self.unit = lines, path, unit
        sample = list(islice(((n, cells) for n, cells in self._trimmed() if cells), SNIFFED_ROWS))
        require(sample, f"{path} is empty; give a file with rows in it")
        rows = [cells for _, cells in sample]
        counts = Counter(map(len, rows))
        usual = max(counts, key=lambda width: (counts[width], width))
        first = 0 if header is False else _titles(rows, usual)
        headed = _is_header(rows[first], rows[first + 1 :]) if header is None else header
        if header is None and usual == 1 and ".txt" in path.suffixes:  # a list of texts
            headed = has_known_name(rows[first])
        if first:
            log.info("%s: the table begins at %s %d, below a title.", path, unit, sample[first][0])
        self.header = rows[first] if headed else []
        self.start = sample[first][0] + headed
        self.width = len(self.header) or self._untrimmed_width()
        # Blank lines in a single column are empty cells, unless they only space the rest out.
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
        """None stands for a blank line."""
        for number, given in self.lines:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in given]
            while cells and not cells[-1]:
                cells.pop()
            yield number, cells if given else None

    def _body(self) -> Iterator[Line]:
        blanks: list[int] = []  # they count only if a row follows, and not before the first
        begun = bool(self.header)
        for number, cells in self._trimmed():
            if number < self.start or (self.width > 1 and cells in (None, [], self.header)):
                continue
            if cells is None:
                blanks += [number] * (self.keeps_blanks and begun)
                continue
            yield from ((blank, []) for blank in blanks)
            yield number, cells
            blanks, begun = [], True


def has_known_name(cells: Sequence[str]) -> bool:
    return any(len(cell) < 30 and plain(cell) in KNOWN and cell[-1] not in ".!?" for cell in cells)


def _titles(rows: list[list[str]], width: int) -> int:
    """How many rows stand above the table."""
    for index, (cells, below) in enumerate(pairwise(rows[: MAX_TITLE_ROWS + 1])):
        if has_known_name(cells) and (len(cells) > 1 or width == 1):
            return index
        if index == 0 and sum(has_known_name([cell]) for cell in set(below)) > 1:
            return 1  # the upper of two header rows
        short = len(cells) == 1 and width > 2
        if not (short or (len(cells) < width and _heads_soon(rows[index + 1 :], width))):
            return index + (width == 1 and index == 0 and plain(below[0]) in TEXTS)
    return min(len(rows) - 1, MAX_TITLE_ROWS)


def _heads_soon(rows: list[list[str]], width: int) -> bool:
    at = next((index for index, cells in enumerate(rows) if len(cells) >= width), 0)
    return _is_header(rows[at], rows[at + 1 :])


def _is_header(first: list[str], rows: list[list[str]]) -> bool:
    numbers = first[not first[0] :]  # pandas numbers its columns, after one for its index
    if len(numbers) > 1 and numbers == [str(index) for index in range(len(numbers))]:
        return len(numbers) > 2 or not all(looks_numeric(cell) for row in rows for cell in row)
    rows = [cells for cells in rows if cells != first]
    columns = [
        (
            name,
            [cells[index] for cells in rows if cells[index:] and cells[index].lower() not in GAPS],
        )
        for index, name in enumerate(first)
        if name.lower() not in GAPS
    ]
    if any(_is_numeric(below) and not looks_numeric(name) for name, below in columns):
        return True
    if any(name in below or looks_numeric(name) for name, below in columns):
        return sum(has_known_name([name]) - (name in below) for name, below in columns) > 0
    if has_known_name(first):
        return True
    # Only words are left to go by. Names are short, and a single column's has no space at all.
    most = 3 if len(first) > 1 else 1
    short = all(len(name.split()) <= most and name[-1] not in ".!" for name, _ in columns)
    wordy = any(below and median(len(cell.split()) for cell in below) > 1 for _, below in columns)
    return short and (wordy or len(first) > 1)


def _is_numeric(cells: list[str]) -> bool:
    return bool(cells) and sum(map(looks_numeric, cells)) >= 0.9 * len(cells)
