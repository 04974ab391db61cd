"""The six zero-shot tasks from a local folder, as records with the fields of their public sets."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from loopfold.data.sources import open_text
from loopfold.data.tables.rows import RowFile
from loopfold.errors import LoopfoldError, require

Item = dict[str, Any]

GAP = "XXXXX"  # in a question of CBT
_DATA_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|csv|tsv|xlsx?|ods)(\.(gz|zst))?$", re.IGNORECASE)


class _ItemFields:
    """One row, whose fields are checked as they are asked for."""

    def __init__(self, cells: dict[str, Any], where: str) -> None:
        self.cells, self.where = cells, where

    def get(self, name: str, kind: type = str) -> Any:
        value = self.cells.get(name.lower())
        parts = value if isinstance(value, list) else ()
        require(
            value and isinstance(value, kind) and all(isinstance(part, str) for part in parts),
            f"{self.where} needs {'a list of texts' if kind is list else 'a text'} in {name!r}",
        )
        return value

    def among(self, name: str, choices: Sequence[str]) -> int:
        value = self.get(name).strip()
        if name == "label":  # pandas may have saved it as a float
            value = value.removesuffix(".0")
        require(
            value in choices, f"{self.where}: {name} is {value!r:.40}, and not one of {choices}"
        )
        return choices.index(value)

    def label(self, choices: int) -> int:
        return self.among("label", [str(number) for number in range(choices)])


def _lambada(row: _ItemFields) -> Item:
    return {"text": row.get("text")}


def _blimp(row: _ItemFields) -> Item:
    item = {name: row.get(name) for name in ("sentence_good", "sentence_bad")}
    return item | {"part": row.get("UID")}


def _cbt(row: _ItemFields) -> Item:
    options, question = row.get("options", list), row.get("question")
    require(GAP in question, f"{row.where}: the question has no {GAP} to mark its gap")
    return {
        "sentences": row.get("sentences", list),
        "question": question,
        "options": options,
        "answer": options[row.among("answer", options)],
    }


def _hellaswag(row: _ItemFields) -> Item:
    """A row as published, or one that lm-eval has already turned into a query and choices."""
    if "endings" in row.cells:
        item = {name: row.get(name) for name in ("activity_label", "ctx_a")}
        item |= {"ctx_b": str(row.cells.get("ctx_b", "")), "endings": row.get("endings", list)}
        return item | {"label": str(row.label(len(item["endings"])))}
    choices = row.get("choices", list)
    return {"query": row.get("query"), "choices": choices, "label": row.label(len(choices))}


def _piqa(row: _ItemFields) -> Item:
    return {name: row.get(name) for name in ("goal", "sol1", "sol2")} | {"label": row.label(2)}


def _arc(row: _ItemFields) -> Item:
    """With lettered choices as on the hub, or with a list and the number of the right one."""
    if isinstance(row.cells.get("choices"), dict):
        inner = _ItemFields(row.cells["choices"], row.where)
        choices, answer = inner.get("text", list), row.among("answerKey", inner.get("label", list))
    else:
        choices = row.get("choices", list)
        answer = row.label(len(choices))
    lettered = {"text": choices, "label": [f"choice {n}" for n in range(len(choices))]}
    return {"question": row.get("question"), "choices": lettered, "answerKey": f"choice {answer}"}


# For each task: how to read a row, and the words that mark the scored split in a file's name.
TASKS: dict[str, tuple[Callable[[_ItemFields], Item], set[str]]] = {
    "lambada": (_lambada, {"test"}),
    "blimp": (_blimp, set()),
    "cbt": (_cbt, {"test"}),
    "hellaswag": (_hellaswag, {"val", "valid", "validation", "dev"}),
    "piqa": (_piqa, {"val", "valid", "validation", "dev"}),
    "arc_easy": (_arc, {"test"}),
}
CBT_PARTS = ("cn", "ne", "v", "p")


def read_task(folder: Path, task: str, encoding: str | None = None) -> dict[str, list[Item]]:
    """The items by part: a paradigm of BLiMP, a class of words in CBT, and otherwise ""."""
    read, parts = TASKS[task][0], defaultdict(list)
    for path in _files(folder / task, task):
        file, words = RowFile(path, encoding=encoding), _words(path, folder / task)
        names, labels = [name.lower() for name in file.names], _labels(path, file.count, encoding)
        part = next((part for part in CBT_PARTS if part in words), "cn") if task == "cbt" else ""
        for number, row in enumerate(file):
            cells = dict(zip(names, row.cells, strict=True))
            if labels:
                cells["label"] = labels[number]
            item = read(_ItemFields(cells, f"{path}, {row.place}"))
            parts[item.pop("part", part)].append(item)
    return parts


def _words(path: Path, folder: Path) -> set[str]:
    return set(re.findall("[a-z]+", str(path.relative_to(folder)).lower()))


def _files(folder: Path, task: str) -> list[Path]:
    found = sorted(path for path in folder.rglob("[!.~]*") if _DATA_NAME.search(path.name))
    if not found:
        raise LoopfoldError(
            f"{folder} has no files of {task}; put them there, or leave it out of --tasks"
        )
    split = TASKS[task][1]
    named = [path for path in found if not split or split & _words(path, folder)]
    require(
        named or len(found) == 1,
        f"{folder} has several files; put {' or '.join(sorted(split))} in the names to score",
    )
    return named or found


def _labels(path: Path, rows: int, encoding: str | None) -> list[str]:
    """PIQA's labels are published in a separate file."""
    apart = path.with_name(f"{path.name.partition('.')[0]}-labels.lst")
    if not apart.is_file():
        return []
    with open_text(apart, encoding) as file:
        labels = file.read().split()
    require(len(labels) == rows, f"{apart} has {len(labels):,} labels for {rows:,} rows of {path}")
    return labels
