"""`loopfold table`

What `table` predicts for new rows, and those rows as it writes them.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loopfold.config.options import Result, takes
from loopfold.data.tables.cells import number
from loopfold.data.tables.grid import Hints
from loopfold.data.tables.writing import (
    STANDARD_OUTPUT,
    Numeral,
    opened_sheet,
    require_room,
    require_writable,
)
from loopfold.errors import LoopfoldError, require
from loopfold.progress import progress
from loopfold.tabular.columns import (
    Column,
    Dialect,
    Reading,
    categories_of,
    count_coded,
    dialect_for,
    encode,
    for_estimator,
    reading_of,
)
from loopfold.tabular.cross_validation import copy_groups, cross_validate
from loopfold.tabular.estimators import (
    MAX_CLASSES,
    SHIPPED_LEARNER,
    LoopedClassifier,
    LoopedRegressor,
)
from loopfold.tabular.options import Table
from loopfold.tabular.table_file import TableFile, class_names, is_identifier, open_table

log = logging.getLogger(__name__)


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


MOST_NUMBERED_CLASSES = 10  # a target with more distinct whole numbers is a regression


class _Target(NamedTuple):
    values: np.ndarray  # names of classes, or numbers
    known: np.ndarray
    classifies: bool
    numbered: bool = False  # its classes are numbers, spelled with decimal points


@takes(Table)
def table(options: Table) -> Result:
    """Predicts to `out`, or to a list in the result for each new column, or cross-validates."""
    require_writable(options.out, options.file, options.new, model=options.model or SHIPPED_LEARNER)
    given = Dialect(
        options.decimal and {"point": ".", "comma": ","}[options.decimal],
        options.dates and options.dates == "day-first",
    )
    file = open_table(options.file, given, options, Hints([options.target]))
    require(options.target, f"name the column to predict in --target: {', '.join(file.names):.400}")
    column = file.chosen(options.target)
    ignored = set(map(file.chosen, options.ignore)) - {column}
    file.require_calculated(one for one in file.columns if one not in ignored)
    target = _target(column, file, options)
    require(
        target.classifies or not options.probabilities,
        f"--probabilities is for classes, and {column.name!r} is predicted as a number; leave it "
        "out, or give --task classify",
    )
    readings, notes = _readings(file, column, options)
    task = "classify" if target.classifies else "regress"
    notes[column] = _target_note(target)
    width = min(30, max(map(len, file.names)))
    log.info("\n".join(f"{one.name:{width}}  {notes[one]}" for one in file.columns) + "\n")
    result: Result = {"task": task, "columns": {one.name: notes[one] for one in file.columns}}

    x, coded = encode(list(readings), list(readings.values())), count_coded(readings.values())
    kind = LoopedClassifier if target.classifies else LoopedRegressor
    estimator = kind(
        loops=options.loops,
        permutations=options.permutations,
        random_state=options.seed,
        model=options.model,
    )
    examples, y = x[target.known], target.values[target.known]
    if options.new is not None:
        hints = Hints([one.name for one in readings], asked=True)
        asked = _new_rows(open_table(options.new, given, options, hints), readings)
        x = encode(asked.file.matching(list(readings)), list(readings.values()), asked.file.dialect)
    elif options.score or target.known.all():
        require(
            options.out in (None, STANDARD_OUTPUT) and not options.probabilities,
            f"every row has its {column.name!r}, so there is nothing to write; give a file of new "
            "rows, or leave out --out and --probabilities to cross-validate",
        )
        groups = copy_groups(readings, target.known)
        return result | cross_validate(
            estimator, examples, y, groups, coded, options.seed, options.quiet
        )
    else:
        asked = AskedRows(file, np.flatnonzero(~target.known), readings)
    require_room(options.out, asked.cells(), len(asked.rows))
    estimator.fit(for_estimator(examples, coded), y)
    new = for_estimator(x[asked.rows], coded)
    answers = predict_rows(estimator, new, options.probabilities, options.quiet)
    result["rows"] = len(asked.rows)
    if options.out is None:
        return result | as_result(answers)
    if target.numbered:
        answers["prediction"] = as_numerals(answers["prediction"])
    asked.write(options.out, answers)
    return result | {"out": str(options.out)}


def _new_rows(file: TableFile, readings: dict[Column, Reading]) -> AskedRows:
    """Where the new rows do not show their decimal mark or date order, the examples' is used."""
    matched = dict(zip(file.matching(list(readings)), readings.values(), strict=True))
    file.require_calculated(matched)
    for column, reading in matched.items():
        dialect = dialect_for(column, reading, file.dialect)
        cells = categories_of(column, reading, dialect) if reading["kind"] == "categories" else ()
        if unseen := sorted(set(cells) - {"", *reading["counts"]}):
            where = f"{file.path}, column {column.name!r}"
            log.warning("%s: no example has %s, so that counts as unknown.", where, _some(unseen))
    return AskedRows(file, np.arange(file.rows), matched)


