"""From columns of any kind to the numbers that the table learner reads."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from loopfold.data.columns import Column, Dialect, Kind
from loopfold.data.mechanisms import Array

MOST_LEVELS = 32  # of a category, that get a column each
DAYS_IN_YEAR = 365.2425


class Reading(TypedDict):
    """How a column is read. It is plain data, so that a pickled estimator outlives this module."""

    kind: Kind
    counts: dict[str, int]  # of each category, the commonest first; "" is the gap


def reading_of(column: Column, dialect: Dialect, kind: Kind | None = None) -> Reading:
    kind = kind or column.kind()
    counts = Counter(column.categories(dialect) if kind == "categories" else ())
    return Reading(kind=kind, counts=dict(sorted(counts.items(), key=lambda n: (-n[1], n[0]))))


def encode(columns: Sequence[Column], readings: Sequence[Reading], dialect: Dialect) -> Array:
    """[rows, features], with NaN for gaps."""
    features = [
        feature
        for column, reading in zip(columns, readings, strict=True)
        for feature in _features(column, reading, dialect)
    ]
    return np.stack(features or [np.zeros(len(columns[0].cells))], 1)


def _features(column: Column, reading: Reading, dialect: Dialect) -> list[Array]:
    match reading["kind"]:
        case "numbers":
            return [column.numbers(dialect)]
        case "dates":
            days = column.days(dialect)
            season, weekday = 2 * np.pi * days / DAYS_IN_YEAR, (np.floor(days) + 3) % 7
            return [days, np.sin(season), np.cos(season), weekday, days % 1]
        case "categories":
            return _indicators(column.categories(dialect), reading["counts"])
    return []


def _indicators(cells: np.ndarray, counts: dict[str, int]) -> list[Array]:
    """A new category counts as a gap. Rare ones are told apart only by how often they occur."""
    places = {name: place for place, name in enumerate(counts)}
    codes = np.array([places.get(cell, np.nan) for cell in cells])
    common = min(sum(count > 1 for count in counts.values()), MOST_LEVELS)
    shown = 1 if len(counts) == 2 else common
    features = [np.where(np.isnan(codes), np.nan, codes == place) for place in range(shown)]
    if common == MOST_LEVELS < len(counts):
        features.append(np.log([counts.get(cell, 1) for cell in cells]))
    return features
