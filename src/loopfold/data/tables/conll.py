"""Reads CoNLL files, and the entities that tags mark.

Such a file has a word on each line, with its tag last, and a blank line between sentences. Tags may
follow the schemes IO, IOB, IOE, BIOES, BILOU and BMES.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path

from loopfold.data.tables.cells import looks_numeric
from loopfold.data.tables.grid import SNIFFED_ROWS
from loopfold.data.tables.records import Records
from loopfold.errors import require

BEGINS, CONTINUES, ENDS, ALONE = "B", "IM", "EL", "SU"  # the letter before the kind, as in B-PER
MARKS = BEGINS + CONTINUES + ENDS + ALONE
OUTSIDE = ("O", "o")

_TAG = re.compile(rf"([{MARKS}])(?:[-_](.+))?", re.IGNORECASE)
_OF_ANY_SCHEME = re.compile(r"[A-Z][-_.:/].+|.+[-_.:/][A-Z]", re.IGNORECASE)

_NAME = re.compile(r"\.(conllu?|iob2?|bio|bmes)(\.|$)", re.IGNORECASE)
_HEADER = re.compile(r"(word|token)\s+(\w+\s+)*(tag|label|ner)\s*", re.IGNORECASE)
_METADATA = re.compile(r"-DOCSTART-|# \S+ ?=|# new|```\w*\s*$")
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
_UPOS, _CONLLU_WIDTH = 3, 10  # the column of the part of speech in CoNLL-U, and its width


def is_entity_tag(tag: str) -> bool:
    """Returns whether the tag is O, or like B-PER or a bare B."""
    return tag in OUTSIDE or bool(_TAG.fullmatch(tag))


def marks_entities(tags: Collection[str]) -> bool:
    """Returns whether some tags are like B-PER, or all are bare. Parts of speech are neither."""
    if any(len(tag) > 1 and is_entity_tag(tag) for tag in tags):
        return True
    return all(map(is_entity_tag, tags)) and any(tag.upper() in "BI" for tag in tags)


def require_known_scheme(tags: Collection[str], where: object) -> None:
    """Refuses tags that seem to mark entities, but not all in a way that is known."""
    marked = sum(bool(_OF_ANY_SCHEME.fullmatch(tag)) for tag in tags)
    is_scheme = 2 * marked >= len(tags) or (marked and any(tag in OUTSIDE for tag in tags))
    unknown = ", ".join(repr(tag) for tag in tags if not is_entity_tag(tag))
    require(
        not (is_scheme and unknown),
        f"{where}: no known scheme has the tags {unknown:.200}; write O outside an entity, and "
        f"within one a tag such as B-PER, which begins with one of {', '.join(MARKS)}",
    )


def entities(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Returns each entity's start, stop and kind. As in conlleval, a stray I- tag begins one."""
    found: list[tuple[int, int, str]] = []
    open_kind = None
    for index, tag in enumerate(tags):
        if not (match := _TAG.fullmatch(tag)):
            open_kind = None
            continue
        mark, kind = match[1].upper(), match[2] or ""
        start = index if mark in BEGINS + ALONE or kind != open_kind else found.pop()[0]
        found.append((start, index + 1, kind))
        open_kind = None if mark in ENDS + ALONE else kind
    return found


def is_conll(path: Path, sample: list[str]) -> bool:
    """Returns whether a file is CoNLL, by its name or by a `sample` of its first lines."""
    if _NAME.search(path.name):
        return True
    rows = _plain_rows(sample)
    if len(rows) < 2 or not all(1 < len(cells) < 12 and " " not in cells[0] for cells in rows):
        return False
    tags = {cells[-1] for cells in rows}
    if all(map(is_entity_tag, tags)) and ("O" in tags or max(map(len, tags)) > 1):
        return True
    # Other tags, such as parts of speech, show only in the blank lines between sentences.
    sentences = sum(filled for filled, _ in groupby(bool(line.strip()) for line in sample))
    is_tagged = {len(cells) for cells in rows} == {2} and not any(map(looks_numeric, tags))
    is_tagged = is_tagged and 2 * len(tags) < len(rows) and not any("," in tag[1:] for tag in tags)
    return 2 < sentences < len(rows) / 1.5 and (is_tagged or _Columns(rows).is_conllu)


