"""Data from Python in place of a file: texts, chats, pairs, records, arrays and data frames.

`as_file` writes the rows to a temporary file, so that commands need to know only paths. The file
is JSON Lines. Its first line describes the columns, and each further line is one row.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import time, timedelta
from decimal import Decimal
from difflib import get_close_matches
from itertools import chain, islice
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from loopfold.data.tables.cells import as_text, seconds
from loopfold.errors import LoopfoldError, require
from loopfold.files import DISK_FULL

SUFFIX = ".in-memory.jsonl"
SAMPLED_ROWS = 100  # these tell paths from texts, and name the columns of pairs

_ROW_FORMS = "a text, a pair, a dict or a list of messages"
_PATH = re.compile(
    r"[-\w.+*@=]+"  # a bare name
    r"|\S*[/\\]\S*"  # a folder's entry
    r"|(\.{0,2}/|~/|\\\\|[A-Z]:[/\\]).*"  # from the root, the home folder or the current one
    r"|.*\S\.(txt|text|md|[ct]sv|jsonl?|ndjson|parquet|xlsx?|ods|conllu?|bin|npy|idx|gz|zst)",
    re.IGNORECASE,
)

if TYPE_CHECKING:
    _ConcretePath = Path
else:
    _ConcretePath = type(Path())  # Python 3.11 cannot subclass Path itself


class InMemoryPath(_ConcretePath):
    """The path of a file that `as_file` wrote. It prints as the argument's name, such as "data".

    Use `os.fspath`, and not `str`, for its place on the disk.
    """

    def __fspath__(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return self.name.removesuffix(SUFFIX) if holds_rows(self) else super().__str__()


class Description(TypedDict):
    """The first line of the file."""

    names: list[str]  # of the columns, for rows that are lists
    categories: list[str]  # the columns that a data frame has as categories


def is_in_memory(value: object) -> bool:
    """Returns whether `value` is the data itself, and not a path or a list of paths.

    A list of strings is taken for paths if they look like paths, whether or not these exist. An
    empty list is a list of no paths. A generator is not advanced.
    """
    if isinstance(value, list | tuple):
        return bool(value) and not _are_paths(value[:SAMPLED_ROWS])
    has_rows = isinstance(value, Iterable) or hasattr(value, "to_pandas")
    return has_rows and not isinstance(value, str | bytes | set | frozenset)


@contextmanager
def as_file(value: Any, name: str, labelled: bool = True) -> Iterator[Path]:
    """Yields a private temporary file with the rows of `value`. Equal rows give equal bytes.

    Messages call the file `name`. Where rows are pairs or longer tuples, their last item is the
    label if they are `labelled`.
    """
    with tempfile.TemporaryDirectory(prefix="loopfold-") as folder:
        path = InMemoryPath(folder, name + SUFFIX)
        try:
            with path.open("w", encoding="ascii", newline="\n") as file:
                file.writelines(json.dumps(line) + "\n" for line in _lines(value, name, labelled))
        except OSError as error:  # any other may come from the user's own generator
            remedy = "free some disk space, or name another folder in TMPDIR"
            require(error.errno not in DISK_FULL, f"no room for a copy of {name}; {remedy}")
            raise
        yield path


def holds_rows(path: Path) -> bool:
    """Returns whether `as_file` wrote this file."""
    return path.name.endswith(SUFFIX)


def read_description(path: Path) -> Description:
    """Returns what a file of `as_file` says of its columns."""
    with path.open("rb") as file:
        return json.loads(file.readline())


def read_rows(path: Path) -> Iterator[dict[str, Any] | list[Any]]:
    """Yields the rows of a file of `as_file`. A row that came without names is a list."""
    with path.open("rb") as file:
        yield from map(json.loads, islice(file, 1, None))


def plain_value(value: Any) -> Any:
    """Converts a value of numpy, pandas or torch to JSON's types. A missing value becomes None."""
    if type(value) in (str, int, bool) or value is None:
        return value
    if isinstance(value, float):
        return None if value != value else float(value)
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Mapping):
        return {as_text(key): plain_value(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain_value, value))
    if hasattr(value, "tolist"):
        return plain_value(_from_array(value))
    if isinstance(value, time | timedelta):
        return seconds(value)
    if isinstance(value, Real | Decimal):
        return int(value) if isinstance(value, int) else plain_value(float(value))
    if isinstance(value, set | frozenset):
        return sorted(map(plain_value, value), key=str)
    if hasattr(value, "columns") or str(value) == object.__repr__(value):
        raise LoopfoldError(f"{type(value).__name__} is no text, number, date or list")
    return as_text(value)


def _from_array(array: Any) -> Any:
    """Does what `tolist` does, but keeps dates and the short spelling of a float32."""
    dtype = str(getattr(array, "dtype", ""))
    if dtype.endswith("64[ns]") and not hasattr(array, "iloc"):  # numpy would give whole numbers
        return array.astype(dtype.replace("[ns]", "[us]")).tolist()
    if dtype in ("float16", "float32"):  # by way of text, or 1.1 would become 1.10000002
        return array.astype(str).astype(float).tolist()
    return array.tolist()


def _lines(value: Any, name: str, labelled: bool) -> Iterator[object]:
    """Yields the description, and then each row."""
    items, categories = _items(value, name)
    rows = (_row(item, f"{name}, row {number}") for number, item in enumerate(items, 1))
    first = list(islice(rows, SAMPLED_ROWS))
    require(first, f"{name} is empty; give at least one row")
    names = _column_names(first, labelled) if isinstance(first[0], list) else []
    yield Description(names=names, categories=categories)
    for number, row in enumerate(chain(first, rows), 1):
        if (len(row) if isinstance(row, list) else 0) != len(names):
            raise LoopfoldError(
                f"{name}, row {number} is {_form(row)}, but row 1 is {_form(first[0])}; give "
                "every row the same form"
            )
        yield row


