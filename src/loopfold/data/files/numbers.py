"""Numbers as people and spreadsheets write them: 1234.5, 1.234,5, (12), 5 %, $3."""

import re
from collections.abc import Iterable
from unicodedata import normalize

from loopfold.errors import require

GAPS = frozenset(["", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null"])
ALL_GAPS = GAPS | {"--", "\u2013", "\u2014", ".", "n.a.", "n.a", "<na>", "nat", "nil", "\\n"}
ALL_GAPS |= {"missing", "(blank)", "(null)", "#null!", "#div/0!", "#value!", "#num!", "#ref!"}
UNKNOWN = frozenset(["unknown", "not available", "not applicable", "tbd"])  # gaps, or a category
# Those of the gaps that are values in a column of texts: NA is Namibia, and None may be a dose.
_GAP_WORDS = frozenset(["na", "n/a", "n.a.", "n.a", "none", "null", "nil", "missing"])

_DECORATION = re.compile(r"^'|^=\"|\"$|[$€£¥%\s'’]")
# Babel's parse_decimal takes 1_000 and nan for numbers, and either 1,2,3 too or not +1,234.
_FORMS = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{group}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


class StoredNumber(str):
    """The text of a cell that its file stores as a number, so that no decimal mark applies."""

    __slots__ = ("value",)
    value: float

    @classmethod
    def of(cls, text: str, value: float) -> "StoredNumber":
        cell = cls(text)
        cell.value = value
        return cell


def is_gap_among_texts(cell: str, has_plus: bool) -> bool:
    """Whether it is empty, a mark such as ?, or a program's code. Beside a plus, - is a value."""
    if cell.lower() in _GAP_WORDS or cell in ("Nan", "Nat", "NAT") or (has_plus and cell == "-"):
        return False
    return cell.lower() in ALL_GAPS


def stripped(cell: str) -> str:
    """Without spaces and invisible marks around it. A stored number stays one."""
    return cell if isinstance(cell, StoredNumber) else cell.strip().strip("\ufeff\u200b")


def number(cell: str, mark: str) -> float | None:
    """The cell's value if `mark` is the decimal mark, or None if it is then no number."""
    if isinstance(cell, StoredNumber):
        return cell.value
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


def is_doubtful(cell: str) -> bool:
    """Whether its value depends on the decimal mark, as that of 1,234 or 1.234 does."""
    return len({number(cell, mark) for mark in _FORMS} - {None}) > 1


def may_group_by_points(cells: Iterable[str]) -> bool:
    """Whether a column has numbers such as 950, beside which 1.201 may well mean 1201."""
    plain = (cell for cell in cells if isinstance(cell, StoredNumber) or "." not in cell)
    return any(abs(number(cell, ".") or 0) >= 10 for cell in plain)


def decimal_mark(cells: Iterable[str], where: object) -> str:
    """A point if no cell decides it, but an error if that leaves a doubt, as with 1,234."""
    marked = [cell for cell in cells if "," in cell or "." in cell]
    mark = telling_mark(marked)
    require(
        mark or not any("," in cell and is_doubtful(cell) for cell in marked),
        f"{where}: commas, as in 1,234, may mark decimals or thousands; use decimal points",
    )
    return mark or "."
