"""Splits delimited text into cells, whichever program or person wrote it.

CleverCSV and DuckDB's sniffer are not used. Both cut a single column of prose at its commas, and
CleverCSV takes the bare quotation marks of GLUE's files for quoting.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from loopfold.data.tables.cells import GAPS, looks_numeric
from loopfold.data.tables.grid import SNIFFED_ROWS, Line
from loopfold.data.tables.names import is_header, is_known_name, names_numbers
from loopfold.errors import LoopfoldError

DELIMITERS = "\t;,|"  # in a tie the first wins, since commas also occur in numbers
MAX_LINE = 1 << 24  # characters, in a line or in a quoted cell
ROW_NAMES = "row index"

_QUOTED = re.compile(r'\s*"[^"]*(""[^"]*)*"\s*')
_HINT = re.compile(r'"?sep=(.)"?\n')  # names the delimiter for Excel
_CODE_FENCE = re.compile(r"```\w*\s*")
_NO_DELIMITER = "\x1f"

ReadLines = Callable[[], Iterator[str]]  # reads the file from its beginning


class Delimited:
    """The lines of a text file as cells, once its delimiter and its quoting are detected."""

    unit = "line"

    def __init__(self, lines: ReadLines, path: Path) -> None:
        self.lines, self.path = lines, path
        csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
        sample = list(islice(filter(str.strip, lines()), SNIFFED_ROWS))
        hint = _HINT.fullmatch(sample[0]) if sample else None
        self.skipped = 1 if hint else 0
        self.delimiter = hint[1] if hint else _delimiter(sample)
        if self.delimiter == _NO_DELIMITER and _is_spaced(sample, path):
            self.delimiter = " "
        self.escape = _escape(lines, self.delimiter)
        self.quoted = bool(self.escape) or self._is_quoted(sample[self.skipped :])
        self.has_row_names = self._has_row_names(sample[-1] if sample else "")

    def __iter__(self) -> Iterator[Line]:
        """Yields each line's number and cells. A blank line has no cells."""
        lines = self._parsed()
        if self.has_row_names:
            number, names = next(line for line in lines if line[1])
            yield number, [ROW_NAMES, *names]
        yield from lines

    def _has_row_names(self, line: str) -> bool:
        """Returns whether each row begins with a name that the header omits, as R writes it."""
        if self.delimiter == "," and not line.startswith('"'):  # it may be a decimal comma
            return False
        first, *rows = [cells for _, cells in islice(self._parsed(), SNIFFED_ROWS) if cells] or [[]]
        return (
            {len(cells) for cells in rows} == {len(first) + 1}
            and (len(first) > 1 and any(cells[-1] for cells in rows))
            and len({cells[0] for cells in rows}) == len(rows)
            and is_header(first, [cells[1:] for cells in rows])
            and not (names_numbers(rows[0], rows[1:]) or any(map(is_known_name, rows[0])))
        )

    def _parsed(self) -> Iterator[Line]:
        lines, copy = tee(islice(self.lines(), self.skipped, None))
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = _reader(lines, self.delimiter, quoting=quoting, escapechar=self.escape)
        number = 1 + self.skipped
        try:
            for cells in reader:
                record = list(islice(copy, 1 + self.skipped + reader.line_num - number))
                if len(record) > 1:  # only a well-formed cell may span lines, or rows could merge
                    next(_reader(record, self.delimiter, strict=True, escapechar=self.escape))
                is_comment = self.delimiter == " " and record[0].startswith("#")
                if not (is_comment or (len(cells) == 1 and _CODE_FENCE.fullmatch(cells[0]))):
                    yield number, cells if "".join(record).strip() else []
                number += len(record)
        except csv.Error:
            raise LoopfoldError(
                f"{self.path}, line {number}: a quotation mark opens a cell and is not closed; "
                "close it, and double any inside the cell"
            ) from None

    def _is_quoted(self, sample: list[str]) -> bool:
        """Returns whether quotation marks enclose cells, and are not just part of the text."""
        if self.delimiter == _NO_DELIMITER and ".txt" in map(str.lower, self.path.suffixes):
            return False
        # Two bare marks can look like a quoted cell, and bare marks are common in TSV.
        if self.delimiter != "\t" and _is_well_formed(self.lines(), self.delimiter):
            return True
        counts = Counter(line.count(self.delimiter) for line in sample if self.delimiter in line)
        usual = max(counts, key=counts.__getitem__, default=0)
        bare = needed = 0  # lines with a stray mark, and lines whose width needs the quoting
        for line in islice(self.lines(), self.skipped, None):
            if '"' in line:
                cells = line.split(self.delimiter)
                if len(cells) <= usual or "".join(cells[usual + 1 :]).strip():
                    needed += 1
                else:
                    bare += any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells)
        return needed >= bare or (needed > 0 and self.delimiter != "\t")


