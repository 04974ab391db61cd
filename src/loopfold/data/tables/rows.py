"""Reads the rows of any table: CSV, TSV, workbooks, JSON, Parquet, CoNLL and SQuAD."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any, NamedTuple

from loopfold.data.in_memory import holds_rows, plain_value
from loopfold.data.sources import find_files, is_parquet, open_text
from loopfold.data.tables.cells import as_cell, as_text
from loopfold.data.tables.conll import conll_records, is_conll
from loopfold.data.tables.delimited import MAX_LINE, Delimited
from loopfold.data.tables.grid import SNIFFED_ROWS, CellGrid, Hints, begins_with_units, footer
from loopfold.data.tables.records import (
    JSON_NAME,
    Records,
    in_memory_rows,
    json_rows,
    parquet_records,
    stored_categories,
)
from loopfold.data.tables.symbols import is_foreign, is_scan, scan_records
from loopfold.data.tables.workbook import Workbook, is_workbook
from loopfold.errors import LoopfoldError, require

log = logging.getLogger(__name__)

MAX_COLUMNS = 1 << 14
MAX_NESTING = 32
MAX_TABLE_CELLS = 1 << 26  # of a table that is held in memory


class Row(NamedTuple):
    """One row of a file, with its place there for messages."""

    place: str  # such as "line 12"
    cells: list[Any]  # text, or lists and dicts of it


class RowFile:
    """A file's rows. The whole file is checked when it is opened, and streamed on each pass.

    `header` says whether the first row names the columns, `encoding` is that of a text file, and
    `sheet` names a workbook's sheet. Each is detected if it is None. A caller that gives `hints`
    must also call `require_calculated` on the columns that it needs.
    """

    def __init__(
        self,
        path: Path,
        header: bool | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        hints: Hints | None = None,
    ) -> None:
        require(not path.is_dir(), f"{path} is a folder; name a file in it")
        self.path = path = find_files([path])[0]
        book = Workbook(path, sheet) if is_workbook(path) else None
        require(book or sheet is None, f"{path} is not a workbook, so it has no --sheet")
        # This ends an error's message, since the table may be on another sheet.
        self.sheet_hint = f" ({book.choice}; table takes --sheet)" if book and book.others else ""
        known = hints or Hints()
        try:
            lines = book or _detect_format(path, encoding, known)
            source = lines if isinstance(lines, _Fields) else CellGrid(lines, path, header, known)
            require(source.count, f"{path} has a header but no rows")
        except LoopfoldError as error:
            _refuse_formulas(path, book.uncalculated.values() if book else ())
            raise LoopfoldError(f"{error}{self.sheet_hint}") from None
        self.names: list[str] = source.names
        require(len(self.names) <= MAX_COLUMNS, f"{path} has over {MAX_COLUMNS:,} columns")
        # It is None for the formats that store each cell's type.
        self.delimiter = lines.delimiter if isinstance(lines, Delimited) else None
        kept, left_out = _without_margins(source, path, known)
        self._rows: Callable[[], Records] = lambda: islice(source, kept.start, kept.stop)
        self.count = len(kept)
        self._uncalculated: dict[int, str] = {}  # each column's first formula without a result
        if book and isinstance(source, CellGrid):
            book.warn_of_merges(source.start, source.start + kept.stop - 1)
            for (row, column), cell in book.uncalculated.items():
                if row >= source.top and f"row {row}" not in left_out:
                    if column in source.kept:
                        self._uncalculated.setdefault(source.kept.index(column), cell)
                    elif not source.header:  # the column is lost, so no one can ask for it
                        _refuse_formulas(path, [cell])
        if hints is None:
            self.require_calculated(range(len(self.names)))

    def require_calculated(self, columns: Iterable[int | None]) -> None:
        """Refuses a formula in one of these columns whose result the workbook does not store."""
        needed = set(columns)
        _refuse_formulas(self.path, (c for at, c in self._uncalculated.items() if at in needed))

    @classmethod
    def of(cls, source: str, names: list[str], rows: list[list[Any]]) -> "RowFile":
        """Wraps rows of Python values, without a file. Messages give `source` and an index."""
        rows = [_as_cells(plain_value(cells), source) for cells in rows]
        file = cls.__new__(cls)
        file.path, file.names, file.count = Path(source), names, len(rows)
        file.sheet_hint, file.delimiter, file._uncalculated = "", None, {}
        file._rows = lambda: ((f"index {number}", cells) for number, cells in enumerate(rows))
        return file

    def __iter__(self) -> Iterator[Row]:
        return map(Row._make, self._rows())

    def grouped(self, key: int) -> "RowFile":
        """Joins each run of rows in which column `key` repeats or is empty into a row of lists."""

        def groups() -> Records:
            run: list[Row] = []
            for row in chain(self, [None]):
                if run and (row is None or row.cells[key] not in ("", run[0].cells[key])):
                    columns = zip(*(member.cells for member in run), strict=True)
                    yield (
                        run[0].place,
                        [c[0] if i == key else list(c) for i, c in enumerate(columns)],
                    )
                    run = []
                run += [row] if row else []

        return self._with_rows(self.names, groups)

    def rewritten(self, names: list[str], cells: Callable[[Row], list[Any] | None]) -> "RowFile":
        """Returns a view with `cells(row)` for each row, less the rows for which that is None."""

        def rows() -> Records:
            return ((row.place, new) for row in self if (new := cells(row)) is not None)

        return self._with_rows(names, rows)

    def _with_rows(self, names: list[str], rows: Callable[[], Records]) -> "RowFile":
        file = copy(self)
        file.names, file._rows, file.count = names, rows, sum(1 for _ in rows())
        return file

    def place(self, row: Row, column: int) -> str:
        """Names a cell in a message."""
        return f"{self.path}, {row.place}, column {self.names[column]!r}"


class CellTable:
    """A whole file in memory, as columns of text."""

    def __init__(self, file: RowFile) -> None:
        require(
            file.count * len(file.names) <= MAX_TABLE_CELLS,
            f"{file.path} has over {MAX_TABLE_CELLS:,} cells; use a sample of it",
        )
        self.path, self.names, self.delimiter = file.path, file.names, file.delimiter
        self.sheet_hint, self.require_calculated = file.sheet_hint, file.require_calculated
        self.places, rows = zip(*file, strict=True)
        self.columns = [tuple(map(_flat, column)) for column in zip(*rows, strict=True)]
        self.categories = stored_categories(file.path)

    def place(self, column: int, row: int) -> str:
        """Names a cell in a message."""
        return f"{self.path}, {self.places[row]}, column {self.names[column]!r}"


def read_table(
    path: Path,
    encoding: str | None = None,
    header: bool | None = None,
    sheet: str | None = None,
    hints: Hints | None = None,
) -> CellTable:
    """Reads a whole file by columns. The arguments are those of `RowFile`."""
    return CellTable(RowFile(path, header, encoding, sheet, hints))


def _flat(cell: Any) -> str:
    return cell if isinstance(cell, str) else str(cell)


def _refuse_formulas(path: Path, cells: Iterable[str]) -> None:
    for cell in cells:
        raise LoopfoldError(
            f"{path}: the formula in {cell} has no stored result; open the file in a spreadsheet "
            "program, and save it"
        )


def _without_margins(
    source: "CellGrid | _Fields", path: Path, hints: Hints
) -> tuple[range, set[str]]:
    """Returns the rows that are data, and the places of any units, totals and notes."""
    if source.count < 3 or len(source.names) < 2 or holds_rows(path):
        return range(source.count), set()
    first, last = list(islice(source, 20)), source.last_rows()
    has_units = begins_with_units([list(map(_flat, cells)) for _, cells in first])
    below = footer(
        [list(map(_flat, cells)) for _, cells in last],
        lambda: (list(map(_flat, cells)) for _, cells in source),
        source.count,
        hints.asked,
    )
    if hints.symbols:  # a maze may begin as a note does
        are_dashes = all(cell in ("", "-") for cell in first[0][1])
        has_units = has_units and (are_dashes or _is_foreign_row(first[0], first[1:]))
        if below and not _is_foreign_row(last[-len(below)], last[: -len(below)]):
            below = []
    margins = [(first[0], "units")] if has_units else []
    margins += zip(last[len(last) - len(below) :], below, strict=True)
    for (place, _), what in margins:
        log.info("%s, %s holds %s, and is left out.", path, place, what)
    return range(int(has_units), source.count - len(below)), {place for (place, _), _ in margins}


def _is_foreign_row(row: tuple[str, list[Any]], others: list[tuple[str, list[Any]]]) -> bool:
    return is_foreign(map(_flat, row[1]), (map(_flat, cells) for _, cells in others))


def _detect_format(path: Path, encoding: str | None, hints: Hints) -> "Delimited | _Fields":
    """Returns the reader for any file but a workbook."""
    if holds_rows(path):
        return _Fields(partial(in_memory_rows, path), path)
    if is_parquet(path):
        return _Fields(partial(parquet_records, path), path)
    with open_text(path, encoding) as text:
        beginning = "".join(text.read(200).split())
        encoding = text.encoding  # so that no later pass detects it again
    if JSON_NAME.search(path.name) or beginning.startswith(('{"', '[{"')):
        return _Fields(partial(json_rows, path, encoding, hints.symbols), path)
    lines = partial(_lines, path, encoding)
    sample = list(islice(lines(), SNIFFED_ROWS))
    if hints.symbols and is_scan(sample):
        return _Fields(partial(scan_records, lines, path), path)
    # Symbols may look like tags, so only blank lines between sentences or its name show CoNLL.
    is_unbroken = hints.symbols and "\n\n" not in "".join(sample).strip()
    if is_conll(path, [] if is_unbroken else sample):
        return _Fields(partial(conll_records, lines, path), path)
    return Delimited(lines, path, hints)


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise LoopfoldError(f"{path}, line {number} has over {MAX_LINE:,} characters")
            yield line.rstrip("\x1a")  # the end-of-file mark of DOS


class _Fields:
    """Presents records as rows, with a column for every key that any of them has."""

    def __init__(self, records: Callable[[], Records], path: Path) -> None:
        self.records, self.path = records, path
        names: dict[str, None] = {}
        self.count, self._last = 0, deque[tuple[str, Any]](maxlen=SNIFFED_ROWS)
        for place, record in records():
            self.count += 1
            self._last.append((place, record))
            names.update(dict.fromkeys(record))
            require(len(names) <= MAX_COLUMNS, f"{path} has over {MAX_COLUMNS:,} columns")
        require(self.count, f"{path} is empty; give a file with rows in it")
        self.keys = list(names)
        self.names = [as_text(key).strip() for key in names]

    def __iter__(self) -> Iterator[tuple[str, list[Any]]]:
        return starmap(self._row, self.records())

    def last_rows(self) -> list[tuple[str, list[Any]]]:
        return list(starmap(self._row, self._last))

    def _row(self, place: str, record: dict[str, Any]) -> tuple[str, list[Any]]:
        return place, _as_cells(map(record.get, self.keys), f"{self.path}, {place}")


def _as_cells(values: Iterable[Any], where: str, depth: int = 1) -> list[Any]:
    """Converts typed values to text, also within lists and dicts."""
    if depth > 1 and isinstance(values, list) and set(map(type, values)) == {int}:  # for speed
        return list(map(str, values))
    cells: list[Any] = []
    for value in values:
        if not isinstance(value, dict | list | tuple):
            cells.append(as_cell(value) if depth == 1 else as_text(value))
            continue
        require(depth < MAX_NESTING, f"{where} is nested over {MAX_NESTING} deep")
        parts = _as_cells(value.values() if isinstance(value, dict) else value, where, depth + 1)
        cells.append(dict(zip(value, parts, strict=True)) if isinstance(value, dict) else parts)
    return cells
