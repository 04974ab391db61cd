"""Reads files as a stream of documents: texts in pieces of bounded size, and conversations.

A record is a conversation if it has `messages`, a `prompt` and its `completion`, or the fields of
ShareGPT or Alpaca.
"""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from loopfold.chat_template import Message
from loopfold.data.in_memory import holds_rows
from loopfold.data.sources import is_parquet, open_text
from loopfold.data.tables.cells import as_text
from loopfold.data.tables.names import find_column
from loopfold.data.tables.records import (
    JSON_NAME,
    MAX_RECORD,
    Records,
    json_records,
    parquet_records,
    parse_json,
)
from loopfold.errors import LoopfoldError, require, suggest

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
MAX_MESSAGES = 1000
TURNS = ("messages", "conversations", "conversation")

_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}
# For each form, the spellings of its fields. A record has the form if it has the first field.
_FORMS = (
    {"messages": TURNS},
    {"prompt": ("prompt",), "completion": ("completion",)},
    {
        "instruction": ("instruction",),
        "input": ("input", "context"),
        "output": ("output", "response"),
        "history": ("history",),
    },
)
_BESIDE = {name: (name,) for name in ("system", "tools", "documents", "chat_template_kwargs")}

PIECE = 1 << 14  # characters
DEFAULT_FIELDS = ("text", "content")

_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)
_LAST_LINE_END = re.compile(r".*\S(?=\s)", re.DOTALL)


class Conversation(NamedTuple):
    """A chat's messages, and which of them the model is to learn."""

    messages: Sequence[Message]
    answers: Sequence[int]  # the numbers of the messages that are learnt
    variables: Mapping[str, Any]  # what else the template is given, such as tools
    is_pair: bool  # whether it is two plain texts, which need no template
    place: str

    @property
    def text(self) -> str:
        """All that the messages say, without a template."""
        fields = "content", "reasoning_content", "tool_calls"
        return "\n".join(
            str(one[name]) for one in self.messages for name in fields if one.get(name)
        )


class TextPiece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    ends_document: bool
    conversation: Conversation | None = None  # if it is one, the text is its contents


def read_pieces(
    files: Sequence[Path], field: str | None = None, encoding: str | None = None
) -> Iterator[TextPiece]:
    """Yields the files' text. A text file is one document, and so is each record of the others.

    `field` names the records' text or messages, where these have no usual name.
    """
    return (piece for path in files for piece in _file_pieces(path, field, encoding))


def _file_pieces(path: Path, field: str | None, encoding: str | None) -> Iterator[TextPiece]:
    if is_parquet(path) or holds_rows(path):
        if holds_rows(path):
            records = _with_named_pairs(json_records(path))
        else:
            records = parquet_records(path, lambda names: _columns(names, field, path))
        yield from _record_pieces(((at, _unfilled(one)) for at, one in records), path, field)
        return
    with open_text(path, encoding) as file:
        first = file.read(1)
        if first != "\n" and (first in "{[" or JSON_NAME.search(path.name)):
            first += file.readline(MAX_RECORD)
        if JSON_NAME.search(path.name) or _is_record(first, field):
            yield from _record_pieces(parse_json(file, first, path), path, field)
        else:
            yield from _pieces(io.StringIO(first), file)


def _with_named_pairs(records: Records) -> Records:
    """Takes each pair from Python for a prompt and its completion."""
    for place, row in records:
        is_pair = isinstance(row, list) and len(row) == 2
        yield place, {"prompt": row[0], "completion": row[1]} if is_pair else row


def _unfilled(value: Any, depth: int = 0) -> Any:
    """Removes the nulls with which Arrow gives each nested object the fields of all others."""
    if isinstance(value, list):
        return [_unfilled(own, depth + 1) for own in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key, own in value.items() if own is not None or not depth or key == "content")
    return {key: _unfilled(value[key], depth + 1) for key in kept}


def _is_record(line: str, field: str | None) -> bool:
    """Returns whether a line is a JSON record, as in a shard that is named part-0001.zst."""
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
            value = record.get(name)
            has_turns = isinstance(value, list) and value and isinstance(value[0], dict)
            if not name or (field and has_turns):
                values = {key: record[own] for key, own in fields.items()}
                found = _read_conversation(values, where)
                yield TextPiece(found.text, True, found)
                continue
            text, where = value, f"{where}: {name!r}"
        if text is not None:
            require(isinstance(text, str), f"{where} holds {text!r:.40}, which is not text")
            text = as_text(text.removeprefix("\ufeff"))
            yield from _pieces(io.StringIO(text, newline=None))


def _columns(names: list[str], field: str | None, where: object) -> list[str]:
    name, fields = _fields(names, field, where)
    return [*dict.fromkeys(filter(None, [name, *fields.values()]))]


def _fields(names: list[str], field: str | None, where: object) -> tuple[str, dict[str, str]]:
    """Returns the field of the text, or else "", and the fields of a conversation.

    A conversation is preferred, since a text beside it is the same chat in some model's template.
    """
    wanted = (field,) if field else DEFAULT_FIELDS
    found = find_column(names, wanted, where)
    if field and found is not None:
        return names[found], _conversation_fields(names, where, names[found])
    fields = {} if field else _conversation_fields(names, where)
    if fields and (found is None or fields.keys() & {"messages", "completion", "output"}):
        return "", fields
    if found is not None:
        return names[found], {}
    raise LoopfoldError(
        f"{where} has no field {' or '.join(map(repr, wanted))}, only {names!r:.200}; "
        "name the one with the text in --field"
    )


