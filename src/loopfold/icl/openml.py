"""Turns real tables into in-context prompts, by the looped paper's OpenML protocol."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.data.sources import find_files
from loopfold.data.tables.cells import GAPS, decimal_mark, looks_numeric, number
from loopfold.data.tables.names import find_column
from loopfold.data.tables.rows import CellTable, read_table
from loopfold.errors import LoopfoldError, require
from loopfold.icl.functions import seeded

log = logging.getLogger(__name__)

TEST_SHARE, SPLIT_SEED, CONTEXT_DRAWS = 0.05, 2021, 5
MAX_TESTED = 2000  # rows of one table
LABEL_NAMES = ("label", "class", "binaryclass", "target")

_TABLE_NAME = re.compile(r"\.[ct]sv(\.\w+)?$", re.IGNORECASE)


class Rows(NamedTuple):
    xs: Tensor  # [rows, dims], padded with zeros in front
    ys: Tensor  # [rows], 0 or 1


class TableSplit(NamedTuple):
    train: Rows
    test: Rows


@dataclass(frozen=True)
class Tables:
    """Draws prompts from the tables that a learner trains on."""

    splits: Sequence[TableSplit]

    def prompts(self, rows: int, points: int, seed: int) -> tuple[Tensor, Tensor]:
        """Draws a batch of prompts from one table. No prompt has a row twice."""
        with seeded(seed):
            xs, ys = self.splits[int(torch.randint(len(self.splits), ()))].train
            chosen = _distinct(rows, points, len(ys))
        return xs[chosen], ys[chosen]

    def validation(self, examples: int) -> tuple[Tensor, Tensor]:
        """Returns up to 64 prompts from each table's test rows."""
        sets = [held_out_prompts(split.test, examples, draws=1) for split in self.splits]
        xs, ys = (torch.cat([part[:64] for part in parts]) for parts in zip(*sets, strict=True))
        return xs, ys


def find_tables(paths: Sequence[Path]) -> list[Path]:
    """Returns the named files, and the CSV and TSV files in the named folders."""
    found = [path for path in find_files(paths) if path in paths or _TABLE_NAME.search(path.name)]
    require(found or not paths, f"there is no .csv or .tsv file in {', '.join(map(str, paths))}")
    return found


def table_name(path: Path) -> str:
    """Returns the file's name without its suffixes."""
    return _TABLE_NAME.sub("", path.name)


def read_split(path: Path, dims: int, examples: int, encoding: str | None = None) -> TableSplit:
    """Reads a table's numeric columns, standardises them, and splits its rows 95 to 5."""
    from sklearn.model_selection import train_test_split  # slow to import, and seldom needed

    table = read_table(path, encoding)
    named = find_column(table.names, LABEL_NAMES, path)
    label = len(table.names) - 1 if named is None else named
    ys, features = _labels(table, label), _features(table, label)
    require(
        len(features) <= dims,
        f"{path} has {len(features)} numeric columns, and the learner takes {dims}; train one "
        f"with --dims {len(features)}",
    )
    least = math.floor(examples / TEST_SHARE) + 1
    require(
        len(ys) >= least,
        f"{path} has {len(ys):,} rows, and {least:,} are needed for its 5% of test rows to fill a "
        "prompt; use a larger table, or train with fewer --examples",
    )
    xs = torch.tensor(features, dtype=torch.float64).T
    varies = (xs != xs[0]).any(0)
    xs = torch.where(varies, (xs - xs.mean(0)) / xs.std(0, correction=0).clamp_min(1e-300), 0)
    xs = F.pad(xs.float(), (dims - len(features), 0))
    train, test = train_test_split(range(len(ys)), test_size=TEST_SHARE, random_state=SPLIT_SEED)
    rows = list(zip(*features, ys.tolist(), strict=True))
    tested = {rows[index] for index in test}
    train = [index for index in train if rows[index] not in tested]
    require(
        len(train) > examples,
        f"{path} has too few rows that are no copies of its test rows; use a more varied table",
    )
    return TableSplit(*(Rows(xs[part], ys[part]) for part in (train, test)))


def _labels(table: CellTable, column: int) -> Tensor:
    cells = [cell.lower() for cell in table.columns[column]]
    if "" in cells:
        raise LoopfoldError(f"{table.place(column, cells.index(''))} is empty; remove the row")
    values: list[object] = list(cells)
    if all(map(looks_numeric, set(cells))):
        values = [number(cell.replace(",", "."), ".") for cell in cells]
    classes = sorted(set(values))  # type: ignore[type-var]
    require(
        len(classes) == 2,
        f"{table.path}: the column {table.names[column]!r} must hold two classes, not "
        f"{len(classes):,} ({classes[:4]!r:.60}); name the right one 'label'",
    )
    return torch.tensor([float(value == classes[1]) for value in values])


def _features(table: CellTable, label: int) -> list[list[float]]:
    mark = decimal_mark(chain(*table.columns), table.path)
    features, left_out = [], []
    for column, cells in enumerate(table.columns):
        if column == label:
            continue
        filled = [cell for cell in cells[:1000] if cell.lower() not in GAPS]
        if 2 * sum(map(looks_numeric, filled)) <= len(filled):
            left_out.append(table.names[column])
            continue
        values = [number(cell, mark) for cell in cells]
        for row, value in enumerate(values):
            if value is None or not abs(value) < 1e150:
                raise LoopfoldError(
                    f"{table.place(column, row)}: {cells[row]!r:.40} is not a finite number with "
                    f"{mark!r} as its decimal mark; mend it or remove the row"
                )
        features.append([value for value in values if value is not None])
    require(features, f"{table.path} has no numeric column besides its label")
    if left_out:
        names = ", ".join(left_out)
        log.warning("%s: left out the columns without numbers: %s.", table.path, names)
    return features


def held_out_prompts(
    test: Rows, examples: int, draws: int = CONTEXT_DRAWS
) -> tuple[Tensor, Tensor]:
    """Returns prompts with each test row as the query after other test rows, `draws` times."""
    rows = len(test.ys)
    asked = torch.arange(min(rows, MAX_TESTED)).repeat(draws)[:, None]
    with seeded(0):
        others = (asked + 1 + _distinct(len(asked), examples, rows - 1)) % rows
    chosen = torch.cat([others, asked], 1)
    return test.xs[chosen], test.ys[chosen]


def _distinct(rows: int, count: int, among: int) -> Tensor:
    """Draws [rows, count] numbers below `among`, with no repeat in a row."""
    if among < count * count:
        return torch.rand(rows, among).topk(count).indices
    drawn = torch.randint(among, (rows, count))
    while (repeats := (drawn.sort().values.diff() == 0).any(1)).any():  # under half of the rows
        drawn[repeats] = torch.randint(among, (int(repeats.sum()), count))
    return drawn
