"""One column of a file or a data frame, and its cells as numbers, as dates or as categories.

From columns of any kind to the numbers that the table learner reads.

Features for the columns that have too many categories to give each an indicator.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict
from unicodedata import normalize

import numpy as np
import pandas as pd

from loopfold.data.tables import cells as dates
from loopfold.data.tables.cells import (
    ALL_GAPS,
    UNKNOWN,
    StoredNumber,
    is_doubtful,
    is_gap_among_texts,
    looks_numeric,
    may_group_by_points,
    number,
    telling_mark,
)
from loopfold.data.tables.records import as_cell
from loopfold.errors import LoopfoldError, require

Kind = Literal["numbers", "dates", "categories", "empty"]

# A column holds numbers or dates, and its other cells are mistakes, in either of two cases:
MANY, MOSTLY = 12, 0.8  # it has over 12 distinct cells, and 80% of those fit;
SOME, NEARLY_ALL = 6, 0.95  # it has over 6, and 95% of its rows fit.
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(
    ["inf", "-inf", "infinity", "-infinity"], np.inf
)
_CODE = re.compile(r"0\d+")
_DECIMALS = re.compile(r"\d+[.,](\d*[1-9]0*)")


class Dialect(NamedTuple):
    """How numbers and dates are written. None means unknown."""

    mark: str | None = None  # or "both", where a file's columns differ
    day_first: bool | None = None

    @classmethod
    def common_to(cls, columns: Iterable["Column"]) -> "Dialect":
        marks, orders = (
            set(told) - {None} for told in zip(*(c.dialect for c in columns), strict=True)
        )
        mark = "both" if len(marks) > 1 else next(iter(marks), None)
        return cls(mark, orders.pop() if len(orders) == 1 else None)

    def otherwise(self, other: "Dialect") -> "Dialect":
        day_first = other.day_first if self.day_first is None else self.day_first
        return Dialect(self.mark or other.mark, day_first)


class Column:
    """A column's cells. Each distinct one is parsed only once."""

    def __init__(
        self,
        name: str,
        cells: pd.Series,
        place: Callable[[int], str],
        typed: bool = False,
        doubts_points: bool = False,
    ) -> None:
        """`typed` means that the file could have stored a number where it stores a text.

        `doubts_points` means that its kind of file often has decimal commas.
        """
        self.name, self.cells, self.place = name, cells, place
        self.typed, self.doubts_points = typed, doubts_points
        self.stored_as: Kind | None = None
        if isinstance(cells.dtype, pd.CategoricalDtype):
            self.stored_as = "categories"
        elif cells.dtype.kind in "biufmM":
            self.stored_as = "dates" if cells.dtype.kind == "M" else "numbers"

    @cached_property
    def _written(self) -> tuple[np.ndarray, list[str]]:
        """Each row's index into the distinct cells, and those cells as text."""
        filled = self.cells.astype(object).where(self.cells.notna(), None)
        distinct: dict[tuple[type, str], int] = {}  # the number 1.234 is not the text 1.234
        cells = (cell if isinstance(cell, StoredNumber) else as_cell(cell) for cell in filled)
        codes = [distinct.setdefault((type(cell), cell), len(distinct)) for cell in cells]
        return np.array(codes, np.intp), [cell for _, cell in distinct]

    @cached_property
    def texts(self) -> list[str]:
        """The distinct cells, with "" for every spelling of a gap."""

        return ["" if text.lower() in ALL_GAPS else text for text in self._cleaned]

    @cached_property
    def _cleaned(self) -> list[str]:
        return [
            cell if isinstance(cell, StoredNumber) else " ".join(normalize("NFKC", cell).split())
            for cell in self._written[1]
        ]

    @cached_property
    def is_literal(self) -> bool:
        """Whether its categories are to be taken as spelled, as the versions 1.1 and 1.10 are."""
        if self.stored_as:
            return self.stored_as == "categories"
        decimals = {found[1] for found in map(_DECIMALS.fullmatch, self.texts) if found}
        return len(set(map(len, decimals))) > 1 and any(d.endswith("0") for d in decimals)

    @cached_property
    def kind(self) -> Kind:
        if self.stored_as:
            return self.stored_as if self.cells.notna().any() else "empty"
        counted = zip(self.texts, np.bincount(self._written[0]), strict=True)
        filled = [pair for pair in counted if pair[0] and pair[0].lower() not in UNKNOWN]
        if not filled:
            words = {text.lower() for text in self._cleaned if not is_gap_among_texts(text, False)}
            return "categories" if {"na", "none"} <= words else "empty"
        sample, rows = zip(*filled[:: len(filled) // 500 + 1], strict=True)

        def prevail(fits: list[bool]) -> bool:
            by_cells = len(fits) > MANY and np.mean(fits) >= MOSTLY
            by_rows = len(fits) > SOME and np.average(fits, weights=rows) >= NEARLY_ALL
            return bool(all(fits) or by_cells or by_rows)

        stored = [isinstance(text, StoredNumber) for text in sample]
        if self.typed and not any(stored) and any(map(_CODE.fullmatch, sample)):
            return "categories"  # stored as text to keep their zeros, as postcodes are
        dated = [not isinstance(text, StoredNumber) and dates.is_date(text) for text in sample]
        numeric = [text.lower() in _WORDS or looks_numeric(text) for text in sample]
        if all(dated) or (prevail(dated) and not prevail(numeric)):
            return "dates"
        return "numbers" if prevail(numeric) else "categories"

    @cached_property
    def dialect(self) -> Dialect:
        """The dialect that the column's own cells show."""
        if self.stored_as is None and self.kind == "numbers":
            return Dialect(mark=telling_mark(self.texts))
        if self.stored_as is None and self.kind == "dates":
            return Dialect(day_first=dates.is_day_first(self.texts))
        return Dialect()

    def numbers(self, dialect: Dialect) -> np.ndarray:
        """NaN stands for a gap."""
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
        """Days since 1970."""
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
        """Each row's category. Unless `literal`, Red and red. are one, as are 1, 1.0 and 1,0.

        If it is `worded`, then NA, None and the like are categories, and not gaps.
        """

        def name(text: str) -> str:
            is_plain = re.fullmatch(
                r"-?(0|[1-9]\d{0,13})([.,]\d+)*", text
            )  # not a code such as 007
            value = _number(text, dialect.mark) if is_plain else None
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


def _number(text: str, mark: str | None) -> float | None:
    return number(text, "," if mark == "," else ".")


def frame_columns(frame: pd.DataFrame) -> list[Column]:
    def column(index: int) -> Column:
        name, cells = frame.columns[index], frame.iloc[:, index].infer_objects()
        require(cells.dtype.kind != "c", "Complex data not supported")
        cells = cells.dt.to_timestamp() if isinstance(cells.dtype, pd.PeriodDtype) else cells
        return Column(str(name), cells, lambda row: f"row {row}, column {name!r}")

    return [column(index) for index in range(frame.shape[1])]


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
) -> np.ndarray:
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


def for_estimator(x: np.ndarray, coded: int) -> Any:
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


def _codes(cells: np.ndarray, counts: dict[str, int]) -> np.ndarray:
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
