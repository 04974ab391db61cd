"""The one reader of labelled files: CSV, TSV, xlsx, JSON, Parquet, CoNLL and SQuAD, as rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from loopfold.data.files.conll import conll_records, is_conll
from loopfold.data.files.delimited import MAX_LINE, Delimited
from loopfold.data.files.encoding import decoded
from loopfold.data.files.grid import SNIFFED_ROWS, Grid
from loopfold.data.files.records import JSON_NAME, json_records, parquet_records, whole_characters
from loopfold.data.files.sources import find_files, is_parquet, open_bytes
from loopfold.data.files.workbook import Workbook, as_text
from loopfold.errors import LoopfoldError, require

MAX_COLUMNS = 1 << 14
MAX_NESTING = 32
MAX_TABLE_CELLS = 1 << 26  # of a table that is held in memory

_Records = Callable[[], Iterator[tuple[str, Any]]]


class Row(NamedTuple):
    place: str  # such as "line 12"
    cells: list[Any]  # text, or lists and dicts of it


class RowFile:
    """Each pass over it streams the file. Its form is checked in full when it is opened."""

    def __init__(self, path: Path, header: bool | None = None) -> None:
        require(not path.is_dir(), f"{path} is a folder; name a file in it")
        self.path = find_files([path])[0]
        self._source = _source(path, header)
        self.names: list[str] = self._source.names
        require(len(self.names) <= MAX_COLUMNS, f"{path} has over {MAX_COLUMNS:,} columns")
        self.count = self._source.count
        self.typed = not isinstance(getattr(self._source, "lines", None), Delimited)
        require(self.count, f"{path} has a header but no rows")

    def __iter__(self) -> Iterator[Row]:
        return map(Row._make, self._source)

    def place(self, row: Row, column: int) -> str:
        return f"{self.path}, {row.place}, column {self.names[column]!r}"


@dataclass(frozen=True)
class CellTable:
    path: Path
    names: list[str]
    places: list[str]
    columns: list[tuple[str, ...]]
    typed: bool  # its format holds numbers as such, and not only as text

    def place(self, column: int, row: int) -> str:
        return f"{self.path}, {self.places[row]}, column {self.names[column]!r}"


def read_table(path: Path) -> CellTable:
    """A whole file, by columns."""
    file = RowFile(path)
    require(
        file.count * len(file.names) <= MAX_TABLE_CELLS,
        f"{path} has over {MAX_TABLE_CELLS:,} cells; use a sample of it",
    )
    places, rows = zip(*file, strict=True)
    columns = [tuple(map(str, column)) for column in zip(*rows, strict=True)]
    return CellTable(path, file.names, list(places), columns, file.typed)


def _source(path: Path, header: bool | None) -> "Grid | _Fields":
    with open_bytes(path) as file:
        magic = file.read(4)
    require(magic != b"\xd0\xcf\x11\xe0", f"{path} is an old or locked workbook; save it as xlsx")
    if magic == b"PK\x03\x04":
        return Grid(Workbook(path), path, "row", header)
    if is_parquet(path):
        return _Fields(partial(parquet_records, path), path)
    if JSON_NAME.search(path.name) or _begins_as_json(path):
        return _Fields(partial(_json_records, path), path)
    lines = partial(_lines, path)
    if is_conll(path, list(islice(lines(), SNIFFED_ROWS))):
        return _Fields(lambda: conll_records(lines(), path), path)
    return Grid(Delimited(lines, path), path, "line", header)


def _lines(path: Path) -> Iterator[str]:
    with decoded(partial(open_bytes, path), path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            require(
                len(line) <= MAX_LINE, f"{path}, line {number} has over {MAX_LINE:,} characters"
            )
            yield line.rstrip("\x1a")


def _begins_as_json(path: Path) -> bool:
    with decoded(partial(open_bytes, path), path) as file:
        return "".join(file.read(200).split()).startswith(('{"', '[{"'))


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    with decoded(partial(open_bytes, path), path) as file:
        records = json_records(file, "", path)
        first = list(islice(records, 2))
        whole = first[0][1] if len(first) == 1 and isinstance(first[0][1], dict) else {}
        inner, columns = whole.get("data"), list(whole.values())
        if isinstance(inner, list) and inner and all(isinstance(item, dict) for item in inner):
            yield from _unwrapped(inner, path)
        elif columns and all(isinstance(column, dict) for column in columns):  # as pandas saves
            for key in columns[0]:
                yield f"row {key}", {name: column.get(key) for name, column in whole.items()}
        else:
            for place, record in chain(first, records):
                require(
                    isinstance(record, dict | str),
                    f"{path}, {place} holds {record!r:.40}; give records with named fields",
                )
                yield place, record if isinstance(record, dict) else {"text": record}


def _unwrapped(records: list[dict[str, Any]], path: Path) -> Iterator[tuple[str, Any]]:
    """The records under "data". SQuAD's are articles, and give a row for each question."""
    if "paragraphs" not in records[0]:
        yield from ((f"record {number}", record) for number, record in enumerate(records, 1))
        return
    try:
        questions = [
            {"id": asked.get("id"), "context": part["context"], "question": asked["question"]}
            | ({"answers": asked["answers"]} if "answers" in asked else {})
            for article in records
            for part in article["paragraphs"]
            for asked in part["qas"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise LoopfoldError(
            f"{path} looks like SQuAD, but not every paragraph has a context and its qas, each "
            f"with a question ({error!r:.60})"
        ) from None
    yield from ((f"question {number}", record) for number, record in enumerate(questions, 1))


class _Fields:
    """Records as rows, with a column for every key that any of them has."""

    def __init__(self, records: _Records, path: Path) -> None:
        self.records, self.path = records, path
        names: dict[str, None] = {}
        self.count = 0
        for _, record in records():
            self.count += 1
            names.update(dict.fromkeys(record))
            require(len(names) <= MAX_COLUMNS, f"{path} has over {MAX_COLUMNS:,} columns")
        require(self.count, f"{path} is empty; give a file with rows in it")
        self.keys = list(names)
        self.names = [whole_characters(key).strip() for key in names]

    def __iter__(self) -> Iterator[tuple[str, list[Any]]]:
        for place, record in self.records():
            yield place, self._cells((record.get(key) for key in self.keys), place, 0)

    def _cells(self, values: Iterable[Any], place: str, depth: int) -> list[Any]:
        require(depth < MAX_NESTING, f"{self.path}, {place} is nested over {MAX_NESTING} deep")
        cells: list[Any] = []
        for value in values:
            if isinstance(value, dict):
                cells.append(
                    dict(zip(value, self._cells(value.values(), place, depth + 1), strict=True))
                )
            elif isinstance(value, list | tuple):
                cells.append(self._cells(value, place, depth + 1))
            else:
                cells.append(whole_characters(as_text(value)))
        return cells
