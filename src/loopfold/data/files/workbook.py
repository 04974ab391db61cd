"""The cells of an xlsx, xls or ods workbook, as text."""

import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path

from python_calamine import CalamineWorkbook, SheetVisibleEnum

from loopfold.data.files.grid import Line
from loopfold.data.files.records import as_text
from loopfold.errors import LoopfoldError, first_line, require

log = logging.getLogger(__name__)

WORKBOOK_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # xlsx and ods are zip files, and xls is OLE
MAX_UNPACKED_BYTES = 2 << 30


class Workbook:
    """The rows of the first visible sheet that has anything in it."""

    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                parts = zipfile.ZipFile(file).infolist() if zipfile.is_zipfile(file) else []
                size = sum(part.file_size for part in parts)
                require(size <= MAX_UNPACKED_BYTES, "unpacked, it has over 2 GiB")
                file.seek(0)
                book = CalamineWorkbook.from_filelike(file)  # by content, not by the file's name
            names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            sheets = map(book.get_sheet_by_name, names)
            filled = (s for s in sheets if any(row.count("") < len(row) for row in s.iter_rows()))
            first, second = next(filled, None), next(filled, None)
        except Exception as error:  # a damaged zip file can raise anything
            raise LoopfoldError(
                f"cannot read {path} as an xlsx workbook, or as xls or ods ({first_line(error)}); "
                "save it as xlsx without a password, or as CSV"
            ) from None
        if first is None:
            raise LoopfoldError(f"{path} is empty; give a file with rows in it")
        if second is not None:
            log.warning("%s has several sheets, and only %r is read.", path, first.name)
        self.sheet = first

    def __iter__(self) -> Iterator[Line]:
        _, left = self.sheet.start or (0, 0)  # calamine leaves out the empty columns at the left
        for number, row in enumerate(self.sheet.iter_rows(), 1):
            is_blank = row.count("") == len(row)
            yield number, [] if is_blank else [""] * left + list(map(_cell, row))


def _cell(value: object) -> str:
    """A workbook stores whole numbers as floats."""
    return as_text(value).removesuffix(".0") if isinstance(value, float) else as_text(value)