def _items(value: Any, name: str) -> tuple[Iterable[Any], list[str]]:
    """Returns one item for each row, and the names of the columns that are categories."""
    if hasattr(value, "columns") and hasattr(value, "to_pandas"):  # a table of Arrow or Polars
        value = value.to_pandas()
    pandas = sys.modules.get("pandas")  # whoever has a data frame has imported it
    if pandas and isinstance(value, pandas.DataFrame):
        columns = [(key, _from_array(column)) for key, column in value.items()]
        categories = [_name(key) for key, dtype in value.dtypes.items() if dtype == "category"]
        return _records(columns, name), categories
    if isinstance(value, Mapping):
        return _records(list(value.items()), name), []
    if fields := getattr(getattr(value, "dtype", None), "names", None):  # a structured array
        return _records([(field, value[field]) for field in fields], name), []
    require(getattr(value, "ndim", 1), f"{name} is a single value; give a list of rows")
    if isinstance(value, tuple) and len(value) == 2:
        require(
            isinstance(value[0], str | tuple | Mapping),
            f"{name} looks like the inputs and their labels; give a list of rows, as zip makes",
        )
    if isinstance(value, Iterator):
        first = list(islice(value, SAMPLED_ROWS))
        require(not (first and _are_paths(first)), f"{name} yields paths; give them as a list")
        return chain(first, value), []
    return value, []


def _records(columns: list[tuple[Any, Any]], name: str) -> Iterator[dict[str, Any]]:
    """Turns columns, each after its name, into one record for each row."""
    names = [_name(key) for key, _ in columns]
    for own, (_, cells) in zip(names, columns, strict=True):
        require(names.count(own) == 1, f"{name} has several columns {own!r}; rename one")
        require(not hasattr(cells, "column_names"), f"{name} has splits; give one, as {own!r}")
        require(
            hasattr(cells, "__len__") and not isinstance(cells, str | bytes | Mapping),
            f"{name}: the column {own!r} is not a list; give a dict of lists, or a list of dicts",
        )
        require(
            len(cells) == len(columns[0][1]),
            f"{name}: the column {own!r} has {len(cells):,} values, and {names[0]!r} has "
            f"{len(columns[0][1]):,}; give every column one value for each row",
        )
    rows = zip(*(cells for _, cells in columns), strict=True)
    return (dict(zip(names, row, strict=True)) for row in rows)


def _name(key: object) -> str:
    """Returns a column's name as text. The levels of a MultiIndex are joined."""
    return " ".join(map(as_text, key)).strip() if isinstance(key, tuple) else as_text(key)


def _row(item: Any, place: str) -> dict[str, Any] | list[Any]:
    """Returns a record, or the cells of a row that has no names."""
    try:
        row = plain_value(item._asdict() if hasattr(item, "_asdict") else item)
    except LoopfoldError as error:
        raise LoopfoldError(f"{place}: {error}; convert it first") from None
    except RecursionError:
        raise LoopfoldError(f"{place} is nested too deeply, or holds itself") from None
    if row in ([], {}) or (isinstance(row, str) and not isinstance(item, str | bytes)):
        raise LoopfoldError(f"{place} is {item!r:.40}; give {_ROW_FORMS}")
    if isinstance(row, list):
        return {"messages": row} if all(isinstance(part, dict) for part in row) else row
    return row if isinstance(row, dict) else {"text": row}


def _form(row: dict[str, Any] | list[Any]) -> str:
    return f"a row of {len(row)}" if isinstance(row, list) else "a text, a dict or a chat"


def _column_names(rows: Sequence[Any], labelled: bool) -> list[str]:
    """Names the columns of rows that have no names, so that every command finds their roles."""
    if labelled and all(map(_is_tagged, rows)):
        return ["tokens", "tags"]
    label = ["label"] if labelled and len(rows[0]) > 1 else []
    count = len(rows[0]) - len(label)
    inputs = (cell for row in rows for cell in islice(row, count))
    if count == 1 or (count == 2 and all(isinstance(cell, str | None) for cell in inputs)):
        return ["text", "text_pair"][:count] + label
    return [f"column {number}" for number in range(1, count + 1)] + label


def _is_tagged(row: Sequence[Any]) -> bool:
    """Returns whether a row is a list of words and a list with a tag for each."""
    are_lists = len(row) == 2 and all(isinstance(part, list) for part in row)
    return are_lists and len(row[0]) == len(row[1])


def _are_paths(items: Sequence[object]) -> bool:
    """Returns whether one of them is a path for certain, or at least half look like paths."""
    if any(isinstance(item, os.PathLike) for item in items):
        return True
    strings = [item for item in items if isinstance(item, str)]
    if len(strings) < len(items):
        return False
    # Unlike Path's method, isfile takes a text that is too long for a name.
    if any(map(os.path.isfile, strings)):
        return True
    here: list[str] = []
    with suppress(OSError):
        here = [path.name for path in Path().iterdir()]
    return 2 * sum(_looks_like_path(text, here) for text in strings) >= len(strings)


def _looks_like_path(text: str, here: list[str]) -> bool:
    """Returns whether it is spelled as paths are, or much like an entry of the current folder."""
    if not text or "\n" in text or len(text) > 1024:
        return False
    top = re.split(r"[/\\]", text)[0]
    return bool(_PATH.fullmatch(text) or get_close_matches(top, here, n=1, cutoff=0.8))
