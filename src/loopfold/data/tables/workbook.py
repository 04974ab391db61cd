"""Reads the cells of one sheet of an xlsx, xls or ods workbook. The sheet is held in memory."""

from __future__ import annotations

import logging
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

import lazy_loader

from loopfold.data.sources import open_bytes
from loopfold.data.tables.cells import StoredNumber, as_cell
from loopfold.data.tables.grid import Line
from loopfold.errors import LoopfoldError, first_line, require, suggest

if TYPE_CHECKING:
    import python_calamine as calamine
else:  # a service that runs an int8 graph does without it
    calamine = lazy_loader.load("python_calamine")

log = logging.getLogger(__name__)

_BOOK, _LINKS = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"

MAX_UNPACKED_BYTES = 2 << 30

Merge = tuple[tuple[int, int], tuple[int, int]]  # the row and column of its first and last cell

_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # xlsx and ods are zip files, and xls is OLE
_TOO_FAR = re.compile("number overflow|limit exceeded")  # in calamine's words
_TOO_LARGE = (
    "a sheet may span 1,048,576 rows and 100 million cells; delete any stray cell far from "
    "the table, or save the table as CSV"
)


def is_workbook(path: Path) -> bool:
    """Returns whether the file begins as an xlsx, xls or ods file does."""
    with open_bytes(path) as file:
        return file.read(4) in _MAGIC


def has_sheet(path: Path, name: str) -> bool:
    """Returns whether the file is a workbook with a sheet of this name, in any case."""
    if not (path.is_file() and is_workbook(path)):
        return False
    with _opened(path) as book:
        return name.casefold() in map(str.casefold, book.sheet_names)


class Workbook:
    """The rows of the named sheet, or else of the first visible one that has anything in it."""

    unit = "row"

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = path
        with _opened(path) as book:
            names = _sheet_names(book, name, path)
            sheets = (_sheet(book, own) for own in names)
            first = next((loaded for loaded in sheets if _is_filled(loaded[0])), None)
            if first is None:
                what = f"{path}, sheet {name!r}" if name else path
                raise LoopfoldError(f"{what} is empty; give one with rows in it")
            self.sheet, self.merges = first
            later = names[names.index(self.sheet.name) + 1 :]
            # Listed from the second filled sheet on, so that the rest need not be loaded.
            self.others = list(dropwhile(lambda n: not _is_filled(_sheet(book, n)[0]), later))
            self.uncalculated = _uncalculated(path, self.sheet.name)
        if self.others:
            log.warning("%s: %s.", path, self.choice)

    @property
    def choice(self) -> str:
        """A clause for messages, which says which sheet is read and which are not."""
        others = ", ".join(map(repr, self.others))
        return f"of its sheets, only {self.sheet.name!r} is read, and not {others:.300}"

    def warn_of_merges(self, start: int, end: int) -> None:
        """Warns if merged cells in the rows `start` to `end` leave some of their cells empty."""
        for (top, left), (_, right) in self.merges or ():
            if left < right and start <= top + 1 <= end:
                log.warning("%s, row %d: merged columns fill only the first.", self.path, top + 1)
                return
        if self.merges is None and _ods_merges_rows(self.path):
            log.warning(
                "%s has merged rows, which fill only the first; save it as xlsx.", self.path
            )

    def __iter__(self) -> Iterator[Line]:
        """Yields each row's number and cells. A cell that is merged down repeats in each row."""
        _, margin = self.sheet.start or (0, 0)  # calamine leaves out the empty columns at the left
        continued: dict[int, list[int]] = {}  # for a row, the columns that repeat the row above
        for (top, left), (bottom, _) in self.merges or ():
            for index in range(top + 1, min(bottom, self.sheet.total_height) + 1):
                continued.setdefault(index, []).append(left)
        cells: list[str] = []
        for index, row in enumerate(self.sheet.iter_rows()):
            if row.count("") == len(row):
                yield index + 1, []
                cells = cells if index in continued else []
                continue
            above, cells = cells, [""] * margin + list(map(_cell, row))
            if self.uncalculated:  # some programs store a 0 for them
                cells = [
                    "" if (index + 1, at) in self.uncalculated else c for at, c in enumerate(cells)
                ]
            for column in continued.get(index, ()):
                cells[column : column + 1] = above[column : column + 1] or [""]
            yield index + 1, cells


