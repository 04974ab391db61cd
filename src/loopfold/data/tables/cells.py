"""What the text of a cell means: a gap, a number, a date, or the mark of an unlabelled row.

Numbers and dates are read as people and spreadsheets write them: 1.234,5, (12), 5 % and $3, or
2024-01-31, 31.01.2024, 1/31/24 9:30 PM and 31 Jan 2024.
"""

import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from unicodedata import normalize

from loopfold.errors import require

GAPS = frozenset(["", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null"])
ALL_GAPS = GAPS | {"--", "\u2013", "\u2014", ".", "n.a.", "n.a", "<na>", "nat", "nil", "\\n"}
ALL_GAPS |= {"missing", "(blank)", "(null)", "#null!", "#div/0!", "#value!", "#num!", "#ref!"}
UNKNOWN = frozenset(["unknown", "not available", "not applicable", "tbd"])  # gaps, or a category
# In a column of texts, these gaps are values: NA is Namibia, and None may be a dose.
_GAP_WORDS = frozenset(["na", "n/a", "n.a.", "n.a", "none", "null", "nil", "missing"])

_SURROGATE = re.compile("[\ud800-\udfff]")
_DECORATION = re.compile(r"^'|^=\"|\"$|[$€£¥%\s'’]")
# Babel's parse_decimal takes 1_000 and nan for numbers, and either 1,2,3 too or not +1,234.
_FORMS = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{group}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


class StoredNumber(str):
    """The text of a cell that its file stores as a number. No decimal mark applies to it."""

    __slots__ = ("value",)
    value: float

    @classmethod
    def of(cls, text: str, value: float) -> "StoredNumber":
        cell = cls(text)
        cell.value = value
        return cell


def as_text(value: object) -> str:
    """Returns a typed value as a CSV file would spell it."""
    if isinstance(value, str):  # JSON can spell a lone surrogate, which nothing can encode
        return value if value.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value)
    if value is None or value != value:
        return ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def as_cell(value: object) -> str:
    """Does what `as_text` does, but a number, a duration or a time becomes a `StoredNumber`."""
    text = as_text(value)
    if not text or isinstance(value, str | bool):
        return text
    if isinstance(value, time | timedelta):
        return StoredNumber.of(text, seconds(value))
    if isinstance(value, int | float | Decimal):
        return StoredNumber.of(text, float(text))
    return StoredNumber.of(text, float(value)) if isinstance(value, Real) else text


def seconds(value: time | timedelta) -> float:
    """Returns a duration, or the time since midnight, in seconds."""
    if isinstance(value, time):
        value = timedelta(hours=value.hour, minutes=value.minute, seconds=value.second)
    return value.total_seconds()


def is_gap_among_texts(cell: str, has_plus: bool) -> bool:
    """Returns whether a cell in a column of texts is empty, a mark such as ?, or an error code.

    If the column `has_plus`, a minus sign is a value.
    """
    if cell.lower() in _GAP_WORDS or cell in ("Nan", "Nat", "NAT") or (has_plus and cell == "-"):
        return False
    return cell.lower() in ALL_GAPS


def stripped(cell: str) -> str:
    """Removes the spaces and invisible marks around a cell. A `StoredNumber` stays one."""
    return cell if isinstance(cell, StoredNumber) else cell.strip().strip("\ufeff\u200b")


def with_spaces(cell: str) -> str:
    """Does what `stripped` does, but keeps the spaces of a cell that has anything else."""
    if cell.isspace():
        return ""
    return cell if cell.isascii() else cell.strip("\ufeff\u200b")


def number(cell: str, mark: str) -> float | None:
    """Returns the cell's value with `mark` as the decimal mark, or None if it is no number."""
    if isinstance(cell, StoredNumber):
        return cell.value
    text = _DECORATION.sub("", normalize("NFKC", cell)).replace("−", "-")
    text = re.sub(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", text)  # accountants' negatives
    if not _FORMS[mark].fullmatch(text):
        return None
    value = float(text.replace("," if mark == "." else ".", "").replace(mark, "."))
    return value / 100 if "%" in cell else value


def looks_numeric(cell: str) -> bool:
    """Returns whether the cell is a number under either decimal mark."""
    return any(number(cell, mark) is not None for mark in _FORMS)


def telling_mark(cells: Iterable[str]) -> str | None:
    """Returns the decimal mark of the first cell that is a number under only one mark."""
    for cell in cells:
        if "," in cell or "." in cell:
            by_point, by_comma = number(cell, "."), number(cell, ",")
            if (by_point is None) != (by_comma is None):
                return "," if by_point is None else "."
    return None


def is_doubtful(cell: str) -> bool:
    """Returns whether a value depends on the decimal mark, as that of 1,234 or 1.234 does."""
    return len({number(cell, mark) for mark in _FORMS} - {None}) > 1


def may_group_by_points(cells: Iterable[str]) -> bool:
    """Returns whether a column has numbers such as 950, beside which 1.201 may mean 1201."""
    plain = (cell for cell in cells if isinstance(cell, StoredNumber) or "." not in cell)
    return any(abs(number(cell, ".") or 0) >= 10 for cell in plain)


def decimal_mark(cells: Iterable[str], where: object) -> str:
    """Returns the cells' decimal mark, by default a point. Refuses a doubt such as 1,234."""
    marked = [cell for cell in cells if "," in cell or "." in cell]
    mark = telling_mark(marked)
    require(
        mark or not any("," in cell and is_doubtful(cell) for cell in marked),
        f"{where}: commas, as in 1,234, may mark decimals or thousands; use decimal points",
    )
    return mark or "."


LAST_SHORT_YEAR = 2039  # so 40 is 1940

# pandas parses dates, but these patterns say what a date is and which part comes first. Left to
# itself, it takes "March" and "1-2" for dates, and swaps day and month from one cell to the next.
_TIME = r"(?:(?:T|,? +)(\d\d?:\d\d[\d:.]* ?(?:[ap]m)? ?(?:Z|UTC|GMT|[-+]\d\d:?\d*)?))?"
_NANOSECONDS = re.compile(r"(?<=:\d\d\.\d{6})\d+")  # with them, pandas ends at the year 2262
_YEAR_FIRST = re.compile(rf"(\d{{4}})([-/.])(\d\d?)\2(\d\d?){_TIME}", re.I)
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{{4}}|\d\d){_TIME}", re.I)
_COMPACT = re.compile(r"((?:19|20)\d\d)()(\d\d)(\d\d)()")
_MONTH = re.compile(r"((?:19|20)\d\d)(-)(\d\d)()()")
_NAME = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NAMED_MONTH = re.compile(rf"{_NAME}\.?[ -](\d{{4}}|(?<=-)\d\d)", re.I)
_YEAR_AND_NAME = re.compile(rf"\d{{4}}[ /-]{_NAME}[ /-]\d\d?", re.I)
_NAMED = re.compile(
    r"(?:[a-z]{3,9},? )?(?:\d\d?(?:st|nd|rd|th|\.)?[ /-]?[a-z]{3,9}\.?|[a-z]{3,9}\.?[ /-]"
    rf"\d\d?(?:st|nd|rd|th)?),?[ /-]?(\d{{4}}|(?<!\d)\d\d){_TIME}",
    re.I,
)


def days(cell: str, day_first: bool) -> float | None:
    """Returns the days since 1970, or None if the cell is no date. The default zone is UTC."""
    import pandas as pd  # slow to import

    cell = _NANOSECONDS.sub("", cell)
    try:
        if spelling := _iso_spelling(cell, day_first):
            moment = pd.Timestamp(spelling)
        elif found := _NAMED.fullmatch(cell) or _NAMED_MONTH.fullmatch(cell):
            year = _year(found[1])
            in_full = f"{cell[: found.start(1)]}{year:04}{cell[found.end(1) :]}"
            moment = pd.Timestamp(in_full).replace(year=year)  # pandas reads 0001 as 2001
        elif _YEAR_AND_NAME.fullmatch(cell):
            moment = pd.Timestamp(cell)
        else:
            return None
        return moment.timestamp() / 86_400
    except (ValueError, OverflowError):
        return None


def _iso_spelling(cell: str, day_first: bool) -> str | None:
    """Respells a date that is all digits with its year first. Returns None for any other cell."""
    if found := _YEAR_FIRST.fullmatch(cell) or _COMPACT.fullmatch(cell) or _MONTH.fullmatch(cell):
        year, _, month, day, clock = found.groups("")
    elif found := _YEAR_LAST.fullmatch(cell):
        day, _, month, year, clock = found.groups("")
        day, month = (day, month) if day_first else (month, day)
    else:
        return None
    return f"{date(_year(year), int(month), int(day or 1))} {clock.upper()}"


def _year(digits: str) -> int:
    if len(digits) == 4:
        return int(digits)
    return int(digits) + (2000 if 2000 + int(digits) <= LAST_SHORT_YEAR else 1900)


def is_date(cell: str) -> bool:
    """Returns whether the cell is a date, with either its day or its month first."""
    return days(cell, True) is not None or days(cell, False) is not None


def needs_order(cell: str) -> bool:
    """Returns whether day and month could be swapped. A date with dots has its day first."""
    found = _YEAR_LAST.fullmatch(cell)
    return bool(found and found[2] != "." and days(cell, True) != days(cell, False))


def is_day_first(cells: Iterable[str]) -> bool | None:
    """Returns the order of the first date that is valid in only one, or None if none is."""
    for cell in filter(_YEAR_LAST.fullmatch, cells):
        by_day, by_month = days(cell, True), days(cell, False)
        if (by_day is None) != (by_month is None):
            return by_month is None
    return None


RARE_SHARE = 1 / 4  # beside 0 and 1, a −1 is rare up to this share of the smaller class

_WORDS = frozenset(["unlabeled", "unlabelled", "unsup"])
_CODES = (-1, -9, -99, -100, -999)
_WHOLE = re.compile(r"-?[0-9]{1,18}")


def unlabelled_marks(counts: Mapping[str, int]) -> set[str]:
    """Returns the labels that are no classes but mark a row as unlabelled, such as −100.

    `counts` has the number of rows with each label, in lower case and with plain digits. A −1 is
    a class beside 1 alone, in a scale that has −2, and beside 0 and 1 unless it is rare.
    """
    numbers = {int(label) for label in counts if _WHOLE.fullmatch(label)}
    is_scale = any(number < 0 and number not in _CODES for number in numbers)
    marks = {str(code) for code in _CODES if code in numbers and not is_scale}
    marks |= _WORDS & counts.keys()
    others = counts.keys() - marks
    is_common = others == {"0", "1"} and counts.get("-1", 0) > RARE_SHARE * min(
        counts["0"], counts["1"]
    )
    if "-1" in marks and (is_common or len(others) == 1):
        marks.remove("-1")
    return marks if len(counts) - len(marks) > 1 else set()
