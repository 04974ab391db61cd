"""The cells of an Excel workbook, as text."""

import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from loopfold.data.files.grid import Line
from loopfold.data.files.records import as_text
from loopfold.errors import LoopfoldError, first_line, require

log = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 2 << 30


class Workbook:
    """Reads the first visible sheet that has anything in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as book:
            sheets = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            filled = [sheet.title for sheet in sheets if any(cells for _, cells in _lines(sheet))]
        require(filled, f"{path} is empty; give a file with rows in it")
        self.title = filled[0]
        if len(filled) > 1:
            log.warning("%s has several sheets, and only %r is read.", path, self.title)

    def __iter__(self) -> Iterator[Line]:
        with self._opened() as book:
            yield from _lines(book[self.title])

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        from openpyxl import load_workbook  # slow to import, and seldom needed

        try:
            with self.path.open("rb") as file:
                size = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
                require(size <= MAX_UNPACKED_BYTES, "unpacked, it has over 2 GiB")
                with warnings.catch_warnings(action="ignore"):  # about styles
                    book = load_workbook(file, read_only=True, data_only=True)
                with closing(book):
                    yield book
        except Exception as error:  # a damaged workbook can raise anything
            raise LoopfoldError(
                f"cannot read {self.path} as an xlsx workbook ({first_line(error)}); save it as CSV"
            ) from None


def _lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # some writers state them wrongly
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [as_text(value) for value in values]
        yield number, cells if any(cells) else []
