"""The cells of delimited text, whichever program or person wrote it."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from loopfold.data.files.grid import SNIFFED_ROWS, Line, has_known_name
from loopfold.data.files.numbers import looks_numeric
from loopfold.errors import LoopfoldError

DELIMITERS = "\t;,|"  # of two that fit equally, the first wins, since commas also stand in numbers
MAX_LINE = 1 << 24  # characters, and so many in a quoted cell too

_QUOTED = re.compile(r'\s*"[^"]*(""[^"]*)*"\s*')
_HINT = re.compile(r'"?sep=(.)"?\n')  # Excel's
_NO_DELIMITER = "\x1f"

Lines = Callable[[], Iterator[str]]  # reads the file from its beginning


class Delimited:
    def __init__(self, lines: Lines, path: Path) -> None:
        self.lines, self.path = lines, path
        csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
        sample = list(islice(filter(str.strip, lines()), SNIFFED_ROWS))
        hint = _HINT.fullmatch(sample[0]) if sample else None
        self.skipped = int(bool(hint))
        self.delimiter = hint[1] if hint else _delimiter(sample)
        self.escape = _escape(lines, self.delimiter)
        self.quoted = bool(self.escape) or self._is_quoted(sample[self.skipped :])

    def __iter__(self) -> Iterator[Line]:
        """A blank line has no cells."""
        lines = islice(self.lines(), self.skipped, None)
        if self.quoted:
            rows = self._quoted_rows(lines)
        else:
            rows = enumerate(line.split(self.delimiter) * bool(line.strip()) for line in lines)
        for index, cells in rows:
            if not (len(cells) == 1 and re.fullmatch(r"```\w*\s*", cells[0])):
                yield index + 1 + self.skipped, cells

    def _quoted_rows(self, lines: Iterable[str]) -> Iterator[Line]:
        record: list[str] = []

        def noted() -> Iterator[str]:
            for line in lines:
                record.append(line)
                yield line

        index = 0
        try:
            for cells in _reader(noted(), self.delimiter, escapechar=self.escape):
                if len(record) > 1:  # only a well-formed cell may run on, or rows could be merged
                    next(_reader(record, self.delimiter, strict=True, escapechar=self.escape))
                yield index, cells if "".join(record).strip() else []
                index += len(record)
                record.clear()
        except csv.Error:
            raise LoopfoldError(
                f"{self.path}, line {index + 1 + self.skipped}: a quotation mark opens a cell and "
                "is not closed; close it, and double any inside the cell"
            ) from None

    def _is_quoted(self, sample: list[str]) -> bool:
        """No if some marks cannot be quoting, and the lines have their cells without them."""
        single = self.delimiter == _NO_DELIMITER
        if single and ".txt" in map(str.lower, self.path.suffixes):
            return False
        # Two bare marks can pass for a quoted cell, but only with tabs are bare marks usual.
        if self.delimiter != "\t" and _is_well_formed(self.lines(), self.delimiter):
            return True
        counts = Counter(line.count(self.delimiter) for line in sample)
        usual = max(counts, key=lambda count: counts[count] * bool(count), default=0)
        bare = needed = 0  # lines whose marks cannot be quoting, and lines that need them to be
        for line in islice(self.lines(), self.skipped, None):
            if '"' in line:
                cells = line.split(self.delimiter)
                if len(cells) <= usual or "".join(cells[usual + 1 :]).strip():
                    needed += 1
                else:
                    bare += any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells)
        return needed >= bare or (needed > 0 and self.delimiter != "\t")


def _reader(lines: Iterable[str], delimiter: str, **dialect: Any) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)


def _escape(lines: Lines, delimiter: str) -> str | None:
    """A backslash, if the file writes its quotation marks behind one, as databases do."""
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
    """The one that cuts the most rows into the same number of cells, if they are cells at all."""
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


def _is_prose(rows: list[list[str]], sample: list[str], delimiter: str) -> bool:
    """Whether the delimiter is only punctuation in a single column of text."""
    first = next(index for index, cells in enumerate(rows) if len(cells) > 1)
    if sum(has_known_name([cell]) for cell in rows[first]) > (delimiter + " " in sample[first]):
        return False
    cut = [cells for cells in rows[first:] if len(cells) > 1]
    few = len(cut) < max(first, 0.8 * (len(rows) - first) - 1)  # beside a title and a footnote
    if few or has_known_name(list(chain(*rows[:first]))):
        return True
    unquoted = re.sub('"[^"]*"', '"', "".join(sample))
    unquoted = re.sub(r"(?<=\d),(?=\d{3} )", "", unquoted)  # as in 1,000 times
    if delimiter == "\t" or 2 * unquoted.count(delimiter + " ") < unquoted.count(delimiter):
        return False
    # Typed by hand, a table has numbers or repeated words at one end of its rows.
    ends = [[cells[end].strip() for cells in cut[1:]] for end in (0, -1)]
    return not any(
        end and (all(map(looks_numeric, end)) or 2 * len(set(end)) <= len(end) > 0.8 * len(rows))
        for end in ends
    )
