"""Reads a file of `loopfold table`, and decides which columns are its target and its features."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from loopfold.data.in_memory import holds_rows
from loopfold.data.tables.cells import as_text, unlabelled_marks
from loopfold.data.tables.grid import Hints
from loopfold.data.tables.names import IDENTIFIER, find_column, given_column, no_column, plain
from loopfold.data.tables.records import in_memory_rows
from loopfold.data.tables.rows import read_table
from loopfold.data.tables.workbook import has_sheet
from loopfold.errors import LoopfoldError, require
from loopfold.tabular.columns import Column, ColumnSpec, Dialect, encode, infer_spec
from loopfold.tabular.estimators import MAX_CLASSES, checked_weights
from loopfold.tabular.options import Table

log = logging.getLogger(__name__)

DISTINCT_SHARE = 0.9  # of a column's cells must differ for it to be an identifier
MAX_NUMBERED_CLASSES = 10  # a target with more distinct whole numbers is a regression
_IDENTIFYING_END = re.compile(
    r"[a-z](I[dD]|No)$|(?i:(er|nt|ee|ct|on|em)id|number|[\W_](key|no|nr))$"
)
_TIME = re.compile(r"year|month|week|day|hour|time|period|step")

Label = str | int | float  # a class, as Python gave it


class TableFile:
    """Reads a file as columns. The `given` dialect overrides the one that their cells show."""

    def __init__(
        self,
        path: Path,
        given: Dialect,
        encoding: str | None = None,
        header: bool | None = None,
        sheet: str | None = None,
        hints: Hints | None = None,
    ) -> None:
        table = read_table(path, encoding, header, sheet, hints)
        self._require_calculated = table.require_calculated
        self.path, self.rows, self._sheet_hint = path, len(table.places), table.sheet_hint
        require(
            len(table.names) > 1 or not table.sheet_hint,
            f"{path} has no table on its first sheet{table.sheet_hint}",
        )
        self._given_names, self.names = table.names, _distinct(table.names, path)
        self.columns = [
            Column(
                name,
                pd.Series(cells, dtype="category" if name in table.categories else object),
                partial(table.place, index),
                typed=table.delimiter is None,
                doubts_points=table.delimiter == ";",
            )
            for index, (name, cells) in enumerate(zip(self.names, table.columns, strict=True))
        ]
        self.dialect = given.otherwise(Dialect.common_to(self.columns))

    def require_calculated(self, columns: Iterable[Column]) -> None:
        """Refuses a formula in these columns whose result the workbook does not store."""
        self._require_calculated(map(self.columns.index, columns))

    def dialect_of(self, column: Column) -> Dialect:
        return column.dialect.otherwise(self.dialect)

    def chosen(self, given: str | int) -> Column:
        """Returns the column that an option names, by its name or else its number."""
        name = str(given)
        find_column(self._given_names, [name], self.path)  # refuses a name that several have
        try:
            return self.columns[given_column(self.names, name, self.path)]
        except LoopfoldError as error:
            raise LoopfoldError(f"{error}{self._sheet_hint}") from None

    def given_values(self, column: Column) -> dict[str, Label]:
        """Returns a column's values by their spelling, if the rows came from Python."""
        if not holds_rows(self.path):
            return {}
        name = self._given_names[self.columns.index(column)]
        values = {
            as_text(value): value
            for _, row in in_memory_rows(self.path)
            for key, value in row.items()
            if key.strip() == name and isinstance(value, Label)
        }
        return {text.strip(): value for text, value in values.items()} | values

    def matching(self, others: Sequence[Column]) -> list[Column]:
        """Returns this file's columns that have the names of another file's."""
        columns = []
        for other in others:
            if (index := find_column(self.names, [other.name], self.path)) is None:
                raise no_column(self.names, other.name, self.path, "add it, or name it in --ignore")
            columns.append(self.columns[index])
        return columns


def open_table(path: Path, options: Table, hints: Hints) -> TableFile:
    """Opens one of the command's two files. --sheet applies to each that has such a sheet."""
    sheet, other = options.sheet, options.new if path == options.file else options.file
    if sheet and other and not has_sheet(path, sheet) and has_sheet(other, sheet):
        sheet = None
    given = Dialect(
        options.decimal and {"point": ".", "comma": ","}[options.decimal],
        options.dates and options.dates == "day-first",
    )
    return TableFile(path, given, options.encoding, options.header, sheet, hints)


