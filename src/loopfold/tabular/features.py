"""From columns of any kind to the numbers that the table learner reads.

Features for the columns that have too many categories to give each an indicator.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder

from loopfold.tabular.columns import Column, Dialect, Kind
from loopfold.tabular.input_map import Scale, softened
from loopfold.tabular.prior import Array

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


FOLDS = 10
SMOOTHING = 2.0  # rows at the overall mean that are added to each category
COMMON_SHARE = 1 / 50  # of the examples; such a category also gets an indicator, for interactions


def with_statistics(x: Array, y: Array, coded: int, seed: int) -> Array:
    """`x` with features in place of its last `coded` columns, which number categories.

    The first rows of `x` are the examples, whose targets are `y`. A category's effect is its mean
    of what the other columns leave unexplained, which is far less noisy than its mean target.
    """
    n = len(y)
    plain, codes = x[:, :-coded], np.nan_to_num(x[:, -coded:] + 1).astype(int)  # 0 is unseen
    residuals, effects = _residuals(plain[:n], y), np.zeros(codes.shape)
    for column in [*range(coded), *range(coded - 1)]:  # again, once the later effects are known
        others = np.delete(effects[:n], column, 1).sum(1)
        effects[:, column] = _cross_fitted(codes[:, [column]], residuals - others, seed)
    return np.column_stack([plain, *(_frequencies(column, n) for column in codes.T), effects])


def _residuals(x: Array, y: Array) -> Array:
    if not x.size:
        return y
    cells = torch.from_numpy(x)[None]
    standard = softened(Scale.of(cells).standard(cells))[0].numpy()
    return y - Ridge(alpha=x.shape[1]).fit(standard, y).predict(standard)


def _cross_fitted(codes: np.ndarray, y: Array, seed: int) -> Array:
    """Each row's category mean, from the other folds for an example and from all for a new row.

    The encoder's own `fit_transform` leaves each fold's overall mean in, and that would tell the
    learner about the targets that were held out.
    """
    n, means = len(y), np.zeros(len(codes))
    folds = KFold(FOLDS, shuffle=True, random_state=seed).split(y)
    for known, asked in [*folds, (np.arange(n), np.arange(n, len(codes)))]:
        encoder = TargetEncoder(target_type="continuous", smooth=SMOOTHING)
        encoder.fit(codes[known], y[known])
        means[asked] = np.ravel(encoder.transform(codes[asked])) - encoder.target_mean_
    return means


def _frequencies(codes: np.ndarray, n: int) -> Array:
    """An indicator for each common category, and the log of each category's count."""
    counts = np.bincount(codes[:n], minlength=codes.max() + 1)
    common = np.flatnonzero(counts >= COMMON_SHARE * n)
    return np.column_stack([codes[:, None] == common, np.log(counts[codes].clip(1))])
