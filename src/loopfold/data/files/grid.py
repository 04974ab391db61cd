"""Finds the table in a grid of cells: below any title, with or without a header."""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from loopfold.data.files.header import count_titles, is_header, is_in_doubt
from loopfold.data.files.names import is_known_name
from loopfold.data.files.numbers import stripped
from loopfold.errors import require

log = logging.getLogger(__name__)

SNIFFED_ROWS = 200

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
        first = 0 if header is False else count_titles(rows, usual)
        headed = is_header(rows[first], rows[first + 1 :]) if header is None else header
        if header is None and usual == 1 and ".txt" in path.suffixes:  # a list of texts
            headed = any(map(is_known_name, rows[first]))
        elif header is None and is_in_doubt(rows[first], rows[first + 1 :]):
            taken, flag = ("the header", "--no-header") if headed else ("a row", "--header")
            log.warning(
                "%s, %s %d: %.60r is taken for %s. If it is not, give %s.",
                path, unit, sample[first][0], ", ".join(rows[first]), taken, flag,
            )  # fmt: skip
        if first:
            log.info("%s: the table begins at %s %d, below a title.", path, unit, sample[first][0])
        self.header = rows[first] if headed else []
        self.start = sample[first][0] + headed
        self.width = len(self.header) or self._untrimmed_width()
        # Blank lines in a single column are empty cells, unless the file is double-spaced.
        span = sample[-1][0] - sample[0][0]
        self.keeps_blanks = self.width == 1 and (len(sample) < 4 or span < 2 * (len(sample) - 1))
        filled = {index for index, name in enumerate(self.header) if name}
        self.count, self._last = 0, deque[Line](maxlen=SNIFFED_ROWS)
        for number, cells in self._body():
            self.count += 1
            self._last.append((number, cells))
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
        return map(self._row, self._body())

    def last_rows(self) -> list[tuple[str, list[str]]]:
        return list(map(self._row, self._last))

    def _row(self, line: Line) -> tuple[str, list[str]]:
        number, cells = line
        cells += [""] * (self.width - len(cells))
        return f"{self.unit} {number}", [cells[index] for index in self.kept]

    def _untrimmed_width(self) -> int:
        """Without a header, a last column that is mostly empty shows only in its delimiters."""
        widths = (len(cells) for number, cells in self.lines if cells and number >= self.start)
        return Counter(islice(widths, SNIFFED_ROWS)).most_common(1)[0][0]

    def _trimmed(self) -> Iterator[tuple[int, list[str] | None]]:
        """Each line without spaces around its cells or empty cells at its end. None if blank."""
        for number, given in self.lines:
            cells = list(map(stripped, given))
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
