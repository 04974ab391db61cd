"""The one reader: files in, a stream of text out, in pieces of bounded size."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow
import pyarrow.parquet

from loopfold.data.sources import is_parquet, open_bytes
from loopfold.encoding import decoded
from loopfold.errors import LoopfoldError, first_line, require

PIECE = 1 << 14  # characters
MAX_RECORD = 1 << 28  # characters in a JSON line, or in a JSON file that is not in lines
DEFAULT_FIELDS = ("text", "content")

_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.(gz|gzip|zst|zstd))?$", re.IGNORECASE)
_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)
_LAST_LINE_END = re.compile(r".*\S(?=\s)", re.DOTALL)
_NOT_SPACE = re.compile(r"\S")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Piece(NamedTuple):
    text: str
    ends_document: bool


def read_pieces(files: Sequence[Path], field: str | None = None) -> Iterator[Piece]:
    """A text file is one document, and so is each record of the other formats."""
    for path in files:
        if is_parquet(path):
            yield from _record_pieces(_parquet_records(path, field), path, field)
            continue
        with decoded(partial(open_bytes, path), path) as file:
            first = file.read(1)
            if first in "{[" or _JSON_NAME.search(path.name):
                first += "" if first == "\n" else file.readline(MAX_RECORD)
            if _JSON_NAME.search(path.name) or _is_record(first, field):
                yield from _record_pieces(_json_records(file, first, path), path, field)
            else:
                yield from _pieces(io.StringIO(first), file)


def _is_record(line: str, field: str | None) -> bool:
    """Finds JSON Lines under another name, such as a shard called part-0001.zst."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and any(name in record for name in (field, *DEFAULT_FIELDS))


def _pieces(*parts: TextIO) -> Iterator[Piece]:
    """Cuts one document at the ends of words, where tokenizers would cut it anyway."""
    text = ""
    for part in parts:
        while block := part.read(PIECE):
            text += block
            if len(text) > PIECE + PIECE // 2:
                cut = _LAST_WORD_END.match(text) or _LAST_LINE_END.match(text)
                end = cut.end() if cut and cut.end() > len(text) - PIECE else len(text) - 1
                yield Piece(text[:end], False)
                text = text[end:]
    if text:
        yield Piece(text, True)


def _record_pieces(
    records: Iterator[tuple[str, Any]], path: Path, field: str | None
) -> Iterator[Piece]:
    for place, record in records:
        where, text = f"{path}, {place}", record
        if isinstance(record, dict):
            name = _text_field(list(record), field, where)
            text, where = record[name], f"{where}: {name!r}"
        if text is not None:
            require(isinstance(text, str), f"{where} holds {text!r:.40}, which is not text")
            if not text.isascii():  # JSON can spell half a character, which nothing can encode
                text = _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text.removeprefix("\ufeff"))
            yield from _pieces(io.StringIO(text, newline=None))


def _text_field(names: list[str], field: str | None, where: str) -> str:
    wanted = (field,) if field else DEFAULT_FIELDS
    loosely = {name.strip().lower(): name for name in names}
    for name in wanted:
        if found := name if name in names else loosely.get(name.lower()):
            return found
    raise LoopfoldError(
        f"{where} has no field {' or '.join(map(repr, wanted))}, only {names!r:.200}; "
        "name the one with the text in --field"
    )


def _json_records(file: TextIO, first: str, path: Path) -> Iterator[tuple[str, Any]]:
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


def _parquet_records(path: Path, field: str | None) -> Iterator[tuple[str, Any]]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
            name = _text_field(table.schema_arrow.names, field, str(path))
            batches = table.iter_batches(batch_size=256, columns=[name])
            records = (record for batch in batches for record in batch.to_pylist())
            yield from ((f"row {n}", record) for n, record in enumerate(records, 1))
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        raise LoopfoldError(
            f"cannot read {path} as Parquet: {first_line(error)}; copy or write it again"
        ) from None