def _distinct(names: list[str], path: Path) -> list[str]:
    """Makes the names distinct: the second column called "x" becomes "x (2)"."""
    distinct: dict[str, str] = {}
    counts = Counter[str]()
    for name in names:
        own = name
        while own in distinct:
            counts[name] += 1
            own = f"{name} ({counts[name] + 1})"
        distinct[own] = name
    if renamed := [own for own, name in distinct.items() if own != name]:
        log.warning("%s repeats names of columns, so it gets %.200s.", path, ", ".join(renamed))
    return list(distinct)


class Target(NamedTuple):
    """The target is the column to predict."""

    values: np.ndarray  # names of classes, or numbers
    known: np.ndarray  # true for the rows that have a target
    classifies: bool
    numbered: bool = False  # its classes are numbers, spelled with decimal points

    def describe(self) -> str:
        known = self.values[self.known]
        if not self.classifies:
            return f"target: numbers from {known.min():g} to {known.max():g} in {len(known):,} rows"
        classes = sorted(set(known))
        return f"target: {len(classes):,} classes in {len(known):,} rows ({first_few(classes)})"


def read_target(column: Column, file: TableFile, options: Table) -> Target:
    """Reads the target column, and infers whether it holds classes or a quantity."""
    where, kind = f"{file.path}, column {column.name!r}", column.kind
    if column in map(file.chosen, options.categories):
        return _classes(column.categories(file.dialect, literal=True), where)
    require(kind != "empty", f"{where} is empty; give some rows with a known target")
    require(
        kind != "dates" or options.task,
        f"{where} holds dates; predict a number such as the days until then, or give --task",
    )
    dialect = file.dialect_of(column)
    if options.task == "regress" or (kind == "numbers" and options.task is None):
        values = column.numbers(dialect)
        known = ~np.isnan(values)
        distinct = np.unique(values[known])
        has_mark = len(distinct) > MAX_NUMBERED_CLASSES and distinct[0] == -1
        distinct = distinct[int(has_mark) :]  # ten classes may have a −1 beside them
        few = len(distinct) <= min(MAX_NUMBERED_CLASSES, known.sum() / 2)
        if options.task or not (len(distinct) <= 2 or (few and not (distinct % 1).any())):
            return Target(values, known, classifies=False)
    names = _class_names(column, dialect)
    has_thousands = dialect.mark == "," and any("." in cell for cell in column.cells)
    return _classes(names, where)._replace(numbered=kind == "numbers" and not has_thousands)


def _classes(names: np.ndarray, where: str) -> Target:
    known = names != ""
    classes = len(set(names[known]))
    require(
        classes <= min(MAX_CLASSES, max(MAX_NUMBERED_CLASSES, 0.8 * known.sum())),
        f"{where} has {classes:,} different values in {known.sum():,} rows, which are too many to "
        "be classes; name another --target",
    )
    return Target(names, known, classifies=True)


def _class_names(column: Column, dialect: Dialect) -> np.ndarray:
    """Returns each cell in the commonest spelling of its class, or "" for a row without one."""
    keys = column.categories(dialect, worded=column.kind == "categories")
    spelled = [cell.strip() for cell in column.cells]
    if column.kind == "numbers":
        keys = np.where(np.isnan(column.numbers(dialect)), "", keys)
    keys = np.where(np.isin(keys, list(unlabelled_marks(Counter(filter(None, keys))))), "", keys)
    names: dict[str, str] = {"": ""}
    counts = Counter(zip(keys, spelled, strict=True))
    for key, cell in sorted(counts, key=lambda pair: (-counts[pair], pair)):
        names.setdefault(key, key if "," in cell and column.kind == "numbers" else cell)
    if changed := [f"{cell!r} as {names[key]!r}" for key, cell in counts if cell != names[key]]:
        log.info(
            "The target %r is read with %.200s. Name it in --categories to take it as spelled.",
            column.name,
            ", ".join(changed).replace("as ''", "as empty"),
        )
    return np.array([names[key] for key in keys], object)


