"""Splits delimited text into cells, whichever program or person wrote it.

CleverCSV and DuckDB's sniffer are not used. Both cut a single column of prose at its commas, and
CleverCSV takes the bare quotation marks of GLUE's files for quoting.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, starmap, tee
from pathlib import Path
from typing import Any

from loopfold.data.tables.cells import GAPS, looks_numeric
from loopfold.data.tables.grid import SNIFFED_ROWS, Hints, Line
from loopfold.data.tables.names import is_header, is_known_name, names_numbers
from loopfold.data.tables.symbols import find_header
from loopfold.errors import LoopfoldError

DELIMITERS = "\t;,|"  # in a tie the first wins, since commas also occur in numbers
MAX_LINE = 1 << 24  # characters, in a line or in a quoted cell
ROW_NAMES = "row index"
GOOD_FIT = 0.9  # the share of rows with one width; titles and notes may have another

_QUOTED = re.compile(r'\s*"[^"]*(""[^"]*)*"\s*')
_HINT = re.compile(r'"?sep=(.)"?\n')  # names the delimiter for Excel
_CODE_FENCE = re.compile(r"```\w*\s*")
_NO_DELIMITER = "\x1f"
_HELD_SPACE = "\ud800"  # stands for a space that the parser would skip; no decoded text has it

ReadLines = Callable[[], Iterator[str]]  # reads the file from its beginning


class Delimited:
    """The lines of a text file as cells, once its delimiter and its quoting are detected."""

    unit = "line"

    def __init__(self, lines: ReadLines, path: Path, hints: Hints) -> None:
        self.lines, self.path, self.symbols = lines, path, hints.symbols
        csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
        sample = list(islice(filter(str.strip, lines()), SNIFFED_ROWS))
        hint = _HINT.fullmatch(sample[0]) if sample else None
        self.skipped = 1 if hint else 0
        if hints.symbols and not hint:
            self.delimiter = _delimiter_of_symbols(lines, sample, path, hints)
        else:
            self.delimiter = hint[1] if hint else _delimiter(sample)
            if self.delimiter == _NO_DELIMITER and _is_spaced(sample, path):
                self.delimiter = " "
        self.escape = _escape(lines, self.delimiter)
        self.quoted = bool(self.escape) or self._is_quoted(sample[self.skipped :])
        self.keeps_spaces = hints.symbols and self.delimiter != " "
        self.is_padded = self.keeps_spaces and self._is_padded()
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

    def _is_padded(self) -> bool:
        """Returns whether a space follows every delimiter, as people type it, and so is no cell.

        If every row begins with a space too, it is rather a corner that all mazes leave open.
        """
        rows = [cells for _, cells in islice(self._split(), SNIFFED_ROWS) if len(cells) > 1]
        later = [cell for cells in rows for cell in cells[1:] if cell]
        is_spaced = all(cell[0] == _HELD_SPACE or self.delimiter in cell for cell in later)
        return is_spaced and not all(cells[0].startswith(_HELD_SPACE) for cells in rows)

    def _parsed(self) -> Iterator[Line]:
        return starmap(self._with_spaces, self._split()) if self.keeps_spaces else self._split()

    def _with_spaces(self, number: int, cells: list[str]) -> Line:
        if self.is_padded:
            cells[1:] = [cell.removeprefix(_HELD_SPACE) for cell in cells[1:]]
        return number, [cell.replace(_HELD_SPACE, " ") for cell in cells]

    def _held(self, lines: Iterator[str]) -> Iterator[str]:
        """Hides the space that begins a cell from the parser, unless it leads to a quoted cell."""
        spaced, held = self.delimiter + " ", self.delimiter + _HELD_SPACE
        start = re.compile(f'(?<![^{re.escape(self.delimiter)}]) (?! *")')
        for line in lines:
            if self.quoted and '"' in line:
                yield start.sub(_HELD_SPACE, line)
            else:
                yield (_HELD_SPACE + line[1:] if line[:1] == " " else line).replace(spaced, held)

    def _split(self) -> Iterator[Line]:
        lines, copy = tee(islice(self.lines(), self.skipped, None))
        lines = self._held(lines) if self.keeps_spaces else lines
        comment = "# " if self.symbols else "#"
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = _reader(lines, self.delimiter, quoting=quoting, escapechar=self.escape)
        number = 1 + self.skipped
        try:
            for cells in reader:
                record = list(islice(copy, 1 + self.skipped + reader.line_num - number))
                if len(record) > 1:  # only a well-formed cell may span lines, or rows could merge
                    next(_reader(record, self.delimiter, strict=True, escapechar=self.escape))
                is_comment = self.delimiter == " " and record[0].startswith(comment)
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
        has_grids = self.symbols and any(line.count('"') % 2 for line in sample)
        if has_grids and _is_well_formed(self.lines(), self.delimiter):
            return True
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


def _delimiter_of_symbols(lines: ReadLines, sample: list[str], path: Path, hints: Hints) -> str:
    """Returns the delimiter between strings of symbols, in which any other may be a symbol.

    A header shows it best. Without one, prompts that are asked about may well be a single column.
    """
    ranks: dict[str, tuple[float, ...]] = {}
    may_lack_header = not (hints.asked and _count_names([[line] for line in sample], hints))
    for delimiter in DELIMITERS:
        rows, is_well_formed = _first_rows(lines, delimiter)
        if not (widths := Counter(len(cells) for cells in rows if len(cells) > 1)):
            continue
        ((width, count),) = widths.most_common(1)
        fit, is_named = min(count / len(rows), GOOD_FIT), _count_names(rows, hints) > 1
        is_table = may_lack_header and 2 * widths.total() >= len(rows)
        if is_table and hints.asked and delimiter != "\t":
            is_table = fit == GOOD_FIT and not _is_symbol(rows, sample, delimiter)
        if is_named or is_table:
            is_likely = (delimiter != "|", is_well_formed, delimiter == "\t", -width)
            ranks[delimiter] = (is_named, fit, *is_likely)
    if ranks:
        return max(ranks, key=ranks.__getitem__)
    rows, _ = _first_rows(lambda: (line.strip() for line in sample if line[:2] != "# "), " ")
    if not hints.asked and set(map(len, rows)) == {2}:
        return " "
    is_spaced = _is_spaced(sample, path) and ('" "' in sample[0] or _count_names(rows, hints) > 1)
    return " " if is_spaced else _NO_DELIMITER


def _is_symbol(rows: list[list[str]], sample: list[str], delimiter: str) -> bool:
    """Returns whether a delimiter is rather a bar, a word of its own or punctuation in a prompt."""
    text = "".join(sample)
    if delimiter == "|" or text.count(f" {delimiter} ") == text.count(delimiter):
        return True
    is_spaced = text.count(f"{delimiter} ") == text.count(delimiter)
    return is_spaced and not text.startswith(" ") and _is_prose(rows, sample, delimiter)


def _first_rows(lines: ReadLines, delimiter: str) -> tuple[list[list[str]], bool]:
    """Returns the first rows, however many lines each spans, and whether their quoting is sound."""
    for dialect in {"strict": True}, {"strict": True, "escapechar": "\\"}:
        with suppress(csv.Error):
            reader = _reader(filter(str.strip, lines()), delimiter, **dialect)
            return list(islice(reader, SNIFFED_ROWS)), True
    sample = islice(filter(str.strip, lines()), SNIFFED_ROWS)
    return [line.rstrip("\n").split(delimiter) for line in sample], False


def _count_names(rows: list[list[str]], hints: Hints) -> int:
    """Counts the cells of the header, or returns 0 if none is certain."""
    header = find_header(rows, hints.expected) if rows else None
    return len(rows[header.at]) if header and header.is_certain else 0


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
