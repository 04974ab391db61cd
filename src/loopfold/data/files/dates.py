"""Dates as people write them: 2024-01-31, 31.01.2024, 1/31/24 9:30 PM, 31 Jan 2024."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

from dateutil import parser

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
LAST_SHORT_YEAR = 2039  # so 40 is 1940

_TIME = r"(?:(?:T|,? +)(\d\d?:\d\d[\d:.]* ?(?:[ap]m)? ?(?:Z|UTC|GMT|[-+]\d\d:?\d*)?))?"
_YEAR_FIRST = re.compile(rf"(\d{{4}})([-/.])(\d\d?)\2(\d\d?){_TIME}", re.I)
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{{4}}|\d\d){_TIME}", re.I)
_COMPACT = re.compile(r"((?:19|20)\d\d)()(\d\d)(\d\d)()")
_MONTH = re.compile(r"((?:19|20)\d\d)(-)(\d\d)()()")
_NAME = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NAMED_MONTH = re.compile(rf"({_NAME})\.?[ -](\d{{4}}|(?<=-)\d\d)", re.I)
_YEAR_AND_NAME = re.compile(rf"\d{{4}}[ /-]{_NAME}[ /-]\d\d?", re.I)
_NAMED = re.compile(
    r"(?:[a-z]{3,9},? )?(?:\d\d?(?:st|nd|rd|th|\.)?[ /-]?[a-z]{3,9}\.?|[a-z]{3,9}\.?[ /-]"
    rf"\d\d?(?:st|nd|rd|th)?),?[ /-]?(\d{{4}}|(?<!\d)\d\d){_TIME}",
    re.I,
)


def days(cell: str, day_first: bool) -> float | None:
    """Since 1970, or None if the cell is no date. A time without a zone counts as UTC."""
    try:
        if (moment := _moment(cell, day_first)) is None:
            return None
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH).total_seconds() / 86_400
    except (ValueError, OverflowError):
        return None


def _moment(cell: str, day_first: bool) -> datetime | None:
    if found := _YEAR_FIRST.fullmatch(cell) or _COMPACT.fullmatch(cell) or _MONTH.fullmatch(cell):
        year, _, month, day, time = found.groups()
    elif found := _YEAR_LAST.fullmatch(cell):
        day, _, month, year, time = found.groups()
        day, month = (day, month) if day_first else (month, day)
    elif found := _NAMED_MONTH.fullmatch(cell):
        return parser.parse(f"1 {found[1]} {_year(found[2])}")
    elif _YEAR_AND_NAME.fullmatch(cell):
        return parser.parse(cell)
    elif found := _NAMED.fullmatch(cell):
        return parser.parse(cell).replace(year=_year(found[1]))
    else:
        return None
    date = datetime(_year(year), int(month), int(day or 1))
    return parser.parse(time, default=date) if time else date


def _year(digits: str) -> int:
    year = int(digits) + 2000 * (len(digits) == 2)
    return year - 100 * (len(digits) == 2 and year > LAST_SHORT_YEAR)


def is_date(cell: str) -> bool:
    return days(cell, True) is not None or days(cell, False) is not None


def needs_order(cell: str) -> bool:
    """With dots the day comes first, unless something says otherwise."""
    found = _YEAR_LAST.fullmatch(cell)
    return bool(found and found[2] != "." and days(cell, True) != days(cell, False))


def is_day_first(cells: Iterable[str]) -> bool | None:
    """By the first date that only one order can read."""
    for cell in filter(_YEAR_LAST.fullmatch, cells):
        by_day, by_month = days(cell, True), days(cell, False)
        if (by_day is None) != (by_month is None):
            return by_month is None
    return None
