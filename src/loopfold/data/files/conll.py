"""CoNLL files: a word on each line, with its tag last, and a blank line between sentences."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from loopfold.errors import require

_NAME = re.compile(r"\.(conllu?|iob2?|bio)(\.|$)", re.IGNORECASE)
_TAG = re.compile(r"O|[BIESLU]-\S+")
_HEADER = re.compile(r"(word|token)\s+(\w+\s+)*(tag|label|ner)\s*", re.IGNORECASE)
_COMMENT = re.compile(r"-DOCSTART-|# \S+ ?=|# new")


def is_conll(path: Path, sample: list[str]) -> bool:
    rows = [_cells(line) for line in sample if line.strip() and not _is_aside(line)]
    tagged = len(rows) > 1 and all(
        1 < len(cells) < 12 and " " not in cells[0] and _TAG.fullmatch(cells[-1]) for cells in rows
    )
    return bool(_NAME.search(path.name)) or tagged


def conll_records(lines: Iterable[str], path: Path) -> Iterator[tuple[str, Any]]:
    """The first sentence shows which column has the words, and which the tags."""
    word, tag, tagged = 0, -1, None
    for first, rows in _sentences(lines):
        if tagged is None:
            tagged, numbers = len(rows[0]) > 1, [cells[0] for cells in rows]
            if (
                len(rows[0]) > 2
                and numbers[0] in ("0", "1", "1-2")
                and all(n[0].isdigit() for n in numbers)
            ):
                word, tag = 1, 3 if len(rows[0]) == 10 else -1  # CoNLL-U has ten columns
            elif all(map(_TAG.fullmatch, numbers)) and not _TAG.fullmatch(rows[0][-1]):
                word, tag = -1, 0
        for number, cells in enumerate(rows, first):
            require(
                len(cells) > max(word + 1, tag, 1) or not tagged,
                f"{path}, line {number}: {cells[0]!r:.40} has no tag; add one, or remove the line",
            )
        rows = [
            cells for cells in rows if tag != 3 or cells[0].isdigit()
        ]  # 1-2 and 1.1 are not words
        tags = {"tags": [cells[tag] for cells in rows]} if tagged else {}
        yield f"line {first}", {"tokens": [cells[word] for cells in rows]} | tags


def _sentences(lines: Iterable[str]) -> Iterator[tuple[int, list[list[str]]]]:
    rows: list[list[str]] = []
    for number, line in enumerate(chain(lines, [""]), 1):
        if line.strip() and (rows or not _is_aside(line)):
            rows.append(_cells(line))
        elif rows:
            yield number - len(rows), rows
            rows = []


def _is_aside(line: str) -> bool:
    return bool(_COMMENT.match(line) or _HEADER.fullmatch(line))


def _cells(line: str) -> list[str]:
    line = line.strip()
    return [cell.strip() for cell in line.split("\t" if "\t" in line else None)]
