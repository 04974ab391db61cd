"""Finds a file's task, and its text, choice and label columns: by flag, by name, or by content."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Literal, NamedTuple
from unicodedata import normalize

from loopfold.config.encoder import Head, TaskKind
from loopfold.data.tables import names
from loopfold.data.tables.cells import looks_numeric
from loopfold.data.tables.conll import is_entity_tag, marks_entities
from loopfold.data.tables.grid import Hints
from loopfold.data.tables.rows import Row, RowFile
from loopfold.encoders.tasks.labelling import (
    LabelLists,
    Labels,
    from_cells,
    from_columns,
    label_key,
    structured,
    whole_number,
    without_unlabelled,
)
from loopfold.errors import LoopfoldError, require

if TYPE_CHECKING:
    from loopfold.encoders.options import ColumnOptions

log = logging.getLogger(__name__)

SAMPLED_ROWS = 2000  # spread over the file, which may be sorted by its label
MAX_NUMBERED_CLASSES = 20  # more whole numbers may as well be amounts

TaskName = Literal[TaskKind, "embed"]


class ColumnOverrides(NamedTuple):
    """Holds what the user has said about a file. The rest is inferred."""

    task: TaskKind | None = None
    text: tuple[str, ...] = ()
    label: str | None = None
    choices: tuple[str, ...] = ()
    more_labels: tuple[str, ...] = ()  # with these, each label has a column of its own
    literal: bool = False  # labels are read as written: none is a list, or marks a row unlabelled

    @classmethod
    def of(cls, options: "ColumnOptions") -> "ColumnOverrides":
        first, *more = options.target or [""]
        return cls(None, options.text, first or None, options.choices, tuple(more))


@dataclass(frozen=True)
class Columns:
    """Holds a file, its task, and the indices of the columns that the task reads."""

    file: RowFile
    task: TaskName
    texts: list[int]  # a text or a pair; the words; the question and its context; or the prompt
    choices: list[int]
    label: int | None
    label_names: tuple[str, ...] = ()  # if the file lists them

    def __str__(self) -> str:
        parts = {"text": self.texts, "choices": self.choices}
        parts["target"] = [] if self.label is None else [self.label]
        shown = (
            f"{part} {_listed(self.file.names[index] for index in columns)}"
            for part, columns in parts.items()
            if columns
        )
        return f"{self.file.path}: {self.file.count:,} rows to {self.task}; {'; '.join(shown)}"


def task_name(head: Head | None) -> TaskName:
    """Returns the task of a model with this `task_head`."""
    return head.task if head else "embed"  # type: ignore[return-value]


def open_rows(path: Path, options: "ColumnOptions", labelled: bool) -> RowFile:
    """Opens a file. If it needs no labels, every row is kept, since each is to get an answer."""
    named = [*options.text, *options.choices, *(options.target or ())]
    return RowFile(path, options.header, options.encoding, hints=Hints(named, asked=not labelled))


def open_columns(
    path: Path,
    options: "ColumnOptions",
    head: Head | None,
    task: TaskKind | None = None,
    labelled: bool = True,
    literal: bool = False,
) -> Columns:
    """Opens a file, finds its columns, and logs what was found."""
    overrides = ColumnOverrides.of(options)._replace(task=task, literal=literal)
    columns = find_columns(open_rows(path, options, labelled), overrides, head, labelled)
    log.info("%s.", columns)
    return columns


def find_columns(
    file: RowFile, overrides: ColumnOverrides, head: Head | None, labelled: bool
) -> Columns:
    """Infers the columns, and the task unless a `head` fixes it. Unlabelled rows are to embed."""
    try:
        columns, labels = _ColumnFinder(file, overrides, head).find(labelled)
    except LoopfoldError:
        file.require_calculated(range(len(file.names)))  # such a column looks empty
        raise
    file.require_calculated([*columns.texts, *columns.choices, *labels])
    if labelled and columns.task == "classify":
        return _with_classes(columns, labels, overrides, head)
    require(
        len(labels) < 2,
        f"--target names several columns only to classify, and not to {columns.task}",
    )
    return columns


def _with_classes(
    columns: Columns, labels: list[int], overrides: ColumnOverrides, head: Head | None
) -> Columns:
    """Settles whether the labels are classes, lists of classes or amounts."""
    file, may_regress = columns.file, not (head or overrides.task)
    if len(labels) > 1:
        lists: LabelLists | None = from_columns(file, labels, head)
    else:
        lists = None if overrides.literal else from_cells(file, labels[0], head, not may_regress)
    if lists:
        return replace(columns, file=lists.file, label=lists.label, label_names=lists.names)
    if may_regress and _ColumnFinder(file, overrides, head).holds_amounts(labels[0]):
        return replace(columns, task="regress")
    if overrides.literal:
        return columns
    return replace(columns, file=without_unlabelled(file, labels[0], head))


def has_labels(file: RowFile, overrides: ColumnOverrides, head: Head) -> bool:
    """Tells whether the user or the file's header names a column of labels."""
    finder, task = _ColumnFinder(file, overrides, head), task_name(head)
    return bool(finder.named_labels(task, finder.choices() if task == "choose" else []))