@contextmanager
def _opened(path: Path) -> Iterator[calamine.CalamineWorkbook]:
    try:
        with path.open("rb") as file:
            parts = zipfile.ZipFile(file).infolist() if zipfile.is_zipfile(file) else []
            size = sum(part.file_size for part in parts)
            require(size <= MAX_UNPACKED_BYTES, f"{path} has over 2 GiB unpacked; save it as CSV")
            file.seek(0)
            # The format is told by the content, not by the file's name.
            yield calamine.CalamineWorkbook.from_filelike(file)
    except LoopfoldError:
        raise
    except Exception as error:  # a damaged zip file can raise anything
        require(not _TOO_FAR.search(str(error)), f"{path}: {_TOO_LARGE}")
        raise LoopfoldError(
            f"cannot read {path} as an xlsx workbook, or as xls or ods ({first_line(error)}); "
            "save it as xlsx without a password, or as CSV"
        ) from None


def _sheet_names(book: calamine.CalamineWorkbook, name: str | None, path: Path) -> list[str]:
    if name is None:
        return [
            s.name for s in book.sheets_metadata if s.visible == calamine.SheetVisibleEnum.Visible
        ]
    names = [own for own in book.sheet_names if own.casefold() == name.casefold()]
    require(names, f"{path} has no sheet {name!r}; {suggest(name, book.sheet_names):.400}")
    return names


def _sheet(
    book: calamine.CalamineWorkbook, name: str
) -> tuple[calamine.CalamineSheet, list[Merge] | None]:
    """Loads a sheet and its merged cells, which calamine cannot give for an ods file."""
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    except calamine.MergedCellsNotSupported:
        return book.get_sheet_by_name(name, load_merged_cells=False), None
    return sheet, sheet.merged_cell_ranges


def _is_filled(sheet: calamine.CalamineSheet) -> bool:
    return any(row.count("") < len(row) for row in sheet.iter_rows())


def _ods_merges_rows(path: Path) -> bool:
    with zipfile.ZipFile(path) as book:
        content = book.read("content.xml") if "content.xml" in book.namelist() else b""
    return bool(re.search(rb'number-rows-spanned="(?!1")', content))


def _cell(value: object) -> str:
    """Does what `as_cell` does, but drops the ".0" of the floats that stand for whole numbers."""
    if isinstance(value, float):
        return StoredNumber.of(str(value).removesuffix(".0"), value)
    return as_cell(value)


def _uncalculated(path: Path, sheet: str) -> dict[tuple[int, int], str]:
    """Finds the formulas of an xlsx sheet that were never calculated, which calamine reads as "".

    Returns each one's cell, such as C2, by its row from 1 and its column from 0. openpyxl stores
    no result for a formula, and XlsxWriter stores 0.
    """
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as book:
        part = _part(book, sheet) if {_BOOK, _LINKS} <= set(book.namelist()) else None
        results = _results(book, part) if part else {}
        are_zeros = set(results.values()) == {"0"} and b'fullCalcOnLoad="1"' in book.read(_BOOK)
    return {_position(cell): cell for cell, own in results.items() if are_zeros or own is None}


def _position(cell: str) -> tuple[int, int]:
    from openpyxl.utils import coordinate_to_tuple  # slow to import

    row, column = coordinate_to_tuple(cell)
    return row, column - 1


def _part(book: zipfile.ZipFile, sheet: str) -> str | None:
    """Returns the name of the sheet's file in the archive."""
    sheets = ElementTree.fromstring(book.read(_BOOK)).iterfind(".//{*}sheet")
    entry = next(entry for entry in sheets if entry.get("name") == sheet)
    link = next(value for key, value in entry.items() if key.endswith("}id"))
    targets = {e.get("Id"): e.get("Target", "") for e in ElementTree.fromstring(book.read(_LINKS))}
    part = "xl/" + targets[link].removeprefix("/").removeprefix("xl/")
    return part if part in book.namelist() else None


def _letters(column: int) -> str:
    return (_letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)


def _results(book: zipfile.ZipFile, part: str) -> dict[str, str | None]:
    """Returns the stored result of each formula, by its cell."""
    results: dict[str, str | None] = {}
    with book.open(part) as file:
        number = 0
        for _, row in ElementTree.iterparse(file):
            if row.tag.endswith("}row"):
                number = int(row.get("r", number + 1))
                for cell in row.iterfind("*/{*}f/.."):
                    result = cell.findtext("{*}v")
                    is_empty_text = result == "" and cell.get("t") == "str"
                    name = cell.get("r") or f"{_letters(list(row).index(cell))}{number}"
                    results[name] = result if result or is_empty_text else None
                row.clear()
    return results