def _target(column: Column, file: TableFile, options: Table) -> _Target:
    where, kind = f"{file.path}, column {column.name!r}", column.kind
    if column in map(file.chosen, options.categories):
        names = column.categories(file.dialect, literal=True)
        return _classes(names, where)
    require(kind != "empty", f"{where} is empty; give some rows with a known target")
    require(
        kind != "dates" or options.task,
        f"{where} holds dates; predict a number such as the days until then, or give --task",
    )
    if options.task == "regress" or (kind == "numbers" and options.task is None):
        values = column.numbers(file.dialect_of(column))
        known = ~np.isnan(values)
        distinct = np.unique(values[known])
        has_mark = len(distinct) > MOST_NUMBERED_CLASSES and distinct[0] == -1
        distinct = distinct[int(has_mark) :]  # ten classes may have a −1 beside them
        few = len(distinct) <= min(MOST_NUMBERED_CLASSES, known.sum() / 2)
        if options.task or not (len(distinct) <= 2 or (few and not (distinct % 1).any())):
            return _Target(values, known, classifies=False)
    dialect = file.dialect_of(column)
    names = class_names(column, dialect)
    has_thousands = dialect.mark == "," and any("." in cell for cell in column.cells)
    return _classes(names, where)._replace(numbered=kind == "numbers" and not has_thousands)


def _classes(names: np.ndarray, where: str) -> _Target:
    known = names != ""
    classes = len(set(names[known]))
    require(
        classes <= min(MAX_CLASSES, max(MOST_NUMBERED_CLASSES, 0.8 * known.sum())),
        f"{where} has {classes:,} different values in {known.sum():,} rows, which are too many to "
        "be classes; name another --target",
    )
    return _Target(names, known, classifies=True)


def _target_note(target: _Target) -> str:
    known = target.values[target.known]
    if not target.classifies:
        return f"target: numbers from {known.min():g} to {known.max():g} in {len(known):,} rows"
    classes = sorted(set(known))
    return f"target: {len(classes):,} classes in {len(known):,} rows ({_some(classes)})"


def _readings(
    file: TableFile, target: Column, options: Table
) -> tuple[dict[Column, Reading], dict[Column, str]]:
    """Of the columns that are used, and a note on every one."""
    ignored, kept, categories = (
        {file.chosen(name) for name in names}
        for names in (options.ignore, options.keep, options.categories)
    )
    readings, notes = {}, dict.fromkeys(ignored, "left out, as asked")
    for column in file.columns:
        if column is target or column in ignored:
            continue
        reading = reading_of(column, file.dialect, "categories" if column in categories else None)
        counts = [count for name, count in reading["counts"].items() if name]
        if reading["kind"] == "empty" or len(column.texts) == 1 or counts in ([1], [file.rows]):
            notes[column] = "left out: it is empty, or the same throughout"
        elif column not in kept | categories and is_identifier(column, reading):
            notes[column] = "left out: an identifier or free text (--keep uses it)"
        else:
            readings[column], notes[column] = reading, _note(column, reading)
    require(readings, f"{file.path} has no column to predict {target.name!r} from")
    return readings, notes


def _note(column: Column, reading: Reading) -> str:
    if reading["kind"] == "categories":
        levels, gaps = [name for name in reading["counts"] if name], reading["counts"].get("", 0)
        note = f"{len(levels):,} categories ({_some(levels)})"
    else:
        values = encode([column], [reading])[:, 0]
        ends, gaps = (np.nanmin(values), np.nanmax(values)), int(np.isnan(values).sum())
        is_date = reading["kind"] == "dates"
        low, high = (np.datetime64(int(end // 1), "D") if is_date else f"{end:g}" for end in ends)
        note = f"{reading['kind']} from {low} to {high}"
    return f"{note}; {gaps:,} missing" if gaps else note


def _some(names: list[str]) -> str:
    return ", ".join(f"{name:.20}" for name in names[:5]) + (", ..." if len(names) > 5 else "")
