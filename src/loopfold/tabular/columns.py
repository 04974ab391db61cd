"""Parses a table's columns as numbers, dates or categories, and encodes them as features."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Literal, NamedTuple, TypedDict
from unicodedata import normalize

import numpy as np
import pandas as pd

from loopfold.data.tables import cells as dates
from loopfold.data.tables.cells import (
    ALL_GAPS,
    UNKNOWN,
    StoredNumber,
    as_cell,
    is_doubtful,
    is_gap_among_texts,
    looks_numeric,
    may_group_by_points,
    number,
    telling_mark,
)
from loopfold.errors import LoopfoldError, require

Kind = Literal["numbers", "dates", "categories", "empty"]

# A column holds numbers or dates, and its other cells are mistakes, in either of two cases:
MANY, MOSTLY = 12, 0.8  # it has over 12 distinct cells, and 80% of those fit;
SOME, NEARLY_ALL = 6, 0.95  # it has over 6, and 95% of its rows fit.
MAX_LEVELS = 32  # categories of one column that get an indicator each
DAYS_IN_YEAR = 365.2425
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(
    ["inf", "-inf", "infinity", "-infinity"], np.inf
)
_CODE = re.compile(r"0\d+")
_PLAIN = re.compile(r"-?(0|[1-9]\d{0,13})([.,]\d+)*")  # a number, and not a code such as 007
_DECIMALS = re.compile(r"\d+[.,](\d*[1-9]0*)")


class Dialect(NamedTuple):
    """A dialect says how numbers and dates are written. None means unknown."""

    mark: str | None = None  # the decimal mark, or "both" if a file's columns differ
    day_first: bool | None = None

    @classmethod
    def common_to(cls, columns: Iterable["Column"]) -> "Dialect":
        """Returns the decimal mark and the date order on which the columns agree."""
        marks, orders = (
            set(told) - {None} for told in zip(*(c.dialect for c in columns), strict=True)
        )
        mark = "both" if len(marks) > 1 else next(iter(marks), None)
        return cls(mark, orders.pop() if len(orders) == 1 else None)

    def otherwise(self, other: "Dialect") -> "Dialect":
        """Returns this dialect, with whatever is unknown taken from `other`."""
        day_first = other.day_first if self.day_first is None else self.day_first
        return Dialect(self.mark or other.mark, day_first)


class Column:
    """Holds a column of a file or a data frame, and parses each distinct cell only once.

    `place` describes a row's cell for an error message. `typed` means that the file could have
    stored a number where it stores a text, and `doubts_points` that its kind of file often has
    decimal commas.
    """

    def __init__(
        self,
        name: str,
        cells: pd.Series,
        place: Callable[[int], str],
        typed: bool = False,
        doubts_points: bool = False,
    ) -> None:
        self.name, self.cells, self.place = name, cells, place
        self.typed, self.doubts_points = typed, doubts_points
        self.stored_as: Kind | None = None  # if the cells' dtype tells
        if isinstance(cells.dtype, pd.CategoricalDtype):
            self.stored_as = "categories"
        elif cells.dtype.kind in "biufmM":
            self.stored_as = "dates" if cells.dtype.kind == "M" else "numbers"

    @cached_property
    def _written(self) -> tuple[np.ndarray, list[str]]:
        """Returns each row's index into the distinct cells, and those cells as text."""
        filled = _as_objects(self.cells)
        distinct: dict[tuple[type, str], int] = {}  # the number 1.234 is not the text 1.234
        cells = (cell if isinstance(cell, StoredNumber) else as_cell(cell) for cell in filled)
        codes = [distinct.setdefault((type(cell), cell), len(distinct)) for cell in cells]
        return np.array(codes, np.intp), [cell for _, cell in distinct]

    @cached_property
    def texts(self) -> list[str]:
        """Lists the distinct cells, with "" for every spelling of a missing value."""
        return ["" if text.lower() in ALL_GAPS else text for text in self._cleaned]

    @cached_property
    def _cleaned(self) -> list[str]:
        return [
            cell if isinstance(cell, StoredNumber) else " ".join(normalize("NFKC", cell).split())
            for cell in self._written[1]
        ]

    @cached_property
    def is_literal(self) -> bool:
        """Says whether categories must be taken as spelled, as the versions 1.1 and 1.10 must."""
        if self.stored_as:
            return self.stored_as == "categories"
        decimals = {found[1] for found in map(_DECIMALS.fullmatch, self.texts) if found}
        return len(set(map(len, decimals))) > 1 and any(d.endswith("0") for d in decimals)

    @cached_property
    def kind(self) -> Kind:
        """Infers what the column holds, from its dtype or else from a sample of its cells."""
        if self.stored_as:
            return self.stored_as if self.cells.notna().any() else "empty"
        counted = zip(self.texts, np.bincount(self._written[0]), strict=True)
        filled = [pair for pair in counted if pair[0] and pair[0].lower() not in UNKNOWN]
        if not filled:
            words = {text.lower() for text in self._cleaned if not is_gap_among_texts(text, False)}
            return "categories" if {"na", "none"} <= words else "empty"
        sample, rows = zip(*filled[:: len(filled) // 500 + 1], strict=True)

        def mostly(fits: list[bool]) -> bool:
            by_cells = len(fits) > MANY and np.mean(fits) >= MOSTLY
            by_rows = len(fits) > SOME and np.average(fits, weights=rows) >= NEARLY_ALL
            return bool(all(fits) or by_cells or by_rows)

        stored = [isinstance(text, StoredNumber) for text in sample]
        if self.typed and not any(stored) and any(map(_CODE.fullmatch, sample)):
            return "categories"  # stored as text to keep their zeros, as postcodes are
        dated = [not isinstance(text, StoredNumber) and dates.is_date(text) for text in sample]
        numeric = [text.lower() in _WORDS or looks_numeric(text) for text in sample]
        if all(dated) or (mostly(dated) and not mostly(numeric)):
            return "dates"
        return "numbers" if mostly(numeric) else "categories"

    @cached_property
    def dialect(self) -> Dialect:
        """Returns the dialect that the column's own cells show."""
        if self.stored_as is None and self.kind == "numbers":
            return Dialect(mark=telling_mark(self.texts))
        if self.stored_as is None and self.kind == "dates":
            return Dialect(day_first=dates.is_day_first(self.texts))
        return Dialect()

    def numbers(self, dialect: Dialect) -> np.ndarray:
        """Returns each row's number, or NaN where it is missing."""
        if self.cells.dtype.kind == "m":
            values = self.cells.dt.total_seconds().to_numpy(float, na_value=np.nan)
        elif self.stored_as == "numbers":
            values = self.cells.to_numpy(float, na_value=np.nan)
        else:
            values = self._written_numbers(dialect.mark)
        if (infinite := np.isinf(values)).any():
            place = self.place(int(infinite.argmax()))
            raise LoopfoldError(f"{place} is infinite; give a finite number, or leave it empty")
        return values

    def _written_numbers(self, mark: str | None) -> np.ndarray:
        if mark in (None, "both"):
            asks = mark == "both" or self.doubts_points or may_group_by_points(self.texts)
            self._refuse_any(
                lambda text: ("," in text or (asks and "." in text)) and is_doubtful(text),
                "has a mark that may be for decimals or for thousands; say which with --decimal",
            )
        if mark != ",":
            with suppress(ValueError):  # the usual case, and many times faster
                return np.array([float(text or "nan") for text in self.texts])[self._written[0]]
        return self._parsed(lambda text: _WORDS.get(text.lower(), _number(text, mark)), "number")

    def days(self, dialect: Dialect) -> np.ndarray:
        """Returns each row's date in days since 1970, or NaN where it is missing."""
        if self.stored_as == "dates":
            since = pd.to_datetime(self.cells, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
            return since.dt.total_seconds().to_numpy(float, na_value=np.nan) / 86_400
        if dialect.day_first is None:
            self._refuse_any(
                dates.needs_order,
                "may begin with the day or with the month; say which with --dates, or write it as "
                "2024-01-31",
            )
        return self._parsed(lambda text: dates.days(text, dialect.day_first is not False), "date")

    def categories(
        self, dialect: Dialect, literal: bool = False, worded: bool = False
    ) -> np.ndarray:
        """Returns each row's category, or "" where it is missing.

        Unless `literal`, "Red" and "red." are one category, as are 1, 1.0 and 1,0. If `worded`,
        then NA, None and the like are categories, and not missing values.
        """

        def name(text: str) -> str:
            value = _number(text, dialect.mark) if _PLAIN.fullmatch(text) else None
            return text.casefold().removesuffix(".") if value is None else f"{value:.15g}"

        codes, written = self._written
        texts, has_plus = self.texts, "+" in self.texts
        if worded:
            texts = ["" if is_gap_among_texts(text, has_plus) else text for text in self._cleaned]
        return np.array(list(map(str, written) if literal else map(name, texts)), object)[codes]

    def _parsed(self, parse: Callable[[str], float | None], what: str) -> np.ndarray:
        values = [np.nan if not t or t.lower() in UNKNOWN else parse(t) for t in self.texts]
        if None in values:
            self._refuse(
                values.index(None),
                f"is not a {what} in the form of the column's others; mend it, or leave it empty",
            )
        return np.array(values, float)[self._written[0]]

    def _refuse_any(self, is_wrong: Callable[[str], bool], complaint: str) -> None:
        for code, text in enumerate(self.texts):
            if is_wrong(text):
                self._refuse(code, complaint)

    def _refuse(self, code: int, complaint: str) -> None:
        place = self.place(int((self._written[0] == code).argmax()))
        raise LoopfoldError(f"{place}: {self.texts[code]!r:.40} {complaint}")


def _as_objects(cells: pd.Series) -> np.ndarray:
    """Returns the cells, with None for the missing. A Series' own methods are slow for one row."""
    array, gap = cells.array, np.array(None)
    if isinstance(array, pd.Categorical):  # a missing cell has the code -1
        return np.append(array.categories.to_numpy(object), gap)[array.codes]
    values = np.asarray(array.astype(object))
    return np.where(pd.isna(values), gap, values)


def _number(text: str, mark: str | None) -> float | None:
    return number(text, "," if mark == "," else ".")


def frame_columns(frame: pd.DataFrame) -> list[Column]:
    """Returns the columns of a data frame."""

    def column(name: Hashable, cells: pd.Series) -> Column:
        cells = cells.infer_objects() if cells.dtype == object else cells
        require(cells.dtype.kind != "c", "Complex data not supported")
        cells = cells.dt.to_timestamp() if isinstance(cells.dtype, pd.PeriodDtype) else cells
        return Column(str(name), cells, lambda row: f"row {row}, column {name!r}")

    return [column(name, cells) for name, cells in frame.items()]


class ColumnSpec(TypedDict):
    """A spec says how a column is encoded. It is plain data, since estimators pickle it."""

    kind: Kind
    mark: str | None
    day_first: bool | None
    literal: bool  # its categories are taken as they are spelled
    counts: dict[str, int]  # of each category, the commonest first; "" counts the missing
    coded: bool  # its many categories are numbered, for target encoding
    worded: bool  # it holds texts, so NA and None are categories


def infer_spec(column: Column, around: Dialect, kind: Kind | None = None) -> ColumnSpec:
    """Infers a column's spec. The file's dialect, `around`, settles what its cells leave open."""
    kind, literal = kind or column.kind, column.is_literal
    dialect = column.dialect.otherwise(around)
    worded = column.kind == "categories"
    counts = Counter(column.categories(dialect, literal, worded) if kind == "categories" else ())
    ordered = dict(sorted(counts.items(), key=lambda level: (-level[1], level[0])))
    coded = len(counts) > MAX_LEVELS and sum(n > 1 for n in counts.values()) >= MAX_LEVELS
    return ColumnSpec(
        kind=kind,
        mark=dialect.mark,
        day_first=dialect.day_first,
        literal=literal,
        counts=ordered,
        coded=coded,
        worded=worded,
    )


def dialect_for(column: Column, spec: ColumnSpec, around: Dialect | None) -> Dialect:
    """Returns the dialect of new rows: the spec's, unless they have a file's dialect `around`."""
    known = Dialect(spec["mark"], spec["day_first"])
    if around is None:
        return known.otherwise(column.dialect)
    return column.dialect.otherwise(around).otherwise(known)


def categories_of(column: Column, spec: ColumnSpec, dialect: Dialect) -> np.ndarray:
    """Returns each row's category, named as in the spec's counts."""
    return column.categories(dialect, spec["literal"], spec["worded"])


def encode(
    columns: Sequence[Column], specs: Sequence[ColumnSpec], around: Dialect | None = None
) -> np.ndarray:
    """Returns the features [rows, features], with NaN if missing. Coded columns come last."""
    pairs = sorted(zip(columns, specs, strict=True), key=lambda pair: pair[1]["coded"])
    features = [
        feature
        for column, spec in pairs
        for feature in _features(column, spec, dialect_for(column, spec, around))
    ]
    return np.stack(features or [np.zeros(len(columns[0].cells))], 1, dtype=np.float64)


def encode_frame(frame: pd.DataFrame, specs: Sequence[ColumnSpec]) -> np.ndarray:
    """Returns the features of a data frame, as `encode` does. Plain numbers are taken at once."""
    if all(spec["kind"] == "numbers" for spec in specs):
        values = frame.to_numpy()
        if values.dtype.kind in "biuf" and not np.isinf(values).any():
            return values.astype(np.float64, order="C")
    return encode(frame_columns(frame), specs)


def feature_sources(specs: Sequence[ColumnSpec]) -> np.ndarray:
    """Returns the index of the column from which `encode` makes each feature."""
    blank = Column("", pd.Series([None]), str)
    order = sorted(range(len(specs)), key=lambda index: specs[index]["coded"])
    return np.repeat(order, [len(_features(blank, specs[index], Dialect())) for index in order])


def count_coded(specs: Iterable[ColumnSpec]) -> int:
    """Counts the columns whose categories are numbered, and not one-hot."""
    return sum(spec["coded"] for spec in specs)


def for_estimator(x: np.ndarray, coded: int) -> np.ndarray | pd.DataFrame:
    """Marks the last `coded` columns of `encode`'s result as categorical, for an estimator."""
    columns = range(x.shape[1] - coded, x.shape[1])
    return pd.DataFrame(x).astype(dict.fromkeys(columns, "category")) if coded else x


def _features(column: Column, spec: ColumnSpec, dialect: Dialect) -> list[np.ndarray]:
    match spec["kind"]:
        case "numbers":
            return [column.numbers(dialect)]
        case "dates":
            days = column.days(dialect)
            season, weekday = 2 * np.pi * days / DAYS_IN_YEAR, (np.floor(days) + 3) % 7
            return [days, np.sin(season), np.cos(season), weekday, days % 1]
        case "categories":
            cells, counts = categories_of(column, spec, dialect), spec["counts"]
            return [_codes(cells, counts)] if spec["coded"] else _indicators(cells, counts)
    return []


def _codes(cells: np.ndarray, counts: dict[str, int]) -> np.ndarray:
    places = {name: place for place, name in enumerate(counts)}
    return np.array([places.get(cell, np.nan) for cell in cells])


def _indicators(cells: np.ndarray, counts: dict[str, int]) -> list[np.ndarray]:
    """Returns a one-hot feature for each common category, or a single one for two categories."""
    codes = _codes(cells, counts)
    common = min(sum(count > 1 for count in counts.values()), MAX_LEVELS)
    shown = 1 if len(counts) == 2 else common
    unseen = np.isnan(codes)
    features = [np.where(unseen, np.nan, codes == at).astype(np.float16) for at in range(shown)]
    if common == MAX_LEVELS < len(counts):  # the rarer ones differ only by their counts
        features.append(np.log([counts.get(cell, 1) for cell in cells]))
    return features
