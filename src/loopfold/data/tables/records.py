"""Reads the records of JSON and Parquet files, each with its place in the file.

A JSON file may have any of the shapes that pandas, web services and SQuAD give it.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from loopfold.data.in_memory import holds_rows, read_description, read_rows
from loopfold.data.sources import is_parquet, open_text
from loopfold.data.tables.names import WORDS, is_known_name, plain
from loopfold.errors import LoopfoldError, first_line, require

MAX_RECORD = 1 << 28  # characters in a JSON line, or in a JSON file that is not in lines
JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.(gz|gzip|zst|zstd))?$", re.IGNORECASE)

_NOT_SPACE = re.compile(r"\S")

Records = Iterator[tuple[str, Any]]  # each with its place, such as "line 12"


def numbered(unit: str, records: Iterable[Any]) -> Records:
    """Gives each record its place, such as "row 1"."""
    return ((f"{unit} {number}", record) for number, record in enumerate(records, 1))


def json_records(path: Path, encoding: str | None = None, unique_keys: bool = False) -> Records:
    """Yields the records of JSON Lines, of a JSON array, or of data from Python."""
    if holds_rows(path):
        yield from numbered("row", read_rows(path))
        return
    with open_text(path, encoding) as file:
        yield from parse_json(file, "", path, unique_keys)


def parse_json(file: TextIO, first: str, path: Path, unique_keys: bool = False) -> Records:
    """Yields the records of an open file. `first` is its first line, if that is read already."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_unique if unique_keys else None)
    number, seen = 0, False
    while line := first or file.readline(MAX_RECORD):
        number, first = number + 1, ""
        if not line.strip():
            continue
        if not seen and (line.lstrip().startswith("[") or line.strip() == "{"):
            # An array or indented records, which do not end with the line.
            text = "\n" * (number - 1) + line + file.read(MAX_RECORD)
            yield from _json_values(decoder, text, path, 1)
            return
        seen = True
        yield from _json_values(decoder, line.removeprefix("\ufeff").rstrip(), path, number)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    for key, value in pairs if len(record) < len(pairs) else ():
        require(record[key] == value, f"a record has two values for {key!r:.40}; rename one")
    return record


def _json_values(decoder: json.JSONDecoder, text: str, path: Path, line: int) -> Records:
    """Yields the records in `text`, which begins on `line`."""
    require(
        len(text) < MAX_RECORD,
        f"{path}, line {line}: JSON of over {MAX_RECORD:,} characters; write one record a line",
    )
    at = counted = 0
    while start := _NOT_SPACE.search(text, at):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, at = decoder.raw_decode(text, start.start())
        except LoopfoldError as error:
            raise LoopfoldError(f"{path}, line {line}: {error}") from None
        except (ValueError, RecursionError) as error:
            at = getattr(error, "pos", counted)
            line += text.count("\n", counted, at)
            reason = getattr(error, "msg", "nested too deeply or too large").removesuffix(" at")
            raise LoopfoldError(
                f"{path}, line {line}: broken or cut-off JSON ({reason}) near "
                f"{text[max(counted, at - 20) : at + 20]!r}; mend or remove the line"
            ) from None
        if isinstance(value, list):
            yield from numbered("record", value)
        else:
            yield f"line {line}", value


def parquet_records(path: Path, choose: Callable[[list[str]], list[str]] = list) -> Records:
    """Yields the rows of a Parquet file as dicts. `choose` picks the columns to read."""
    import pyarrow.parquet  # takes 30 MB, which only Parquet needs

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
            names = table.schema_arrow.names
            chosen, counts = choose(names), Counter(names)
            for name in chosen:
                require(counts[name] == 1, f"{path} has several columns {name!r}; rename one")
            batches = table.iter_batches(batch_size=256, columns=chosen)
            rows = (
                row for batch in batches for row in zip(*map(_values, batch.columns), strict=True)
            )
            yield from numbered("row", (dict(zip(chosen, row, strict=True)) for row in rows))
    except (OSError, OverflowError, UnicodeError, pyarrow.ArrowException) as error:
        raise LoopfoldError(
            f"cannot read {path} as Parquet: {first_line(error)}; copy or write it again"
        ) from None


def stored_categories(path: Path) -> set[str]:
    """Returns the names of the columns that a data frame or a Parquet file has as categories."""
    if holds_rows(path):
        return set(read_description(path)["categories"])
    if not is_parquet(path):
        return set()
    import pyarrow.parquet

    # Parquet itself remembers only categories of text, and pandas notes the others.
    schema = pyarrow.parquet.read_schema(path)
    described = (schema.pandas_metadata or {}).get("columns", [])
    return {field.name for field in schema if pyarrow.types.is_dictionary(field.type)} | {
        column["name"] for column in described if column.get("pandas_type") == "categorical"
    }