def input_key(columns: Columns, row: Row) -> tuple[str, ...]:
    """Returns a key that copies share: rows whose texts differ only in case or spacing."""
    cells = (structured(row.cells[at]) for at in columns.texts + columns.choices)
    texts = (" ".join(map(str, cell)) if isinstance(cell, list) else str(cell) for cell in cells)
    return tuple(" ".join(normalize("NFKC", text).casefold().split()) for text in texts)


def unseen(
    columns: Columns, rows: Sequence[Row], others: Columns, other_rows: Sequence[Row]
) -> list[Row]:
    """Returns the `rows` that have no copy among the `other_rows`."""
    seen = {input_key(others, row) for row in other_rows}
    return [row for row in rows if input_key(columns, row) not in seen]


def _listed(columns: Iterable[str]) -> str:
    return f"{', '.join(map(repr, columns)):.300}"


class _Column:
    """Describes one column from a sample of its cells."""

    def __init__(self, name: str, cells: Sequence[object]) -> None:
        self.name, self.plain = name, names.plain(name)
        self.filled = [cell for cell in cells if cell != ""]
        self.has_gaps = len(self.filled) < 0.8 * len(cells)
        self.texts = [cell for cell in self.filled if isinstance(cell, str)]
        self.values = set(map(label_key, self.texts))

    @cached_property
    def is_list(self) -> bool:
        return bool(self.filled) and not any(isinstance(structured(c), str) for c in self.filled)

    @cached_property
    def is_numeric(self) -> bool:
        return bool(self.values) and all(map(looks_numeric, self.values))

    @cached_property
    def is_identifier(self) -> bool:
        counts = self.is_numeric and len(self.values) == len(self.filled) > 2
        whole = counts and all(whole_number(value) is not None for value in self.values)
        return whole or bool(names.IDENTIFIER.search(self.name))

    @cached_property
    def is_prose(self) -> bool:
        if not self.texts or self.is_list or self.is_numeric or self.is_identifier:
            return False
        # In scripts without spaces, two characters count as a word.
        words = mean(
            max(len(text.split()), sum(c > "\u0e00" for c in text[:40]) / 2) for text in self.texts
        )
        return words > 2 and (words > 4 or 2 * len(self.values) > len(self.texts))


