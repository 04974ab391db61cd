"""Files as a stream of text, in pieces of bounded size."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from loopfold.data.sources import is_parquet, open_text
from loopfold.data.tables.names import find_column
from loopfold.data.tables.records import (
    JSON_NAME,
    MAX_RECORD,
    Records,
    as_text,
    json_records,
    parquet_records,
)
from loopfold.data.text.conversations import (
    TURNS,
    Conversation,
    conversation_fields,
    read_conversation,
)
from loopfold.errors import LoopfoldError, require

PIECE = 1 << 14  # characters
DEFAULT_FIELDS = ("text", "content")

_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)
_LAST_LINE_END = re.compile(r".*\S(?=\s)", re.DOTALL)


class TextPiece(NamedTuple):
    text: str
    ends_document: bool
    conversation: Conversation | None = None  # if it is one, the text is its contents


def read_pieces(
    files: Sequence[Path], field: str | None = None, encoding: str | None = None
) -> Iterator[TextPiece]:
    """A text file is one document, and so is each record of the other formats."""
    return (piece for path in files for piece in _file_pieces(path, field, encoding))


def _file_pieces(path: Path, field: str | None, encoding: str | None) -> Iterator[TextPiece]:
    if is_parquet(path):
        records = parquet_records(path, lambda names: _columns(names, field, path))
        yield from _record_pieces(((at, _unfilled(one)) for at, one in records), path, field)
        return
    with open_text(path, encoding) as file:
        first = file.read(1)
        if first != "\n" and (first in "{[" or JSON_NAME.search(path.name)):
            first += file.readline(MAX_RECORD)
        if JSON_NAME.search(path.name) or _is_record(first, field):
            yield from _record_pieces(json_records(file, first, path), path, field)
        else:
            yield from _pieces(io.StringIO(first), file)


def _unfilled(value: Any, depth: int = 0) -> Any:
    """Parquet gives each nested object the fields of all others, as nulls."""
    if isinstance(value, list):
        return [_unfilled(own, depth + 1) for own in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key, own in value.items() if own is not None or not depth or key == "content")
    return {key: _unfilled(value[key], depth + 1) for key in kept}


def _is_record(line: str, field: str | None) -> bool:
    """Finds JSON Lines under another name, such as a shard called part-0001.zst."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and any(
        name in record for name in (field, *DEFAULT_FIELDS, *TURNS, "instruction", "completion")
    )


def _pieces(*parts: TextIO) -> Iterator[TextPiece]:
    """Cuts one document at the ends of words, where tokenizers would cut it anyway."""
    text = ""
    for part in parts:
        while block := part.read(PIECE):
            text += block
            if len(text) > PIECE + PIECE // 2:
                cut = _LAST_WORD_END.match(text) or _LAST_LINE_END.match(text)
                end = cut.end() if cut and cut.end() > len(text) - PIECE else len(text) - 1
                yield TextPiece(text[:end], False)
                text = text[end:]
    if text:
        yield TextPiece(text, True)


def _record_pieces(records: Records, path: Path, field: str | None) -> Iterator[TextPiece]:
    for place, record in records:
        where, text = f"{path}, {place}", record
        if isinstance(record, dict):
            name, fields = _fields(list(record), field, where)
            if not name or (field and _is_list_of_turns(record[name])):
                values = {key: record[own] for key, own in fields.items()}
                found = read_conversation(values, where)
                yield TextPiece(found.text, True, found)
                continue
            text, where = record[name], f"{where}: {name!r}"
        if text is not None:
            require(isinstance(text, str), f"{where} holds {text!r:.40}, which is not text")
            text = as_text(text.removeprefix("\ufeff"))
            yield from _pieces(io.StringIO(text, newline=None))


def _is_list_of_turns(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _columns(names: list[str], field: str | None, where: object) -> list[str]:
    name, fields = _fields(names, field, where)
    return [*dict.fromkeys(filter(None, [name, *fields.values()]))]


def _fields(names: list[str], field: str | None, where: object) -> tuple[str, dict[str, str]]:
    """Returns that of the text, if there is one, and those that a conversation would have.

    A conversation goes first, since a text beside it is the same in some model's template.
    """
    wanted = (field,) if field else DEFAULT_FIELDS
    found = find_column(names, wanted, where)
    if field and found is not None:
        return names[found], conversation_fields(names, where, names[found])
    fields = {} if field else conversation_fields(names, where)
    if fields and (found is None or fields.keys() & {"messages", "completion", "output"}):
        return "", fields
    if found is not None:
        return names[found], {}
    raise LoopfoldError(
        f"{where} has no field {' or '.join(map(repr, wanted))}, only {names!r:.200}; "
        "name the one with the text in --field"
    )
