"""CoNLL files: a word on each line, with its tag last, and a blank line between sentences."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from loopfold.errors import require

_NAME = re.compile(r"\.(conllu?|iob2?|bio)(\.|$)", re.IGNORECASE)
_TAGGED = re.compile(r"\S+([ \t]+\S+){0,9}[ \t]+(O|[BIESLU]-\S+)\s*")
_COMMENT = re.compile(r"-DOCSTART-|# \S+ ?=|# new")


def is_conll(path: Path, sample: list[str]) -> bool:
    lines = [line for line in sample if line.strip() and not _COMMENT.match(line)]
    tagged = len(lines) > 1 and all(map(_TAGGED.fullmatch, lines))
    return bool(_NAME.search(path.name)) or tagged


def conll_records(lines: Iterable[str], path: Path) -> Iterator[tuple[str, Any]]:
    sentence: list[list[str]] = []
    first = columns = 0
    for number, line in enumerate(chain(lines, [""]), 1):
        cells = [
            cell.strip() for cell in line.strip().split("\t" if "\t" in line.strip() else None)
        ]
        if len(cells) == 10 and cells[0][:1].isdigit():  # CoNLL-U, whose 1-2 and 1.1 are not words
            if not cells[0].isdigit():
                continue
            cells = [cells[1], cells[3]]
        if cells and not _COMMENT.match(line):
            first, columns = first if sentence else number, columns or len(cells)
            require(
                len(cells) > 1 or columns == 1,
                f"{path}, line {number}: {cells[0]!r:.40} has no tag; add one, or remove the line",
            )
            sentence.append(cells)
        elif not cells and sentence:
            record = {"tokens": [cells[0] for cells in sentence]}
            tags = {"tags": [cells[-1] for cells in sentence]} if columns > 1 else {}
            yield f"line {first}", record | tags
            sentence = []
