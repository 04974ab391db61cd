"""One column of a file or a data frame, and its cells as numbers, as dates or as categories."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Literal, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd

from loopfold.data import dates
from loopfold.data.mechanisms import Array
from loopfold.data.numbers import GAPS, decimal_mark, number
from loopfold.data.workbook import as_text
from loopfold.errors import LoopfoldError, require

Kind = Literal["numbers", "dates", "categories", "empty"]

FEW_LEVELS = 12  # so few different cells are categories unless every one is a number
MOSTLY = 0.8  # of more, this share makes the others mistakes
_GAPS = GAPS | {"--", "\u2013", "\u2014", ".", "n.a.", "n.a", "<na>", "nat", "nil", "\\n"}
_GAPS |= {"missing", "(blank)", "(null)", "#null!", "#div/0!", "#value!", "#num!", "#ref!", "#nv"}
_UNKNOWN = frozenset(["unknown", "not available", "not applicable", "tbd"])  # among values, a gap


class Dialect(NamedTuple):
    """How a file writes numbers and dates. None stands for ambiguous."""

    mark: str | None = None
    day_first: bool | None = None

    def or_that_of(self, columns: Sequence["Column"]) -> "Dialect":
        written = [column.texts for column in columns if column.stored_as in (None, "categories")]
        mark = self.mark or decimal_mark(text for texts in written for text in texts)
        if self.day_first is not None:
            return Dialect(mark, self.day_first)
        return Dialect(mark, dates.is_day_first(text for texts in written for text in texts))


class Column:
    """Each different cell is parsed once."""

    def __init__(self, name: str, cells: pd.Series, place: Callable[[int], str]) -> None:
        self.name, self.cells, self.place = name, cells, place
        self.stored_as: Kind | None = None
        if isinstance(cells.dtype, pd.CategoricalDtype):
            self.stored_as = "categories"
        elif cells.dtype.kind in "biufmM":
            self.stored_as = "dates" if cells.dtype.kind == "M" else "numbers"

    @cached_property
    def _factors(self) -> tuple[np.ndarray, list[str]]:
        filled = self.cells.astype(object).where(self.cells.notna(), None)
        codes, texts = pd.factorize(np.array([as_text(cell) for cell in filled], object))
        cleaned = (" ".join(normalize("NFKC", text).split()) for text in texts)
        return codes, ["" if text.lower() in _GAPS else text for text in cleaned]

    @property
    def texts(self) -> list[str]:
        """The different cells, with "" for every spelling of a gap."""
        return self._factors[1]

    def kind(self) -> Kind:
        if self.stored_as:
            return self.stored_as if self.cells.notna().any() else "empty"
        sample = [text for text in self.texts if text and text.lower() not in _UNKNOWN]
        sample = sample[:: len(sample) // 500 + 1]
        if not sample:
            return "empty"
        needed = len(sample) * (MOSTLY if len(sample) > FEW_LEVELS else 1)
        dated = max(
            sum(dates.days(text, order) is not None for text in sample) for order in (True, False)
        )
        if dated >= (len(sample) if sample[0].isdigit() else needed):
            return "dates"
        numeric = sum(any(number(text, mark) is not None for mark in ".,") for text in sample)
        return "numbers" if numeric >= needed else "categories"

    def numbers(self, dialect: Dialect) -> Array:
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

    def _written_numbers(self, mark: str | None) -> Array:
        if mark != ",":
            with suppress(ValueError):  # the usual case, and many times faster
                return np.array([float(text or "nan") for text in self.texts])[self._factors[0]]
        usual = mark or "."
        if mark is None:
            self._refuse_any(
                lambda text: "," in text and number(text, ",") is not None,
                "has a comma that may mark decimals or thousands; say which with --decimal",
            )
        # A workbook's numbers have points, even where its texts have commas.
        fits = {m: sum(number(text, m) is not None for text in self.texts[:500]) for m in ".,"}
        chosen = max(fits, key=lambda m: (fits[m], m == usual))
        return self._parsed(lambda text: number(text, chosen), "a number")

    def days(self, dialect: Dialect) -> Array:
        """Since 1970."""
        if self.stored_as == "dates":
            since = pd.to_datetime(self.cells, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
            return since.dt.total_seconds().to_numpy(float, na_value=np.nan) / 86_400
        order = dates.is_day_first(self.texts)
        order = dialect.day_first if order is None else order
        if order is None:
            self._refuse_any(
                dates.needs_order,
                "may begin with the day or with the month; say which with --dates, or write it as "
                "2024-01-31",
            )
        return self._parsed(lambda text: dates.days(text, bool(order)), "a date")

    def categories(self, dialect: Dialect) -> np.ndarray:
        """Without case or a full stop, and with one spelling for a number: 1, 1.0 and 1,0 agree."""
        names = [_category(text, dialect.mark or ".") for text in self.texts]
        return np.array(names, object)[self._factors[0]]

    def _parsed(self, parse: Callable[[str], float | None], what: str) -> Array:
        values = {
            text: np.nan if not text or text.lower() in _UNKNOWN else parse(text)
            for text in self.texts
        }
        self._refuse_any(
            lambda text: values[text] is None,
            f"is not {what}, as the column's other cells are; mend it, or leave it empty",
        )
        return np.array([values[text] for text in self.texts], float)[self._factors[0]]

    def _refuse_any(self, is_wrong: Callable[[str], bool], complaint: str) -> None:
        codes, texts = self._factors
        for code, text in enumerate(texts):
            if is_wrong(text):
                place = self.place(int((codes == code).argmax()))
                raise LoopfoldError(f"{place}: {text!r:.40} {complaint}")


def _category(text: str, mark: str) -> str:
    value = number(text, mark)
    is_exact = value is not None and abs(value) < 1e15
    return repr(value) if is_exact else text.casefold().removesuffix(".")


def frame_columns(frame: pd.DataFrame) -> list[Column]:
    def column(index: int) -> Column:
        name, cells = frame.columns[index], frame.iloc[:, index]
        require(cells.dtype.kind != "c", "Complex data not supported")
        cells = cells.infer_objects()
        return Column(str(name), cells, lambda row: f"row {row}, column {name!r}")

    return [column(index) for index in range(frame.shape[1])]
