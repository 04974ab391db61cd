"""A file as columns, and which of them are the target, identifiers and features."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from loopfold.data.tables.cells import unlabelled_marks
from loopfold.data.tables.grid import Hints
from loopfold.data.tables.names import IDENTIFIER, find_column, given_column, no_column, plain
from loopfold.data.tables.rows import read_table
from loopfold.data.tables.workbook import has_sheet
from loopfold.errors import LoopfoldError, require
from loopfold.tabular.columns import Column, Dialect, Reading, encode
from loopfold.tabular.options import Table

log = logging.getLogger(__name__)

DISTINCT_SHARE = 0.9  # of a column's cells must differ for it to be an identifier
_IDENTIFYING_END = re.compile(
    r"[a-z](I[dD]|No)$|(?i:(er|nt|ee|ct|on|em)id|number|[\W_](key|no|nr))$"
)
_TIME = re.compile(r"year|month|week|day|hour|time|period|step")


class TableFile:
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
        """Refuses a formula in one of them whose result the workbook does not store."""
        self._require_calculated(map(self.columns.index, columns))

    def dialect_of(self, column: Column) -> Dialect:
        return column.dialect.otherwise(self.dialect)

    def chosen(self, name: str) -> Column:
        find_column(self._given_names, [name], self.path)  # refuses a name that several have
        try:
            return self.columns[given_column(self.names, name, self.path)]
        except LoopfoldError as error:
            raise LoopfoldError(f"{error}{self._sheet_hint}") from None

    def matching(self, others: Sequence[Column]) -> list[Column]:
        """Its columns that have the names of another file's."""
        columns = []
        for other in others:
            if (index := find_column(self.names, [other.name], self.path)) is None:
                raise no_column(self.names, other.name, self.path, "add it, or name it in --ignore")
            columns.append(self.columns[index])
        return columns


def open_table(path: Path, given: Dialect, options: Table, hints: Hints) -> TableFile:
    """One of the command's two files. --sheet is for each of them that has such a sheet."""
    sheet, other = options.sheet, options.new if path == options.file else options.file
    if sheet and other and not has_sheet(path, sheet) and has_sheet(other, sheet):
        sheet = None
    return TableFile(path, given, options.encoding, options.header, sheet, hints)


def _distinct(names: list[str], path: Path) -> list[str]:
    """The second column called "x" becomes "x (2)"."""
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


def is_identifier(column: Column, reading: Reading) -> bool:
    """Text that hardly repeats, or such whole numbers if they count rows or are named as ids."""
    filled = column.categories(Dialect()) != ""
    if sum(map(bool, column.texts)) < max(5, DISTINCT_SHARE * filled.sum()):
        return False
    if reading["kind"] != "numbers":
        return reading["kind"] == "categories"
    values, name = encode([column], [reading])[:, 0], column.name
    if (values % 1 > 0).any():
        return False
    counts_rows = values[0] in (0, 1) and (np.diff(values) == 1).all()
    named = IDENTIFIER.search(name) or _IDENTIFYING_END.search(name)
    return bool(named or (counts_rows and not _TIME.search(plain(name))))


def class_names(column: Column, dialect: Dialect) -> np.ndarray:
    """Each cell in the commonest spelling of its class, or "" for a row without one."""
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
