"""From columns of any kind to the numbers that the table learner reads."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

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


def reading_of(column: Column, around: Dialect, kind: Kind | None = None) -> Reading:
    """`around` is the file's dialect, which settles what the column's own cells leave open."""
    kind, literal = kind or column.kind, column.is_literal
    mark, day_first = dialect = column.dialect.otherwise(around)
    counts = Counter(column.categories(dialect, literal) if kind == "categories" else ())
    ordered = dict(sorted(counts.items(), key=lambda level: (-level[1], level[0])))
    return Reading(kind=kind, mark=mark, day_first=day_first, literal=literal, counts=ordered)


def dialect_for(column: Column, reading: Reading, around: Dialect | None) -> Dialect:
    """New rows keep the reading's dialect, unless they are in a file whose own is `around`."""
    known = Dialect(reading["mark"], reading["day_first"])
    if around is None:
        return known.otherwise(column.dialect)
    return column.dialect.otherwise(around).otherwise(known)


def encode(
    columns: Sequence[Column], readings: Sequence[Reading], around: Dialect | None = None
) -> Array:
    """[rows, features], with NaN for gaps."""
    features = [
        feature
        for column, reading in zip(columns, readings, strict=True)
        for feature in _features(column, reading, dialect_for(column, reading, around))
    ]
    return np.stack(features or [np.zeros(len(columns[0].cells))], 1, dtype=np.float64)


def _features(column: Column, reading: Reading, dialect: Dialect) -> list[np.ndarray]:
    match reading["kind"]:
        case "numbers":
            return [column.numbers(dialect)]
        case "dates":
            days = column.days(dialect)
            season, weekday = 2 * np.pi * days / DAYS_IN_YEAR, (np.floor(days) + 3) % 7
            return [days, np.sin(season), np.cos(season), weekday, days % 1]
        case "categories":
            return _indicators(column.categories(dialect, reading["literal"]), reading["counts"])
    return []


def _indicators(cells: np.ndarray, counts: dict[str, int]) -> list[np.ndarray]:
    """An indicator for each common category and, if there are more, the log of each count."""
    places = {name: place for place, name in enumerate(counts)}
    codes = np.array([places.get(cell, np.nan) for cell in cells])
    common = min(sum(count > 1 for count in counts.values()), MOST_LEVELS)
    shown = 1 if len(counts) == 2 else common
    unseen = np.isnan(codes)
    features = [np.where(unseen, np.nan, codes == at).astype(np.float16) for at in range(shown)]
    if common == MOST_LEVELS < len(counts):
        features.append(np.log([counts.get(cell, 1) for cell in cells]))
    return features
