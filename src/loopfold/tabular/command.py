"""`loopfold table` predicts a column of a table, or cross-validates on it."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier

from loopfold.command import takes
from loopfold.config.options import Result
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
from loopfold.report import text
from loopfold.tabular.columns import (
    Column,
    ColumnSpec,
    categories_of,
    count_coded,
    dialect_for,
    encode,
    feature_sources,
    for_estimator,
)
from loopfold.tabular.cross_validation import Known, copy_groups, cross_validate
from loopfold.tabular.estimators import (
    SHIPPED_LEARNER,
    Estimator,
    LoopedClassifier,
    LoopedRegressor,
)
from loopfold.tabular.importance import SAMPLED, with_rare_targets
from loopfold.tabular.options import Table
from loopfold.tabular.table_file import (
    Label,
    TableFile,
    Target,
    choose_features,
    describe_columns,
    first_few,
    open_table,
    read_target,
    read_weights,
    summarise_columns,
)

log = logging.getLogger(__name__)


ROWS_AT_ONCE = 32_768
MAX_LISTED = 20  # columns; more are summarised, after the result
MOST_IMPORTANT = 10  # columns whose importance is printed

# Not a code such as 007, and no whole number of over 15 digits, which a spreadsheet would round.
_PLAIN = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_ISO_DATE = re.compile(r"(19(?!00)|2\d)\d\d-\d\d-\d\d( \d\d:\d\d:\d\d)?")  # as a workbook can hold
_THOUSANDS = re.compile(r"(?<=\d)[.\s'’](?=\d{3})")

Predictions = dict[str, list[Any]]  # by the name of their column


@takes(Table)
def table(options: Table) -> Result:
    """Predicts a column of a table, or cross-validates if every row has its target.

    The predictions are written to `out`. Without it, the result has a list for each new column.
    If the rows without a target are predicted, `indices` has their positions, from 0. Classes are
    text if they come from a file, and keep their type if they come from Python.

    The result's `importances` have each column's share of the effect on the predictions.
    """
    require_writable(
        options.out,
        options.file,
        options.new,
        model=options.model.path if options.model else SHIPPED_LEARNER,
    )
    file = open_table(options.file, options, Hints([str(options.target)]))
    require(
        options.target != "",
        f"name the column to predict in --target: {', '.join(file.names):.400}",
    )
    column = file.chosen(options.target)
    weighing = None if options.weights is None else file.chosen(options.weights)
    require(weighing is not column, f"{column.name!r} is the target; name other --weights")
    ignored = set(map(file.chosen, options.ignore)) - {column, weighing}
    file.require_calculated(one for one in file.columns if one not in ignored)
    target = read_target(column, file, options)
    require(
        target.classifies or not options.probabilities,
        f"--probabilities is for classes, and {column.name!r} is predicted as a number; leave it "
        "out, or give --task classify",
    )
    weights = read_weights(weighing, file, target.known) if weighing else None
    specs, notes = choose_features(file, column, weighing, options)
    notes = {one: target.describe() if one is column else notes[one] for one in file.columns}
    is_wide = len(notes) > MAX_LISTED
    if not is_wide:
        log.info("%s\n", describe_columns(notes))

    x, coded = encode(list(specs), list(specs.values())), count_coded(specs.values())
    known = Known(x[target.known], target.values[target.known], weights, coded)
    estimator = (LoopedClassifier if target.classifies else LoopedRegressor)(
        loops=options.loops,
        permutations=options.permutations,
        random_state=options.seed,
        model=(options.model.loaded or options.model.path) if options.model else None,
    )
    if options.new is None and (options.score or target.known.all()):
        require(
            options.out in (None, STANDARD_OUTPUT) and not options.probabilities,
            f"every row has its {column.name!r}, so there is nothing to write; give a file of new "
            "rows, or leave out --out and --probabilities to cross-validate",
        )
        result = cross_validate(estimator, known, copy_groups(specs, target.known), options)
    else:
        if options.new is None:
            asked = _NewRows(file, np.flatnonzero(~target.known), specs)
        else:
            hints = Hints([one.name for one in specs], asked=True)
            asked = _new_rows(open_table(options.new, options, hints), specs)
            x = encode(asked.file.matching(list(specs)), list(specs.values()), asked.file.dialect)
        require_room(options.out, asked.cells(), len(asked.rows))
        estimator.fit(for_estimator(known.x, coded), known.y, weights)
        result = _answer(estimator, for_estimator(x[asked.rows], coded), asked, target, options)
        if options.new is None:
            result["indices"] = asked.rows.tolist()
    if target.classifies and (labels := file.given_values(column)):
        result |= _with_labels(result, labels)

    shares = _importances(estimator, known, specs)
    remarks = _describe_importances(shares)
    remarks += f"\n\n{summarise_columns(notes, specs)}" if is_wide else ""
    if "summary" in result:
        result["summary"] += f"\n\n{remarks}"
    else:  # the standard output is for the rows
        log.info("%s", remarks)
    task = "classify" if target.classifies else "regress"
    columns = {one.name: note for one, note in notes.items()}
    return {"task": task, "columns": columns} | result | {"importances": shares}


def _importances(
    estimator: Estimator, known: Known, specs: dict[Column, ColumnSpec]
) -> dict[str, float]:
    """Returns each used column's importance, the largest first. A sample of rows measures it."""
    rows = np.random.default_rng(0).permutation(known.order())
    first = np.arange(min(len(rows), SAMPLED))
    rows = rows[with_rare_targets(first, known.y[rows], is_classifier(estimator))]
    weights = None if known.weights is None else known.weights[rows]
    with catch_warnings(action="ignore"):  # about many classes in few rows
        sample = clone(estimator).set_params(permutations=1)
        sample.fit(for_estimator(known.x[rows], known.coded), known.y[rows], weights)
    shares = sample._importances(feature_sources(list(specs.values())), len(specs))
    pairs = zip((column.name for column in specs), shares.tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def _describe_importances(shares: dict[str, float]) -> str:
    rows = [(f"{name:.30}", share) for name, share in shares.items()]
    if len(rest := rows[MOST_IMPORTANT:]) > 1:
        rows[MOST_IMPORTANT:] = [(f"{len(rest):,} others", sum(share for _, share in rest))]
    return text.table([("column", "importance"), *((name, f"{part:.0%}") for name, part in rows)])


@dataclass
class _NewRows:
    """Holds the rows to predict, and writes them out again beside their predictions."""

    file: TableFile
    rows: np.ndarray  # their indices in the file
    specs: dict[Column, ColumnSpec]  # of the file's columns that the learner reads

    def cells(self) -> Iterator[tuple[str, ...]]:
        return zip(*(column.cells.iloc[self.rows] for column in self.file.columns), strict=True)

    def write(self, out: Path, predictions: Predictions) -> None:
        added = list(predictions.values())
        if "low" in predictions:  # a quantity may be large beside its spread, as a timestamp is
            added = [[Numeral(f"{value:.10g}") for value in column] for column in added]
        with opened_sheet(out) as sheet:
            sheet.write_header(self.file.names, list(predictions))
            for cells in zip(*map(self._echoed, self.file.columns), *added, strict=True):
                sheet.write(cells)

    def _echoed(self, column: Column) -> list[Any]:
        """Returns a column's cells as they were written, but its numbers with decimal points."""
        cells, spec = list(column.cells.iloc[self.rows]), self.specs.get(column)
        kind = spec["kind"] if spec else column.kind
        if kind != "numbers":
            return _as_dates(cells) if kind == "dates" else cells
        around = self.file.dialect
        dialect = dialect_for(column, spec, around) if spec else self.file.dialect_of(column)
        if dialect.mark == ",":
            try:
                cells = list(map(_with_point, cells, column.numbers(dialect)[self.rows]))
            except LoopfoldError:  # a column that is not used may hold anything
                return cells
        return _as_numerals(cells)


def _new_rows(file: TableFile, specs: dict[Column, ColumnSpec]) -> _NewRows:
    """Takes all rows of a second file, and warns of categories that no example has."""
    matched = dict(zip(file.matching(list(specs)), specs.values(), strict=True))
    file.require_calculated(matched)
    for column, spec in matched.items():
        dialect = dialect_for(column, spec, file.dialect)
        cells = categories_of(column, spec, dialect) if spec["kind"] == "categories" else ()
        if unseen := sorted(set(cells) - {"", *spec["counts"]}):
            where, names = f"{file.path}, column {column.name!r}", first_few(unseen)
            log.warning("%s: no example has %s, so that counts as unknown.", where, names)
    return _NewRows(file, np.arange(file.rows), matched)


def _answer(
    estimator: Estimator,
    x: np.ndarray | pd.DataFrame,
    asked: _NewRows,
    target: Target,
    options: Table,
) -> Result:
    """Predicts the new rows x, and writes the predictions or returns them."""
    predictions = _predict(estimator, x, options.probabilities, options.quiet)
    if options.out is None:
        return {"rows": len(x)} | _as_result(predictions)
    if target.numbered:
        predictions["prediction"] = _as_numerals(predictions["prediction"])
    asked.write(options.out, predictions)
    return {"rows": len(x), "out": str(options.out)}


def _predict(
    estimator: Estimator, x: np.ndarray | pd.DataFrame, every_class: bool, quiet: bool
) -> Predictions:
    predictions: Predictions = {}
    with progress("predicting", quiet) as report:
        for first in range(0, len(x), ROWS_AT_ONCE):
            for name, values in _outputs(estimator, x[first : first + ROWS_AT_ONCE], every_class):
                predictions.setdefault(name, []).extend(values.tolist())
            done = len(predictions["prediction"])
            report(done / len(x), f"{done:,} rows")
    return predictions


def _outputs(
    estimator: Estimator, x: np.ndarray | pd.DataFrame, every_class: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and the values of each column that is added to the rows."""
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


def _as_result(predictions: Predictions) -> Result:
    """Returns a list for each column, but all classes' probabilities as one [rows, classes]."""
    each = [name for name in predictions if name.startswith("probability_")]
    result: Result = {f"{name}s": predictions[name] for name in predictions if name not in each}
    if each:
        result["classes"] = [name.removeprefix("probability_") for name in each]
        result["probabilities"] = np.transpose([predictions[name] for name in each]).tolist()
    return result


def _with_labels(result: Result, labels: dict[str, Label]) -> Result:
    """Returns the parts of a result that name classes, with the `labels` in place of the names."""

    def given(names: Iterable[str]) -> list[Label]:
        return [labels.get(name, name) for name in names]

    parts: Result = {}
    if "predictions" in result:
        parts["predictions"] = given(result["predictions"])
    if "classes" in result:  # in scikit-learn's order, in which 2 comes before 10
        classes = given(result["classes"])
        order = sorted(range(len(classes)), key=lambda n: (isinstance(classes[n], str), classes[n]))
        parts["classes"] = [classes[n] for n in order]
        parts["probabilities"] = [[row[n] for n in order] for row in result["probabilities"]]
    for name in {"class_counts", "recall"} & result.keys():
        parts[name] = dict(zip(given(result[name]), result[name].values(), strict=True))
    return parts


def _with_point(cell: str, value: float) -> str:
    """Rewrites a decimal comma as a point. A unit stays, as does a number stored as one."""
    rewritten = _THOUSANDS.sub("", cell).replace(",", ".")
    return rewritten if number(rewritten, ".") == value else cell


def _as_numerals(cells: list[str]) -> list[str]:
    """Marks a column's numbers to be stored as numbers in a workbook, if all are plain."""
    numbers = {cell for cell in set(cells) if number(cell, ".") is not None}
    if not all(map(_PLAIN.fullmatch, numbers)):
        return cells
    return [Numeral(cell) if cell in numbers else cell for cell in cells]


def _as_dates(cells: list[str]) -> list[Any]:
    """Turns cells into dates, if a text file would get them back in the same spelling."""
    if all(map(_ISO_DATE.fullmatch, filter(None, cells))):
        with suppress(ValueError):  # a day that does not exist, in a column that is not used
            return [c and (datetime if " " in c else date).fromisoformat(c) for c in cells]
    return cells
