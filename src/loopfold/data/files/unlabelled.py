"""The labels that are no classes, but mark a row as unlabelled."""

import re
from collections.abc import Mapping

RARE_SHARE = 1 / 4  # of the smaller of the classes 0 and 1, up to which a −1 beside them is stray

_WORDS = frozenset(["unlabeled", "unlabelled", "unsup"])
_CODES = (-1, -9, -99, -100, -999)
_WHOLE = re.compile(r"-?[0-9]{1,18}")


def unlabelled_marks(counts: Mapping[str, int]) -> set[str]:
    """`counts` has the rows of each label, in lower case, and with whole numbers as plain digits.

    A −1 is a class in −1 and 1, in a scale from −2 on, and in −1, 0 and 1 unless it is rare.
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
