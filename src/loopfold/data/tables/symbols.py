"""Tables whose cells are strings of symbols, such as mazes or digits, and SCAN's lines.

Such a cell may look like a number, a comment or a name. So a row is taken for a header, a title or
a note only if it has a usual name, or if its symbols differ from those of the other rows.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, starmap
from pathlib import Path
from typing import NamedTuple

from loopfold.data.tables.names import KNOWN, MAX_TITLE_ROWS, PROBLEMS, SOLUTIONS, Rows, plain
from loopfold.data.tables.records import Records
from loopfold.errors import LoopfoldError

ENOUGH_ROWS = 10  # to show what all rows have in common

_NAME = re.compile(r"(?!.*(  |#.*#))_*[^\W\d_][\w ()./:#%?-]{0,39}")
_USUAL = frozenset(name for name in (*KNOWN, *PROBLEMS, *SOLUTIONS) if len(name) > 1)
_USUAL_PAIRS = (["x", "y"], ["q", "a"], ["a", "b"], ["in", "out"])
_IN, _OUT = "IN:", "OUT:"


class Header(NamedTuple):
    """The row that names the columns."""

    at: int
    is_certain: bool


def find_header(rows: Rows, expected: Sequence[str] = ()) -> Header | None:
    """Finds the header among a table's first rows. `expected` are names that the user gave."""
    width = _usual_width(rows)
    usual = _USUAL | {plain(name) for name in expected if not name.isdecimal()}
    for at, cells in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if named := _count_usual(cells, rows[at + 1 :], usual):
            is_title = len(cells) == 1 and any(
                _count_usual(other, [], usual) > 1 for other in rows[at + 1 : MAX_TITLE_ROWS + 1]
            )
            are_titles = (len(t) < len(cells) or is_foreign(t, rows[at + 1 :]) for t in rows[:at])
            if not is_title and (named > 1 or all(are_titles)):
                return Header(at, True)
    at = below_titles(rows)
    first = list(map(str.strip, rows[at]))
    signs = _signs_of_header(first, [cells for cells in rows[at + 1 :] if cells != rows[at]])
    return Header(at, signs > 1) if signs > (width == 1) else None


def below_titles(rows: Rows) -> int:
    """Returns the first row that is as wide as most are, which is where a header would be."""
    width = _usual_width(rows)
    return next((at for at, row in enumerate(rows[: MAX_TITLE_ROWS + 1]) if len(row) >= width), 0)


def is_foreign(cells: Iterable[str], rows: Iterable[Iterable[str]]) -> bool:
    """Returns whether the cells have a letter that none of the rows has."""
    return any(map(str.isalpha, set("".join(cells)) - set("".join(chain(*rows)))))


def _usual_width(rows: Rows) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width))


def _count_usual(cells: list[str], rows: Rows, usual: frozenset[str]) -> int:
    """Counts the cells that are usual names, and are not values of their columns too."""
    names = list(map(str.strip, cells))
    found = [at for at, name in enumerate(names) if _NAME.fullmatch(name) and plain(name) in usual]
    if not found or _are_rearranged(names):
        return 0
    rows = [row for row in rows if row != cells]
    if len(found) == 1 and any(_is_value(name, _column(rows, at)) for at, name in enumerate(names)):
        return 0
    return sum(names[at] not in _column(rows, at) for at in found)


def _is_value(cell: str, column: list[str]) -> bool:
    """Returns whether a cell is no name or column's number, and has only its column's symbols."""
    return len(cell) > 2 and not _NAME.fullmatch(cell) and set(cell) <= set("".join(column))


def _are_rearranged(names: list[str]) -> bool:
    """Returns whether all have the same symbols, as a prompt and its reversal do."""
    return len(names) > 1 and len(set(map(frozenset, names))) == 1


def _column(rows: Rows, at: int) -> list[str]:
    return [cells[at].strip() for cells in rows if at < len(cells) and cells[at]]


