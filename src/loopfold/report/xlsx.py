"""Rows as an xlsx workbook, within what Excel can hold."""

import io
import math
import re
from contextlib import suppress
from datetime import date
from pathlib import Path

from loopfold.errors import LoopfoldError, require

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1 << 20, 1 << 14, (1 << 15) - 1

# A workbook spells what XML forbids as _x001B_, and so must spell out the _ of such a text too.
_UNWRITABLE = re.compile(
    "[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)"
)

Cell = str | int | float | date


class Numeral(str):
    """A number that a text file gets as it is spelled, and a workbook as a number."""


class WorkbookWriter:
    """Rows wait in a temporary file until `save`. `name` is the workbook's name in messages."""

    def __init__(self, name: Path) -> None:
        from openpyxl import Workbook  # slow to import

        self.name, self.rows = name, 0
        self.book = Workbook(write_only=True)
        self.sheet = self.book.create_sheet("predictions")
        self.sheet.freeze_panes = "A2"

    def append(self, cells: list[Cell]) -> None:
        self.rows += 1
        require_shape(self.name, self.rows, len(cells))
        self.sheet.append(list(map(self._stored, escaped(self.name, self.rows, cells))))

    def _stored(self, value: Cell) -> object:
        from openpyxl.cell import WriteOnlyCell

        number = float(value) if isinstance(value, Numeral) else value
        if isinstance(number, date) or (not isinstance(number, str) and math.isfinite(number)):
            return number
        cell = WriteOnlyCell(self.sheet, str(value))
        cell.data_type = "s"  # or openpyxl takes =A1 for a formula, and #N/A for an error
        return None if value == "" else cell

    def save(self, path: Path) -> None:
        packed = io.BytesIO()  # a zip file that meets a full disk complains again when collected
        self.book.save(packed)
        path.write_bytes(packed.getbuffer())

    def close(self) -> None:
        with suppress(Exception):  # it is saved already, or the first error is the one to report
            self.sheet.close()


def require_shape(name: Path, rows: int, columns: int = 1) -> None:
    for what, size, most in ("rows", rows, MAX_ROWS), ("columns", columns, MAX_COLUMNS):
        require(
            size <= most,
            f"{name} would have {size:,} {what}, and a workbook holds {most:,}; write a .csv file",
        )


def escaped(name: Path, row: int, cells: list[Cell]) -> list[Cell]:
    """Refuses a text that is too long, which openpyxl would cut without a word."""
    cells = list(cells)
    for index, cell in enumerate(cells):
        if isinstance(cell, str) and not isinstance(cell, Numeral):
            cells[index] = text = _UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", cell)
            if (length := len(text.encode("utf-16-le")) // 2) > MAX_CHARACTERS:
                raise LoopfoldError(
                    f"{name}, row {row}, column {index + 1} would have {length:,} characters, and "
                    f"a workbook's cell holds {MAX_CHARACTERS:,}; write a .csv file"
                )
    return cells
