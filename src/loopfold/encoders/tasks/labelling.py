"""Reads a file's labels, however they are written: one to a row, joined, listed or in columns."""

import ast
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from unicodedata import normalize

from loopfold.config.encoder import Head
from loopfold.data.tables.cells import looks_numeric, unlabelled_marks
from loopfold.data.tables.rows import Row, RowFile
from loopfold.errors import require

log = logging.getLogger(__name__)

_WHOLE = re.compile(r"\+?(-?)0*([0-9]{1,18})([.,]0*)?(e\+0+)?")
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?[0-9]+"""
_NUMPY_LIST = re.compile(rf"\[\s*(?:{_ITEM})(?:\s+(?:{_ITEM}))+\s*\]")
_TRUTH = {"false": 0, "true": 1}
_YES, _NO = frozenset(["1", "true", "yes", "y", "x"]), frozenset(["0", "false", "no", "n"])
_BITS = frozenset(["0", "1", "false", "true"])
SEPARATORS = "|;#,+&/\n "  # that may join several labels in one cell


def tidy(text: str) -> str:
    """Undoes the spaces that a spreadsheet or a web page may have added or changed."""
    return text.strip().replace("\N{NO-BREAK SPACE}", " ")


def structured(cell: Any) -> Any:
    """Parses a cell that spells a list or a dict, as JSON, Python or numpy do. Others stay."""
    if isinstance(cell, str) and cell[:1] + cell[-1:] in ("[]", "{}") and len(cell) < 1 << 20:
        if _NUMPY_LIST.fullmatch(cell):  # without commas, which Python would read as one string
            cell = f"[{', '.join(re.findall(_ITEM, cell[1:-1]))}]"
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                if isinstance(value := parse(cell), list | dict):
                    return value
    return cell


def as_list(cell: Any) -> list[Any]:
    """Wraps a cell in a list, unless it is one."""
    return cell if isinstance(cell, list) else [cell]


def label_key(label: str) -> str:
    """Returns a key that ignores a label's case and spacing, and a number's form, as in 1.0."""
    key = " ".join(normalize("NFKC", label).casefold().replace("−", "-").split())
    whole = _WHOLE.fullmatch(key)
    return whole[1] + whole[2] if whole else key


def whole_number(label: str) -> int | None:
    """Returns the integer that a label spells, if any."""
    key = label_key(label)
    return int(key) if _WHOLE.fullmatch(key) else None


def label_names(labels: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct labels in their commonest spellings, sorted with the numbers first."""
    names: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        key = label_key(label)
        names.setdefault(key, str(label) if whole_number(key) is None else key)

    def order(name: str) -> tuple[bool, int, str]:
        return whole_number(name) is None, whole_number(name) or 0, label_key(name)

    return tuple(sorted(names.values(), key=order))


class Labels:
    """Finds a label among a model's: by name, or by index if none of them is a number."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.by_name = {label_key(name): index for index, name in enumerate(names)}
        self._known = {name: index for index, name in enumerate(names)}
        self._by_index = all(whole_number(name) is None for name in names)

    def find(self, label: str) -> int | None:
        if label in self._known:
            return self._known[label]
        key = label_key(label)
        if key in self.by_name:
            return self.by_name[key]
        if key in _TRUTH and len(self.names) == 2:
            return self.find(str(_TRUTH[key]))
        index = whole_number(key) if self._by_index else None
        return index if index is not None and 0 <= index < len(self.names) else None


class LabelLists(NamedTuple):
    """A view of a file in which one column holds each row's list of labels."""

    file: RowFile
    label: int  # the column
    names: tuple[str, ...]  # all labels, if the file lists them: some may be in no row


def from_columns(file: RowFile, columns: Sequence[int], head: Head | None) -> LabelLists:
    """Reads a column of yes or no for each label, and lists a row's labels in a new last column."""
    names = tuple(file.names[at] for at in columns)
    require(len(set(map(label_key, names))) == len(names), "--target names a column twice")
    with_no = {at for row in file for at in columns if label_key(str(row.cells[at])) in _NO}

    def cells(row: Row) -> list[Any] | None:
        keys = [label_key(str(row.cells[at])) for at in columns]
        if set(keys) == {"-1"}:
            return None
        for at, key in zip(columns, keys, strict=True):
            require(
                key in _YES or key in _NO or not (key or at in with_no),
                f"{file.place(row, at)}: {row.cells[at]!r:.40} does not say whether the row has "
                "this label; write 1 or 0",
            )
        chosen = [name for name, key in zip(names, keys, strict=True) if key in _YES]
        return [*row.cells, _for_head(chosen, head)]

    listed = _rewritten(file, [*file.names, ", ".join(names)], cells)
    return LabelLists(listed, len(file.names), names)