def read_weights(column: Column, file: TableFile, known: np.ndarray) -> np.ndarray:
    """Returns the weights of the `known` rows, which are those with a target."""
    weights = column.numbers(file.dialect_of(column))
    if (wrong := known & ~(weights >= 0)).any():
        place = column.place(int(wrong.argmax()))
        raise LoopfoldError(f"{place} is empty or negative; give a weight of 0 or more")
    return checked_weights(weights[known], known.sum(), f"{file.path}, column {column.name!r}")


def choose_features(
    file: TableFile, target: Column, weights: Column | None, options: Table
) -> tuple[dict[Column, ColumnSpec], dict[Column, str]]:
    """Returns the specs of the columns to predict from, and a note on each but the target."""
    ignored, kept, categories = (
        {file.chosen(name) for name in names}
        for names in (options.ignore, options.keep, options.categories)
    )
    specs, notes = {}, dict.fromkeys(ignored, "left out, as asked")
    if weights:
        notes[weights] = "the rows' weights"
    for column in file.columns:
        if column is target or column in notes:
            continue
        spec = infer_spec(column, file.dialect, "categories" if column in categories else None)
        counts = [count for name, count in spec["counts"].items() if name]
        if spec["kind"] == "empty" or len(column.texts) == 1 or counts in ([1], [file.rows]):
            notes[column] = "left out: it is empty, or the same throughout"
        elif column not in kept | categories and _is_identifier(column, spec):
            notes[column] = "left out: an identifier or free text (--keep uses it)"
        else:
            specs[column], notes[column] = spec, _note(column, spec)
    require(specs, f"{file.path} has no column to predict {target.name!r} from")
    return specs, notes


def _is_identifier(column: Column, spec: ColumnSpec) -> bool:
    """Detects texts that hardly repeat, and whole numbers that count rows or are named as ids."""
    filled = column.categories(Dialect()) != ""
    if sum(map(bool, column.texts)) < max(5, DISTINCT_SHARE * filled.sum()):
        return False
    if spec["kind"] != "numbers":
        return spec["kind"] == "categories"
    values, name = encode([column], [spec])[:, 0], column.name
    if (values % 1 > 0).any():
        return False
    counts_rows = values[0] in (0, 1) and (np.diff(values) == 1).all()
    named = IDENTIFIER.search(name) or _IDENTIFYING_END.search(name)
    return bool(named or (counts_rows and not _TIME.search(plain(name))))


def _note(column: Column, spec: ColumnSpec) -> str:
    if spec["kind"] == "categories":
        levels, gaps = [name for name in spec["counts"] if name], spec["counts"].get("", 0)
        note = f"{len(levels):,} categories ({first_few(levels)})"
    else:
        values = encode([column], [spec])[:, 0]
        ends, gaps = (np.nanmin(values), np.nanmax(values)), int(np.isnan(values).sum())
        is_date = spec["kind"] == "dates"
        low, high = (np.datetime64(int(end // 1), "D") if is_date else f"{end:g}" for end in ends)
        note = f"{spec['kind']} from {low} to {high}"
    return f"{note}; {gaps:,} missing" if gaps else note


def describe_columns(notes: dict[Column, str]) -> str:
    """Returns a line for each column, with its note."""
    width = min(30, max(len(column.name) for column in notes))
    return "\n".join(f"{column.name:{width}}  {note}" for column, note in notes.items())


def summarise_columns(notes: dict[Column, str], specs: dict[Column, ColumnSpec]) -> str:
    """Returns a line for each way in which columns were read, with the first few of them."""
    names: dict[str, list[str]] = {}
    for column, note in notes.items():
        way = f"read as {specs[column]['kind']}" if column in specs else note
        names.setdefault(way, []).append(column.name)
    return "\n".join(
        f"{first_few(own)}{f' ({len(own):,} columns)' * (len(own) > 1)}: {way}"
        for way, own in names.items()
    )


def first_few(names: list[str]) -> str:
    """Joins the first few names, for a message."""
    return ", ".join(f"{name:.20}" for name in names[:5]) + (", ..." if len(names) > 5 else "")
