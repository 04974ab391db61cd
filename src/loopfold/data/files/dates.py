"""Dates as people write them: 2024-01-31, 31.01.2024, 1/31/24 9:30 PM, 31 Jan 2024.

pandas parses them, but the patterns here say what a date is and which part comes first. Left to
itself, it takes "March" and "1-2" for dates, and swaps day and month from one cell to the next.
"""

import re
from collections.abc import Iterable
from datetime import date

import pandas as pd

LAST_SHORT_YEAR = 2039  # so 40 is 1940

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
    """Days since 1970, or None if the cell is no date. A time without a zone counts as UTC."""
    try:
        moment = _moment(_NANOSECONDS.sub("", cell), day_first)
        return None if moment is None else moment.timestamp() / 86_400
    except (ValueError, OverflowError):
        return None


def _moment(cell: str, day_first: bool) -> pd.Timestamp | None:
    if found := _YEAR_FIRST.fullmatch(cell) or _COMPACT.fullmatch(cell) or _MONTH.fullmatch(cell):
        year, _, month, day, time = found.groups("")
    elif found := _YEAR_LAST.fullmatch(cell):
        day, _, month, year, time = found.groups("")
        day, month = (day, month) if day_first else (month, day)
    elif found := _NAMED.fullmatch(cell) or _NAMED_MONTH.fullmatch(cell):
        in_full = f"{cell[: found.start(1)]}{_year(found[1]):04}{cell[found.end(1) :]}"
        return pd.Timestamp(in_full).replace(year=_year(found[1]))  # pandas reads 0001 as 2001
    else:
        return pd.Timestamp(cell) if _YEAR_AND_NAME.fullmatch(cell) else None
    return pd.Timestamp(f"{date(_year(year), int(month), int(day or 1))} {time.upper()}")


def _year(digits: str) -> int:
    if len(digits) == 4:
        return int(digits)
    return int(digits) + (2000 if 2000 + int(digits) <= LAST_SHORT_YEAR else 1900)


def is_date(cell: str) -> bool:
    return days(cell, True) is not None or days(cell, False) is not None


def needs_order(cell: str) -> bool:
    """Whether the day and month could be swapped. A date with dots has its day first."""
    found = _YEAR_LAST.fullmatch(cell)
    return bool(found and found[2] != "." and days(cell, True) != days(cell, False))


def is_day_first(cells: Iterable[str]) -> bool | None:
    """Decided by the first date that is valid in only one order. None if there is none."""
    for cell in filter(_YEAR_LAST.fullmatch, cells):
        by_day, by_month = days(cell, True), days(cell, False)
        if (by_day is None) != (by_month is None):
            return by_month is None
    return None
