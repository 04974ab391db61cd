"""The rows of a JSON file, in any of the shapes that pandas, web services and SQuAD give it."""

from itertools import chain, islice
from pathlib import Path
from typing import Any

from loopfold.data.files.names import WORDS, is_known_name, plain
from loopfold.data.files.records import Records, json_records, numbered
from loopfold.data.files.sources import open_text
from loopfold.errors import LoopfoldError, require


def json_rows(path: Path, encoding: str | None) -> Records:
    with open_text(path, encoding) as file:
        records = json_records(file, "", path, unique_keys=True)
        first = list(islice(records, 2))
        is_one_object = len(first) == 1 and isinstance(first[0][1], dict)
        inner = _rows_within(first[0][1], path) if is_one_object else None
        for place, record in inner or chain(first, records):
            require(
                isinstance(record, dict | str),
                f"{path}, {place} holds {record!r:.40}; give records with named fields",
            )
            yield place, record if isinstance(record, dict) else {"text": record}


def _rows_within(whole: dict[str, Any], path: Path) -> Records | None:
    """The rows of a file that is one object. None if that object is itself a row."""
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
    """Whether an object of objects is {row: {column: cell}}, and not {column: {row: cell}}."""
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
    """SQuAD's articles give a row for each question."""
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
