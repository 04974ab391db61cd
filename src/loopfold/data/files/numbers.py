"""Numbers as people and spreadsheets write them: 1234.5, 1.234,5, (12), 5 %, $3."""

import re
from collections.abc import Iterable
from unicodedata import normalize

from loopfold.errors import require

GAPS = frozenset(["", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null"])

_DECORATION = re.compile(r"^'|^=\"|\"$|[$€£¥%\s'’]")
# Babel's parse_decimal takes 1_000 and nan for numbers, and either 1,2,3 too or not +1,234.
_FORMS = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{group}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


def number(cell: str, mark: str) -> float | None:
    """The cell's value if `mark` is the decimal mark, or None if it is then no number."""
    text = _DECORATION.sub("", normalize("NFKC", cell)).replace("−", "-")
    text = re.sub(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", text)  # accountants' negatives
    if not _FORMS[mark].fullmatch(text):
        return None
    value = float(text.replace("," if mark == "." else ".", "").replace(mark, "."))
    return value / 100 if "%" in cell else value


def looks_numeric(cell: str) -> bool:
    return any(number(cell, mark) is not None for mark in _FORMS)


def telling_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark, decided by the first cell that is a number under only one of them."""
    for cell in cells:
        if "," in cell or "." in cell:
            by_point, by_comma = number(cell, "."), number(cell, ",")
            if (by_point is None) != (by_comma is None):
                return "," if by_point is None else "."
    return None


def decimal_mark(cells: Iterable[str], where: object) -> str:
    """A point if no cell decides it, but an error if that leaves a doubt, as with 1,234."""
    marked = [cell for cell in cells if "," in cell or "." in cell]
    mark = telling_mark(marked)
    require(
        mark or not any("," in cell and looks_numeric(cell) for cell in marked),
        f"{where}: commas, as in 1,234, may mark decimals or thousands; use decimal points",
    )
    return mark or "."