def from_cells(
    file: RowFile, label: int, head: Head | None, are_classes: bool
) -> LabelLists | None:
    """Reads joined labels and multi-hot lists. Returns None if each cell holds a single label.

    Unless it is known that they `are_classes`, 1,5 is a number, and not the labels 1 and 5.
    """
    written = {_hashable(row.cells[label]) for row in file}
    texts = {cell for cell in written if isinstance(cell, str) and cell}
    separator = None
    if head is None:
        separator = _separator(texts, are_classes)
    elif head.multi_label:
        separator = _separator_of_known(texts, Labels(head.labels))
    if separator is None and not any(isinstance(cell, tuple) for cell in written):
        return None
    lists = {cell: _parts(cell, separator) if isinstance(cell, str) else cell for cell in written}
    if separator is None:
        lists.pop("", None)  # among lists, an empty cell is not an empty list
    names: tuple[str, ...] = ()
    if _are_multi_hot(lists.values()):
        size = len(next(iter(lists.values())))
        names = head.labels if head else tuple(map(str, range(size)))
        require(
            len(names) == size,
            f"{file.path} marks {size} labels in each row, and the model has {len(names)}",
        )
        lists = {
            cell: tuple(n for n, bit in zip(names, bits, strict=True) if label_key(bit) in _YES)
            for cell, bits in lists.items()
        }

    def cells(row: Row) -> list[Any]:
        found = lists.get(_hashable(row.cells[label]))
        own = "" if found is None else _for_head(list(found), head)
        return [*row.cells[:label], own, *row.cells[label + 1 :]]

    return LabelLists(_rewritten(file, file.names, cells), label, names)


def without_unlabelled(file: RowFile, label: int, head: Head | None) -> RowFile:
    """Drops the rows that a mark such as −1 calls unlabelled, unless the model has that class."""
    counts = Counter[str]()
    for cell, count in Counter(str(row.cells[label]) for row in file).items():
        counts[label_key(cell)] += count
    if not (marks := unlabelled_marks(counts) - set(map(label_key, head.labels if head else ()))):
        return file

    def cells(row: Row) -> list[Any] | None:
        return None if label_key(str(row.cells[label])) in marks else row.cells

    return _rewritten(file, file.names, cells)


def _rewritten(
    file: RowFile, names: list[str], cells: Callable[[Row], list[Any] | None]
) -> RowFile:
    labelled = file.rewritten(names, cells)
    require(labelled.count, f"{file.path} marks every row as unlabelled; give one with labels")
    if left_out := file.count - labelled.count:
        log.info("%s: %s rows are marked as unlabelled, and left out.", file.path, f"{left_out:,}")
    return labelled


def _for_head(labels: list[str], head: Head | None) -> str | list[str]:
    """Unwraps a list of one label, so that a model that gives one class can be scored on it."""
    return labels[0] if head and not head.multi_label and len(labels) == 1 else labels


def _hashable(cell: Any) -> str | tuple[str, ...]:
    cell = structured(cell)
    return tuple(map(str, cell)) if isinstance(cell, list) else str(cell)


def _parts(cell: str, separator: str | None) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, cell.split(separator) if separator else [cell])))


def _are_multi_hot(lists: Collection[tuple[str, ...]]) -> bool:
    sizes = set(map(len, lists))
    are_bits = all(label_key(bit) in _BITS for bits in lists for bit in bits)
    return len(sizes) == 1 and min(sizes) > 1 and are_bits


def _separator(labels: set[str], are_classes: bool) -> str | None:
    """Returns the mark that joins labels, if there is one."""
    are_amounts = not are_classes and all(map(looks_numeric, labels))
    for separator in SEPARATORS:
        lists = {tuple(map(label_key, _parts(label, separator))) for label in labels}
        is_multi_hot = len(lists) > 1 and _are_multi_hot(lists)
        if are_amounts and separator == ",":
            is_multi_hot = is_multi_hot and len(min(lists)) > 2
        if is_multi_hot or (not are_amounts and _combine_freely(lists)):
            return separator
    return None


def _combine_freely(lists: set[tuple[str, ...]]) -> bool:
    """Tells whether the parts are labels of their own, unlike those of Sci/Tech or FOOD#PRICE.

    Such a part also stands alone, or both first and later. Pairs such as en/de are classes too.
    """
    joined = [parts for parts in lists if len(parts) > 1]
    if len(set(map(len, lists))) < 2 or any(len(set(parts)) < len(parts) for parts in joined):
        return False
    is_first = defaultdict(set)
    for parts in joined:
        for index, part in enumerate(parts):
            is_first[part].add(index == 0)
    free = {part for part, seen in is_first.items() if len(seen) > 1 or (part,) in lists}
    return 2 * len(free) >= len(is_first) and any(free.issuperset(parts) for parts in joined)


def _separator_of_known(labels: set[str], known: Labels) -> str | None:
    """Returns the mark that cuts the most of the unknown labels into ones that the model has."""
    unknown = [label for label in labels if known.find(label) is None]

    def fitting(separator: str) -> int:
        return sum(None not in map(known.find, _parts(label, separator)) for label in unknown)

    best = max(SEPARATORS, key=fitting)
    return best if fitting(best) else None
