"""The records of JSON and Parquet files, each with its place in the file."""

import datetime
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow
import pyarrow.parquet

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


def numbered(unit: str, records: Iterable[Any]) -> Records:
    return ((f"{unit} {number}", record) for number, record in enumerate(records, 1))


def json_records(file: TextIO, first: str, path: Path) -> Records:
    """`first` is the file's first line, if that has been read already."""
    number, seen = 0, False
    while line := first or file.readline(MAX_RECORD):
        number, first = number + 1, ""
        if not line.strip():
            continue
        if not seen and (line.lstrip().startswith("[") or line.strip() == "{"):
            # An array or indented records, which do not end with the line.
            yield from _json_values("\n" * (number - 1) + line + file.read(MAX_RECORD), path, 1)
            return
        seen = True
        yield from _json_values(line.removeprefix("\ufeff").rstrip(), path, number)


def _json_values(text: str, path: Path, line: int) -> Records:
    """The records in `text`, which begins on `line`."""
    require(
        len(text) < MAX_RECORD,
        f"{path}, line {line}: JSON of over {MAX_RECORD:,} characters; write one record a line",
    )
    decoder, at, counted = json.JSONDecoder(strict=False), 0, 0
    while start := _NOT_SPACE.search(text, at):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, at = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            line += text.count("\n", counted, getattr(error, "pos", counted))
            reason = getattr(error, "msg", "nested too deeply or too large").removesuffix(" at")
            raise LoopfoldError(
                f"{path}, line {line}: broken or cut-off JSON ({reason}); mend or remove the line"
            ) from None
        if isinstance(value, list):
            yield from numbered("record", value)
        else:
            yield f"line {line}", value


def parquet_records(path: Path, choose: Callable[[list[str]], list[str]] = list) -> Records:
    """`choose` picks the columns to read."""
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
            batches = table.iter_batches(batch_size=256, columns=choose(table.schema_arrow.names))
            yield from numbered("row", (row for batch in batches for row in batch.to_pylist()))
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        raise LoopfoldError(
            f"cannot read {path} as Parquet: {first_line(error)}; copy or write it again"
        ) from None