def _signs_of_header(first: list[str], rows: Rows) -> int:
    """Counts the ways in which `first` differs from the rows. A sure sign counts as two."""
    columns = [
        (name, below) for at, name in enumerate(first) if name and (below := _column(rows, at))
    ]
    names = [name for name, _ in columns]
    if not columns:
        return 0
    if names == [str(number) for number in range(len(names))]:  # as pandas names columns
        return 2 * (len(first) > 2 or not first[0] or _cannot_be_zero(columns[0][1]))
    if _are_rearranged(names) or not all(_NAME.fullmatch(name) or name == "#" for name in names):
        return 0
    if any(_has_other_letters(name, below) for name, below in columns):
        return 2
    if [name.lower() for name in names[-2:]] in _USUAL_PAIRS:
        name, below = columns[-2]
        return 2 * all(len(cell) > len(name) for cell in below)
    if all(set(name.split()) <= set(" ".join(below).split()) for name, below in columns):
        return 0
    letters = [_own(name, below, set) for name, below in columns]
    is_enough = len(rows) >= ENOUGH_ROWS
    if all(2 * own > len(set(name)) for name, (own, _) in zip(names, letters, strict=True)):
        own, others = map(sum, zip(*letters, strict=True))
        if own > 3 * others:
            return 2 if not others and (is_enough or len(first) > 1) else 1
    is_misaligned = len(rows) > 1 and _is_misaligned(columns)
    if is_misaligned or not is_enough:
        return is_misaligned * (1 + is_enough)
    for name, below in columns:
        own, others = _own(name, below, lambda cell: set(cell.split()))
        if own and not others and (len(first) > 1 or any(" " in cell for cell in below)):
            return 2
    has_own_letters = len(first) > 1 and all(own and not others for own, others in letters)
    return sum(starmap(_has_odd_shape, columns)) + has_own_letters


def _cannot_be_zero(cells: list[str]) -> bool:
    """Returns whether a column is unlike the prompt 0: it has other symbols, or one length."""
    is_even = len(cells) >= ENOUGH_ROWS and len(set(map(len, cells))) == 1 and len(cells[0]) > 1
    return is_even or not any(re.fullmatch(r"[\d\s]+", cell) for cell in cells)


def _has_other_letters(name: str, cells: list[str]) -> bool:
    """Returns whether the name has letters, or small ones, and the cells have none."""
    symbols = set("".join(cells))
    return any(
        any(map(kind, name)) > any(map(kind, symbols)) for kind in (str.isalpha, str.islower)
    )


def _own(name: str, cells: list[str], parts: Callable[[str], set[str]]) -> tuple[int, int]:
    """Counts the parts that only the name has, and the most that only one of the cells has."""
    every = list(map(parts, [name, *cells]))
    counts = Counter(chain(*every))
    own, *others = (sum(counts[part] == 1 for part in some) for some in every)
    return own, max(others)


def _is_misaligned(columns: list[tuple[str, list[str]]]) -> bool:
    """Returns whether each answer is as long as its prompt, though their names are not."""
    names, cells = zip(*columns[-2:], strict=True)
    is_aligned = all(len(pair[0]) == len(pair[-1]) for pair in zip(*cells, strict=False))
    return is_aligned and len(names[0]) != len(names[-1])


def _has_odd_shape(name: str, cells: list[str]) -> bool:
    """Returns whether all the cells have one length, or all have spaces, and the name has not."""
    sizes = set(map(len, cells))
    is_uneven = len(sizes) == 1 and len(name) not in sizes
    return is_uneven or (" " not in name and all(" " in cell for cell in cells))


def is_scan(sample: list[str]) -> bool:
    """Returns whether a file's first lines are like `IN: jump twice OUT: JUMP JUMP`."""
    marked = [line.lstrip().startswith((_IN, _OUT)) for line in sample if line.strip()]
    return 2 * sum(marked) > len(marked)


def scan_records(lines: Callable[[], Iterator[str]], path: Path) -> Records:
    """Yields a record for each of SCAN's lines, with its "IN" and any "OUT"."""
    for number, line in enumerate(map(str.strip, lines()), 1):
        if line.startswith(_IN):
            prompt, mark, answer = line.removeprefix(_IN).partition(_OUT)
            record = {"IN": prompt.strip()}
            yield f"line {number}", record | {"OUT": answer.strip()} if mark else record
        elif line and not line.startswith(("#", "```")):
            raise LoopfoldError(
                f"{path}, line {number} does not begin with {_IN}, as the others do; write each "
                f"problem on one line, as {_IN} ... {_OUT} ..."
            )