def _reader(lines: Iterable[str], delimiter: str, **dialect: Any) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)


def _escape(lines: ReadLines, delimiter: str) -> str | None:
    """Returns a backslash if the file escapes quotation marks with one, as databases do."""
    if not any('\\"' in line for line in lines()) or _is_well_formed(lines(), delimiter):
        return None
    return "\\" if _is_well_formed(lines(), delimiter, escapechar="\\") else None


def _is_well_formed(lines: Iterable[str], delimiter: str, **dialect: Any) -> bool:
    try:
        deque(_reader(lines, delimiter, strict=True, **dialect), maxlen=0)
    except csv.Error:
        return False
    return True


def _delimiter(sample: list[str]) -> str:
    """Returns the delimiter that cuts the most rows to one width, and is not punctuation."""
    best, most = _NO_DELIMITER, 0.0
    for delimiter in DELIMITERS:
        quoted: list[list[str]] = []
        with suppress(csv.Error):
            quoted.extend(_reader(sample, delimiter))
        plain = [line.split(delimiter) for line in sample]
        for rows in [quoted, plain] if delimiter == "\t" else [quoted]:
            widths = Counter(len(cells) for cells in rows if len(cells) > 1)
            fit = max(widths.values(), default=0) / max(len(rows), min(len(sample), 2), 1)
            if fit > most and not _is_prose(rows, sample, delimiter):
                best, most = delimiter, fit
    return best


def _is_spaced(sample: list[str], path: Path) -> bool:
    """Returns whether spaces separate the columns of a table, and not the words of a text."""
    lines = (line.strip() for line in sample if not line.startswith("#"))
    try:
        first, *rows = _reader(lines, " ")
    except (csv.Error, ValueError):
        return False
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    if width < 2 or count < 0.9 * len(rows) or len(first) < max(2, width - 1):
        return False
    cells = list(chain(*rows))
    coded = sum(cell.lower() in GAPS or any(map(str.isdigit, cell)) for cell in cells)
    named = (
        not any(map(looks_numeric, first)) and names_numbers(first, rows) and len(first) == width
    )
    quoted = '" "' in sample[0]
    return 2 * coded > len(cells) or named or quoted or path.suffix.lower() in (".data", ".dat")


def _is_prose(rows: list[list[str]], sample: list[str], delimiter: str) -> bool:
    """Returns whether the delimiter is only punctuation in a single column of text."""
    first = next(index for index, cells in enumerate(rows) if len(cells) > 1)
    names_needed = 2 if delimiter + " " in sample[first] else 1  # for that row to be a header
    if sum(map(is_known_name, rows[first])) >= names_needed:
        return False
    cut = [cells for cells in rows[first:] if len(cells) > 1]
    few = len(cut) < max(first, 0.8 * (len(rows) - first) - 1)  # allows a title and a footnote
    if few or any(map(is_known_name, chain(*rows[:first]))):
        return True
    unquoted = re.sub('"[^"]*"', '"', "".join(sample))
    unquoted = re.sub(r"(?<=\d),(?=\d{3} )", "", unquoted)  # as in 1,000 times
    if delimiter == "\t" or 2 * unquoted.count(delimiter + " ") < unquoted.count(delimiter):
        return False
    # A space follows most delimiters, as in prose. It is still a table, typed by hand, if its
    # first or last column has numbers or repeated words.
    ends = [[cells[end].strip() for cells in cut[1:]] for end in (0, -1)]
    return not any(
        end and (all(map(looks_numeric, end)) or 2 * len(set(end)) <= len(end) > 0.8 * len(rows))
        for end in ends
    )