def conll_records(lines: Callable[[], Iterator[str]], path: Path) -> Records:
    """Yields a record for each sentence, with its "tokens" and any "tags"."""
    if not (sample := _plain_rows(islice(filter(str.strip, lines()), 10 * SNIFFED_ROWS))):
        return
    columns = _Columns(sample)
    for sentence in _sentences(lines(), columns):
        place = f"line {sentence[0][0]}"
        for number, cells in sentence:
            require(
                columns.is_complete(cells),
                f"{path}, line {number}: {cells[0]!r:.40} has no tag; add one, or remove the line",
            )
        # In CoNLL-U, the lines 1-2 and 1.1 are not words.
        rows = [cells for _, cells in sentence if not columns.is_conllu or cells[0].isdigit()]
        words = {"tokens": list(map(columns.word_of, rows))}
        yield (
            place,
            words if columns.tag is None else words | {"tags": [c[columns.tag] for c in rows]},
        )


class _Columns:
    """The columns of the words and of the tags, as a file's first rows show them."""

    def __init__(self, rows: list[list[str]]) -> None:
        self.width = Counter(map(len, rows)).most_common(1)[0][0]
        self.width = 2 if self.width == 1 and len(rows[0]) == 2 else self.width
        columns = list(map(set, zip(*(r for r in rows if len(r) == self.width), strict=True)))
        is_numbered = self.width > 2 and all(map(_WORD_NUMBER.fullmatch, columns[0]))
        self.is_conllu = is_numbered and self.width == _CONLLU_WIDTH
        tagged = [
            i for i, c in enumerate(columns) if all(map(is_entity_tag, c)) and marks_entities(c)
        ]
        self.word, self.tags = int(is_numbered), columns[-1]
        self.tag: int | None = -1
        if self.width == 1:
            self.tag = None
        elif self.is_conllu:
            self.tag = _UPOS
        elif tagged and not any(len(tag) > 1 and is_entity_tag(tag) for tag in columns[-1]):
            self.tag = tagged[-1] if tagged[-1] < self.width - 1 else -1
            self.word = -1 if self.tag == 0 else self.word

    def word_of(self, cells: list[str]) -> str:
        """Returns a line's word, which may have spaces if only its tag follows."""
        return " ".join(cells[:-1]) if (self.width, self.tag) == (2, -1) else cells[self.word]

    def is_complete(self, cells: list[str]) -> bool:
        if self.tag is None or len(cells) >= self.width:
            return True
        if self.tag == -1:
            return len(cells) > self.word + 1 and cells[-1] in self.tags
        return len(cells) > max(self.tag, 1)

    def is_comment(self, line: str, begun: bool) -> bool:
        """Returns whether the line is a comment or a heading. A word may begin with # too."""
        if not line.startswith("#"):
            return (line.strip() == "```" and self.width > 1) or (not begun and _is_heading(line))
        cells = _cells(line)
        if self.word == 1 or _METADATA.match(line) or len(cells) > self.width:
            return True
        is_tag = cells[-1] in self.tags or cells[-1] in ("#", "SYM")
        is_word = len(cells) == self.width and (is_tag or not line.startswith("# "))
        return not (begun or is_word)


def _sentences(lines: Iterable[str], columns: _Columns) -> Iterator[list[tuple[int, list[str]]]]:
    """Yields each sentence as the numbers and the cells of its lines."""
    rows: list[tuple[int, list[str]]] = []
    for number, line in enumerate(chain(lines, [""]), 1):
        if not line.strip() and rows:
            yield rows
            rows = []
        elif line.strip() and not columns.is_comment(line, begun=bool(rows)):
            rows.append((number, _cells(line)))


def _plain_rows(lines: Iterable[str]) -> list[list[str]]:
    """Returns the cells of the lines that cannot be comments."""
    return [
        _cells(line) for line in lines if line.strip() and line[0] != "#" and not _is_heading(line)
    ]


def _is_heading(line: str) -> bool:
    return bool(_METADATA.match(line) or _HEADER.fullmatch(line))


def _cells(line: str) -> list[str]:
    line = line.strip()
    return [cell.strip() for cell in line.split("\t" if "\t" in line else None)]