def _values(column: Any) -> list[Any]:
    import pyarrow

    if pyarrow.types.is_float32(column.type):  # by way of text, or 1.1 would become 1.10000002
        column = column.cast(pyarrow.string()).cast(pyarrow.float64())
    try:
        return column.to_pylist()
    except (OverflowError, ValueError, KeyError):  # Python lacks the year or the time zone
        if len(column) == 1:
            return column.cast(pyarrow.string()).to_pylist()
        return [_values(column.slice(row, 1))[0] for row in range(len(column))]


def json_rows(path: Path, encoding: str | None, has_lists: bool = False) -> Records:
    """Yields the rows of a table in JSON as dicts. A bare string is a row with a text.

    If the table `has_lists` as cells, a single line of lists in JSON Lines is a row, not columns.
    """
    records = json_records(path, encoding, unique_keys=True)
    first = list(islice(records, 2))
    is_one_object = len(first) == 1 and isinstance(first[0][1], dict)
    if is_one_object and has_lists and {".jsonl", ".ndjson"} & set(path.suffixes):
        is_one_object = not _is_list_of(list, list(first[0][1].values()))
    inner = _rows_within(first[0][1], path) if is_one_object else None
    for place, record in inner or chain(first, records):
        require(
            isinstance(record, dict | str),
            f"{path}, {place} holds {record!r:.40}; give records with named fields",
        )
        yield place, record if isinstance(record, dict) else {"text": record}


def in_memory_rows(path: Path) -> Records:
    """Yields the rows of data from Python as dicts."""
    names = read_description(path)["names"]
    for place, row in json_records(path):
        yield place, dict(zip(names, row, strict=True)) if names else row


def _rows_within(whole: dict[str, Any], path: Path) -> Records | None:
    """Returns the rows of a file that is one object, or None if that object is itself a row."""
    values = list(whole.values())
    tables = [key for key, value in whole.items() if _is_list_of(dict, value)]
    if "data" in tables or (
        len(tables) == 1 and not any(map(is_known_name, whole.keys() - tables))
    ):
        records = whole["data" if "data" in tables else tables[0]]
        return (
            _questions(records, path) if "paragraphs" in records[0] else numbered("record", records)
        )
    if _is_list_of(str, whole.get("columns")) and _is_list_of(list, whole.get("data")):
        return _named(whole["columns"], whole["data"], path)
    if _is_list_of(dict, values) and any(values):
        if _is_by_index(whole, path):
            return ((f"row {key}", record) for key, record in whole.items())
        keys = dict.fromkeys(chain(*values))
        return ((f"row {k}", {name: cells.get(k) for name, cells in whole.items()}) for k in keys)
    if _is_list_of(list, values) and len(set(map(len, values))) == 1:
        is_sentence = any(plain(key) in WORDS and _is_list_of(str, whole[key]) for key in whole)
        return None if is_sentence else _named(list(whole), list(zip(*values, strict=True)), path)
    return None


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


def _named(names: list[str], rows: list[Any], path: Path) -> Records:
    for name in names:
        require(names.count(name) == 1, f"{path} has several columns {name!r}; rename one")
    for place, row in numbered("row", rows):
        require(len(row) == len(names), f"{path}, {place} has not one value for each column")
        yield place, dict(zip(names, row, strict=True))


def _is_by_index(whole: dict[str, dict[str, Any]], path: Path) -> bool:
    """Returns whether the object is {row: {column: cell}}, and not {column: {row: cell}}."""
    outer, inner = list(whole), list(dict.fromkeys(chain(*whole.values())))
    if (counted := all(map(str.isdecimal, outer))) != all(map(str.isdecimal, inner)):
        return counted
    # A column holds either texts or numbers, and a row often holds both.
    across = [[cells.get(key) for cells in whole.values()] for key in inner[:100]]
    if (mixed := any(_is_mixed(list(cells.values())) for cells in whole.values())) != any(
        map(_is_mixed, across)
    ):
        return mixed
    by_index = any(map(is_known_name, inner))
    require(
        by_index != any(map(is_known_name, outer)),
        f"{path}: {outer[0]!r:.40} may name a row or a column; write it as a list of records",
    )
    return by_index


def _is_mixed(cells: list[Any]) -> bool:
    return len({isinstance(cell, str) for cell in cells if cell is not None}) > 1


def _questions(articles: list[dict[str, Any]], path: Path) -> Records:
    """Returns a row for each question in SQuAD's articles."""
    try:
        questions = [
            {"id": asked.get("id"), "context": part["context"], "question": asked["question"]}
            | ({"answers": asked["answers"]} if "answers" in asked else {})
            for article in articles
            for part in article["paragraphs"]
            for asked in part["qas"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise LoopfoldError(
            f"{path} looks like SQuAD, but not every paragraph has a context and its qas, each "
            f"with a question ({error!r:.60})"
        ) from None
    return numbered("question", questions)
