"""Delimited text as a table of cells, whichever program or person wrote it."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from loopfold.data.numbers import looks_numeric
from loopfold.data.sources import open_bytes
from loopfold.encoding import decoded
from loopfold.errors import LoopfoldError, require

DELIMITERS = "\t;,|"  # of two that fit equally, the first wins, since commas also stand in numbers
MAX_CHARACTERS = 1 << 28
_SNIFFED_ROWS = 200

_Row = tuple[int, list[str]]  # with the line that it ends on


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]
    lines: list[int]
    columns: list[tuple[str, ...]]

    def place(self, column: int, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}, column {self.names[column]!r}"


def read_table(path: Path) -> Table:
    """Leaves out empty rows and columns, a title above the header, and repeats of the header."""
    with decoded(partial(open_bytes, path), path) as file:
        text = file.read(MAX_CHARACTERS + 1).rstrip("\x1a")
    require(len(text) <= MAX_CHARACTERS, f"{path} has over {MAX_CHARACTERS:,} characters")
    if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel's
        text, delimiter = text[hint.end() - 1 :], hint[1]
    else:
        delimiter = max(DELIMITERS, key=lambda mark: _fit(text[: 1 << 20], mark))
    rows = _rows(text, delimiter, path)
    require(rows, f"{path} is empty; give a table with rows in it")

    usual = _usual_width(rows[:_SNIFFED_ROWS])
    while len(rows) > 1 and _is_title(rows[0][1], rows[1][1], usual):
        del rows[0]
    header = rows[0][1] if _is_header(rows[0][1]) else [""] * usual  # or the first row is data
    width, rows = len(header), [row for row in rows if row[1] != header]
    for line, cells in rows:
        require(
            len(cells) <= width,
            f"{path}, line {line} has {len(cells)} cells, and the header {width}; quote any cell "
            f"that holds {delimiter!r}",
        )
    require(rows, f"{path} has a header but no rows")
    columns = list(zip(*(cells + [""] * (width - len(cells)) for _, cells in rows), strict=True))
    kept = [i for i, column in enumerate(columns) if header[i] or any(column)]
    names = [header[i] or f"column {i + 1}" for i in kept]
    return Table(path, names, [line for line, _ in rows], [columns[i] for i in kept])


def _rows(text: str, delimiter: str, path: Path) -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, _trimmed(cells)) for cells in reader]
    except csv.Error as error:
        raise LoopfoldError(
            f"{path}, line {reader.line_num}: {error}; look for an unclosed quotation mark"
        ) from None
    return [(line, cells) for line, cells in rows if cells and not cells[0].startswith("```")]


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip().strip("\ufeff\u200b") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _fit(text: str, delimiter: str) -> int:
    """How many of the first lines this delimiter cuts into the same number of cells."""
    lines = islice(filter(str.strip, text.splitlines()), _SNIFFED_ROWS)
    counts = Counter(re.sub('"[^"]*"', "", line).count(delimiter) for line in lines)
    return max((lines for count, lines in counts.items() if count), default=0)


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _is_title(cells: list[str], below: list[str], width: int) -> bool:
    return 2 * len(cells) <= width or (len(cells) < width and _is_header(below))


def _is_header(cells: list[str]) -> bool:
    numbered = len(cells) > 2 and cells == [str(i) for i in range(len(cells))]  # as pandas does
    return numbered or 2 * sum(map(looks_numeric, cells)) < len(cells)
