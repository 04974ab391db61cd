"""What `table` predicts for new rows, and those rows as it writes them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any

import numpy as np

from loopfold.config.options import Result
from loopfold.data.files.numbers import number
from loopfold.errors import LoopfoldError
from loopfold.progress import progress
from loopfold.report.sheet import opened_sheet
from loopfold.report.xlsx import Numeral
from loopfold.tabular.columns import Column
from loopfold.tabular.estimators import LoopedClassifier
from loopfold.tabular.features import Reading, dialect_for
from loopfold.tabular.table_file import TableFile

ROWS_AT_ONCE = 8192

# Not a code such as 007, and no whole number of over 15 digits, which a spreadsheet would round.
_PLAIN = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_ISO_DATE = re.compile(r"(19(?!00)|2\d)\d\d-\d\d-\d\d( \d\d:\d\d:\d\d)?")  # as a workbook can hold
_THOUSANDS = re.compile(r"(?<=\d)[.\s'’](?=\d{3})")

Answers = dict[str, list[Any]]  # by the name of their column


def predict_rows(estimator: Any, x: Any, every_class: bool, quiet: bool) -> Answers:
    answers: Answers = {}
    with progress("predicting", quiet) as report:
        for first in range(0, len(x), ROWS_AT_ONCE):
            for name, values in _answer(estimator, x[first : first + ROWS_AT_ONCE], every_class):
                answers.setdefault(name, []).extend(values.tolist())
            report(len(answers["prediction"]) / len(x), f"{len(answers['prediction']):,} rows")
    return answers


def _answer(estimator: Any, x: Any, every_class: bool) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(estimator, LoopedClassifier):
        probabilities = estimator.predict_proba(x)
        yield "prediction", estimator.classes_[probabilities.argmax(1)]
        yield "confidence", probabilities.max(1)
        if every_class:
            for name, values in zip(estimator.classes_, probabilities.T, strict=True):
                yield f"probability_{name}", values
    else:
        mean, interval = estimator._distribution(x, (0.1, 0.9))
        yield from zip(("prediction", "low", "high"), (mean, *interval.T), strict=True)


def as_result(answers: Answers) -> Result:
    """A list for each column, but all classes' probabilities as one, [rows, classes]."""
    each = [name for name in answers if name.startswith("probability_")]
    result: Result = {f"{name}s": values for name, values in answers.items() if name not in each}
    if each:
        result["classes"] = [name.removeprefix("probability_") for name in each]
        result["probabilities"] = np.transpose([answers[name] for name in each]).tolist()
    return result


@dataclass
class AskedRows:
    """The rows to predict."""

    file: TableFile
    rows: np.ndarray
    readings: dict[Column, Reading]  # of the file's columns that the learner reads

    def cells(self) -> Iterator[tuple[str, ...]]:
        return zip(*(column.cells.iloc[self.rows] for column in self.file.columns), strict=True)

    def write(self, out: Path, answers: Answers) -> None:
        if "low" in answers:  # a quantity may be large beside its spread, as a timestamp is
            answers = {name: [Numeral(f"{v:.10g}") for v in one] for name, one in answers.items()}
        with opened_sheet(out) as sheet:
            sheet.write_header(self.file.names, list(answers))
            for cells in zip(*map(self._echoed, self.file.columns), *answers.values(), strict=True):
                sheet.write(cells)

    def _echoed(self, column: Column) -> list[Any]:
        """A column's cells as they were written, but its numbers with decimal points."""
        cells, reading = list(column.cells.iloc[self.rows]), self.readings.get(column)
        kind = reading["kind"] if reading else column.kind
        if kind != "numbers":
            return _as_dates(cells) if kind == "dates" else cells
        around = self.file.dialect
        dialect = dialect_for(column, reading, around) if reading else self.file.dialect_of(column)
        if dialect.mark == ",":
            try:
                cells = list(map(_with_point, cells, column.numbers(dialect)[self.rows]))
            except LoopfoldError:  # a column that is not used may hold anything
                return cells
        return as_numerals(cells)


def _with_point(cell: str, value: float) -> str:
    """Only the marks change, so a unit stays. A number that was stored as one has its point."""
    rewritten = _THOUSANDS.sub("", cell).replace(",", ".")
    return rewritten if number(rewritten, ".") == value else cell


def as_numerals(cells: list[str]) -> list[str]:
    """A workbook gets a column as numbers only if all of its numbers are plain."""
    numbers = {cell for cell in set(cells) if number(cell, ".") is not None}
    if not all(map(_PLAIN.fullmatch, numbers)):
        return cells
    return [Numeral(cell) if cell in numbers else cell for cell in cells]


def _as_dates(cells: list[str]) -> list[Any]:
    """Only dates that a text file gets back in the same spelling."""
    if all(map(_ISO_DATE.fullmatch, filter(None, cells))):
        with suppress(ValueError):  # a day that does not exist, in a column that is not used
            return [c and (datetime if " " in c else date).fromisoformat(c) for c in cells]
    return cells