class _ColumnFinder:
    """Infers the role of each column. Its methods return indices of columns."""

    def __init__(self, file: RowFile, overrides: ColumnOverrides, head: Head | None) -> None:
        self.file, self.overrides, self.head = file, overrides, head
        sample = [row.cells for row in islice(file, 0, None, -(-file.count // SAMPLED_ROWS))]
        self.columns = list(map(_Column, file.names, zip(*sample, strict=True)))

    def find(self, labelled: bool) -> tuple[Columns, list[int]]:
        """Also returns all label columns. A task that only they can tell is "classify" here."""
        task: TaskName | None = task_name(self.head) if self.head else self.overrides.task
        finder = self
        if task == "tag" or (task is None and labelled and self.has_entity_tags()):
            task, finder = "tag", self.by_sentence(labelled)
        task = task or (finder.structured_task() if labelled else "embed")
        choices = finder.choices() if task == "choose" else []
        require(
            choices or not self.overrides.choices,
            f"--choices is for multiple choice, not to {task}",
        )
        require(task != "choose" or choices, self.missing("choices", "--choices"))
        labels = finder.named_labels(task, choices)
        texts = finder.texts(task, [*choices, *labels])
        if labelled and not labels:
            labels = [finder.likely_label(task, [*choices, *texts])]
        require(
            set(labels).isdisjoint(texts),
            f"{self.file.path}: one column cannot be both the text and the label",
        )
        label = labels[0] if labelled else None
        columns = Columns(finder.file, task or "classify", texts, choices, label)
        return columns, labels if labelled else []

    def missing(self, part: str, flag: str) -> str:
        return (
            f"{self.file.path}: cannot tell which of the columns {_listed(self.file.names)} "
            f"holds the {part}; name it in {flag}"
        )

    def given(self, name: str) -> int:
        return names.given_column(self.file.names, name, self.file.path)

    def named(self, usual: Iterable[str], taken: Sequence[int | None] = ()) -> int | None:
        """Finds the column with the first of the `usual` names, among those not `is_taken`."""
        for name, (index, column) in product(usual, enumerate(self.columns)):
            if column.plain == name and index not in taken:
                return self.given(column.name)  # which refuses two of the same name
        return None

    def single_words(self) -> int | None:
        """Finds the column of the words, if each row has only one."""
        given = list(map(self.given, self.overrides.text))
        index = given[0] if given else self.named(names.SINGLE_WORDS + names.WORDS)
        if index is None or self.columns[index].is_list:
            return None
        texts = self.columns[index].texts
        return index if sum(" " in text for text in texts) < 0.05 * len(texts) else None

    def has_entity_tags(self) -> bool:
        """Tells whether each row is one word, with a tag such as B-PER."""
        index = self.named_label("tag", [])
        tags = set() if index is None else set(self.columns[index].texts)
        is_tagged = "O" in tags and all(map(is_entity_tag, tags)) and marks_entities(tags)
        return is_tagged and self.single_words() is not None

    def by_sentence(self, labelled: bool) -> "_ColumnFinder":
        """Returns a finder for the file's sentences, if the file has a row for each word."""
        if (words := self.single_words()) is None:
            return self
        keys = [i for i, c in enumerate(self.columns) if names.SENTENCE_KEY.fullmatch(c.plain)]
        keys = [index for index in keys if index != words]
        require(
            keys or not labelled,
            f"{self.file.path} has one word in each row; add a column 'sentence_id', or save it "
            "as CoNLL, with a blank line between sentences",
        )
        overrides = self.overrides._replace(text=self.overrides.text or (self.file.names[words],))
        return _ColumnFinder(self.file.grouped(keys[0]), overrides, self.head) if keys else self

    def structured_task(self) -> TaskKind | None:
        """Returns the task, if the columns show that it is to choose, to answer or to tag."""
        words = self.named(names.WORDS)
        if self.overrides.choices or (not self.overrides.label and self.choices()):
            return "choose"
        if None not in map(self.named, (names.CONTEXTS, ["question"], names.ANSWERS)):
            answers = self.columns[self.named(names.ANSWERS) or 0]
            if answers.is_list or len(answers.values) > min(5, len(answers.filled) // 2):
                return "answer"
        tags = self.given(self.overrides.label) if self.overrides.label else self.named(names.TAGS)
        if words is not None and tags is not None:
            column = self.columns[tags]
            return "tag" if column.is_list or any(" " in text for text in column.texts) else None
        return "choose" if self.choices() else None

    def choices(self) -> list[int]:
        if self.overrides.choices:
            return list(map(self.given, self.overrides.choices))
        listed = self.named(names.CHOICES)
        if listed is not None and self.columns[listed].is_list:
            return [listed]
        plains = [column.plain for column in self.columns]
        numbered = [i for i, plain in enumerate(plains) if names.NUMBERED_CHOICE.fullmatch(plain)]
        lettered = [plains.index(letter) for letter in "abcdef" if letter in plains]
        found = numbered or (lettered if "question" in plains else [])
        return found if len(found) > 1 else []

    def named_labels(self, task: TaskName | None, taken: list[int]) -> list[int]:
        """Finds a column of labels, or a column for each label, by the names of the columns."""
        if self.overrides.label:
            return list(map(self.given, [self.overrides.label, *self.overrides.more_labels]))
        if self.head and self.head.multi_label:
            keys = list(map(label_key, self.file.names))
            wanted = list(map(label_key, self.head.labels))
            if set(wanted) <= set(keys):
                return list(map(keys.index, wanted))
        found = self.named_label(task, taken)
        return [] if found is None else [found]

    def named_label(self, task: TaskName | None, taken: list[int]) -> int | None:
        if self.overrides.label:
            return self.given(self.overrides.label)
        if task == "classify" and self.head:  # a column of the model's labels beats a usual name
            own = {label_key(name) for name in self.head.labels if not looks_numeric(name)}
            found = [i for i, c in enumerate(self.columns) if len(c.values) > 1 and c.values <= own]
            if len(found) == 1 and self.named(["label"]) is None:
                return found[0]
        usual = {"tag": names.TAGS, "answer": names.ANSWERS, "choose": names.CHOSEN}
        given = list(map(self.given, self.overrides.text))
        return self.named(usual.get(task or "", names.LABELS), [*taken, *given])

    def texts(self, task: TaskName | None, taken: list[int | None]) -> list[int]:
        count = {"tag": 1, "answer": 2}.get(task or "", self.head.texts if self.head else None)
        if self.overrides.text:
            found = list(map(self.given, self.overrides.text))
            allowed = [len(found)] if task == "choose" else [count] if count else [1, 2]
            require(
                len(found) in allowed,
                f"--text must name {' or '.join(map(str, allowed))} columns here, not {len(found)}",
            )
            return found
        free = [i for i, column in enumerate(self.columns) if i not in taken and not column.is_list]
        prose = [index for index in free if self.columns[index].is_prose]
        if task == "choose":
            parts = self.named(names.CONTEXTS, taken), self.named(names.PROMPTS, taken)
            found = [index for index in parts if index is not None]
            require(found or len(prose) < 2, self.missing("prompt", "--text"))
            return found or prose
        taken = taken + [index for index in free if prose and self.columns[index].is_numeric]
        if task == "answer":
            pair = [self.named(["question"]), self.named(names.CONTEXTS)]
            require(None not in pair, self.missing("question, and which its context", "--text"))
            return [index for index in pair if index is not None]
        for both in names.PAIRS if count != 1 else ():
            first, second = (self.named([name], taken) for name in both)
            if first is not None and second is not None:
                return [first, second]
        single = self.named(names.WORDS + names.TEXTS if task == "tag" else names.TEXTS, taken)
        if single is not None and count != 2:
            return [single]
        worded = [
            i for i in free if not (self.columns[i].is_numeric or self.columns[i].is_identifier)
        ]
        found = prose or worded or (free if len(self.columns) == 1 else [])
        # Two columns of prose are taken for a pair only in training, or if the head takes pairs.
        allowed = [count] if count else [1] if self.head or task == "embed" else [1, 2]
        part = "first text of the pair, and which the second" if count == 2 else "text"
        require(len(found) in allowed and (prose or len(found) == 1), self.missing(part, "--text"))
        return found

    def likely_label(self, task: TaskName | None, taken: list[int]) -> int:
        """Finds the only column that could hold the labels, or the only one that fits the task."""
        columns = {
            index: column
            for index, column in enumerate(self.columns)
            if index not in taken and column.filled and not column.has_gaps
        }
        if len(self.columns) > len(taken) + 1:
            columns = {i: c for i, c in columns.items() if not (c.is_identifier or c.is_prose)}
        known = Labels(self.head.labels if self.head and self.head.labels else "0123456789")
        if task == "regress":
            fitting = [i for i, column in columns.items() if column.is_numeric]
        else:
            fitting = [i for i, c in columns.items() if None not in map(known.find, c.values)]
        found = list(columns) if len(columns) == 1 else fitting
        if len(found) != 1 or names.IDENTIFIER.search(self.file.names[found[0]]):
            several = sum(column.values <= {"0", "1"} for column in columns.values()) > 1
            hint = ", or name a column for each label" if several else ""
            raise LoopfoldError(self.missing("label", "--target") + hint)
        return found[0]

    def holds_amounts(self, label: int) -> bool:
        """Tells whether the labels are amounts to regress on, and not classes."""
        column = self.columns[label]
        numbers = [value for value in column.values if looks_numeric(value)]
        if 2 * sum(map(looks_numeric, column.texts)) <= len(column.texts):
            return False
        if any(whole_number(value) is None for value in numbers):
            return True
        require(
            len(numbers) <= MAX_NUMBERED_CLASSES or column.plain in ("class", "category", "intent"),
            f"{self.file.path}: the {len(numbers):,} whole numbers of {column.name!r} may be "
            "classes or amounts; give --task classify or --task regress",
        )
        return False
