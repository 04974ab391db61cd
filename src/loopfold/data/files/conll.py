"""CoNLL files: a word on each line, with its tag last, and a blank line between sentences."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from loopfold.data.files.records import Records
from loopfold.errors import require

_NAME = re.compile(r"\.(conllu?|iob2?|bio)(\.|$)", re.IGNORECASE)
_TAG = re.compile(r"O|[BIESLU]-\S+")
_HEADER = re.compile(r"(word|token)\s+(\w+\s+)*(tag|label|ner)\s*", re.IGNORECASE)
_COMMENT = re.compile(r"-DOCSTART-|# \S+ ?=|# new")
_UPOS = 3  # the part of speech, among the ten columns of CoNLL-U


def is_conll(path: Path, sample: list[str]) -> bool:
    rows = [_cells(line) for line in sample if line.strip() and not _is_comment(line)]
    tagged = len(rows) > 1 and all(
        1 < len(cells) < 12 and " " not in cells[0] and _TAG.fullmatch(cells[-1]) for cells in rows
    )
    return bool(_NAME.search(path.name)) or tagged


def conll_records(lines: Iterable[str], path: Path) -> Records:
    """The first sentence shows which column has the words, and which the tags."""
    word = tag = None
    for first, rows in _sentences(lines):
        if word is None:
            word, tag = _columns(rows)
        if tag is None:
            yield f"line {first}", {"tokens": [cells[word] for cells in rows]}
            continue
        for number, cells in enumerate(rows, first):
            require(
                len(cells) > max(word + 1, tag, 1),
                f"{path}, line {number}: {cells[0]!r:.40} has no tag; add one, or remove the line",
            )
        if tag == _UPOS:  # its lines 1-2 and 1.1 are not words
            rows = [cells for cells in rows if cells[0].isdigit()]
        words, tags = ([cells[column] for cells in rows] for column in (word, tag))
        yield f"line {first}", {"tokens": words, "tags": tags}


def _columns(rows: list[list[str]]) -> tuple[int, int | None]:
    """The column of the words, and that of the tags if there is one."""
    width, starts = len(rows[0]), [cells[0] for cells in rows]
    if width > 2 and starts[0] in ("0", "1", "1-2") and all(s[0].isdigit() for s in starts):
        return 1, _UPOS if width == 10 else -1
    if all(map(_TAG.fullmatch, starts)) and not _TAG.fullmatch(rows[0][-1]):
        return -1, 0
    return 0, -1 if width > 1 else None


def _sentences(lines: Iterable[str]) -> Iterator[tuple[int, list[list[str]]]]:
    rows: list[list[str]] = []
    for number, line in enumerate(chain(lines, [""]), 1):
        if line.strip() and (rows or not _is_comment(line)):
            rows.append(_cells(line))
        elif rows:
            yield number - len(rows), rows
            rows = []


def _is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line) or _HEADER.fullmatch(line))


def _cells(line: str) -> list[str]:
    line = line.strip()
    return [cell.strip() for cell in line.split("\t" if "\t" in line else None)]
