"""The one reader of labelled files: CSV, TSV, workbooks, JSON, Parquet, CoNLL and SQuAD."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from loopfold.data.files.conll import conll_records, is_conll
from loopfold.data.files.delimited import MAX_LINE, Delimited
from loopfold.data.files.grid import SNIFFED_ROWS, Grid
from loopfold.data.files.records import (
    JSON_NAME,
    Records,
    as_text,
    json_records,
    numbered,
    parquet_records,
)
from loopfold.data.files.sources import find_files, is_parquet, open_bytes, open_text
from loopfold.data.files.workbook import WORKBOOK_MAGIC, Workbook
from loopfold.errors import LoopfoldError, require

MAX_COLUMNS = 1 << 14
MAX_NESTING = 32
MAX_TABLE_CELLS = 1 << 26  # of a table that is held in memory


class Row(NamedTuple):
    place: str  # such as "line 12"
    cells: list[Any]  # text, or lists and dicts of it


class RowFile:
    """A file's rows. The whole file is checked when it is opened, and streamed on each pass."""

    def __init__(self, path: Path, header: bool | None = None, encoding: str | None = None) -> None:
        require(not path.is_dir(), f"{path} is a folder; name a file in it")
        self.path = find_files([path])[0]
        self._source = _source(path, header, encoding)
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
    typed: bool  # whether the format stores numbers as numbers, as all but delimited text do

    def place(self, column: int, row: int) -> str:
        return f"{self.path}, {self.places[row]}, column {self.names[column]!r}"


def read_table(path: Path, encoding: str | None = None) -> CellTable:
    """A whole file, by columns."""
    file = RowFile(path, encoding=encoding)
    require(
        file.count * len(file.names) <= MAX_TABLE_CELLS,
        f"{path} has over {MAX_TABLE_CELLS:,} cells; use a sample of it",
    )
    places, rows = zip(*file, strict=True)
    columns = [tuple(map(str, column)) for column in zip(*rows, strict=True)]
    return CellTable(path, file.names, list(places), columns, file.typed)


def _source(path: Path, header: bool | None, encoding: str | None) -> "Grid | _Fields":
    with open_bytes(path) as file:
        magic = file.read(4)
    if magic in WORKBOOK_MAGIC:
        return Grid(Workbook(path), path, "row", header)
    if is_parquet(path):
        return _Fields(partial(parquet_records, path), path)
    with open_text(path, encoding) as text:
        beginning = "".join(text.read(200).split())
        encoding = text.encoding  # so that no later pass detects it again
    if JSON_NAME.search(path.name) or beginning.startswith(('{"', '[{"')):
        return _Fields(partial(_json_records, path, encoding), path)
    lines = partial(_lines, path, encoding)
    if is_conll(path, list(islice(lines(), SNIFFED_ROWS))):
        return _Fields(lambda: conll_records(lines(), path), path)
    return Grid(Delimited(lines, path), path, "line", header)


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            require(
                len(line) <= MAX_LINE, f"{path}, line {number} has over {MAX_LINE:,} characters"
            )
            yield line.rstrip("\x1a")  # the end-of-file mark of DOS


def _json_records(path: Path, encoding: str | None) -> Records:
    with open_text(path, encoding) as file:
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


def _unwrapped(records: list[dict[str, Any]], path: Path) -> Records:
    """The records under "data". SQuAD's are articles, and give a row for each question."""
    if "paragraphs" not in records[0]:
        return numbered("record", records)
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
    return numbered("question", questions)


class _Fields:
    """Records as rows, with a column for every key that any of them has."""

    def __init__(self, records: Callable[[], Records], path: Path) -> None:
        self.records, self.path = records, path
        names: dict[str, None] = {}
        self.count = 0
        for _, record in records():
            self.count += 1
            names.update(dict.fromkeys(record))
            require(len(names) <= MAX_COLUMNS, f"{path} has over {MAX_COLUMNS:,} columns")
        require(self.count, f"{path} is empty; give a file with rows in it")
        self.keys = list(names)
        self.names = [as_text(key).strip() for key in names]

    def __iter__(self) -> Iterator[tuple[str, list[Any]]]:
        for place, record in self.records():
            yield place, [self._cell(record.get(key), place, depth=1) for key in self.keys]

    def _cell(self, value: Any, place: str, depth: int) -> Any:
        if not isinstance(value, dict | list | tuple):
            return as_text(value)
        require(depth < MAX_NESTING, f"{self.path}, {place} is nested over {MAX_NESTING} deep")
        if isinstance(value, dict):
            return {key: self._cell(item, place, depth + 1) for key, item in value.items()}
        return [self._cell(item, place, depth + 1) for item in value]
