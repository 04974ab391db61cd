"""A file as columns, and which of them are the target, identifiers and features."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from loopfold.data.files.names import IDENTIFIER, find_column, given_column, no_column, plain
from loopfold.data.files.numbers import looks_numeric, number
from loopfold.data.files.rows import CellTable, read_table
from loopfold.tabular.columns import ALL_GAPS, Column, Dialect
from loopfold.tabular.features import Reading, encode

log = logging.getLogger(__name__)

DISTINCT_SHARE = 0.9  # of a column's cells must differ for it to be an identifier
_IDENTIFYING_END = re.compile(
    r"[a-z](I[dD]|No)$|(?i:(er|nt|ee|ct|on|em)id|number|[\W_](key|no|nr))$"
)
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|totale):?", re.I)
_TIME = re.compile(r"year|month|week|day|hour|time|period|step")


class TableFile:
    def __init__(self, path: Path, given: Dialect, encoding: str | None = None) -> None:
        table = _without_margins(read_table(path, encoding))
        self.path, self.names, self.rows = path, table.names, len(table.places)
        self.columns = [
            Column(name, pd.Series(cells, dtype=object), partial(table.place, index), table.typed)
            for index, (name, cells) in enumerate(zip(table.names, table.columns, strict=True))
        ]
        self.dialect = given.otherwise(Dialect.common_to(self.columns))

    def dialect_of(self, column: Column) -> Dialect:
        return column.dialect.otherwise(self.dialect)

    def chosen(self, name: str) -> Column:
        return self.columns[given_column(self.names, name, self.path)]

    def matching(self, others: Sequence[Column]) -> list[Column]:
        """Its columns that have the names of another file's."""
        columns = []
        for other in others:
            if (index := find_column(self.names, [other.name], self.path)) is None:
                raise no_column(self.names, other.name, self.path, "add it, or name it in --ignore")
            columns.append(self.columns[index])
        return columns

    def with_points(self, column: Column) -> list[str]:
        """The column's cells as they were written, but with decimal points for commas."""
        if self.dialect_of(column).mark != "," or column.kind != "numbers":
            return list(column.cells)

        def rewritten(cell: str) -> str:
            is_marked = "," in cell or ("." in cell and not column.typed)
            value = number(cell, ",") if is_marked else None
            return cell if value is None else f"{value:.15g}"

        return list(map(rewritten, column.cells))


def _without_margins(table: CellTable) -> CellTable:
    """Leaves out a row of units below the header, and a row of totals at the end."""
    if len(table.places) < 3:
        return table
    units, totals = _begins_with_units(table), _ends_in_totals(table)
    for found, row, what in (units, 0, "units"), (totals, -1, "totals"):
        if found:
            log.warning("%s, %s holds %s, and is left out.", table.path, table.places[row], what)
    kept = slice(int(units), len(table.places) - totals)
    return replace(table, places=table.places[kept], columns=[c[kept] for c in table.columns])


def _begins_with_units(table: CellTable) -> bool:
    """Whether the first row has words or dashes above numbers, and nothing above other cells."""
    heads = [(cells[0], any(map(looks_numeric, cells[1:20]))) for cells in table.columns]
    units = [cell for cell, numeric in heads if numeric]
    others = [cell for cell, numeric in heads if not numeric]
    worded = any(cell.lower() not in ALL_GAPS for cell in units)
    return (
        sum(map(bool, units)) > 1
        and not any(map(looks_numeric, units))
        and (worded or (set(units) == {"-"} and set(others) == {""}))
        and all(cell in ("", "-") or cell[0] in "([" for cell in others)
    )


def _ends_in_totals(table: CellTable) -> bool:
    cells = next((cells for cells in table.columns if cells[-1]), ("",))
    return bool(_TOTAL.fullmatch(cells[-1])) and cells.count(cells[-1]) == 1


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
    """Each cell in the commonest spelling of its class, or "" for a gap."""
    keys, spelled = column.categories(dialect), [cell.strip() for cell in column.cells]
    if column.kind == "numbers":
        keys = np.where(np.isnan(column.numbers(dialect)), "", keys)
    else:
        for word in ("none", "-") if "+" in spelled else ("none",):  # classes here, not gaps
            keys = np.where([cell.lower() == word for cell in spelled], word, keys)
    names: dict[str, str] = {"": ""}
    counts = Counter(zip(keys, spelled, strict=True))
    for key, cell in sorted(counts, key=lambda pair: (-counts[pair], pair)):
        names.setdefault(key, key if "," in cell and column.kind == "numbers" else cell)
    if changed := [f"{cell!r} as {names[key]!r}" for key, cell in counts if cell != names[key]]:
        log.warning(
            "The target %r is read with %.200s. Name it in --categories to take it as spelled.",
            column.name,
            ", ".join(changed).replace("as ''", "as empty"),
        )
    return np.array([names[key] for key in keys], object)
