"""From columns of any kind to the numbers that the table learner reads."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import pandas as pd

from loopfold.tabular.columns import Column, Dialect, Kind
from loopfold.tabular.mechanisms import Array

MOST_LEVELS = 32  # categories of one column that get an indicator each
DAYS_IN_YEAR = 365.2425


class Reading(TypedDict):
    """How a column is read. It is plain data, so that a pickled estimator outlives this module."""

    kind: Kind
    mark: str | None
    day_first: bool | None
    literal: bool  # its categories are taken as they are spelled
    counts: dict[str, int]  # of each category, the commonest first; "" is the gap
    coded: NotRequired[bool]  # its many categories are numbered, for target statistics
    worded: NotRequired[bool]  # it holds texts, so NA and None are categories


def reading_of(column: Column, around: Dialect, kind: Kind | None = None) -> Reading:
    """`around` is the file's dialect, which settles what the column's own cells leave open."""
    kind, literal = kind or column.kind, column.is_literal
    mark, day_first = dialect = column.dialect.otherwise(around)
    worded = column.kind == "categories"
    counts = Counter(column.categories(dialect, literal, worded) if kind == "categories" else ())
    ordered = dict(sorted(counts.items(), key=lambda level: (-level[1], level[0])))
    coded = len(counts) > MOST_LEVELS and sum(n > 1 for n in counts.values()) >= MOST_LEVELS
    return Reading(
        kind=kind,
        mark=mark,
        day_first=day_first,
        literal=literal,
        counts=ordered,
        coded=coded,
        worded=worded,
    )


def dialect_for(column: Column, reading: Reading, around: Dialect | None) -> Dialect:
    """New rows keep the reading's dialect, unless they are in a file whose own is `around`."""
    known = Dialect(reading["mark"], reading["day_first"])
    if around is None:
        return known.otherwise(column.dialect)
    return column.dialect.otherwise(around).otherwise(known)


def categories_of(column: Column, reading: Reading, dialect: Dialect) -> np.ndarray:
    """Each row's category, named as in the reading's counts."""
    return column.categories(dialect, reading["literal"], reading.get("worded", False))


def encode(
    columns: Sequence[Column], readings: Sequence[Reading], around: Dialect | None = None
) -> Array:
    """[rows, features], with NaN for gaps. The coded columns come last."""
    pairs = sorted(
        zip(columns, readings, strict=True), key=lambda pair: pair[1].get("coded", False)
    )
    features = [
        feature
        for column, reading in pairs
        for feature in _features(column, reading, dialect_for(column, reading, around))
    ]
    return np.stack(features or [np.zeros(len(columns[0].cells))], 1, dtype=np.float64)


def count_coded(readings: Iterable[Reading]) -> int:
    return sum(reading.get("coded", False) for reading in readings)


def for_estimator(x: Array, coded: int) -> Any:
    """What `encode` gave, in a form that tells an estimator which numbers stand for categories."""
    columns = range(x.shape[1] - coded, x.shape[1])
    return pd.DataFrame(x).astype(dict.fromkeys(columns, "category")) if coded else x


def _features(column: Column, reading: Reading, dialect: Dialect) -> list[np.ndarray]:
    match reading["kind"]:
        case "numbers":
            return [column.numbers(dialect)]
        case "dates":
            days = column.days(dialect)
            season, weekday = 2 * np.pi * days / DAYS_IN_YEAR, (np.floor(days) + 3) % 7
            return [days, np.sin(season), np.cos(season), weekday, days % 1]
        case "categories":
            cells, counts = categories_of(column, reading, dialect), reading["counts"]
            return [_codes(cells, counts)] if reading.get("coded") else _indicators(cells, counts)
    return []


def _codes(cells: np.ndarray, counts: dict[str, int]) -> Array:
    places = {name: place for place, name in enumerate(counts)}
    return np.array([places.get(cell, np.nan) for cell in cells])


def _indicators(cells: np.ndarray, counts: dict[str, int]) -> list[np.ndarray]:
    """An indicator for each common category."""
    codes = _codes(cells, counts)
    common = min(sum(count > 1 for count in counts.values()), MOST_LEVELS)
    shown = 1 if len(counts) == 2 else common
    unseen = np.isnan(codes)
    features = [np.where(unseen, np.nan, codes == at).astype(np.float16) for at in range(shown)]
    if common == MOST_LEVELS < len(counts):  # in an estimator pickled before columns were coded
        features.append(np.log([counts.get(cell, 1) for cell in cells]))
    return features