def _conversation_fields(names: Sequence[str], where: object, turns: str = "") -> dict[str, str]:
    """Maps each part of a conversation to its field among `names`. Empty for other records.

    `turns` is the field of the messages, if the user has named it.
    """
    for form in [{"messages": (turns,)}] if turns else _FORMS:
        found = {key: find_column(names, own, where) for key, own in (form | _BESIDE).items()}
        if found[next(iter(form))] is not None:
            return {key: names[at] for key, at in found.items() if at is not None}
    return {}


def _read_conversation(values: Mapping[str, Any], place: str) -> Conversation:
    """Checks and converts a record. `values` has the keys of `_conversation_fields`."""
    prompt, rest = _turns(values, place)
    require(
        isinstance(rest, list) and len(prompt + rest) <= MAX_MESSAGES,
        f"{place}: 'messages' must be a list of at most {MAX_MESSAGES:,} messages",
    )
    messages = [_message(one, f"{place}, message {n}") for n, one in enumerate(prompt + rest, 1)]
    first = max(1, len(prompt))
    if values.get("system"):
        system = _message({"role": "system", "content": values["system"]}, place)
        if not (messages and messages[0]["role"] == "system"):
            messages, first = [system, *messages], first + 1
        require(
            messages[0].get("content") == system["content"],
            f"{place} has a 'system' and another system message; give one",
        )
    answers = [n for n in range(first, len(messages)) if _is_answer(messages[n])]
    require(
        answers,
        f"{place} has no answer; it needs a message of the assistant, with text, after another",
    )
    variables = _parsed(values, "chat_template_kwargs", dict, place) or {}
    variables |= {name: _parsed(values, name, list, place) for name in ("tools", "documents")}
    is_plain = len(messages) == 2 and not isinstance(values.get("prompt", []), list)
    learnt = [n for n in answers if messages[n].get("weight", 1)]
    return Conversation(messages, learnt, variables, is_plain, place)


def _turns(values: Mapping[str, Any], place: str) -> tuple[list[Any], Any]:
    """Returns the messages that are a prompt whatever their roles, and the rest."""
    if "messages" in values:
        return [], values["messages"]
    is_alpaca, earlier = "instruction" in values, values.get("history") or []
    question, name = values.get("prompt"), "output" if is_alpaca else "completion"
    if is_alpaca:
        parts = (as_text(values.get(key)) for key in ("instruction", "input"))
        question = "\n\n".join(filter(None, parts))
    require(
        values.get(name) not in (None, "", []),
        f"{place} has no answer; give it a{'n' * is_alpaca} {name!r}, or name a field of plain "
        "text in --field",
    )
    require(question not in (None, "", []), f"{place} has an empty prompt")
    require(
        isinstance(earlier, list) and all(isinstance(p, list) and len(p) == 2 for p in earlier),
        f"{place}: 'history' must be a list of pairs, each a question and its answer",
    )
    prompt, completion = _as_messages(question, "user"), _as_messages(values[name], "assistant")
    if not is_alpaca:
        return prompt, completion
    pairs = (_as_messages(q, "user") + _as_messages(a, "assistant") for q, a in earlier)
    return [], [*(message for pair in pairs for message in pair), *prompt, *completion]


def _as_messages(part: Any, role: str) -> list[Any]:
    return part if isinstance(part, list) else [{"role": role, "content": part}]


def _message(given: Any, place: str) -> Message:
    """Checks a message and normalises its role and content. Other fields stay, unless null."""
    if isinstance(given, dict) and given.get("from") and not given.get("role"):
        given = _from_sharegpt(given, place)
    calls = isinstance(given, dict) and given.get("tool_calls")
    require(
        isinstance(given, dict) and "role" in given and ("content" in given or calls),
        f"{place} must have a 'role' and a 'content', not {given!r:.60}",
    )
    role, content = str(given["role"]).strip().lower(), given.get("content")
    role = _SHAREGPT_ROLES.get(role, role)
    require(role in ROLES, f"{place} has the unknown role {role!r:.40}; {suggest(role, ROLES)}")
    require(given.get("weight") in (None, 0, 1), f"{place} has a weight that is neither 0 nor 1")
    if isinstance(content, list) and all(
        isinstance(p, dict)
        and isinstance(p.get("text"), str)
        and str(p.get("type", "text")).endswith("text")
        for p in content
    ):
        content = "".join(part["text"] for part in content)
    is_result = role in ("tool", "ipython") and isinstance(content, dict | list)
    require(
        isinstance(content, str | int | float) or is_result or (calls and content is None),
        f"{place} holds {content!r:.40}, which is not text",
    )
    message = {key: _cleaned(own) for key, own in given.items() if own is not None}
    message["role"] = role
    if "content" in given and not is_result:
        message["content"] = None if content is None else as_text(content).replace("\r\n", "\n")
    return message


def _from_sharegpt(given: dict[str, Any], place: str) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if key not in ("from", "value")}
    message |= {"role": given["from"], "content": given.get("value")}
    if given["from"] == "function_call":
        calls = _parsed(given, "value", dict | list, place)
        listed = calls if isinstance(calls, list) else [calls]
        message |= {
            "content": "",
            "tool_calls": [{"type": "function", "function": c} for c in listed],
        }
    return message


def _parsed(values: Mapping[str, Any], name: str, kind: Any, place: str) -> Any:
    """Returns a field that may be written as JSON in a string, or None if it is empty."""
    value = values.get(name)
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value or "null")
    require(
        not value or isinstance(value, kind), f"{place}: cannot read {name!r} from {value!r:.40}"
    )
    return _cleaned(value) if value else None


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cleaned(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_cleaned, value))
    return as_text(value) if isinstance(value, str) else value


def _is_answer(message: Message) -> bool:
    is_own = message["role"] == "assistant"
    return is_own and bool((message.get("content") or "").strip() or message.get("tool_calls"))
