"""`loopfold table`"""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from loopfold.config.options import Result, takes
from loopfold.errors import require
from loopfold.progress import progress
from loopfold.report.sheet import STANDARD_OUTPUT, opened_sheet, require_writable
from loopfold.tabular.columns import Column, Dialect
from loopfold.tabular.cross_validation import cross_validate
from loopfold.tabular.estimators import MAX_CLASSES, LoopedClassifier, LoopedRegressor
from loopfold.tabular.features import Reading, dialect_for, encode, reading_of
from loopfold.tabular.options import Table
from loopfold.tabular.table_file import TableFile, class_names, is_identifier, open_table

log = logging.getLogger(__name__)

MOST_NUMBERED_CLASSES = 10  # a target with more distinct whole numbers is a regression
ROWS_AT_ONCE = 8192


class _Target(NamedTuple):
    values: np.ndarray  # names of classes, or numbers
    known: np.ndarray
    classifies: bool


@takes(Table)
def table(options: Table) -> Result:
    """Predicts to `out`, or to a list in the result for each new column, or cross-validates."""
    require_writable(options.out, options.file, options.new)
    given = Dialect(
        options.decimal and {"point": ".", "comma": ","}[options.decimal],
        options.dates and options.dates == "day-first",
    )
    file = open_table(options.file, given, options)
    require(options.target, f"name the column to predict in --target: {', '.join(file.names):.400}")
    column = file.chosen(options.target)
    target = _target(column, file, options)
    readings, notes = _readings(file, column, options)
    task = "classify" if target.classifies else "regress"
    notes[column] = _target_note(target)
    width = min(30, max(map(len, file.names)))
    log.info("\n".join(f"{one.name:{width}}  {notes[one]}" for one in file.columns) + "\n")
    result: Result = {"task": task, "columns": {one.name: notes[one] for one in file.columns}}

    x = encode(list(readings), list(readings.values()))
    kind = LoopedClassifier if target.classifies else LoopedRegressor
    estimator = kind(
        loops=options.loops,
        permutations=options.permutations,
        random_state=options.seed,
        model=options.model,
    )
    examples = x[target.known], target.values[target.known]
    if options.new is not None:
        asked = open_table(options.new, given, options)
        rows = np.arange(asked.rows)
        x = _new_rows(asked, readings)
    elif target.known.all():
        require(
            options.out in (None, STANDARD_OUTPUT),
            f"every row has its {column.name!r}, so there is nothing to write to --out; give a "
            "file of new rows, or leave out --out to cross-validate",
        )
        return result | cross_validate(estimator, *examples, options.seed, options.quiet)
    else:
        asked, rows = file, np.flatnonzero(~target.known)
    answers = _answers(estimator.fit(*examples), x[rows], options.quiet)
    return result | {"rows": len(rows)} | _deliver(answers, asked, rows, options)


def _new_rows(file: TableFile, readings: dict[Column, Reading]) -> np.ndarray:
    """Where the new rows do not show their decimal mark or date order, the examples' is used."""
    columns = file.matching(list(readings))
    for column, reading in zip(columns, readings.values(), strict=True):
        dialect = dialect_for(column, reading, file.dialect)
        cells = column.categories(dialect) if reading["kind"] == "categories" else ()
        if unseen := sorted(set(cells) - {"", *reading["counts"]}):
            where = f"{file.path}, column {column.name!r}"
            log.warning("%s: no example has %s, so that counts as unknown.", where, _some(unseen))
    return encode(columns, list(readings.values()), file.dialect)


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
        few = len(distinct) <= min(MOST_NUMBERED_CLASSES, known.sum() / 2)
        if options.task or not (len(distinct) <= 2 or (few and not (distinct % 1).any())):
            return _Target(values, known, classifies=False)
    return _classes(class_names(column, file.dialect_of(column)), where)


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


def _answers(estimator: Any, x: np.ndarray, quiet: bool) -> dict[str, list[Any]]:
    answers: dict[str, list[Any]] = {}
    with progress("predicting", quiet) as report:
        for first in range(0, len(x), ROWS_AT_ONCE):
            for name, values in _answer(estimator, x[first : first + ROWS_AT_ONCE]):
                answers.setdefault(name, []).extend(values.tolist())
            report(len(answers["prediction"]) / len(x), f"{len(answers['prediction']):,} rows")
    return answers


def _answer(estimator: Any, x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(estimator, LoopedClassifier):
        probabilities = estimator.predict_proba(x)
        yield "prediction", estimator.classes_[probabilities.argmax(1)]
        yield "confidence", probabilities.max(1)
    else:
        mean, interval = estimator._distribution(x, (0.1, 0.9))
        yield from zip(("prediction", "low", "high"), (mean, *interval.T), strict=True)


def _deliver(
    answers: dict[str, list[Any]], file: TableFile, rows: np.ndarray, options: Table
) -> Result:
    if options.out is None:
        return {f"{name}s": values for name, values in answers.items()}
    if "low" in answers:  # a quantity may be large beside its spread, as a timestamp is
        answers = {name: [f"{v:.10g}" for v in values] for name, values in answers.items()}
    columns = [file.with_points(column) for column in file.columns]
    with opened_sheet(options.out) as sheet:
        sheet.write_header(file.names, list(answers))
        for row, *cells in zip(rows, *answers.values(), strict=True):
            sheet.write([*(column[row] for column in columns), *cells])
    return {"out": str(options.out)}
