"""The records of JSON and Parquet files, each with its place in the file."""

import datetime
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any, TextIO

from loopfold.data.files.numbers import StoredNumber
from loopfold.errors import LoopfoldError, first_line, require

MAX_RECORD = 1 << 28  # characters in a JSON line, or in a JSON file that is not in lines
JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.(gz|gzip|zst|zstd))?$", re.IGNORECASE)

_NOT_SPACE = re.compile(r"\S")
_SURROGATE = re.compile("[\ud800-\udfff]")

Records = Iterator[tuple[str, Any]]  # each with its place, such as "line 12"


def as_text(value: object) -> str:
    """A typed value as a CSV file would have it."""
    if isinstance(value, str):  # JSON can spell a lone surrogate, which nothing can encode
        return value if value.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value)
    if value is None or value != value:
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def as_cell(value: object) -> str:
    """As text that still knows a number. A duration or a time of day is a number of seconds."""
    text = as_text(value)
    if not text or isinstance(value, str | bool):
        return text
    if isinstance(value, datetime.time):
        value = datetime.timedelta(hours=value.hour, minutes=value.minute, seconds=value.second)
    if isinstance(value, datetime.timedelta):
        return StoredNumber.of(text, value.total_seconds())
    if isinstance(value, int | float | Decimal):
        return StoredNumber.of(text, float(text))
    return StoredNumber.of(text, float(value)) if isinstance(value, Real) else text


def numbered(unit: str, records: Iterable[Any]) -> Records:
    return ((f"{unit} {number}", record) for number, record in enumerate(records, 1))


def json_records(file: TextIO, first: str, path: Path, unique_keys: bool = False) -> Records:
    """`first` is the file's first line, if that has been read already."""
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
    """The records in `text`, which begins on `line`."""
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
    """`choose` picks the columns to read."""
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


def parquet_categories(path: Path) -> set[str]:
    """The columns that were written as categories. Parquet itself remembers only those of text."""
    import pyarrow.parquet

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
