"""Texts, pairs or a data frame from Python, as the rows and columns that a file would have."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loopfold.config.encoder import Head
from loopfold.data.files.records import as_text
from loopfold.data.files.rows import RowFile
from loopfold.encoders.tasks.roles import ColumnOverrides, Columns, Job, find_columns
from loopfold.errors import require

SOURCE = "the inputs"
_NAMES = {"answer": ["question", "context"], "choose": ["prompt", "choices"]}
_FORMS = {
    "answer": "a question and its context",
    "choose": "a prompt and a list of choices",
    "tag": "a text or a list of words",
}


def columns_of(inputs: Any, head: Head | None, overrides: ColumnOverrides) -> Columns | None:
    """None if there are no inputs."""
    job: Job = head.task if head else "embed"  # type: ignore[assignment]
    pandas = sys.modules.get("pandas")  # a data frame's owner has imported it
    if pandas and isinstance(inputs, pandas.DataFrame):
        return _of_table(
            list(map(str, inputs.columns)), inputs.to_numpy(object).tolist(), head, overrides
        )
    takes_one = job in ("tag", "embed") or (head and head.texts == 1)
    is_pair = isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[0], str)
    if isinstance(inputs, str | Mapping) or (is_pair and not takes_one):
        inputs = [inputs]
    require(
        isinstance(inputs, Iterable) and not isinstance(inputs, bytes | set | frozenset),
        f"give a text, a pair, a list of them or a data frame, not {inputs!r:.40}",
    )
    items = [item.tolist() if hasattr(item, "tolist") else item for item in inputs]
    if items and all(isinstance(item, Mapping) for item in items):
        names = list(dict.fromkeys(name for item in items for name in item))
        return _of_table(
            list(map(str, names)), [[item.get(n) for n in names] for item in items], head, overrides
        )
    require(
        not (overrides.text or overrides.choices),
        "columns are named only for a data frame or dicts",
    )
    if not items:
        return None
    count = _count(job, head, items[0])
    rows = [_cells(item, number, job, count) for number, item in enumerate(items)]
    is_split = job == "tag" and isinstance(rows[0][0], list)
    names = _NAMES.get(job, ["words"] if is_split else ["text", "text_pair"][:count])
    file = RowFile.of(SOURCE, names, rows)
    return (
        Columns(file, job, [0], [1], None)
        if job == "choose"
        else Columns(file, job, list(range(count)), [], None)
    )


def _count(job: Job, head: Head | None, first: object) -> int:
    """Of the parts of each input. A head that does not say takes what the first has."""
    if job in _NAMES:
        return 2
    if head is None or job == "tag":
        return 1
    return head.texts or (2 if isinstance(first, list | tuple) else 1)


def _cells(item: Any, number: int, job: Job, count: int) -> list[Any]:
    parts = [item] if count == 1 else item
    fits = isinstance(parts, list | tuple) and len(parts) == count
    if fits and (job == "choose" or (job == "tag" and not isinstance(item, str))):
        fits = (
            _are_texts(parts[:-1]) and isinstance(parts[-1], list | tuple) and _are_texts(parts[-1])
        )
    elif fits:
        fits = _are_texts(parts)
    form = _FORMS.get(job, "a text" if count == 1 else "a pair of texts")
    require(fits, f"{SOURCE}, index {number}: {item!r:.40} is not {form}")
    return list(map(_cell, parts))


def _are_texts(parts: Sequence[Any]) -> bool:
    return all(isinstance(part, str) for part in parts)


def _cell(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_cell, value))
    if isinstance(value, Mapping):
        return {key: _cell(part) for key, part in value.items()}
    return "" if type(value).__name__ in ("NAType", "NaTType") else as_text(value)


def _of_table(
    names: list[str], rows: list[list[Any]], head: Head | None, overrides: ColumnOverrides
) -> Columns | None:
    if not rows:
        return None
    file = RowFile.of(SOURCE, names, [list(map(_cell, row)) for row in rows])
    columns = find_columns(file, overrides, head, labelled=False)
    for given, row in zip(rows, file, strict=True):
        for at in columns.texts:
            require(
                isinstance(given[at], str) or isinstance(row.cells[at], list),
                f"{file.place(row, at)}: {given[at]!r:.40} is not a text",
            )
    return columns
