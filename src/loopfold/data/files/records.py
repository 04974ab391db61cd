"""The records of JSON and Parquet files, each with its place in the file."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow
import pyarrow.parquet

from loopfold.errors import LoopfoldError, first_line, require

MAX_RECORD = 1 << 28  # characters in a JSON line, or in a JSON file that is not in lines
JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.(gz|gzip|zst|zstd))?$", re.IGNORECASE)

_NOT_SPACE = re.compile(r"\S")
_SURROGATE = re.compile("[\ud800-\udfff]")


def whole_characters(text: str) -> str:
    """JSON can spell half a character, which nothing can encode."""
    return text if text.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def json_records(file: TextIO, first: str, path: Path) -> Iterator[tuple[str, Any]]:
    """`first` is the file's first line, if that has been read already."""
    number, seen = 0, False
    while line := first or file.readline(MAX_RECORD):
        number, first = number + 1, ""
        if not line.strip():
            continue
        if not seen and (line.lstrip().startswith("[") or line.strip() == "{"):
            # Not lines after all, but an array or indented records.
            yield from _json_values("\n" * (number - 1) + line + file.read(MAX_RECORD), path, 1)
            return
        seen = True
        yield from _json_values(line.removeprefix("\ufeff").rstrip(), path, number)


def _json_values(text: str, path: Path, line: int) -> Iterator[tuple[str, Any]]:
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
            yield from ((f"record {n}", record) for n, record in enumerate(value, 1))
        else:
            yield f"line {line}", value


def parquet_records(
    path: Path, choose: Callable[[list[str]], list[str]] = list
) -> Iterator[tuple[str, Any]]:
    """`choose` picks the columns to read."""
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
            batches = table.iter_batches(batch_size=256, columns=choose(table.schema_arrow.names))
            records = (record for batch in batches for record in batch.to_pylist())
            yield from ((f"row {n}", record) for n, record in enumerate(records, 1))
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        raise LoopfoldError(
            f"cannot read {path} as Parquet: {first_line(error)}; copy or write it again"
        ) from None
