"""The formulas of an xlsx sheet that were never calculated. calamine reads them as empty."""

import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

_BOOK, _LINKS = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"


def uncalculated(path: Path, sheet: str) -> list[str]:
    """Their cells, such as C2. openpyxl stores no result for a formula, and XlsxWriter stores 0."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as book:
        part = _part(book, sheet) if {_BOOK, _LINKS} <= set(book.namelist()) else None
        results = _results(book, part) if part else {}
        if set(results.values()) == {"0"} and b'fullCalcOnLoad="1"' in book.read(_BOOK):
            return list(results)
    return [cell for cell, result in results.items() if result is None]


def position(cell: str) -> tuple[int, int]:
    """The row of a cell such as C2, from 1, and its column, from 0."""
    column = 0
    for letter in re.findall("[A-Z]", cell):
        column = 26 * column + ord(letter) - ord("A") + 1
    return int(re.sub(r"\D", "", cell)), column - 1


def _part(book: zipfile.ZipFile, sheet: str) -> str | None:
    """The name of the sheet's file in the archive."""
    sheets = ElementTree.fromstring(book.read(_BOOK)).iterfind(".//{*}sheet")
    entry = next(entry for entry in sheets if entry.get("name") == sheet)
    link = next(value for key, value in entry.items() if key.endswith("}id"))
    targets = {e.get("Id"): e.get("Target", "") for e in ElementTree.fromstring(book.read(_LINKS))}
    part = "xl/" + targets[link].removeprefix("/").removeprefix("xl/")
    return part if part in book.namelist() else None


def _letters(column: int) -> str:
    return (_letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)


def _results(book: zipfile.ZipFile, part: str) -> dict[str, str | None]:
    """The stored result of each formula, by its cell."""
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
